"""Training a user's live model, and putting it back as it was."""

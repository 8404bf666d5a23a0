"""What the framework adapters share."""

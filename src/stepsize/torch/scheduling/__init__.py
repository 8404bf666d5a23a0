"""Applying a schedule to optimizers and loaders."""

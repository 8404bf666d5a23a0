"""Programs and source files as training functions."""

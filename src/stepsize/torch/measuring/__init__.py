"""Sharpness and gradient noise."""

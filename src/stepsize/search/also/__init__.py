"""The settings that are tuned along with the peak."""

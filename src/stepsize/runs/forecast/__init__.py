"""From a few loss curves to the curve of any schedule."""

"""The kinds of schedule, and the ways to make one schedule from others."""

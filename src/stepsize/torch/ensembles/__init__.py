"""Snapshots of a run's weights, and ensembles of them."""

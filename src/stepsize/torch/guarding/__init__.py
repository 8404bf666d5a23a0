"""Seeing a run through: the guard, and the state that it and `fit` keep."""

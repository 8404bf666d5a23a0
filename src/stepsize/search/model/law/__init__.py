"""The model's reading of finished runs, whose valleys share one law of size, length and settings.

A search chooses its trials, and reads each valley from the untrained score down. A table holds whatever was run: mostly
long runs near the floor, with everything varying at once. So here the valley keeps its form, and each of its numbers
is a regression.
"""

"""Plots and HTML pages, drawn from plain data."""

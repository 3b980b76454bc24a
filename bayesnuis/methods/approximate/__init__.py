"""Intervals that ignore part of the uncertainty, as baselines for comparisons."""

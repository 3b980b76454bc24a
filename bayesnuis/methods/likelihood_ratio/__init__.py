"""Intervals from the profile likelihood and its higher-order corrections."""

"""Neyman constructions: intervals that contain every POI value that a test accepts.

`belts` solves the constructions for one count exactly. `inversion` inverts a test on any discrete
data, and `constructions` and `marginal_construction` add nuisance parameters. Each of the other
modules defines one method.
"""

"""Pulls, impacts and the breakdown of the uncertainty by source.

`study.systematics` is the entry point. `impacts` computes a row for each nuisance parameter with
the conditional fits of `refits`, and `breakdown` splits the POI's uncertainty.
"""

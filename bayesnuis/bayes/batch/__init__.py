"""Posteriors of batches of toys, for coverage studies.

A *toy* is a simulated data set. `toy_posteriors.score_toys` is the entry point, `scores` defines
its result, and `toy_quadrature` and `toy_chains` compute it.
"""

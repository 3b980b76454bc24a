"""The dependence of a credible interval on its priors.

`study.sensitivity` is the entry point. `variations` and `bound_variations` define the rows of its
table, `volume` compares the marginal with the profile likelihood, and `result` words the verdict.
"""

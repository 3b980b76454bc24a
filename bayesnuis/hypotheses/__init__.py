"""Significances, Bayes factors, and tests of hypotheses and of fit.

`significance` tests one value of the parameter of interest (POI), `model_comparison` tests two
models against each other, and `goodness_of_fit` tests one model against its data. `nuisance_prior`
has the prior density that the first two integrate over.

A *point* is a row with one value for each parameter, and a *toy* is a simulated row of data.
*Auxiliary* data are the measurements of nuisance parameters; all other data are *main* data. Z is
the one-sided normal deviate of a p-value: p = 1 − Φ(Z).
"""

"""Posteriors of the parameter of interest, from closed forms, quadrature or NUTS.

`posterior` is the public entry point, and `solver` selects among the engines: `closed_forms`,
`quadrature` and `mcmc`. The last two integrate the density that `density` builds. `propriety`,
`flat_directions` and `truncation` check a posterior, `evidence` and `nuisance_prior` serve Bayes
factors and hybrid methods, and `batch` scores toys for coverage studies.

Terms used throughout this subpackage:

- *POI*, or mu: the parameter of interest. θ stands for the nuisance parameters.
- *Base prior*: the prior of a nuisance parameter before its auxiliary measurement.
- *Weight*: a factor of the POI's prior that depends on θ. See `priors.weights.PriorWeight`.
- *Marginal likelihood*: ∫ L × base priors dθ, a function of the POI.
- *Rate*: the expected count of a Poisson bin. L is 0 beyond the *zero-rate boundary*.
- *Toy*: a simulated data set, one row of shape (column_count,).
- *t* and *u*: the POI and θ, transformed to unbounded variables by `AxisTransform` and `Integrand`.
- *Point of the likelihood*: the untransformed values of all parameters, including fixed ones. A
  *point of the integrand* is (POI, u), and a *point of the target* is (t, u).
- *Cutoff*: the value at which a divergent integral is truncated. The POI has one for each of
  `CUTOFF_DECADES`, and a result is reported only if it barely depends on which is used.
"""

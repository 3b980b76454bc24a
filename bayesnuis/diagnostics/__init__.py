"""Diagnostics of an analysis: how far a result depends on the method, the priors and the data.

- `comparison`: one interval by every method that applies.
- `coverage`: frequentist coverage, and calibration.
- `expected`: the limits that are expected without a signal.
- `regions`: confidence and credible regions in two parameters.
- `scans`: results as a function of the POI, a nuisance parameter or a signal hypothesis.
- `sensitivity`: the dependence on priors.
- `systematics`: pulls, impacts and the breakdown of the uncertainty.

Terms that these modules use:

- The *POI* is the parameter of interest. All other parameters are *nuisance parameters*.
- A *data set*, or *data row*, is a vector with one *column* for each observed value. A *toy* is a
  simulated data set.
- *Auxiliary* observations measure nuisance parameters. The others are the *main* observations.
- λ is the profile likelihood ratio (see `fitting.profile`). The *MINOS* interval is the set of POI
  values at which −2 ln λ is below a threshold.
- The *level* of an interval is its nominal probability, and its *kind* is ``"upper"``,
  ``"central"`` and so on.
"""

"""Priors on the parameter of interest (POI), and the base priors of the nuisance parameters.

A user gives a prior as one of `NAMES`, a form such as ``"uniform:0:10"``, a `Power`, a frozen SciPy
distribution or a callable log-density. `prior` resolves that for a model, through `registry` and
`forms`. `objective` builds the Jeffreys and reference priors, `weights` holds the factors that
involve nuisance parameters, and `base` builds the base priors.
"""

from bayesnuis.likelihood.densities import Power
from bayesnuis.priors.registry import NAMES

__all__ = ["NAMES", "Power"]

"""The table of the named priors that depend on the model.

To add one, write a function that takes a `Model` and returns a `ResolvedPrior`, and add an entry
to `OBJECTIVE_PRIORS`. Its name is then accepted wherever a prior is, and joins ``priors="all"``.
"""

from bayesnuis.likelihood.densities import get_named_powers

# This prior needs an integral over the nuisance parameters, so `bayes.solver` builds it.
MARGINAL_REFERENCE = "reference-marginal"

# The builder of each prior, as "module:function" within this package.
OBJECTIVE_PRIORS: dict[str, str | None] = {
    "jeffreys": "objective:build_jeffreys_prior",
    "reference": "objective:build_reference_prior",
    MARGINAL_REFERENCE: None,
    "jeffreys-joint": "objective:build_joint_jeffreys_prior",
}

#: Every name of a prior.
NAMES = (*get_named_powers("mu"), *OBJECTIVE_PRIORS)

"""Upper limits that are protected against downward fluctuations of the background.

The methods are in `cls`, `power_constrained` and `cousins_highland`. The first two get their
p-values from a *calculator*: one of `cls_calculators`, `marginal_calculator` or
`combined_calculator`, which `asymptotic_check` selects. The other modules implement the marginal
ensemble; `marginal_tails` describes how they fit together.

A tail probability needs an *ensemble*, a distribution of hypothetical data. There are two:

* The *LHC ensemble* sets the nuisance parameters to their fit under the hypothesis, and draws all
  data again, including the auxiliary measurements.
* The *marginal ensemble* keeps the *subsidiary* data (auxiliary measurements and signal-free
  control regions) as observed, and averages over the nuisance parameters that they allow.
"""

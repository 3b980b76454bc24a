"""Random effects, and the observations from which they are integrated out.

`random_effects` writes each effect in standardized variables. `variables.integrate_effects`
groups the observations that share effects, and replaces each group by one of the
`marginal_families`: `gaussian_marginal` if the integral is exact, else `quadrature_marginal`.

A *random effect* is an unobserved random variable on which observations depend, such as the offset
of each of several experiments from their common mean.
"""

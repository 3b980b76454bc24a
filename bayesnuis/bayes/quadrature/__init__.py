"""Marginal likelihoods by numerical integration over the nuisance parameters.

Each module builds on the previous one: `factors` splits the integrand, `nuisance_integral`
integrates it with one rule, `sectors` sums over modes, and `marginal` refines the rule.
`applicability` decides whether a model is supported. The terms are defined in `bayesnuis.bayes`.
"""

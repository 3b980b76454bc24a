"""Tests of two hypotheses, and Bayes factors.

`two_hypotheses` is the entry point for two models of the same data. It prepares them with
`preparation`, reduces each to a `hypothesis.Hypothesis`, builds a `ratio_ensemble` from the toy
sources of `proposals`, and takes its p-values from `tails` and its Bayes factor from
`evidence_ratio`. `bayes_factor` compares a prior on the POI with one value of it.
"""

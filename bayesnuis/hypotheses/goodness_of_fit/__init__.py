"""Tests of a model against the data, without an alternative hypothesis.

`goodness_of_fit` is the entry point and selects a test. Each test is a function from a
`problem.GoodnessOfFitProblem` to a `result.GoodnessOfFitRow`, in `saturated`, `sample_tests` or
`posterior_predictive`. `discrepancies` and `data_parts` compute their statistics, and `spectrum`
prepares the plot.
"""

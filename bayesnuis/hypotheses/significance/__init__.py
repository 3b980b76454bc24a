"""The significance of a signal: the p-value of one value of the POI.

`significance` is the entry point and selects a test. Each test is a function from a
`problem.SignificanceProblem` to a `PValue`, in `analytic_tests`, `toy_tests`, `supremum` or
`hybrid`. Those with toys share `statistics` and `proposals`; `search` handles parameters, such as a
mass, that exist only if there is a signal.
"""

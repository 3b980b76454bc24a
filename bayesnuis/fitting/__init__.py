"""Maximum-likelihood fits and profile likelihoods, for one data set or a batch.

`profile.Profile` is the entry point. It finds local maxima with `fit.maximize_likelihood`, which
tries the optimizers of `strategies` and `boundary_strategies` in turn on a `problem.FitProblem`.
`multimodal` searches for the global maximum where there may be several local ones.
"""

"""The likelihood of a model: its parameters, its observations and what follows from their graphs.

`likelihood.Likelihood` joins the records of `components` and evaluates ln L, its derivatives and
the Fisher information for batches of points. `families` holds the distributions of observations,
`simulation` generates pseudo-data from them, and `latent` integrates random effects out.
"""

"""Translation between PyMC models and likelihoods. No other package imports PyMC or PyTensor.

Import: `graph_import` translates PyTensor graphs to expression graphs, `variables` and `observed`
read the random variables, `reader` collects them in a `ModelSpecification`, and the subpackage
`roles` decides how each prior enters fits and toys.

Export: `graph_export` translates expression graphs to PyTensor graphs, and `model_export` builds
a PyMC model from them.
"""

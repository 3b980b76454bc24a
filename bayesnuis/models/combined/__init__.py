"""The combination of several models.

`combination` has the public function and assigns the parameter names, `builder` merges the
likelihoods, and `shared_priors` finds the priors that must be counted only once.
"""

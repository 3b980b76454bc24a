"""Batched maximizers (`newton`, `bfgs`) and one-dimensional searches.

`peak` locates the maximum of a density of unknown scale, `roots` finds the root of an expensive
function, and `profile_crossing` finds the end of a profile-likelihood interval.
"""

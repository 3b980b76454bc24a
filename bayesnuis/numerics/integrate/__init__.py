"""Quadrature, interpolation and the tabulation of densities.

`rules` has the fixed nodes, weights and interpolation matrices that the other modules use.
In one dimension, `tabulation` approximates a log-density on the transformed variable of `axis`
with Chebyshev polynomials, and yields a `density_curve` with quantiles and credible sets.
In a few dimensions, `cubature` (with `cubature_kernels`) integrates batches of unimodal functions,
and `multimodal` extends it to one multimodal variable. `panels` and `subgrid` interpolate on fixed
grids.
"""

"""Optimization, quadrature and special functions on arrays, independent of any model."""

"""Confidence and credible regions in two parameters.

`region` is the entry point, and `contours` finds the outlines. A function of the two parameters
comes from the model (`surfaces`) or from posterior draws (`draw_density`, `log_spline`), and is
tabulated on a grid that follows its ridge (`grid_ranges`, `ridge_grid`).
"""

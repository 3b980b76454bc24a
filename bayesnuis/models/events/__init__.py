"""Extended unbinned models.

`extended.unbinned` is the entry point. `parameters` collects the nuisance parameters and bounds
those of the shapes, and `grid` finds a grid that is accurate within those bounds.
"""

"""Special functions, one family to a module."""

"""Expression graphs, the representation of every model.

`expression` defines the nodes and their constructors, `operations` the element-wise operations,
`interpolation` the interpolating function and `sparse` the matrices. `shaped` adds array shapes,
and `tracing` converts NumPy code to a graph. `derivatives` and `finite_differences` differentiate a
graph, `structure` analyzes its dependencies, and `backends` evaluates it.
"""

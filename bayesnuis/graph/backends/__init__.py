"""Evaluation of graphs on batches of points, in NumPy or by the Numba interpreter.

`program.Program` is the interface. `bytecode` assembles a graph into the instructions that
`numba_interpreter` executes, and `program_cache` reuses programs across models of one structure.
"""

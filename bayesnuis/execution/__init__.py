"""Execution of independent chunks of work on local cores or a cluster, and their checkpoints.

`chunks` is the entry point. It dispatches to `local` or `remote`, which both send work to other
processes through `serialization`.

A *task* is a function of one argument, and a *chunk* is one such argument: a unit of work that
needs no other chunk's result. `checkpoint` stores finished chunks, through `files`.
"""

"""HistFactory workspaces in JSON, and their patches.

`reader` loads a file and applies its `patches`. `parser` validates the result against `schema`,
and converts it to a `BinnedModelSpec`.
"""

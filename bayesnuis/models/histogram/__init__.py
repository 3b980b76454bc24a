"""Binned models: every input is parsed into one specification, which has one model builder.

- `spec`: `BinnedModelSpec`, the plain data that parsers produce.
- `collector`: derives the parameters of a specification from HistFactory's modifiers.
- `builders`, `simplified_likelihood`: the parsers of Python arguments, `binned` and `simplified`.
  The parsers of files are in `bayesnuis.formats`.
- `model_builder`: `build_model`, from a specification to a `Model`. It uses `yields`,
  `interpolation` and `formulas` for the graph of the expected counts.
"""

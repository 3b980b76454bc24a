"""Counting datacards of CMS Combine (arXiv:2404.06614), with its default physics model.

`reader` builds a model from the `BinnedModelSpec` that `parser` assembles out of these parts:

- `tokens`: lines, numbers and ranges.
- `table`: the head of the card, down to the rate line.
- `directives`: the lines below it, with `definitions` for the parameters that they define.
- `formula`: the formulas of rateParam lines.
- `signs`: the parameters that cannot be negative.
- `summary`: the notes, and the rows that describe the card in a report.
"""

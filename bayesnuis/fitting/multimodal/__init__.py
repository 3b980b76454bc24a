"""Searches for the global maximum of a likelihood that has several local maxima (modes).

`global_search.GlobalSearch` combines four searches, each for one cause of several modes:

- `multistart`: a parameter enters the expected data non-linearly, which gives a few modes.
- `mode_search`, with `mode_counts`: a mass or a frequency gives many modes along its range.
- `branches`: a one-sided systematic gives several modes at a fixed POI.
- `singular_boundaries`: a ratio of parameters gives modes where its terms vanish.
"""

"""Readers of model files.

`loading` recognizes a file's format from its table of readers, and calls that format's reader:
`histfactory.reader`, `datacard.reader` or `counting_toml`. The modules `text`, `documents` and
`reader_utils` hold what the readers share.
"""

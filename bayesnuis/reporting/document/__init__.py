"""The report: its sections, and its HTML and notebook forms.

`report` is the entry point. It runs each of `sections` on a shared `context`, and collects their
`blocks` in a document, which `html_page` or `notebook` renders. `source_code` records each call for
the notebook. `export` writes the tables and figures as separate files.
"""

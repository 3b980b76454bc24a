"""Plots, tables, stored results and reports.

`saving` writes a result in the format that its path names, with `tables` for text, `plots` for
figures and `storage` for JSON. `document` builds the report of `bn.report`.
"""

from bayesnuis import lazy
from bayesnuis.formatting import pdg_round

_EXPORT_MODULES = {
    "methods_paragraph": "document.paragraph",
    "to_csv": "tables",
    "to_latex": "tables",
    "to_markdown": "tables",
}

__all__ = [*_EXPORT_MODULES, "pdg_round"]
__getattr__ = lazy.create_lazy_getattr(__name__, _EXPORT_MODULES)

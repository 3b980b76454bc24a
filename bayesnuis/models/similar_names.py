"""Detection of parameter names that are probably two spellings of one parameter."""

import unicodedata
from collections.abc import Iterable

from bayesnuis import validation


def describe_similar_names(names: Iterable[str]) -> tuple[str, ...]:
    """Return a note on names that differ only in letter case, Unicode form or outer punctuation.

    Parameters
    ----------
    names : iterable of str
        The parameter names. The elements ``name[i]`` of a vector count as one name.

    Returns
    -------
    tuple of str
        One note, or none if no names are similar.
    """
    spellings_by_key: dict[str, list[str]] = {}
    for stem in dict.fromkeys(name.partition("[")[0] for name in names):
        key = unicodedata.normalize("NFKC", stem).casefold().strip(" \t.,")
        spellings_by_key.setdefault(key, []).append(stem)
    groups = [
        " and ".join(map(repr, spellings))
        for spellings in spellings_by_key.values()
        if len(spellings) > 1
    ]
    if not groups:
        return ()
    return (
        "Similar names are separate, uncorrelated parameters: "
        f"{validation.format_name_list(groups, 5)}.",
    )

"""Detection of a relative uncertainty, such as 0.025, where a factor, such as 1.025, is expected.

A factor on a yield at one standard deviation is called kappa, as in CMS Combine.
"""

from collections.abc import Sequence

from bayesnuis import validation

# A relative uncertainty is rarely above 50%, and a systematic rarely halves a yield.
MAX_RELATIVE_UNCERTAINTY = 0.5
# Published variations of small samples reach 0.35 on both sides, and 0.065 beside one just below 1.
_MAX_TWO_SIDED_UNCERTAINTY = 0.3
_MAX_ONE_SIDED_UNCERTAINTY = 0.05
# A symmetric factor this large is more often a percentage than a factor.
MIN_PERCENTAGE = 5.0


def is_likely_relative_uncertainty(down: float, up: float) -> bool:
    """Return whether two factors are small enough to be relative uncertainties given by mistake.

    A small factor opposite one above 1, such as 0.01 and 2.6, is common in published files, and
    is not reported.

    Parameters
    ----------
    down, up : float
        The factors on a yield at −1 and +1 standard deviations.
    """
    smaller, larger = (down, up) if down < up else (up, down)
    if larger <= _MAX_TWO_SIDED_UNCERTAINTY:
        return True
    return smaller <= _MAX_ONE_SIDED_UNCERTAINTY and larger < 1


def describe_implausible_factors(entries: Sequence[str]) -> list[str]:
    """Return a note that asks the user to check implausible factors.

    Parameters
    ----------
    entries : sequence of str
        Each names a parameter and its factors. Repeated entries are listed once.

    Returns
    -------
    list of str
        One note, or none if ``entries`` is empty.
    """
    if not entries:
        return []
    return [
        f"Check {validation.format_name_list(dict.fromkeys(entries), 5)}: each value is applied "
        "as a factor on the yield, so a 2.5% uncertainty is written 1.025, not 0.025 or 2.5."
    ]

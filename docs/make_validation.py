"""Write validation.md, which compares published tables with the current results of bayesnuis.

Run it from any directory: python docs/make_validation.py
"""

import math
import sys
from itertools import groupby
from pathlib import Path

DOCS_DIRECTORY = Path(__file__).resolve().parent
sys.path.insert(0, str(DOCS_DIRECTORY.parent / "tests" / "support"))

import reference  # noqa: E402

import bayesnuis as bn  # noqa: E402
from bayesnuis import methods  # noqa: E402
from bayesnuis.reporting.tables import format_markdown_table  # noqa: E402
from bayesnuis.results import format_percent  # noqa: E402

INTRODUCTION = """\
# Validation

Each published table beside the numbers that bayesnuis gives. `python docs/make_validation.py`
writes this page from `tests/data/reference_cases.json`, and a test fails if it is out of date.

"Printed" is the source's number. "Recomputed" is a separate brute-force calculation stored with
the case. Of the {count} results, {agreeing} agree with the recomputed value within the case's
tolerance. A † marks the {misprints} whose printed number differs from the recomputed one by more
than its rounding: a misprint, or a coarse grid in the source. One number alone is an upper end.

The file has {others} more cases, which the test suite checks: 5σ levels, a million events,
improper posteriors, significances, Bayes factors and coverage. Tests on published ATLAS workspaces
and Combine datacards run when those files are in `../shared/likelihoods`.
"""
# The sources of the cases with these ID prefixes print one decimal; the others print two.
ONE_DECIMAL_PREFIXES = ("conrad-roe", "conrad-mandelkern", "conrad-karmen")
# Cases with these ID suffixes apply another method than the one that the source used.
VARIANT_SUFFIXES = ("-raw", "-plain")
PRIORS = {"flat": "flat", "1/s": "1/mu", "1/sqrt(s)": "1/sqrt(mu)"}


def build_method(case):
    """Return the interval method that reproduces a reference case."""
    kind = case["kind"] if case["kind"] in ("hpd", "upper") else "central"
    options = case.get("options", {})
    factories = {
        "bayes": lambda: methods.Bayes(PRIORS[case["prior"]], kind=kind),
        "cls": methods.CLs,
        "crow_gardner": lambda: methods.Neyman(kind="shortest"),
        "fc_profile": lambda: methods.FeldmanCousins(**options),
        "feldman_cousins": lambda: methods.FeldmanCousins(**options),
        "likelihood": lambda: methods.Minos(**options),
        "mandelkern_schultz": methods.MandelkernSchultz,
        "neyman": lambda: methods.Neyman(kind=kind),
        "rms": methods.EstimateRms,
        "roe_woodroffe": methods.RoeWoodroofe,
        "rolke": methods.Rolke,
    }
    if (case["method"], case["model"]["kind"]) == ("neyman", "gaussian"):
        return methods.PowerConstrained(min_power=0.5)
    return factories[case["method"]]()


def list_endpoints(value):
    """Return the endpoints of an interval, or a single limit, as a list."""
    return value if isinstance(value, list) else [value]


def format_values(values, decimals):
    """Format ``values`` with a fixed number of decimals and no negative zero."""
    return ", ".join(f"{round(value, decimals) + 0.0:.{decimals}f}" for value in values)


def build_row(case):
    """Return the cells of a case, whether bayesnuis agrees, and whether it has a misprint."""
    interval = bn.interval(
        reference.build_reference_model(case), build_method(case), level=case["level"], seed=1
    )
    actual = list(interval) if case["quantity"] == "interval" else [interval.upper]
    printed, expected = list_endpoints(case["printed"]), list_endpoints(case["value"])
    decimals = 1 if case["id"].startswith(ONE_DECIMAL_PREFIXES) else 2
    agrees = all(abs(a - b) <= case["tolerance"] for a, b in zip(actual, expected, strict=True))
    is_misprint = math.dist(printed, [round(end, decimals) for end in expected]) > 1e-9
    data = ", ".join(f"{key} = {x:.3g}" for key, x in case["model"].items() if key != "kind")
    cells = [
        f"{interval.method}, {interval.kind}",
        data,
        format_percent(round(case["level"], 4)),
        format_values(printed, decimals) + " †" * is_misprint,
        format_values(expected, 3),
        format_values(actual, 3) + ("" if agrees else " (differs)"),
    ]
    return cells, agrees, is_misprint


def build_page():
    """Return the Markdown text of validation.md."""
    cases = [
        c for c in reference.CASES if "printed" in c and c["quantity"] in ("interval", "upper")
    ]
    cases = [case for case in cases if not case["id"].endswith(VARIANT_SUFFIXES)]
    headings = ["method", "data", "level", "printed", "recomputed", "bayesnuis"]
    sections, agreement_count, misprint_count = [], 0, 0
    for source, group in groupby(cases, key=lambda case: case["source"]):
        rows, agreement_flags, misprint_flags = zip(*map(build_row, group), strict=True)
        agreement_count, misprint_count = (
            agreement_count + sum(agreement_flags),
            misprint_count + sum(misprint_flags),
        )
        sections.append(f"## {source}\n\n{format_markdown_table([headings, *rows])}\n")
    other_count = len(reference.CASES) - len(cases)
    counts = {
        "count": len(cases),
        "agreeing": agreement_count,
        "misprints": misprint_count,
        "others": other_count,
    }
    return "\n".join([INTRODUCTION.format(**counts), *sections])


if __name__ == "__main__":
    (DOCS_DIRECTORY / "validation.md").write_text(build_page(), encoding="utf-8")

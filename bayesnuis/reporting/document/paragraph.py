"""The methods paragraph of a paper, with its references, for a list of results.

Each type of result has a function that describes it as a list of fragments: text and citations.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import bayesnuis
from bayesnuis.errors import ModelError
from bayesnuis.priors.prior import format_prior_label
from bayesnuis.reporting.tables import escape_latex
from bayesnuis.results import Interval, Result, format_percent
from bayesnuis.status import Status

REFERENCES = {
    "barndorff": "O. E. Barndorff-Nielsen, Biometrika 73 (1986) 307",
    "baker": "S. Baker and R. D. Cousins, Nucl. Instrum. Meth. 221 (1984) 437",
    "cousins": "R. D. Cousins, Am. J. Phys. 63 (1995) 398",
    "cowan": "G. Cowan, K. Cranmer, E. Gross and O. Vitells, Eur. Phys. J. C 71 (2011) 1554",
    "demortier": "L. Demortier, S. Jain and H. B. Prosper, Phys. Rev. D 82 (2010) 034002",
    "feldman": "G. J. Feldman and R. D. Cousins, Phys. Rev. D 57 (1998) 3873",
    "highland": "R. D. Cousins and V. L. Highland, Nucl. Instrum. Meth. A 320 (1992) 331",
    "hoffman": "M. D. Hoffman and A. Gelman, J. Mach. Learn. Res. 15 (2014) 1593",
    "james": "F. James and M. Roos, Comput. Phys. Commun. 10 (1975) 343",
    "jeffreys": "H. Jeffreys, Proc. R. Soc. Lond. A 186 (1946) 453",
    "junk": "T. Junk, Nucl. Instrum. Meth. A 434 (1999) 435",
    "neyman": "J. Neyman, Phil. Trans. R. Soc. Lond. A 236 (1937) 333",
    "read": "A. L. Read, J. Phys. G 28 (2002) 2693",
    "rolke": "W. A. Rolke, A. M. López and J. Conrad, Nucl. Instrum. Meth. A 551 (2005) 493",
    "vehtari": "A. Vehtari et al., Bayesian Analysis 16 (2021) 667",
}
# A method or a prior whose name contains a keyword cites its references.
_REFERENCE_KEYS_BY_KEYWORD = {
    "minos": ("james",),
    "r*": ("barndorff",),
    "feldman": ("feldman",),
    "neyman": ("neyman",),
    "cls": ("junk", "read"),
    "asymptotic": ("cowan",),
    "highland": ("highland",),
    "rolke": ("rolke",),
    "jeffreys": ("jeffreys",),
    "reference": ("demortier",),
}
_ENGINE_DESCRIPTIONS = {
    "analytic": "in closed form",
    "quadrature": "by numerical integration",
    "nuts": "by sampling with NUTS",
}
_KIND_NAMES = {"hpd": "highest-density interval", "upper": "upper limit", "lower": "lower limit"}
_COVERAGE_CLAIMS = {
    "covers": "A shortfall of a tenth of 1 − level was excluded for ",
    "under-covers": "Under-coverage was found for ",
    "undecided": "The study did not decide the coverage of ",
}

# Text, or a citation: a tuple of keys of `REFERENCES`, which may be empty.
Fragment = str | tuple[str, ...]


def describe_kind(kind: str) -> str:
    """Return the name of a kind of interval, such as "upper limit" for ``"upper"``."""
    return _KIND_NAMES.get(kind, f"{kind} interval")


def describe_prior(label: str) -> str:
    """Return the noun phrase for the prior with this ``label``."""
    return "the model's own prior" if label == format_prior_label(None) else f"the prior “{label}”"


@dataclass(frozen=True)
class Paragraph:
    """Text with citations. It prints with numbered references, and `latex` gives it as LaTeX."""

    fragments: tuple[Fragment, ...]

    @property
    def reference_keys(self) -> list[str]:
        """The keys of the cited references, in the order of their first citations."""
        citations = (fragment for fragment in self.fragments if isinstance(fragment, tuple))
        return list(dict.fromkeys(key for citation in citations for key in citation))

    @property
    def text(self) -> str:
        """The paragraph, with citations as numbers in brackets."""
        numbers = {key: str(number) for number, key in enumerate(self.reference_keys, start=1)}
        text = ""
        for fragment in self.fragments:
            if isinstance(fragment, str):
                text += fragment
            elif fragment:
                text += f" [{', '.join(numbers[key] for key in fragment)}]"
        return text

    @property
    def references(self) -> list[str]:
        """The numbered references of `text`."""
        numbered_keys = enumerate(self.reference_keys, start=1)
        return [f"[{number}] {REFERENCES[key]}." for number, key in numbered_keys]

    def latex(self) -> str:
        r"""Return the paragraph with ``\cite`` commands, and a ``thebibliography`` environment."""
        text = ""
        for fragment in self.fragments:
            if isinstance(fragment, str):
                text += escape_latex(fragment)
            elif fragment:
                text += rf"~\cite{{{','.join(fragment)}}}"
        lines = [text]
        if keys := self.reference_keys:
            lines += ["", r"\begin{thebibliography}{99}"]
            lines += [rf"\bibitem{{{key}}} {escape_latex(REFERENCES[key])}." for key in keys]
            lines += [r"\end{thebibliography}"]
        return "\n".join(lines) + "\n"

    def __repr__(self) -> str:
        return "\n".join([self.text, "", *self.references])


def _find_citation(name: str) -> tuple[str, ...]:
    """Return the keys of the references for the method or prior ``name``."""
    return tuple(
        key
        for keyword, keys in _REFERENCE_KEYS_BY_KEYWORD.items()
        if keyword in name.lower()
        for key in keys
    )


def _join_names(names: Iterable[str], *, with_citations: bool = True) -> list[Fragment]:
    """Return the distinct ``names`` as "a, b and c", each followed by its citation."""
    distinct_names = list(dict.fromkeys(names))
    fragments: list[Fragment] = []
    for index, name in enumerate(distinct_names):
        if index > 0:
            fragments.append(" and " if index == len(distinct_names) - 1 else ", ")
        fragments.append(name)
        if with_citations:
            fragments.append(_find_citation(name))
    return fragments


def _describe_interval(interval: Interval) -> list[Fragment]:
    """Describe the method of an interval and, if it is Bayesian, its prior."""
    subject = (
        f"The {format_percent(interval.level)} {describe_kind(interval.kind)} on {interval.poi} "
    )
    if not interval.method.startswith("Bayes"):
        return [subject, "was set with the method ", *_join_names([interval.method]), ". "]
    # The name of the method has the form "Bayes(<prior label>)".
    prior_label = interval.method.partition("(")[2].removesuffix(")")
    return [
        subject,
        "was derived from the Bayesian posterior",
        ("cousins",),
        f" with {describe_prior(prior_label)}",
        _find_citation(prior_label),
        ". ",
    ]


def _describe_posterior(curve: Any) -> list[Fragment]:
    """Describe the engine that computed a `PosteriorCurve`."""
    opening = (
        f"The marginal posterior of {curve.poi} was found {_ENGINE_DESCRIPTIONS[curve.engine]}"
    )
    if curve.engine != "nuts":
        return [opening, ". "]
    return [
        opening,
        ("hoffman",),
        f" ({curve.diagnostics['draws']:,} draws), averaging its conditional density over the "
        "draws of the nuisance parameters; convergence was checked with the rank-normalised R-hat",
        ("vehtari",),
        ". ",
    ]


def _describe_sensitivity(sensitivity: Any) -> list[Fragment]:
    """List the priors of a sensitivity study that gave a result."""
    rows = sensitivity.build_table_rows()
    priors = _join_names(row["prior"] for row in rows if row["status"] == Status.OK)
    if not priors:
        return []
    fragments: list[Fragment] = ["It was repeated with the priors ", *priors]
    if any(row["nuisance_prior"] != "default" for row in rows):
        fragments.append(", and with other priors on the nuisance parameters")
    return [*fragments, ". "]


def _describe_comparison(comparison: Any) -> list[Fragment]:
    """List the non-Bayesian methods of a comparison that gave a result."""
    names = [row.method for row in comparison.rows if row.status == Status.OK]
    methods = _join_names(name for name in names if not name.startswith("Bayes"))
    return ["The result was compared with those of ", *methods, ". "] if methods else []


def _describe_expected(expected: Any) -> list[Fragment]:
    return ["Limits expected with no signal are for ", *_join_names([expected.method]), ". "]


def _describe_coverage(coverage: Any) -> list[Fragment]:
    """Describe a coverage study, and list the methods that received each verdict."""
    technique = "exact sums"
    if not coverage.exact:
        technique = f"{coverage.format_toy_counts()} pseudo-experiments"
    truth_count = len({row.truth for row in coverage.rows})
    fragments: list[Fragment] = [
        "The frequentist coverage of ",
        *_join_names(row.method for row in coverage.rows),
        f" was found by {technique} at each of {truth_count} true values; "
        f"the ensemble is {coverage.ensemble}. ",
    ]
    for status, claim in _COVERAGE_CLAIMS.items():
        rows = [finding.worst for finding in coverage.findings if finding.status == status]
        names = [
            f"{row.method} ({describe_kind(row.kind)}, {format_percent(row.level)})" for row in rows
        ]
        if names:
            fragments += [claim, *_join_names(names, with_citations=False), ". "]
    return fragments


def _describe_goodness_of_fit(result: Any) -> list[Fragment]:
    citation = ("baker",) if "saturated" in result.test else ()
    return [f"The goodness of fit was checked with the {result.test} test", citation, ". "]


# Keyed by class name, so that describing one result does not import the modules of all.
_DESCRIBERS: dict[str, Callable[[Any], list[Fragment]]] = {
    "Interval": _describe_interval,
    "PosteriorCurve": _describe_posterior,
    "Sensitivity": _describe_sensitivity,
    "Comparison": _describe_comparison,
    "Expected": _describe_expected,
    "Coverage": _describe_coverage,
    "GoodnessOfFit": _describe_goodness_of_fit,
}


def methods_paragraph(*results: Any) -> Paragraph:
    """Describe how results were computed, as the methods paragraph of a paper.

    Parameters
    ----------
    *results : Result or Posterior
        Intervals, posteriors, and the results of `bn.sensitivity`, `bn.compare`, `bn.expected`,
        `bn.coverage` and `bn.goodness_of_fit`. Other results add no sentence.

    Returns
    -------
    Paragraph
        It prints as text with numbered references, and ``.latex()`` returns it as LaTeX.
    """
    fragments: list[Fragment] = []
    for argument in results:
        # Only a posterior has `to_netcdf`. Its summary is a `Result`.
        result = argument.summary() if hasattr(argument, "to_netcdf") else argument
        if not isinstance(result, Result):
            raise ModelError(f"methods_paragraph takes results, got a {type(argument).__name__}")
        if describe := _DESCRIBERS.get(type(result).__name__):
            fragments += describe(result)
    return Paragraph((*fragments, f"All calculations used bayesnuis {bayesnuis.__version__}."))

"""The sections of a report, and their registry `SECTIONS`.

Each section is a generator of blocks, so the blocks that precede a failure are kept.

Each generator takes the `ReportContext`. It builds a call to the public interface with
`ReportContext.build_call`, which is evaluated for the result and printed for the notebook. A
generator raises `NotApplicable` if its section does not apply to the model.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from bayesnuis.diagnostics.sensitivity.study import list_default_priors
from bayesnuis.errors import NotApplicable
from bayesnuis.priors.prior import format_prior_label
from bayesnuis.reporting.document.blocks import Block, TableBlock, TextBlock
from bayesnuis.reporting.document.context import (
    ReportContext,
    build_figure_block,
    build_method_call,
)
from bayesnuis.reporting.document.model_section import generate_model_blocks
from bayesnuis.reporting.document.paragraph import methods_paragraph
from bayesnuis.reporting.document.source_code import Variable
from bayesnuis.reporting.document.truth_grid import choose_true_values

_FULL_OPTION = "full=True (--full on the command line)"
# The level of the expected limit in a report on a two-sided interval.
_DEFAULT_LIMIT_LEVEL = 0.95

# The size of a coverage study: seconds of work for a counting model, a minute for a workspace.
# The first toys decide the true values that clearly cover or under-cover. The budget, which is
# predicted time for each method, adds toys at the others.
_MAX_EXACT_COUNTS = 2  # with so few counts, coverage is an exact sum
_MAX_SMALL_NUISANCE_COUNT = 2
_MAX_SMALL_DATA_SIZE = 20
_FULL_BUDGET_SECONDS = 60.0


class _CoverageEffort(NamedTuple):
    """The size of a coverage study: true values, initial toys at each, and time for more toys."""

    max_truth_count: int
    toy_count: int
    budget_seconds: float


_SMALL_MODEL_EFFORT = _CoverageEffort(12, 512, 0.6)
_FITS_ONLY_EFFORT = _CoverageEffort(6, 256, 4.0)
_LARGE_MODEL_EFFORT = _CoverageEffort(7, 128, 2.0)
# On a large model, every second true value is dropped if there are more.
_MAX_LARGE_MODEL_TRUTH_COUNT = 4

_SAMPLER_DIAGNOSTIC_LABELS = {
    "chains": "chains",
    "draws": "draws",
    "r_hat": "largest R-hat (should be below 1.01)",
    "ess": "smallest effective sample size",
    "ess_poi": "effective sample size of the parameter of interest",
    "divergences": "divergences",
    "target_accept": "target acceptance rate",
    "weight_efficiency": "efficiency of the weights for this prior",
}


def _generate_posterior_blocks(context: ReportContext) -> Iterator[Block]:
    """Yield the credible interval, the summary of the posterior, and its plot."""
    method = context.build_bayes_method(context.kind)
    interval_call = context.build_call("interval", method, level=context.level, seed=context.seed)
    yield context.compute_result("interval", interval_call)

    prior_arguments = [] if context.prior is None else [context.prior_argument]
    posterior_call = context.build_call("posterior", *prior_arguments, seed=context.seed)
    block = context.compute_result("posterior", posterior_call)
    yield block
    caption = f"The posterior density of {context.model.poi}, and the credible interval."
    yield build_figure_block(Variable(block.name, block.value), caption, **context.interval_options)


def _generate_sensitivity_blocks(context: ReportContext) -> Iterator[Block]:
    """Yield the interval under several priors, and the plots that compare them."""
    default_priors = list_default_priors(context.model)
    options: dict[str, Any] = {}
    if context.prior is not None and format_prior_label(context.prior) != format_prior_label(
        default_priors[0]
    ):
        # The first prior is the baseline of the shifts, under which base priors are varied.
        other_priors = [
            p for p in default_priors if format_prior_label(p) != format_prior_label(context.prior)
        ]
        options = {"priors": [context.prior_argument, *other_priors], "nuisance_priors": True}
    options |= context.interval_options
    call = context.build_call("sensitivity", **options, seed=context.seed)
    caption = "The interval under each choice of prior."
    yield from context.generate_result_blocks("sensitivity", call, caption)

    sensitivity = Variable("sensitivity", context.results["sensitivity"])
    if sensitivity.value.posteriors:
        caption = "The posterior under each prior."
        yield build_figure_block(sensitivity, caption, "posteriors", view="posteriors")
        caption = "The priors, each at an arbitrary scale."
        yield build_figure_block(sensitivity, caption, "priors", view="priors")
    # `parted` is true if the marginal and the profile likelihood give different quantiles.
    if sensitivity.value.volume and sensitivity.value.volume.parted:
        caption = "The likelihood with the nuisance parameters integrated out, and profiled."
        yield build_figure_block(sensitivity, caption, "volume", view="volume")


def _generate_likelihood_blocks(context: ReportContext) -> Iterator[Block]:
    """Yield the profile likelihood, with its MINOS interval."""
    call = context.build_call("profile_likelihood", **context.interval_options)
    caption = "The profile likelihood ratio, and the MINOS interval in which it is below the cut."
    yield from context.generate_result_blocks("profile", call, caption)


def _generate_comparison_blocks(context: ReportContext) -> Iterator[Block]:
    """Yield the intervals of the user's methods, or by default of all that apply."""
    arguments = []
    if context.user_methods:
        arguments.append(context.prepend_bayes_method(context.method_arguments))
    call = context.build_call("compare", *arguments, **context.interval_options, seed=context.seed)
    caption = "The same data by each method that applies."
    yield from context.generate_result_blocks("comparison", call, caption)


def _generate_expected_blocks(context: ReportContext) -> Iterator[Block]:
    """Yield the expected upper limit: Bayesian, or asymptotic CLs for a large model."""
    if context.kind == "lower":
        raise NotApplicable("expected limits are upper limits, and this report is on a lower one")
    method = context.build_bayes_method("upper")
    if context.skips_toy_posteriors:
        method = build_method_call("CLs", calculator="asymptotic")
        context.omissions.append(
            "The expected limit is that of asymptotic CLs, since the Bayesian one needs many more "
            f"posteriors; {_FULL_OPTION} gives the Bayesian one."
        )
    level = context.level if context.kind == "upper" else _DEFAULT_LIMIT_LEVEL
    call = context.build_call("expected", method, level=level, seed=context.seed)
    caption = "The observed upper limit, and the bands of those expected if there is no signal."
    yield from context.generate_result_blocks("expected", call, caption)


def _choose_coverage_options(context: ReportContext) -> dict[str, Any]:
    """Return the true values and the number of toys, as keyword arguments of `bn.coverage`."""
    model = context.model
    if len(model.data) <= _MAX_EXACT_COUNTS and model.likelihood.poisson_mask.all():
        options: dict[str, Any] = {"truth": choose_true_values(model)}
        return options | {"toys": context.toys} if context.toys else options

    is_small = (
        len(model.nuisances) <= _MAX_SMALL_NUISANCE_COUNT
        and len(model.data) <= _MAX_SMALL_DATA_SIZE
        and not context.uses_nuts
    )
    if is_small:
        effort = _SMALL_MODEL_EFFORT
    elif context.skips_toy_posteriors:
        effort = _FITS_ONLY_EFFORT
    else:
        effort = _LARGE_MODEL_EFFORT
    true_values = choose_true_values(model, effort.max_truth_count)
    if effort is _LARGE_MODEL_EFFORT:
        true_values = [value for value in true_values if value not in model.bounds]
        if len(true_values) > _MAX_LARGE_MODEL_TRUTH_COUNT:
            true_values = true_values[::2]

    if context.toys:
        return {"truth": true_values, "toys": context.toys, "intervals": 0}
    return {
        "truth": true_values,
        "toys": effort.toy_count,
        "budget_seconds": _FULL_BUDGET_SECONDS if context.full else effort.budget_seconds,
        "intervals": 0,
    }


def _generate_coverage_blocks(context: ReportContext) -> Iterator[Block]:
    """Yield the coverage of the Bayesian interval, and of the user's methods or MINOS."""
    minos = build_method_call("Minos", kind="central" if context.kind == "hpd" else context.kind)
    methods = context.method_arguments or [minos]
    if not context.skips_toy_posteriors:
        methods = context.prepend_bayes_method(methods)
    elif context.prepend_bayes_method(methods) != methods:  # none of them is Bayesian
        context.omissions.append(
            "The Bayesian interval's coverage is left out, since it needs a posterior "
            f"for each toy; {_FULL_OPTION} adds it."
        )
    options = {"level": context.level, **_choose_coverage_options(context), "seed": context.seed}
    call = context.build_call("coverage", methods, **options)
    poi = context.model.poi
    caption = f"How often the interval contains the true {poi} in repeated experiments."
    yield from context.generate_result_blocks("coverage", call, caption)


def _generate_systematics_blocks(context: ReportContext) -> Iterator[Block]:
    """Yield the ranking of the nuisance parameters, and the uncertainty by source."""
    if not context.model.nuisances:
        raise NotApplicable("the model has no nuisance parameters")
    options: dict[str, Any] = {}
    if "interval" not in context.results:
        options["posterior"] = False
    elif context.prior is not None:
        options["prior"] = context.prior_argument
    call = context.build_call("systematics", **options, seed=context.seed)
    caption = "The pull of each nuisance parameter, and its impact on the best fit."
    yield from context.generate_result_blocks("systematics", call, caption)

    systematics: Any = context.results["systematics"]
    if len(systematics.rows) > systematics.max_printed_row_count:
        full_table = systematics.format_table(truncate=False)
        yield TableBlock("The full table of impacts", full_table.cells)
    breakdown = Variable("systematics.breakdown", systematics.breakdown)
    yield context.compute_result("breakdown", breakdown)
    yield build_figure_block(breakdown, "The uncertainty by source.", "breakdown")


def _generate_goodness_of_fit_blocks(context: ReportContext) -> Iterator[Block]:
    """Yield the goodness-of-fit test of the best fit."""
    call = context.build_call("goodness_of_fit", seed=context.seed)
    caption = "The data against the fitted model."
    yield from context.generate_result_blocks("goodness_of_fit", call, caption)


def _generate_sampler_blocks(context: ReportContext) -> Iterator[Block]:
    """Yield the diagnostics of NUTS, if it computed the posterior."""
    if context.posterior is None:
        raise NotApplicable("there is no posterior")
    if not context.uses_nuts:
        engine = "in closed form" if context.posterior.engine == "analytic" else "by quadrature"
        raise NotApplicable(f"the posterior was found {engine}, with no sampler")
    cells = [["diagnostic", "value"]]
    for key, label in _SAMPLER_DIAGNOSTIC_LABELS.items():
        value = context.posterior.diagnostics.get(key, math.nan)
        if math.isfinite(value):
            cells.append([label, f"{value:.0f}" if value > 10 else f"{value:.4g}"])
    yield TableBlock("NUTS", cells)


def _generate_methods_blocks(context: ReportContext) -> Iterator[Block]:
    """Yield the methods paragraph for the results so far, and its references."""
    paragraph = methods_paragraph(*context.results.values())
    yield TextBlock(paragraph.text)
    for reference in paragraph.references:
        yield TextBlock(reference, "reference")


class SectionSpec(NamedTuple):
    """The definition of a section.

    Attributes
    ----------
    heading : str
    generate_blocks : callable
        Computes the section's results, and yields its blocks.
    result_names, figure_names : tuple of str
        The names that its results and figures can have. An export checks for conflicting files
        before any section runs.
    """

    heading: str
    generate_blocks: Callable[[ReportContext], Iterator[Block]]
    result_names: tuple[str, ...] = ()
    figure_names: tuple[str, ...] = ()


SECTIONS = {
    "model": SectionSpec("Model and inputs", generate_model_blocks),
    "posterior": SectionSpec(
        "Posterior", _generate_posterior_blocks, ("posterior",), ("posterior",)
    ),
    "sensitivity": SectionSpec(
        "Sensitivity to the priors",
        _generate_sensitivity_blocks,
        ("sensitivity",),
        ("sensitivity", "posteriors", "priors", "volume"),
    ),
    "likelihood": SectionSpec(
        "Profile likelihood", _generate_likelihood_blocks, ("profile",), ("profile",)
    ),
    "comparison": SectionSpec(
        "Methods compared", _generate_comparison_blocks, ("comparison",), ("comparison",)
    ),
    "expected": SectionSpec(
        "Expected limit", _generate_expected_blocks, ("expected",), ("expected",)
    ),
    "coverage": SectionSpec("Coverage", _generate_coverage_blocks, ("coverage",), ("coverage",)),
    "systematics": SectionSpec(
        "Systematic uncertainties",
        _generate_systematics_blocks,
        ("systematics", "breakdown"),
        ("systematics", "breakdown"),
    ),
    "goodness-of-fit": SectionSpec(
        "Goodness of fit",
        _generate_goodness_of_fit_blocks,
        ("goodness_of_fit",),
        ("goodness_of_fit",),
    ),
    "sampler": SectionSpec("Sampler diagnostics", _generate_sampler_blocks),
    "methods": SectionSpec("Methods paragraph", _generate_methods_blocks),
}

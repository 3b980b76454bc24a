"""The subcommands that give intervals and limits.

Each public function is one subcommand, and its docstring is its ``--help`` text. A parameter is one
option, or a dataclass of options such as `OutputOptions` (see `options.flatten_option_groups`).
"""

from dataclasses import replace
from typing import Annotated

import bayesnuis as bn
from bayesnuis.cli import parsers
from bayesnuis.cli.method_options import (
    Method,
    Methods,
    Scheduler,
    Workers,
    build_method,
    build_methods,
    open_executor,
)
from bayesnuis.cli.model_options import ModelOptions
from bayesnuis.cli.options import (
    DEFAULT_LIMIT_LEVEL,
    IntervalOptions,
    OutputOptions,
    Prior,
    Priors,
    Seed,
    Texts,
    Toys,
    declare_option,
)
from bayesnuis.errors import ModelError

Tolerance = Annotated[
    float | None, declare_option("The relative numerical error to reach.", "NUMBER")
]
LimitKind = Annotated[str, declare_option("The kind of interval. Default: upper.", "KIND")]
LimitLevel = Annotated[float, declare_option("A probability. Default: 0.95.", "P")]
_VARIATIONS = ("nuisance-priors", "shapes", "exponents", "cutoffs", "power-scaling")


def interval(
    *,
    model_options: ModelOptions,
    interval_options: IntervalOptions,
    method: Method = None,
    prior: Prior = None,
    rtol: Tolerance = None,
    seed: Seed = None,
    output_options: OutputOptions,
) -> None:
    """One interval or limit, Bayesian unless --method says otherwise."""
    model = model_options.build_model()
    interval_method = build_method(method, interval_options.kind, prior)
    if rtol is not None:
        if not hasattr(interval_method, "rtol"):
            raise ModelError(f"--rtol does not apply to {interval_method.name}")
        interval_method = replace(interval_method, rtol=rtol)
    level = interval_options.build_arguments([interval_method])["level"]
    output_options.write_result(bn.interval(model, interval_method, level=level, seed=seed))


def compare(
    *,
    model_options: ModelOptions,
    interval_options: IntervalOptions,
    method: Methods = None,
    prior: Priors = None,
    seed: Seed = None,
    output_options: OutputOptions,
) -> None:
    """The interval by every method that applies, side by side."""
    names = parsers.parse_names(method)
    if prior and not names:
        names = ["bayes", "minos"]
    methods = build_methods(names, interval_options.kind, prior)
    model = model_options.build_model()
    arguments = interval_options.build_arguments(methods)
    output_options.write_result(bn.compare(model, methods or None, **arguments, seed=seed))


def sensitivity(
    *,
    model_options: ModelOptions,
    interval_options: IntervalOptions,
    prior: Priors = None,
    vary: Annotated[Texts, declare_option(f"Also vary: {', '.join(_VARIATIONS)}.", "NAMES")] = None,
    rtol: Tolerance = None,
    seed: Seed = None,
    output_options: OutputOptions,
) -> None:
    """The credible interval under each prior."""
    from bayesnuis.validation import validate_choice

    priors = [parsers.parse_prior(name) for name in parsers.parse_names(prior)] or None
    arguments = interval_options.build_arguments()
    # Each variation is a flag of `bn.sensitivity`, such as nuisance_priors=True.
    for name in parsers.parse_names(vary):
        arguments[validate_choice(name, _VARIATIONS, "--vary").replace("-", "_")] = True
    model = model_options.build_model()
    output_options.write_result(bn.sensitivity(model, priors, **arguments, rtol=rtol, seed=seed))


def expected(
    *,
    model_options: ModelOptions,
    method: Method = None,
    prior: Prior = None,
    level: LimitLevel = DEFAULT_LIMIT_LEVEL,
    kind: LimitKind = "upper",
    nuisance: Annotated[
        str,
        declare_option(
            "True nuisance values: fit (the default), or measured, which is blind.", "NAME"
        ),
    ] = "fit",
    control_regions: Annotated[
        Texts, declare_option("Channels with some signal that a blind result may read.", "NAMES")
    ] = None,
    toys: Toys = None,
    seed: Seed = None,
    output_options: OutputOptions,
) -> None:
    """The median upper limit with no signal, and its bands."""
    result = bn.expected(
        model_options.build_model(),
        build_method(method, kind, prior),
        level=level,
        nuisance=nuisance,
        control_regions=parsers.parse_names(control_regions),
        toys=toys,
        seed=seed,
    )
    output_options.write_result(result)


def scan(
    *,
    model_options: ModelOptions,
    method: Method = None,
    prior: Prior = None,
    level: LimitLevel = DEFAULT_LIMIT_LEVEL,
    kind: LimitKind = "upper",
    seed: Seed = None,
    scheduler: Scheduler = None,
    workers: Workers = None,
    output_options: OutputOptions,
) -> None:
    """The limit for every patch of a patchset, in one table."""
    from bayesnuis.diagnostics.scans.patch_scan import scan_patches

    if model_options.file is None or model_options.patch is None:
        raise ModelError("scan needs a background-only workspace and --patch PATCHSET")
    model_options.reject_options(
        "scan", "patch_name", "fix", "n", "background", "efficiency", "signal", "x", "unit"
    )
    with open_executor(scheduler, workers) as executor:
        table = scan_patches(
            model_options.file,
            model_options.patch,
            build_method(method, kind, prior),
            level=level,
            measurement=model_options.measurement,
            poi=model_options.poi,
            verify_digest=not model_options.no_verify_digest,
            bounds=None
            if model_options.bounds is None
            else parsers.parse_bounds(model_options.bounds),
            seed=seed,
            executor=executor,
        )
    output_options.write_result(table)

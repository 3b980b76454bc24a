"""The subcommands that study a model's coverage and its systematic uncertainties.

Each public function is one subcommand, and its docstring is its ``--help`` text. A parameter is one
option, or a dataclass of options such as `OutputOptions` (see `options.flatten_option_groups`).
"""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import bayesnuis as bn
from bayesnuis.cli import parsers
from bayesnuis.cli.method_options import Methods, Scheduler, Workers, build_methods, open_executor
from bayesnuis.cli.model_options import ModelOptions
from bayesnuis.cli.options import (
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

if TYPE_CHECKING:
    from bayesnuis.models.model import Model


def coverage(
    *,
    model_options: ModelOptions,
    interval_options: IntervalOptions,
    method: Methods = None,
    prior: Priors = None,
    truth: Annotated[
        Texts, declare_option("True values: 1,2,5 or 0:10:0.5. Default: around the result.", "GRID")
    ] = None,
    nuisance: Annotated[
        Texts, declare_option("True nuisance values; may repeat.", "NAME=GRID")
    ] = None,
    hold: Annotated[Texts, declare_option("Auxiliary observations not to redraw.", "NAMES")] = None,
    ensemble: Annotated[
        str, declare_option("frequentist (the default), prior or conditional.", "NAME")
    ] = "frequentist",
    toys: Toys = None,
    seed: Seed = None,
    checkpoint: Annotated[
        Path | None, declare_option("Save to, and resume from, here.", "PATH")
    ] = None,
    scheduler: Scheduler = None,
    workers: Workers = None,
    output_options: OutputOptions,
) -> None:
    """How often intervals contain the true value: Bayesian and MINOS by default."""
    from bayesnuis.reporting.document.truth_grid import choose_true_values

    nuisance_grids = parsers.parse_assignments(nuisance, "--nuisance", parsers.parse_grid)
    # With --truth, a counting model may omit its observed count.
    if truth and (model_options.file, model_options.n, model_options.x) == (None, None, None):
        model = _build_model_without_count(
            model_options, ensemble, parsers.parse_names(hold), nuisance_grids
        )
    else:
        model = model_options.build_model()
    methods = build_methods(
        parsers.parse_names(method) or ["bayes", "minos"], interval_options.kind, prior
    )
    true_values = (
        parsers.parse_grid(",".join(truth), "--truth") if truth else choose_true_values(model)
    )
    with open_executor(scheduler, workers) as executor:
        study = bn.coverage(
            model,
            methods,
            truth=true_values,
            level=interval_options.build_arguments(methods)["level"],
            nuisance=nuisance_grids,
            hold=parsers.parse_names(hold),
            ensemble=ensemble,
            toys=toys,
            seed=seed,
            checkpoint=checkpoint,
            executor=executor,
        )
    output_options.write_result(study)


def _build_model_without_count(
    model_options: ModelOptions, ensemble: str, hold: list[str], scanned_names: Iterable[str]
) -> Model:
    """Build a counting model with counts of 0, if the study does not depend on the counts.

    Toys replace the counts, so a study at given true values usually needs no ``--n``.
    """
    # The option with the most comma-separated values gives the number of channels.
    texts = (model_options.background, model_options.efficiency, model_options.signal)
    channel_count = 1 + max((text or "").count(",") for text in texts)
    model = replace(model_options, n=",".join(["0"] * channel_count)).build_model()
    ensemble = ensemble.strip().lower()
    if ensemble == "conditional" or any(name.partition("[")[0] == "n" for name in hold):
        raise ModelError("this ensemble keeps part of the observed count, so it needs --n")
    # A nuisance parameter that is neither measured nor scanned would take its true value from a fit
    # to the counts, unless the ensemble draws it from its prior.
    likelihood = model.likelihood
    scanned_indices = [
        index for name in scanned_names for index in likelihood.find_parameter_indices(name)
    ]
    unscanned_names = set(model.nuisances) - {model.parameters[i] for i in scanned_indices}
    for parameter in likelihood.parameters:
        name = parameter.name
        if parameter.measured is None and name in unscanned_names and ensemble != "prior":
            raise ModelError(
                f"{name} is not measured; give its true value with --nuisance {name}=VALUE, "
                "or --n to fit it"
            )
    return model


def systematics(
    *,
    model_options: ModelOptions,
    prior: Prior = None,
    class1: Annotated[
        str, declare_option("Count class 1 as systematic (the default) or statistical.", "NAME")
    ] = "systematic",
    fits_only: Annotated[
        bool, declare_option("Leave out the impacts on the posterior.", None, "--fits-only")
    ] = False,
    seed: Seed = None,
    output_options: OutputOptions,
) -> None:
    """Pulls, impacts, and the uncertainty by source."""
    model = model_options.build_model()
    parsed_prior = parsers.parse_prior(prior)
    output_options.write_result(
        bn.systematics(model, class1=class1, posterior=not fits_only, prior=parsed_prior, seed=seed)
    )

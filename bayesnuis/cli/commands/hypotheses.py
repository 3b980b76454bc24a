"""The subcommands that test hypotheses.

Each public function is one subcommand, and its docstring is its ``--help`` text. A parameter is one
option, or a dataclass of options such as `OutputOptions` (see `options.flatten_option_groups`).
"""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import bayesnuis as bn
from bayesnuis.cli import parsers
from bayesnuis.cli.model_options import ModelOptions
from bayesnuis.cli.options import OutputOptions, Prior, Seed, Texts, Toys, declare_option
from bayesnuis.errors import ModelError

if TYPE_CHECKING:
    from bayesnuis.models.model import Model

Null = Annotated[
    float, declare_option("The value of the POI under the null. Default: 0.", "NUMBER")
]


def significance(
    *,
    model_options: ModelOptions,
    test: Annotated[
        str,
        declare_option("all (the default), auto, poisson, binomial, likelihood, toys, ...", "NAME"),
    ] = "all",
    null: Null = 0.0,
    toys: Toys = None,
    seed: Seed = None,
    output_options: OutputOptions,
) -> None:
    """The p-value and the significance of an excess."""
    output_options.write_result(
        bn.significance(model_options.build_model(), test=test, null=null, toys=toys, seed=seed)
    )


def bayes_factor(
    *,
    model_options: ModelOptions,
    prior: Annotated[
        str, declare_option("A proper prior: uniform:0:10, halfnormal:5, ...", "PRIOR")
    ],
    null: Null = 0.0,
    seed: Seed = None,
    output_options: OutputOptions,
) -> None:
    """The Bayes factor for a signal with a proper prior, against a point null."""
    model = model_options.build_model()
    try:
        output_options.write_result(
            bn.bayes_factor(model, parsers.parse_prior(prior), null=null, seed=seed)
        )
    except ModelError as error:
        # A prior without arguments, such as "flat", is probably improper, so add a hint.
        if ":" in prior:
            raise
        raise ModelError(f"{error} (here a proper one is written --prior uniform:0:20)") from None


def _build_hypothesis(model: Model, texts: Texts, option: str, default_poi_value: float) -> Model:
    """Fix the parameters in ``texts``, and a free POI. A value without a name is the POI's."""
    assignments = [text if "=" in text else f"{model.poi}={text}" for text in texts or ()]
    fixed_values = parsers.parse_assignments(assignments, option)
    if model.has_free_poi:
        fixed_values = {model.poi: default_poi_value} | fixed_values
    return model.fix(**fixed_values)


def hypothesis_test(
    *,
    model_options: ModelOptions,
    against: Annotated[
        Path | None, declare_option("The alternative's own model file.", "FILE")
    ] = None,
    null: Annotated[
        Texts, declare_option("Fixed under the null. Default: POI=0.", "NAME=VALUE")
    ] = None,
    alternative: Annotated[
        Texts, declare_option("Fixed under the alternative. Default: POI=1.", "NAME=VALUE")
    ] = None,
    nuisance: Annotated[
        str, declare_option("profile (the default) or marginal.", "NAME")
    ] = "profile",
    toys: Toys = None,
    seed: Seed = None,
    output_options: OutputOptions,
) -> None:
    """Test one hypothesis against another on the same data.

    With --against, both files' POIs are fixed at 1 by default.
    """
    null_model = alternative_model = model_options.build_model()
    if against is not None:
        alternative_model = replace(model_options, file=against).build_model()
    model0 = _build_hypothesis(null_model, null, "--null", 0.0 if against is None else 1.0)
    model1 = _build_hypothesis(alternative_model, alternative, "--alternative", 1.0)
    output_options.write_result(
        bn.hypothesis_test(model0, model1, nuisance=nuisance, toys=toys, seed=seed)
    )


def goodness_of_fit(
    *,
    model_options: ModelOptions,
    test: Annotated[
        str, declare_option("auto (the default), all, saturated or posterior-predictive.", "NAME")
    ] = "auto",
    calculator: Annotated[
        str, declare_option("auto (the default), asymptotic or toys.", "NAME")
    ] = "auto",
    prior: Prior = None,
    toys: Toys = None,
    seed: Seed = None,
    output_options: OutputOptions,
) -> None:
    """How well the fitted model describes the data."""
    parsed_prior = parsers.parse_prior(prior)
    model = model_options.build_model()
    output_options.write_result(
        bn.goodness_of_fit(
            model, test=test, calculator=calculator, prior=parsed_prior, toys=toys, seed=seed
        )
    )

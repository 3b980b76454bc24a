"""The inputs of a report and its results so far, which all sections share.

Sections describe each calculation as an expression (a `Call` or a `Variable`, see `source_code`),
which is both evaluated and printed for the notebook. They return their output as `blocks`.
"""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import bayesnuis as bn
from bayesnuis import methods
from bayesnuis.bayes.quadrature.applicability import MAX_COUPLED_NUISANCES, count_coupled_nuisances
from bayesnuis.likelihood.densities import Power
from bayesnuis.models.model import Model
from bayesnuis.reporting import plots
from bayesnuis.reporting.document.blocks import Block, FigureBlock, ResultBlock, TextBlock
from bayesnuis.reporting.document.source_code import (
    Call,
    Variable,
    evaluate_expression,
    format_expression,
)
from bayesnuis.results import Result

# Above these sizes, a posterior for each toy would take many minutes. The cost is counted and not
# timed, so that a seed gives the same report on any machine.
_MAX_NUISANCE_COUNT = 100
_MAX_DATA_SIZE = 100  # for quadrature in its highest number of dimensions
_MAX_SAMPLING_COST = 1500  # gradients per draw × parameters


@dataclass
class ReportContext:
    """The inputs of a report, and what its sections have computed.

    Attributes
    ----------
    model, prior, level, kind, seed, toys, full
        The arguments of `bn.report`.
    user_methods : tuple
        The methods that the user gave, if any.
    posterior : Posterior or None
        ``None`` if it is improper or did not converge.
    results : dict of str to Result
        The results so far, by name.
    omissions : list of str
        The calculations that were omitted to save time, and how to add them.
    """

    model: Model
    prior: Any
    level: float
    kind: str
    seed: int
    toys: int | None = None
    full: bool = False
    user_methods: tuple[Any, ...] = ()
    posterior: Any = None
    results: dict[str, Result] = field(default_factory=dict)
    omissions: list[str] = field(default_factory=list)

    @property
    def uses_nuts(self) -> bool:
        """Whether the posterior was sampled."""
        return self.posterior is not None and self.posterior.engine == "nuts"

    @property
    def skips_toy_posteriors(self) -> bool:
        """Whether to omit the calculations that need a posterior for each toy."""
        if self.full:
            return False
        model = self.model
        if self.uses_nuts:
            diagnostics = self.posterior.diagnostics
            gradients_per_draw = diagnostics["gradients"] / diagnostics["draws"]
            return bool(gradients_per_draw * len(model.parameters) > _MAX_SAMPLING_COST)
        if (
            len(model.data) > _MAX_DATA_SIZE
            and count_coupled_nuisances(model) >= MAX_COUPLED_NUISANCES
        ):
            return True
        return len(model.nuisances) > _MAX_NUISANCE_COUNT

    @property
    def prior_argument(self) -> Any:
        """The prior, or the variable ``prior`` if its ``repr`` is not source code."""
        if self.prior is None or isinstance(self.prior, str | Power):
            return self.prior
        return Variable("prior", self.prior)

    @property
    def method_arguments(self) -> list[Any]:
        """The user's methods, or items of the variable ``methods`` if one has no source code."""
        if all(map(_has_source_code, self.user_methods)):
            return list(self.user_methods)
        return [
            Variable(f"methods[{index}]", method) for index, method in enumerate(self.user_methods)
        ]

    @property
    def interval_options(self) -> dict[str, Any]:
        """The keyword arguments ``level`` and ``kind``."""
        return {"level": self.level, "kind": self.kind}

    def build_call(self, function_name: str, *arguments: Any, **options: Any) -> Call:
        """Return the expression ``bn.function_name(model, *arguments, **options)``."""
        model = Variable("model", self.model)
        return Call(f"bn.{function_name}", getattr(bn, function_name), model, *arguments, **options)

    def build_bayes_method(self, kind: str) -> Call:
        """Return the Bayesian method. A flat default prior is named, so that tables show it."""
        if self.prior is None and self.model.likelihood.poi_prior is None:
            return build_method_call("Bayes", "flat", kind=kind)
        return build_method_call("Bayes", self.prior_argument, kind=kind)

    def prepend_bayes_method(self, method_arguments: list[Any]) -> list[Any]:
        """Return ``method_arguments`` after the Bayesian method, unless they include one."""
        if any(isinstance(item, methods.Bayes) for item in evaluate_expression(method_arguments)):
            return method_arguments
        return [self.build_bayes_method(self.kind), *method_arguments]

    def compute_result(self, name: str, expression: Call | Variable) -> ResultBlock:
        """Evaluate ``expression``, record its result under ``name``, and return its block."""
        value = evaluate_expression(expression)
        self.results[name] = value if isinstance(value, Result) else value.summary()
        return ResultBlock(name, format_expression(expression), self.results[name], value)

    def generate_result_blocks(self, name: str, call: Call, caption: str) -> Iterator[Block]:
        """Compute a result with `compute_result`, and yield its blocks.

        Parameters
        ----------
        name : str
            The key of the result in `results`, and its variable in a notebook.
        call : Call
            The expression that computes it, from `build_call`.
        caption : str
            The caption of its plot.

        Yields
        ------
        Block
            The result's verdict if it has one, then its table, and then its plot.
        """
        block = self.compute_result(name, call)
        if verdict := getattr(block.result, "verdict", ""):
            yield TextBlock(str(verdict), "verdict")
        yield block
        yield build_figure_block(Variable(name, block.value), caption)


def _has_source_code(method: Any) -> bool:
    """Return whether ``repr(method)`` builds it again from the names that a notebook imports."""
    if getattr(methods, type(method).__name__, None) is not type(method):
        return False
    return all(
        isinstance(getattr(method, option.name), str | int | float | Power | None)
        for option in dataclasses.fields(method)
    )


def build_method_call(class_name: str, *arguments: Any, **options: Any) -> Call:
    """Return the expression that constructs the class ``class_name`` of `bayesnuis.methods`."""
    return Call(class_name, getattr(methods, class_name), *arguments, **options)


def build_figure_block(
    result: Variable, caption: str, name: str = "", **plot_options: Any
) -> FigureBlock:
    """Plot a result.

    Parameters
    ----------
    result : Variable
        The result, and its name in a notebook.
    caption : str
    name : str, optional
        The stem of the figure's file in an export. By default, the name of ``result``.
    **plot_options
        Options of `bn.plot`.

    Returns
    -------
    FigureBlock
    """
    call = Call("bn.plot", plots.create_figure, result, **plot_options)
    return FigureBlock(name or result.name, repr(call), evaluate_expression(call), caption)

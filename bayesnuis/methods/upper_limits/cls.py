"""CLs upper limits, and the CLs test of one value of the POI.

`CLs` selects and builds a calculator for the model, and describes it in the notes of the result.
`cls_calculators` defines the interface of a calculator, and the term *band*.

The package docstring of `upper_limits` defines the LHC and the marginal ensemble. The *null* is the
POI value without signal.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bayesnuis import validation
from bayesnuis.columns import VALUE_COLUMNS, Column
from bayesnuis.errors import ModelError, NotApplicable
from bayesnuis.execution.chunks import validate_executor
from bayesnuis.methods.base import Method, Outcomes, build_outcomes, validate_toy_rtol
from bayesnuis.methods.counts import require_roles
from bayesnuis.methods.upper_limits.asymptotic_check import (
    CalculatorSelection,
    select_calculator,
    select_row_calculators,
)
from bayesnuis.methods.upper_limits.cls_calculators import (
    AsymptoticCalculator,
    Band,
    ClosedFormCalculator,
    CLsTails,
    ToyCalculator,
    guess_limit,
)
from bayesnuis.methods.upper_limits.combined_calculator import (
    CombinedCalculator,
    describe_combination,
)
from bayesnuis.methods.upper_limits.marginal_calculator import MARGINAL_NOTE, MarginalCalculator
from bayesnuis.methods.upper_limits.marginal_ensemble import MarginalEnsemble
from bayesnuis.models.active_bounds import (
    ParameterBound,
    describe_bounds,
    find_bounds_at,
    find_fit_bounds,
)
from bayesnuis.models.exact_forms import KnownBackgroundForm, KnownSigmaForm, find_exact_form
from bayesnuis.models.model import Model, require_model
from bayesnuis.numerics.arrays import Floats
from bayesnuis.results import Interval, PoiResult
from bayesnuis.toys.crossing import PValueCrossing
from bayesnuis.toys.fractional_counts import (
    FRACTIONAL_COUNTS_NOTE,
    compute_weighted_mean,
    list_integer_neighbors,
)
from bayesnuis.toys.hypothesis_tests import MAX_TOY_COUNT, ToyTest
from bayesnuis.toys.likely_outcomes import enumerate_likely_outcomes
from bayesnuis.toys.regimes import (
    compute_toy_budget,
    get_background_only_poi,
    has_few_events,
    replace_poi_lower_bound,
)

type Calculator = (
    ClosedFormCalculator
    | AsymptoticCalculator
    | ToyCalculator
    | MarginalCalculator
    | CombinedCalculator
)

CALCULATORS = ("auto", "exact", "marginal", "toys", "asymptotic")
# The standard deviations of the expected results.
BAND_SIGMAS = (-2.0, -1.0, 0.0, 1.0, 2.0)

# The default relative errors of an (observed, expected) limit. Toys of a small model are cheaper,
# so its limits are more precise.
_SMALL_MODEL_RTOLS = (0.003, 0.01)
_LARGE_MODEL_RTOLS = (0.01, 0.02)
_MAX_SMALL_MODEL_NUISANCES = 8
_MIN_TOY_COUNT = 100
# Where no level is given, the calculator is selected as for the conventional 95% limit.
_REFERENCE_LEVEL = 0.95
_REFERENCE_ALPHA = 0.05


@dataclass(frozen=True, repr=False)
class CLsTest(PoiResult):
    """The result of `CLs.test`: the observed and expected CLs of one value of the POI.

    Attributes
    ----------
    value : float
        The tested value of the POI.
    cls : float
        The observed CLs, ``p_sb / cl_b``.
    p_sb, cl_b : float
        The probability of data at least as background-like as those observed, with the signal and
        without it.
    expected : tuple of float
        The CLs that is expected without signal, at −2, −1, 0, 1 and 2 standard deviations.
    error : float
        The numerical error of ``cls``.
    method : str
        The name of the method and its calculator.
    toys : int
        The number of toys for the observed CLs.
    notes : tuple of str
        Remarks on the calculation.
    seed : int or None
        The seed, if toys were drawn.
    poi, unit : str
        The name and the unit of the POI.
    """

    value: float
    cls: float
    p_sb: float
    cl_b: float
    expected: tuple[float, ...]
    error: float
    method: str
    toys: int = 0

    @property
    def title(self) -> str:
        return f"{self.method} at {self.poi} = {self.value:g} {self.unit}".strip()

    def build_table_rows(self) -> list[dict[str, Any]]:
        """Return one row for the observed CLs, and one for each expected value."""
        rows: list[dict[str, Any]] = [{"data": "observed", "value": self.cls, "error": self.error}]
        for sigmas, expected_cls in zip(BAND_SIGMAS, self.expected, strict=True):
            rows.append({"data": format_band_name(sigmas), "value": expected_cls, "error": None})
        return rows

    def declare_columns(self) -> Iterable[Column]:
        """Declare CLs and its numerical error."""
        return VALUE_COLUMNS


def format_band_name(sigmas: float) -> str:
    """Return the label of the expected result at ``sigmas`` standard deviations."""
    return f"expected {sigmas:+g}σ" if sigmas else "expected median"


@dataclass(frozen=True, kw_only=True)
class CLs(Method):
    """The upper limit at which CLs = p_{s+b} / CL_b falls to 1 − level.

    See Read, J. Phys. G 28 (2002) 2693. Both tails include the observed value.

    Parameters
    ----------
    calculator : {"auto", "exact", "marginal", "toys", "asymptotic"}, default "auto"
        How the tail probabilities are computed. The result names the calculator that was used.

        - ``"exact"``: closed forms, or sums over all likely counts.
        - ``"marginal"``: the hybrid ensemble of Cousins and Highland, which averages both tails
          over the nuisance parameters.
        - ``"toys"``: the LHC ensemble.
        - ``"asymptotic"``: the formulas of Cowan and others, with Asimov data.
        - ``"auto"``: a closed form if there is one; the asymptotic formulas if counts are high and
          a pilot run of toys agrees with them; and otherwise sums or toys.

        For few counts with measured nuisance parameters, ``"auto"`` and ``"exact"`` exclude a value
        only if both the marginal and the LHC ensemble do.
    statistic : {"qtilde", "q"}, default "qtilde"
        For ``"qtilde"`` the estimate is bounded below at no signal. For ``"q"`` it is not.
    rtol : float, optional
        The relative error of a limit from toys, which are added until it is met. The default is
        0.3% with up to 8 nuisance parameters and 1% with more; for expected limits, 1% and 2%. With
        the default, the number of toys is capped by a budget that shrinks as the model grows.
    toys : int, optional
        A fixed number of toys to use instead of ``rtol``. With ``"auto"`` it selects ``"toys"``.
    executor : optional
        Where toys are fitted, as in `bayesnuis.coverage`. It does not change the result.
    kind : str, default "upper"
        The kind of interval, which must be an upper limit.
    """

    calculator: str = "auto"
    statistic: str = "qtilde"
    rtol: float | None = None
    toys: int | None = None
    executor: Any = field(default=None, compare=False, repr=False)
    kind: str = "upper"

    def __post_init__(self) -> None:
        for name, choices in (("calculator", CALCULATORS), ("statistic", ("qtilde", "q"))):
            object.__setattr__(
                self, name, validation.validate_choice(getattr(self, name), choices, name)
            )
        if validation.validate_kind(self.kind) != "upper":
            raise NotApplicable(
                f"CLs gives upper limits only, not kind={self.kind!r}; use FeldmanCousins or Minos"
            )
        object.__setattr__(self, "kind", "upper")
        if self.rtol is not None:
            validate_toy_rtol(self.rtol)
        if self.toys is not None:
            is_fractional = validation.validate_number(self.toys, "toys") % 1
            if is_fractional or not _MIN_TOY_COUNT <= self.toys <= MAX_TOY_COUNT:
                raise ModelError(
                    f"toys must be an integer from {_MIN_TOY_COUNT} to {MAX_TOY_COUNT}, got "
                    f"{self.toys}"
                )
            if self.calculator not in ("auto", "marginal", "toys"):
                raise ModelError(f"the {self.calculator} calculator takes no toys, got {self.toys}")
            object.__setattr__(self, "toys", int(self.toys))
            if self.calculator == "auto":
                object.__setattr__(self, "calculator", "toys")
        validate_executor(self.executor)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "executor": None}  # a worker fits its toys itself

    @property
    def name(self) -> str:
        return "CLs" if self.calculator == "auto" else self._format_name(self.calculator)

    def _format_name(self, calculator_name: str) -> str:
        """Return the name of the method with that of a calculator, and a non-default statistic."""
        suffix = ", q" if self.statistic == "q" else ""
        return f"CLs ({calculator_name}{suffix})"

    def check(self, model: Model) -> None:
        require_roles(model)
        if model.bounds[1] <= 0:
            raise NotApplicable(f"CLs limits a signal, but {model.poi} ≤ 0 here; use Minos")
        if self.calculator == "asymptotic":
            model.likelihood.compute_asimov_data(
                model.profile.start
            )  # raises if there are no Asimov data
        # Without a closed form, the outcomes must be enumerable at the null and near the limit.
        if self.calculator == "exact" and self._build_closed_form(model) is None:
            fit_model = self._get_fit_model(model)
            null = get_background_only_poi(model)
            values = (null, guess_limit(fit_model, null, _REFERENCE_ALPHA))
            points = np.array([fit_model.profile.fit_conditional_point(value) for value in values])
            if enumerate_likely_outcomes(fit_model, points) is None:
                raise NotApplicable(
                    "exact CLs needs one Gaussian value, or data that are all counts with few "
                    "likely outcomes; use CLs(calculator='toys')"
                )

    def sums_over_counts(self, model: Model, level: float) -> bool:
        if self.calculator == "asymptotic" or self._build_closed_form(model):
            return False
        if self.calculator != "auto":
            return True
        return select_calculator(self._get_fit_model(model), 1 - level).calculator != "asymptotic"

    def _get_fit_model(self, model: Model) -> Model:
        """Return ``model`` with the lower bound that ``statistic`` sets on the estimate."""
        return replace_poi_lower_bound(
            model, get_background_only_poi(model) if self.statistic == "qtilde" else -math.inf
        )

    def _get_rtol(self, model: Model, is_band: bool) -> float:
        """Return ``rtol``, or its default for an observed or an expected limit of ``model``."""
        is_small = len(model.nuisances) <= _MAX_SMALL_MODEL_NUISANCES
        observed_rtol, band_rtol = _SMALL_MODEL_RTOLS if is_small else _LARGE_MODEL_RTOLS
        return self.rtol or (band_rtol if is_band else observed_rtol)

    def _build_closed_form(self, model: Model) -> ClosedFormCalculator | None:
        """Return the closed-form calculator, if ``model`` has one and ``calculator`` allows it."""
        if self.calculator in ("auto", "exact", "marginal"):
            form = find_exact_form(model)
            if isinstance(form, KnownBackgroundForm | KnownSigmaForm):
                return ClosedFormCalculator(model, get_background_only_poi(model), form)
        return None

    def _build_toy_calculator(
        self, model: Model, rng: np.random.Generator, is_band: bool
    ) -> ToyCalculator:
        """Return the calculator of the LHC ensemble, with a seed drawn from ``rng``."""
        null = get_background_only_poi(model)
        seed = int(rng.integers(2**32))
        allows_sums = self.calculator != "toys"
        limit_count = len(BAND_SIGMAS) if is_band else 1
        max_toy_count = MAX_TOY_COUNT if self.rtol else compute_toy_budget(model, limit_count)
        fit_model = self._get_fit_model(model)
        test = ToyTest(
            fit_model, "upper", seed, null, self.executor, allows_sums, max_toy_count=max_toy_count
        )
        return ToyCalculator(test, null, self._get_rtol(model, is_band), self.toys)

    def _build_calculator(
        self,
        selection: CalculatorSelection,
        model: Model,
        rng: np.random.Generator,
        is_band: bool = False,
    ) -> Calculator:
        """Return the calculator that ``selection`` names, for a model without a closed form."""
        fit_model = self._get_fit_model(model)
        null = get_background_only_poi(model)
        if selection.calculator == "asymptotic":
            return AsymptoticCalculator(fit_model, null, selection.relative_error)
        if selection.calculator == "toys":
            return self._build_toy_calculator(model, rng, is_band)
        # "marginal" or "exact": the marginal ensemble, alone only if the user requested it, and
        # otherwise combined with the LHC ensemble.
        ensemble = MarginalEnsemble.build(fit_model, null)
        if ensemble is None:
            # Without subsidiary data the two ensembles are the same, and sums may apply.
            return self._build_toy_calculator(model, rng, is_band)

        has_budget = self.rtol is None
        rtol = self._get_rtol(model, is_band)
        marginal = MarginalCalculator(ensemble, rng, rtol, self.toys, has_budget)
        if self.calculator == "marginal":
            return marginal
        lhc = self._build_toy_calculator(model, rng, is_band)
        return CombinedCalculator(fit_model, marginal, lhc, has_budget)

    def _resolve_calculator(
        self, model: Model, alpha: float, rng: np.random.Generator, is_band: bool = False
    ) -> Calculator:
        """Select the calculator for the data of ``model``, and build it."""
        if closed_form := self._build_closed_form(model):
            return closed_form
        if self.calculator == "auto":
            selection = select_calculator(self._get_fit_model(model), alpha)
        else:
            selection = CalculatorSelection(self.calculator)
        return self._build_calculator(selection, model, rng, is_band)

    def _describe_calculator(
        self, calculator: Calculator, value: float, toy_count: int, ensemble_name: str = ""
    ) -> tuple[str, list[str]]:
        """Return the full name of the method, and the notes on a result near the POI ``value``."""
        calculator_name = calculator.name
        notes = []
        if calculator.null > 0:
            notes.append(f"No signal is taken to be the bound, {calculator.null:g}.")
        toy_notes = [f"{toy_count} toys."] if toy_count else []

        if isinstance(calculator, ToyCalculator):
            if not toy_count and self.calculator != "toys":
                calculator_name = "exact"
            source = f"{toy_count} toys" if toy_count else "Exact sums"
            notes.append(
                f"{source} of the LHC ensemble: nuisance parameters at their fit under each "
                "hypothesis, auxiliary data drawn again."
            )
        elif isinstance(calculator, MarginalCalculator):
            notes += [MARGINAL_NOTE, *toy_notes]
        elif isinstance(calculator, CombinedCalculator):
            notes += [describe_combination(ensemble_name), *toy_notes]
        elif self.calculator == "asymptotic" and value < math.inf:
            model = calculator.model
            if has_few_events(model, model.data[None], value)[0]:
                cause = (
                    "a signal of unknown position"
                    if model.profile.nuisance_mode_grid
                    else "so few events"
                )
                notes.append(
                    f"With {cause} the asymptotic formulae are approximate; "
                    "CLs(calculator='toys') checks them."
                )
        return self._format_name(calculator_name), notes

    def compute_limits(
        self, model: Model, bands: Sequence[Band], *, level: float, rng: np.random.Generator
    ) -> tuple[list[PValueCrossing], str, list[str]]:
        """Compute observed or expected limits with one calculator.

        Parameters
        ----------
        model, level, rng
            As for `Method.interval`.
        bands : sequence of float or None
            For each limit, the standard deviations of an expected limit, or ``None`` for the
            observed one.

        Returns
        -------
        limits : list of PValueCrossing
            One for each of ``bands``.
        name : str
            The name of the method and its calculator.
        notes : list of str
        """
        alpha = 1 - level
        calculator = self._resolve_calculator(model, alpha, rng, is_band=None not in bands)
        crossings = [calculator.find_limit(alpha, band) for band in bands]
        toy_count = max(limit.toy_count for limit in crossings)
        ensemble_name = crossings[0].ensemble_name if len(crossings) == 1 else ""
        name, notes = self._describe_calculator(
            calculator, crossings[0].value, toy_count, ensemble_name
        )
        for limit in crossings:
            notes += limit.build_notes(
                math.inf if self.toys else self._get_rtol(model, is_band=True)
            )
        upper_bound = model.bounds[1]
        if any(limit.value == upper_bound for limit in crossings):
            state = "infinite" if math.isinf(upper_bound) else f"the bound of {model.poi}"
            notes.append(f"A limit is {state}: CLs stays above {alpha:.4g} that far.")
        return crossings, name, notes

    def interval(self, model: Model, *, level: float, rng: np.random.Generator) -> Interval:
        """Compute the observed upper limit.

        The parameters and the result are those of `Method.interval`.
        """
        (limit,), name, notes = self.compute_limits(model, [None], level=level, rng=rng)
        if self._build_closed_form(model) is None and limit.value < model.bounds[1]:
            fit_model = self._get_fit_model(model)
            bounds = find_bounds_at(fit_model, fit_model.profile.fit_conditional_point(limit.value))
            bounds += _find_declared_bounds(model, limit.value, has_toys=limit.toy_count > 0)
            notes += describe_bounds(bounds)
        return self.build_interval(
            model, level, model.bounds[0], limit.value, error=limit.error, method=name, notes=notes
        )

    def test(self, model: Model, value: float = 1.0, *, seed: int | None = None) -> CLsTest:
        """Compute the observed and the expected CLs of one value of the POI.

        With toys, the relative error of the observed CLs is twice ``rtol``.

        Parameters
        ----------
        model : Model
            The model and its observed data.
        value : float, default 1.0
            The tested value of the POI. It must be above no signal, and within the bounds.
        seed : int, optional
            The seed for toys. By default a new one is drawn, and recorded in the result.

        Returns
        -------
        CLsTest

        Raises
        ------
        ModelError
            If ``value`` is out of range.
        NotApplicable
            If the calculator does not apply to ``model``.
        """
        require_model(model).require_free_poi()
        value = validation.validate_number(value, "value")
        seed = validation.resolve_seed(seed)
        self.check(model)
        if not get_background_only_poi(model) < value <= model.bounds[1]:
            raise ModelError(
                f"the tested {model.poi} must be above {get_background_only_poi(model):g} and at "
                f"most {model.bounds[1]:g}, got {value:g}"
            )

        rng = np.random.default_rng(seed)
        calculator = self._resolve_calculator(model, _REFERENCE_ALPHA, rng)
        # For non-integer counts, interpolate the observed CLs between integer data sets.
        neighbors = list_integer_neighbors(model)
        is_interpolated = bool(neighbors) and self.sums_over_counts(model, _REFERENCE_LEVEL)
        if is_interpolated:
            observed = self._interpolate_tails(model, neighbors, value, rng)
        else:
            (observed,) = calculator.compute_tails(value, [None])
        expected = calculator.compute_tails(value, list(BAND_SIGMAS))

        # Collect the notes: the calculator, interpolation, failed fits, and active bounds.
        name, notes = self._describe_calculator(calculator, value, observed.toy_count)
        if is_interpolated:
            notes.append(FRACTIONAL_COUNTS_NOTE)
        notes += PValueCrossing(value, 0.0, observed.toy_count, observed.failed_count).build_notes(
            math.inf
        )
        notes += describe_bounds(_find_declared_bounds(model, value, observed.toy_count > 0))
        cls = math.exp(observed.log_cls)
        return CLsTest(
            value,
            cls,
            p_sb=math.exp(observed.log_cls + observed.log_background) if cls else 0.0,
            cl_b=math.exp(observed.log_background),
            expected=tuple(math.exp(tails.log_cls) for tails in expected),
            error=cls * observed.log_error if cls else 0.0,
            method=name,
            toys=observed.toy_count,
            notes=(*notes, *model.notes),
            seed=seed if any(tails.toy_count for tails in (observed, *expected)) else None,
            poi=model.poi,
            unit=model.unit,
        )

    def _interpolate_tails(
        self,
        model: Model,
        neighbors: Sequence[tuple[float, Floats]],
        value: float,
        rng: np.random.Generator,
    ) -> CLsTails:
        """Interpolate the observed tails between ``neighbors``: weights and integer data sets."""
        weights = [weight for weight, _ in neighbors]
        calculators = [
            self._resolve_calculator(model.with_data(row), _REFERENCE_ALPHA, rng)
            for _, row in neighbors
        ]
        results = [calculator.compute_tails(value, [None])[0] for calculator in calculators]
        return CLsTails(
            compute_weighted_mean(weights, [tails.log_cls for tails in results]),
            compute_weighted_mean(weights, [tails.log_background for tails in results]),
            compute_weighted_mean(weights, [tails.log_error for tails in results]),
            results[0].toy_count,
            results[0].failed_count,
        )

    def judge(
        self,
        model: Model,
        data: Floats,
        value: float,
        *,
        levels: Sequence[float],
        rng: np.random.Generator,
    ) -> Outcomes:
        """Classify toys by their CLs at ``value``, which is 1 at or below the null.

        The parameters and the result are those of `Method.judge`.
        """
        alphas = [1 - level for level in levels]
        if value > get_background_only_poi(model):
            log_cls = self._compute_log_cls(model, data, value, alphas, rng)
        else:
            log_cls = np.zeros(len(data))
        is_excluded = log_cls < np.log(alphas)[:, None]
        return build_outcomes(np.zeros_like(is_excluded), is_excluded, np.isnan(log_cls))

    def _compute_log_cls(
        self,
        model: Model,
        data: Floats,
        value: float,
        alphas: Sequence[float],
        rng: np.random.Generator,
    ) -> Floats:
        """Return ln CLs of ``value`` for each row of ``data``, with the calculator of that row."""
        if closed_form := self._build_closed_form(model):
            return closed_form.compute_log_cls(data, value, alphas)
        if self.calculator == "auto":
            names = select_row_calculators(self._get_fit_model(model), data, value, min(alphas))
        else:
            names = np.full(len(data), self.calculator)
        log_cls = np.zeros(len(data))
        for name in np.unique(names).tolist():
            row_mask = names == name
            calculator = self._build_calculator(CalculatorSelection(name), model, rng)
            log_cls[row_mask] = calculator.compute_log_cls(data[row_mask], value, alphas)
        return log_cls


def _find_declared_bounds(model: Model, value: float, has_toys: bool) -> list[ParameterBound]:
    """Return the declared bounds that affect the fits without signal and at the POI ``value``."""
    return find_fit_bounds(model, [get_background_only_poi(model), value], include_nearby=has_toys)

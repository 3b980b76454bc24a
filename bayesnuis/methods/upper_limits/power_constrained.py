"""Classical upper limits that never exclude a signal to which the experiment is insensitive.

The constraint replaces data that are more background-like than a fixed quantile of the outcomes
without signal by that quantile. Its position in standard deviations is the *power band*. The tests
use the calculator interface of `cls_calculators`, with p_{s+b} in place of CLs.

The package docstring of `upper_limits` defines the LHC and the marginal ensemble. The *null* is the
POI value without signal.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from scipy import special

from bayesnuis import validation
from bayesnuis.errors import ModelError, NotApplicable
from bayesnuis.likelihood.simulation import find_unique_rows
from bayesnuis.methods.base import Method, Outcomes, build_outcomes
from bayesnuis.methods.counts import require_roles
from bayesnuis.methods.upper_limits.asymptotic_check import (
    select_calculator,
    select_row_calculators,
)
from bayesnuis.methods.upper_limits.cls import CLs
from bayesnuis.methods.upper_limits.cls_calculators import (
    Band,
    CLsTails,
    build_asimov_model,
    compute_bounded_deviate,
    compute_datum_quantile,
    compute_observed_statistic,
    guess_limit,
)
from bayesnuis.methods.upper_limits.combined_calculator import (
    CombinedCalculator,
    describe_combination,
)
from bayesnuis.methods.upper_limits.marginal_calculator import MarginalCalculator
from bayesnuis.methods.upper_limits.marginal_ensemble import MarginalEnsemble
from bayesnuis.models.exact_forms import KnownBackgroundForm, KnownSigmaForm, find_exact_form
from bayesnuis.models.model import Model
from bayesnuis.numerics.arrays import Floats
from bayesnuis.numerics.optimize.roots import SearchDirection, find_decreasing_root
from bayesnuis.results import Interval
from bayesnuis.toys.batch_p_values import compute_log_p_values
from bayesnuis.toys.crossing import PValueCrossing, find_p_value_crossing
from bayesnuis.toys.ensemble import WeightedToyEnsemble
from bayesnuis.toys.hypothesis_tests import PILOT_TOY_COUNT, TailEstimate, ToyTest
from bayesnuis.toys.regimes import (
    compute_toy_budget,
    get_background_only_poi,
    replace_poi_lower_bound,
)
from bayesnuis.toys.statistics import compute_test_statistic, compute_tie_threshold

# Φ(−1), rounded. This value is treated as exactly one standard deviation.
_DEFAULT_MIN_POWER = 0.1587
# The relative error of a limit from toys of the marginal ensemble.
_MARGINAL_RTOL = 0.01
# The largest model for which the method is fast enough to run by default.
_MAX_QUICK_NUISANCE_COUNT = 3
# All excluded rows of a batch share one set of toys, drawn at the fits of a random subset of them.
_SHARED_TOY_COUNT = 8000
_SOURCE_ROW_COUNT = 20


@dataclass(frozen=True, kw_only=True)
class PowerConstrained(Method):
    """The CL_{s+b} upper limit, raised to the smallest signal to which the test is sensitive.

    See Cowan, Cranmer, Gross and Vitells, arXiv:1105.3166. The limit is exact for one count with a
    known background and for one Gaussian value. Otherwise it uses the calculator that `CLs`
    selects.

    Parameters
    ----------
    min_power : float, default 0.1587
        A signal can be excluded only if data without signal would exclude it with at least this
        probability. The default stands for Φ(−1) exactly.
    """

    min_power: float = _DEFAULT_MIN_POWER
    kind: ClassVar[str] = "upper"  # type: ignore[misc]

    def __post_init__(self) -> None:
        if not 0 < validation.validate_number(self.min_power, "min_power") < 1:
            raise ModelError(f"min_power must be between 0 and 1, got {self.min_power}")

    @property
    def name(self) -> str:
        if self.min_power == _DEFAULT_MIN_POWER:
            return "power-constrained"
        return f"power-constrained ({self.min_power:g})"

    @property
    def _power_band(self) -> float:
        """Φ⁻¹(``min_power``)."""
        if self.min_power == _DEFAULT_MIN_POWER:
            return -1.0
        return float(special.ndtri(self.min_power))

    def check(self, model: Model) -> None:
        require_roles(model)
        if model.bounds[1] <= 0:
            raise NotApplicable(f"the method limits a signal, but {model.poi} ≤ 0 here; use Minos")

    def is_quick(self, model: Model, level: float) -> bool:
        """Return whether ``model`` is small enough for the method to run by default."""
        return len(model.nuisances) <= _MAX_QUICK_NUISANCE_COUNT

    def sums_over_counts(self, model: Model, level: float) -> bool:
        return CLs().sums_over_counts(model, level)

    def _compute_exact_limits(
        self, model: Model, form: KnownBackgroundForm | KnownSigmaForm, data: Floats, level: float
    ) -> Floats:
        """Return the limit for each row of ``data``, for one count or one Gaussian value."""
        null = get_background_only_poi(model)
        constrained = np.maximum(
            data[:, form.column], compute_datum_quantile(form, null, self._power_band)
        )
        if isinstance(form, KnownSigmaForm):
            limits = (
                constrained - form.offset + form.sigma * special.ndtri(level)
            ) / form.coefficient
        else:
            rates = special.gammainccinv(constrained + 1, 1 - level)
            limits = (rates - form.background) / form.signal
        return np.clip(limits, null, model.bounds[1])

    def _compute_asymptotic_deviate(self, q: Floats | float, q_asimov: Floats | float) -> Floats:
        """Return −Φ⁻¹(CL_{s+b}) from the formulas, capped at its value at the power band."""
        max_deviate = np.sqrt(q_asimov) - self._power_band
        return np.minimum(compute_bounded_deviate(q, q_asimov), max_deviate)

    def _build_calculator(
        self, name: str, model: Model, rng: np.random.Generator
    ) -> _ConstrainedToyCalculator | CombinedCalculator:
        """Return the calculator for the selection ``name``, ``"marginal"`` or ``"toys"``."""
        null = get_background_only_poi(model)
        lhc = _ConstrainedToyCalculator(model, null, self._power_band, int(rng.integers(2**32)))
        ensemble = MarginalEnsemble.build(model, null) if name == "marginal" else None
        if ensemble is None:
            return lhc
        marginal = MarginalCalculator(ensemble, rng, _MARGINAL_RTOL, power_band=self._power_band)
        return CombinedCalculator(model, marginal, lhc)

    def interval(self, model: Model, *, level: float, rng: np.random.Generator) -> Interval:
        """Compute the limit in closed form, from the asymptotic formulas, or by sums or toys.

        The parameters and the result are those of `Method.interval`.
        """
        lower_bound, upper_bound = model.bounds
        form = find_exact_form(model)
        if isinstance(form, KnownBackgroundForm | KnownSigmaForm):
            (upper,) = self._compute_exact_limits(model, form, model.data[None], level)
            return self.build_interval(model, level, lower_bound, upper)

        alpha = 1 - level
        null = get_background_only_poi(model)
        fit_model = replace_poi_lower_bound(model, null)
        guess = guess_limit(fit_model, null, alpha)
        # Use sums or toys wherever `CLs` would.
        selection = select_calculator(fit_model, alpha)
        if selection.calculator != "asymptotic":
            calculator = self._build_calculator(selection.calculator, fit_model, rng)
            limit = calculator.find_limit(alpha, None)
            notes = [f"{limit.toy_count} toys." if limit.toy_count else "Exact sums."]
            if limit.ensemble_name:
                notes.append(describe_combination(limit.ensemble_name))
            notes += limit.build_notes(math.inf)
            return self.build_interval(
                model, level, lower_bound, limit.value, error=limit.error, notes=notes
            )

        # Otherwise solve for the POI value at which the capped deviate is Φ⁻¹(level).
        asimov_profile = build_asimov_model(fit_model, null).profile
        direction = SearchDirection(null, upper_bound)

        def compute_excess(distance: float) -> float:
            value = direction.convert_to_value(distance)
            q = compute_observed_statistic(fit_model, value)
            deviate = self._compute_asymptotic_deviate(
                q, asimov_profile.compute_profile_statistic(value)
            )
            return float(special.ndtri(level) - deviate)

        distance, error = find_decreasing_root(
            compute_excess, guess - null, direction.max_distance, rtol=1e-6
        )
        upper = direction.convert_to_value(distance)
        if upper < upper_bound:
            error += selection.relative_error * distance
        return self.build_interval(
            model, level, lower_bound, upper, error=error, notes=["Asymptotic formulae."]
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
        """Classify toys by their exact limits, or else by their constrained p-value.

        The parameters and the result are those of `Method.judge`.
        """
        form = find_exact_form(model)
        if isinstance(form, KnownBackgroundForm | KnownSigmaForm):
            limits = [self._compute_exact_limits(model, form, data, level) for level in levels]
            is_excluded = np.array(limits) < value
            return build_outcomes(np.zeros_like(is_excluded), is_excluded)

        rows, inverse_indices = find_unique_rows(data)
        null = get_background_only_poi(model)
        alphas = [1 - level for level in levels]
        if value > null:
            p_values = self._compute_p_values(
                replace_poi_lower_bound(model, null), rows, value, alphas, rng
            )
        else:
            p_values = np.ones(len(rows))
        is_excluded = p_values < np.array(alphas)[:, None]
        outcomes = build_outcomes(np.zeros_like(is_excluded), is_excluded, np.isnan(p_values))
        return outcomes[:, inverse_indices]

    def _compute_p_values(
        self,
        model: Model,
        rows: Floats,
        value: float,
        alphas: list[float],
        rng: np.random.Generator,
    ) -> Floats:
        """Return each row's constrained p-value; a lower bound where it exceeds all ``alphas``."""
        names = select_row_calculators(model, rows, value, min(alphas))
        p_values = np.empty(len(rows))
        for name in np.unique(names).tolist():
            row_mask = names == name
            data = rows[row_mask]
            if name == "asymptotic":
                null_fit = model.profile.fit_data(data, poi=model.bounds[0])
                asimov_data = model.likelihood.compute_asimov_data(null_fit.point)
                q = compute_test_statistic(model, data, value, "upper")
                q_asimov = compute_test_statistic(model, asimov_data, value, "upper")
                p_values[row_mask] = special.ndtr(-self._compute_asymptotic_deviate(q, q_asimov))
            else:
                calculator = self._build_calculator(name, model, rng)
                p_values[row_mask] = np.exp(calculator.compute_log_cls(data, value, alphas))
        return p_values


@dataclass(frozen=True)
class _ConstrainedToyCalculator:
    """The power-constrained test in the LHC ensemble, as an `EnsembleCalculator`.

    It tests only the observed data, so every ``band`` argument is ``None``.
    """

    model: Model
    null: float
    power_band: float
    seed: int

    def _build_test(self) -> _ConstrainedTest:
        max_toy_count = compute_toy_budget(self.model)
        return _ConstrainedTest(
            self.model,
            "upper",
            self.seed,
            self.null,
            band=self.power_band,
            max_toy_count=max_toy_count,
        )

    def find_limit(self, alpha: float, band: Band) -> PValueCrossing:
        test = self._build_test()
        return find_p_value_crossing(
            test, alpha, guess_limit(self.model, self.null, alpha), self.null
        )

    def compute_tails(self, value: float, bands: list[Band]) -> list[CLsTails]:
        return [self.estimate_tails(value, band) for band in bands]

    def estimate_tails(self, value: float, band: Band) -> CLsTails:
        tail = self._build_test().estimate_p_value(value, toy_count=PILOT_TOY_COUNT)
        return CLsTails(tail.log_p, 0.0, tail.log_error, tail.toy_count, tail.failed_count)

    def compute_log_cls(self, data: Floats, value: float, alphas: Sequence[float]) -> Floats:
        """Return ln p_{s+b} of each row, applying the constraint to the rows that it excludes."""
        model = self.model
        log_p = compute_log_p_values(ToyTest(model, "upper", self.seed), data, value, alphas)
        excluded_rows = np.flatnonzero(log_p < math.log(max(alphas)))
        if not excluded_rows.size:
            return log_p

        # Draw one set of toys that can be reweighted to both fits of every excluded row.
        rows = data[excluded_rows]
        tested_points = model.profile.fit_data(rows, poi=value).point
        null_points = model.profile.fit_data(rows, poi=self.null).point
        source_rows = np.random.default_rng(self.seed).choice(len(rows), _SOURCE_ROW_COUNT)
        sources = np.vstack([tested_points[source_rows], null_points[source_rows]])
        ensemble = WeightedToyEnsemble(model, sources, seed=self.seed)
        ensemble.ensure_toy_count(_SHARED_TOY_COUNT)

        observed_q = compute_test_statistic(model, rows, value, "upper")
        band_cdf = special.ndtr([-self.power_band])
        for i, row_index in enumerate(excluded_rows):
            # Data without signal reach `max_q` with the minimum power.
            null_distribution = ensemble.compute_distribution(value, "upper", null_points[i])
            max_q = float(null_distribution.compute_quantiles(band_cdf)[0])
            if max_q < compute_tie_threshold(observed_q[i]):
                distribution = ensemble.compute_distribution(value, "upper", tested_points[i])
                log_p[row_index] = distribution.compute_log_tail(max_q)[0]
        return log_p


@dataclass(frozen=True)
class _ConstrainedTest(ToyTest):
    """The test whose p-value is the larger CL_{s+b}: of the data, or of the power band."""

    def estimate_tail(self, ensemble: WeightedToyEnsemble, value: float) -> TailEstimate:
        """Return the constrained tail probability of the POI ``value``."""
        max_q = self.compute_tail_threshold(ensemble, value)
        if self.compute_observed_statistic(value) <= max_q:
            return ToyTest(self.model, self.side, self.seed).estimate_tail(ensemble, value)
        # The base class gives CLs at the band. Multiplying by CL_b recovers CL_{s+b}.
        cls_tail = super().estimate_tail(ensemble, value)
        null_distribution = self.compute_distributions(ensemble, value, max_q)[1]
        log_background = float(null_distribution.compute_log_tail(max_q)[0])
        return cls_tail._replace(log_p=cls_tail.log_p + log_background)

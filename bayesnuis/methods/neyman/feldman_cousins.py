"""Feldman and Cousins' unified intervals.

One Gaussian value is solved here, and one count with a known background in `belts`. Other models
use `constructions` or `marginal_construction`, which are imported only when needed.

The result is a list of *pieces*, disjoint ranges of the POI, and its *hull* extends from the lowest
end to the highest. *Widening* adds the interval that known nuisance parameters would give. A *form*
describes a model that has a closed solution; see `models.exact_forms`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from scipy import special

from bayesnuis import validation
from bayesnuis.likelihood.simulation import find_unique_rows
from bayesnuis.methods import counts
from bayesnuis.methods.base import Method, Outcomes, build_outcomes, validate_toy_rtol
from bayesnuis.methods.neyman import belts
from bayesnuis.methods.nuisance_estimates import (
    estimate_nuisances,
    fix_nuisances,
    has_nuisance_estimates,
)
from bayesnuis.methods.pieces import Pieces, build_interval_from_pieces, get_hull, merge_pieces
from bayesnuis.models.active_bounds import describe_bounds, find_bounds_at, find_fit_bounds
from bayesnuis.models.exact_forms import KnownBackgroundForm, KnownSigmaForm, find_exact_form
from bayesnuis.models.model import Model
from bayesnuis.numerics.arrays import Bools, Floats
from bayesnuis.results import Interval

if TYPE_CHECKING:
    from bayesnuis.methods.neyman.constructions import AcceptedSet

# The largest model for which the construction is fast enough to run by default.
_MAX_QUICK_NUISANCE_COUNT = 8
_MAX_QUICK_COLUMN_COUNT = 100
# Widening sums over all outcomes of the main counts, so it is limited to few of them.
_MAX_WIDENED_COLUMN_COUNT = 6
_MAX_WIDENED_OUTCOME_COUNT = 30_000


@dataclass(frozen=True, kw_only=True)
class FeldmanCousins(Method):
    """Neyman's construction in likelihood-ratio order (Phys. Rev. D 57 (1998) 3873).

    It is exact for one count with a known background and for one Gaussian value. Other models use
    exact sums if the data are a few counts, and toys otherwise.

    Parameters
    ----------
    monotonic : bool, default True
        Extend a known-background interval so that its upper end never increases with the
        background, as the published tables do.
    nuisance : {"profile", "marginal"}, default "profile"
        ``"profile"`` tests each value with the nuisance parameters at their conditional fit to the
        data (Feldman, 2000). ``"marginal"`` averages over them (Conrad and others, 2003).
    widen : bool, default True
        For counts, include the interval that known nuisance parameters would give. Without this,
        any auxiliary measurement breaks the ties between equal counts, so an arbitrarily small
        uncertainty shortens the interval discontinuously.
    rtol : float, default 0.01
        The error of an end from toys, relative to its distance from the best fit.
    """

    monotonic: bool = True
    nuisance: str = "profile"
    widen: bool = True
    rtol: float = 0.01
    kind: ClassVar[str] = "unified"  # type: ignore[misc]

    def __post_init__(self) -> None:
        treatment = self.nuisance
        if treatment in ("marginalised", "marginalized"):
            treatment = "marginal"
        treatment = validation.validate_choice(
            treatment, ("profile", "marginal"), "nuisance treatment"
        )
        object.__setattr__(self, "nuisance", treatment)
        validate_toy_rtol(self.rtol)

    @property
    def name(self) -> str:
        options = []
        if self.nuisance == "marginal":
            options.append("marginal")
        if not self.monotonic:
            options.append("raw")
        elif not self.widen:
            options.append("not widened")
        return f"Feldman–Cousins ({', '.join(options)})" if options else "Feldman–Cousins"

    def check(self, model: Model) -> None:
        counts.require_roles(model)

    def is_quick(self, model: Model, level: float) -> bool:
        """Return whether ``model`` is small and unimodal, so that the method can run by default."""
        return (
            len(model.nuisances) <= _MAX_QUICK_NUISANCE_COUNT
            and len(model.data) <= _MAX_QUICK_COLUMN_COUNT
            and not model.likelihood.may_be_multimodal
        )

    def sums_over_counts(self, model: Model, level: float) -> bool:
        return True

    def _compute_exact_pieces(
        self, model: Model, form: KnownBackgroundForm | KnownSigmaForm, datum: float, level: float
    ) -> Pieces:
        """Return the accepted POI values for one count or one Gaussian value."""
        alpha = 1 - level
        if isinstance(form, KnownSigmaForm):
            return [_compute_gaussian_ends(model, form, datum, alpha)]
        min_rate, max_rate = counts.compute_rate_range(model, form)
        rate_pieces = belts.compute_unified_pieces(datum, min_rate, max_rate, alpha, self.monotonic)
        return counts.convert_rate_pieces(model, form, rate_pieces)

    def _run_construction(
        self, model: Model, level: float, rng: np.random.Generator
    ) -> AcceptedSet:
        """Return the accepted set, without widening."""
        from bayesnuis.methods.neyman import constructions

        form = find_exact_form(model)
        if isinstance(form, KnownBackgroundForm):
            pieces = self._compute_exact_pieces(model, form, model.data[form.column], level)
            return constructions.AcceptedSet(pieces, 0)
        if self.nuisance == "marginal" and model.nuisances:
            from bayesnuis.methods.neyman.marginal_construction import run_marginal_construction

            return run_marginal_construction(model, 1 - level, rng, self.rtol)
        seed = int(rng.integers(2**32))
        return constructions.run_profile_construction(model, 1 - level, seed, self.rtol)

    def _build_widening_model(self, model: Model) -> Model | None:
        """Return ``model`` with known nuisance parameters; ``None`` if widening does not apply.

        It applies if ``widen`` is true and the main data are a few counts.
        """
        from bayesnuis.methods.neyman.constructions import has_few_outcomes

        point = estimate_nuisances(model)[0]
        if not (self.widen and model.nuisances and has_nuisance_estimates(model, point)):
            return None
        fixed_model = fix_nuisances(model, point)
        if counts.find_count_column(model) is not None:
            return (
                fixed_model
                if isinstance(find_exact_form(fixed_model), KnownBackgroundForm)
                else None
            )
        likelihood = fixed_model.likelihood
        main_mask = ~likelihood.auxiliary_mask
        can_enumerate = (
            likelihood.discrete_mask[main_mask].all()
            and main_mask.sum() <= _MAX_WIDENED_COLUMN_COUNT
            and has_few_outcomes(fixed_model, _MAX_WIDENED_OUTCOME_COUNT)
        )
        return fixed_model if can_enumerate else None

    def interval(self, model: Model, *, level: float, rng: np.random.Generator) -> Interval:
        """Run the construction for the observed data, and widen the result if that applies.

        The parameters and the result are those of `Method.interval`.
        """
        form = find_exact_form(model)
        if isinstance(form, KnownBackgroundForm | KnownSigmaForm):
            pieces = self._compute_exact_pieces(model, form, float(model.data[form.column]), level)
            return build_interval_from_pieces(self, model, level, pieces)

        accepted = self._run_construction(model, level, rng)
        pieces = accepted.pieces
        notes = accepted.format_notes()
        fixed_model = self._build_widening_model(model)
        if fixed_model is not None:
            fixed_ends = get_hull(self._run_construction(fixed_model, level, rng).pieces)
            pieces = merge_pieces([*pieces, fixed_ends])
            if get_hull(pieces) != get_hull(accepted.pieces):
                notes.append("Widened to contain the interval for known nuisance parameters.")
        if self.nuisance == "profile":
            notes += _describe_active_bounds(model, get_hull(pieces))
        return build_interval_from_pieces(
            self, model, level, pieces, error=accepted.error, notes=notes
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
        """Classify toys by the exact belt, or else by their p-value at ``value``.

        The parameters and the result are those of `Method.judge`.
        """
        form = find_exact_form(model)
        if isinstance(form, KnownBackgroundForm | KnownSigmaForm):

            def compute_ends(datum: float, level: float) -> tuple[float, float]:
                return get_hull(self._compute_exact_pieces(model, form, datum, level))

            observed = data[:, form.column]
            return counts.classify_by_monotonic_ends(observed, value, levels, compute_ends)

        rows, inverse_indices = find_unique_rows(data)
        alphas = [1 - level for level in levels]
        p_values = self._compute_p_values(model, rows, value, alphas, rng)
        is_rejected = p_values <= np.array(alphas)[:, None]
        # As in `interval`, a rejected value is still covered if widening accepts it.
        rejected_rows = np.flatnonzero(is_rejected.any(axis=0))
        if len(rejected_rows) and self._build_widening_model(model) is not None:
            is_covered = self._is_covered_by_widening(model, rows[rejected_rows], value, levels)
            is_rejected[:, rejected_rows] &= ~is_covered
        is_above = model.profile.fit_data(rows).point[:, model.layout.poi_index] > value
        outcomes = build_outcomes(
            is_rejected & is_above, is_rejected & ~is_above, np.isnan(p_values)
        )
        return outcomes[:, inverse_indices]

    def _compute_p_values(
        self,
        model: Model,
        rows: Floats,
        value: float,
        alphas: Sequence[float],
        rng: np.random.Generator,
    ) -> Floats:
        """Return each row's p-value at ``value``, precise enough to compare with ``alphas``."""
        if self.nuisance == "marginal" and model.nuisances:
            from bayesnuis.methods.neyman.marginal_construction import compute_marginal_p_values

            return compute_marginal_p_values(model, rows, value, alphas, rng)
        from bayesnuis.toys.batch_p_values import compute_log_p_values
        from bayesnuis.toys.hypothesis_tests import ToyTest

        test = ToyTest(model, "both", int(rng.integers(2**32)))
        return np.exp(compute_log_p_values(test, rows, value, alphas))

    def _is_covered_by_widening(
        self, model: Model, rows: Floats, value: float, levels: Sequence[float]
    ) -> Bools:
        """Return whether ``value`` is accepted with known nuisance parameters, by level and row."""
        is_covered = np.zeros((len(levels), len(rows)), dtype=bool)
        points = estimate_nuisances(model, rows)
        column = counts.find_count_column(model)
        if column is None:
            from bayesnuis.methods.neyman.constructions import compute_fixed_nuisance_p_values

            is_fitted = has_nuisance_estimates(model, points)
            min_alpha = 1 - max(levels)
            p_values = compute_fixed_nuisance_p_values(
                model, rows[is_fitted], points[is_fitted], value, min_alpha
            )
            is_covered[:, is_fitted] = p_values > 1 - np.array(levels)[:, None]
            return is_covered

        # One count: evaluate its rate at two POI values to get each row's background and signal per
        # unit of the POI, and solve the exact belt with those.
        step = model.profile.width
        backgrounds, rates = counts.compute_count_rates(model, points, np.array([0.0, step]))
        for i in np.flatnonzero(rates > backgrounds).tolist():
            form = KnownBackgroundForm(column, (rates[i] - backgrounds[i]) / step, backgrounds[i])
            for level_index, level in enumerate(levels):
                pieces = self._compute_exact_pieces(model, form, rows[i, column], level)
                lower, upper = get_hull(pieces)
                is_covered[level_index, i] = lower <= value <= upper
        return is_covered


def _describe_active_bounds(model: Model, ends: tuple[float, float]) -> list[str]:
    """Return notes on the bounds that affect the best fit, or the fits and toys at ``ends``."""
    interior_ends = [end for end in ends if end not in model.bounds]
    points = np.array(
        [model.profile.best, *(model.profile.fit_conditional_point(end) for end in interior_ends)]
    )
    nearby_bounds = find_fit_bounds(model, ends, include_nearby=True)
    return list(describe_bounds(find_bounds_at(model, points) + nearby_bounds))


def _compute_critical_distance(q: float, distance_to_bound: float) -> float:
    """Return how far from the mean a unit Gaussian outcome has −2 ln λ = ``q``, toward a bound.

    Beyond the bound, −2 ln λ is linear in the outcome instead of quadratic.
    """
    if q <= distance_to_bound**2:
        return math.sqrt(q)
    if not distance_to_bound:
        return math.inf
    return (q + distance_to_bound**2) / (2 * distance_to_bound)


def _compute_gaussian_ends(
    model: Model, form: KnownSigmaForm, observed: float, alpha: float
) -> tuple[float, float]:
    """Return the ends of the unified interval for one Gaussian value.

    The calculation is in standard deviations from the ``observed`` value.
    """
    center = (observed - form.offset) / form.coefficient
    scale = form.sigma / form.coefficient
    low, high = ((bound - center) / scale for bound in model.bounds)
    estimate = min(max(0.0, low), high)

    def compute_excess(mean: float) -> float:
        """Return the p-value of ``mean``, minus ``alpha``."""
        # −2 ln λ of the observed value, 0 in these units, is mean² − estimate².
        q = max((mean - estimate) * (mean + estimate), 0.0)
        lower_tail = special.ndtr(-_compute_critical_distance(q, mean - low))
        upper_tail = special.ndtr(-_compute_critical_distance(q, high - mean))
        return float(lower_tail + upper_tail) - alpha

    def find_end(side: int) -> float:
        outer = min(max(estimate + side * (1 - special.ndtri(alpha / 2)), low), high)
        if outer == estimate or compute_excess(outer) > 0:
            return model.bounds[side > 0]
        # The p-value can be discontinuous at an estimate on a bound, so the bracket excludes it.
        inner = estimate + 1e-9 * (outer - estimate) / (1 + abs(estimate)) ** 2
        mean = estimate
        if compute_excess(inner) > 0:
            mean = counts.find_bracketed_root(compute_excess, inner, outer)
        return center + scale * mean

    return find_end(-1), find_end(1)

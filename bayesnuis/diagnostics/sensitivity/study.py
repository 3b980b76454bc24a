"""`sensitivity`: compute a credible interval under each of several priors, and compare them.

Each row of the table is one *variation*, from `variations` or `bound_variations`. A *base prior* is
the prior of a nuisance parameter before its auxiliary measurement. A prior's *weight* is its factor
that involves the nuisance parameters. A *declared bound* is a parameter bound that is not natural,
and it is *active* if the posterior depends on it; see `models.active_bounds`. Rows with the same
`PosteriorSolver` reuse its marginal likelihood or its draws.
"""

import dataclasses
import math
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from bayesnuis import progress, validation
from bayesnuis.bayes.posterior import Posterior, PosteriorCurve
from bayesnuis.bayes.solver import PosteriorSolver
from bayesnuis.diagnostics.sensitivity import variations
from bayesnuis.diagnostics.sensitivity.bound_variations import (
    DECLARED_BOUNDS,
    build_bound_variations,
)
from bayesnuis.diagnostics.sensitivity.result import Sensitivity, SensitivityRow, build_verdict
from bayesnuis.diagnostics.sensitivity.variations import DEFAULT_NUISANCE_PRIOR, Variation
from bayesnuis.diagnostics.sensitivity.volume import VolumeEffect, compute_volume_effect
from bayesnuis.errors import BayesnuisError, ModelError
from bayesnuis.likelihood.densities import Power
from bayesnuis.methods.likelihood_ratio.minos import Minos
from bayesnuis.models.active_bounds import ParameterBound, select_bound_notes
from bayesnuis.models.model import Model, require_model
from bayesnuis.numerics.integrate.tabulation import DensityTabulation
from bayesnuis.priors.prior import ResolvedPrior, parse_prior
from bayesnuis.priors.registry import NAMES
from bayesnuis.results import Interval
from bayesnuis.status import Failure, Status, run_with_status

DEFAULT_PRIORS = ("flat", "1/mu", "1/sqrt(mu)", "jeffreys", "reference")
DEFAULT_BASE_PRIORS = ("flat", "1/sqrt(theta)", "1/theta")
DEFAULT_EXPONENTS = (-0.9, -0.75, -0.5, -0.25, 0.0, 0.25, 0.5, 0.75, 1.0)
DEFAULT_POWERS = (0.8, 1.25)

# A posterior is tabulated over the union of all ranges, unless that is this many times wider than
# its range, which would leave it too few nodes.
_MAX_RANGE_RATIO = 3


class _RowSolution(NamedTuple):
    """The posterior of one row, and its interval."""

    posterior: Posterior
    interval: Interval


def sensitivity(
    model: Model,
    priors: Sequence[Any] | str | None = None,
    *,
    level: float,
    kind: str = "central",
    nuisance_priors: bool | Sequence[Any] | None = None,
    shapes: bool | Sequence[str] = False,
    exponents: bool | Sequence[float] = False,
    cutoffs: bool | Sequence[float] = False,
    power_scaling: bool | Sequence[float] = False,
    engine: str = "auto",
    rtol: float | None = None,
    seed: int | None = None,
) -> Sensitivity:
    """Compute the credible interval under each prior, reusing one evaluation where that is valid.

    Each scan option takes ``True`` for its default values, or a sequence of values. Rows that vary
    the nuisance parameters use the first of ``priors``. If a posterior depends on a declared
    bound, a row that moves that bound is added.

    Parameters
    ----------
    model : Model
        The model and its data.
    priors : sequence or "all", optional
        Priors on the POI, as in `posterior`. The default is the prior that the model declares,
        flat, 1/mu, 1/sqrt(mu), jeffreys and reference. ``"all"`` adds the two expensive ones,
        reference-marginal and jeffreys-joint.
    level : float
        The credibility level.
    kind : str, default "central"
        The kind of interval.
    nuisance_priors : bool or sequence, optional
        Base priors to put on every positive nuisance parameter at once. The default is ``True``,
        unless ``priors`` is a list.
    shapes : bool or sequence of str, default False
        Shapes to give the measurements at the same width: ``"gaussian"``, ``"log-normal"``,
        ``"gamma"`` or ``"uniform"``.
    exponents : bool or sequence of float, default False
        Values of α for the prior mu^α.
    cutoffs : bool or sequence of float, default False
        Upper cutoffs for the flat prior.
    power_scaling : bool or sequence of float, default False
        Powers to raise the prior to, and then the likelihood.
    engine : str, default "auto"
        As in `posterior`.
    rtol : float, optional
        The target relative error, with the default of `posterior`.
    seed : int, optional
        The seed of the sampler. By default a new one is drawn.

    Returns
    -------
    Sensitivity
        A variation that fails gives a row with its status, not an error.
    """
    require_model(model).require_free_poi()
    level = validation.validate_level(level)
    kind = validation.validate_kind(kind)
    # Resolve the defaults of the options.
    uses_named_priors = priors is None or (isinstance(priors, str) and priors == "all")
    if uses_named_priors:
        prior_specs: list[Any] = list_default_priors(
            model, DEFAULT_PRIORS if priors is None else NAMES
        )
    else:
        prior_specs = validation.convert_to_list(priors)
    if not prior_specs:
        raise ModelError("priors must not be empty")
    for prior_spec in prior_specs:  # an unknown name raises here, instead of giving a failed row
        parse_prior(prior_spec, model.poi)
    if nuisance_priors is None:
        nuisance_priors = uses_named_priors
    if cutoffs is True:
        cutoffs = variations.compute_default_cutoffs(model)

    # Define the rows. Those of ``prior_specs`` must come first, for `add_bound_variations`.
    baseline = prior_specs[0]
    requested = [variations.vary_poi_prior(prior_spec) for prior_spec in prior_specs]
    for base_prior in _expand_option(nuisance_priors, DEFAULT_BASE_PRIORS):
        if variation := variations.vary_base_prior(model, baseline, base_prior):
            requested.append(variation)
    for shape in _expand_option(shapes, variations.SHAPES):
        requested.append(variations.vary_constraint_shape(model, baseline, shape))
    for exponent in _expand_option(exponents, DEFAULT_EXPONENTS):
        requested.append(variations.vary_poi_prior(Power(exponent), variations.EXPONENT, exponent))
    for cutoff in _expand_option(cutoffs, ()):
        prior = Power(0, high=cutoff)
        requested.append(variations.vary_poi_prior(prior, variations.CUTOFF, cutoff))
    for factor in ("prior", "likelihood"):
        for power in _expand_option(power_scaling, DEFAULT_POWERS):
            requested.append(variations.vary_power(baseline, factor, power))

    study = _SensitivityStudy(PosteriorSolver(model, engine, rtol, seed), level, kind)
    study.add_variations(requested)
    study.add_bound_variations(prior_specs)
    study.synchronize_draws()
    return study.build_result()


def list_default_priors(model: Model, names: Sequence[str] = DEFAULT_PRIORS) -> list[str | None]:
    """Return the prior ``names``, after ``None`` if ``model`` declares a prior on its POI."""
    if model.likelihood.poi_prior is None:
        return [*names]
    return [None, *names]


def _expand_option(option: Any, default_values: Sequence[Any]) -> list[Any]:
    """Return the values of a scan option: the defaults for ``True``, and none for ``False``."""
    if isinstance(option, bool):
        return list(default_values) if option else []
    return validation.convert_to_list(option)


class _SensitivityStudy:
    """The rows of a study as they are solved. Each row index has a solution or a failure."""

    def __init__(self, solver: PosteriorSolver, level: float, kind: str) -> None:
        self._solver = solver
        self._level = level
        self._kind = kind
        self._variations: list[Variation] = []
        self._solutions: dict[int, _RowSolution] = {}
        self._failures: dict[int, Failure] = {}

    @property
    def _baseline(self) -> _RowSolution | None:
        """The first row that has a solution, from which shifts are measured."""
        return next(iter(self._solutions.values()), None)

    def add_variations(self, added_variations: Sequence[Variation]) -> None:
        """Append a row for each of ``added_variations``, and solve it."""
        problems: dict[int, tuple[PosteriorSolver, ResolvedPrior]] = {}
        for index, variation in enumerate(added_variations, start=len(self._variations)):
            problem = run_with_status(partial(variation.build_problem, self._solver))
            if isinstance(problem, Failure):
                self._failures[index] = problem
            else:
                problems[index] = problem
        self._variations += added_variations
        # With all weights registered first, the solver can serve these rows from one evaluation.
        self._solver.shared_weights += [
            prior.weight
            for solver, prior in problems.values()
            if solver is self._solver and prior.weight
        ]

        with progress.track_task("Priors", len(problems)) as advance:
            for index, (solver, prior) in problems.items():
                solution = run_with_status(partial(self._solve_problem, solver, prior))
                if isinstance(solution, Failure):
                    self._failures[index] = solution
                else:
                    self._solutions[index] = solution
                advance(1)

    def add_bound_variations(self, prior_specs: Sequence[Any]) -> None:
        """Add rows that move the active declared bounds.

        The existing rows must start with those of ``prior_specs``. Each bound is moved once, under
        the first of these priors whose posterior depends on it.
        """
        bound_variations: list[Variation] = []
        moved_bounds: set[ParameterBound] = set()
        for index, prior_spec in enumerate(prior_specs):
            if index not in self._solutions:
                continue
            new_bounds = [
                bound
                for bound in self._solutions[index].posterior.active_bounds
                if bound.is_declared and bound not in moved_bounds
            ]
            bound_variations += build_bound_variations(self._solver, prior_spec, new_bounds)
            moved_bounds.update(new_bounds)
        if bound_variations:
            self.add_variations(bound_variations)

    def synchronize_draws(self) -> None:
        """Recompute each interval whose sample a later row has extended.

        Every row then uses the same draws, so that their errors cancel in differences.
        """
        for index, solution in self._solutions.items():
            if solution.posterior.include_new_draws():
                with suppress(BayesnuisError):
                    self._solutions[index] = self._compute_solution(solution.posterior)

    def build_result(self) -> Sensitivity:
        """Assemble the table, the comparison with the profile likelihood, and the verdict."""
        model = self._solver.original_model
        rows = [self._build_row(index) for index in range(len(self._variations))]
        notes = self._collect_notes(rows)
        minos_interval = volume_effect = None
        try:
            minos_interval = Minos(kind=self._kind).compute_interval(model, self._level)
            volume_effect = self._compute_volume_effect()
        except BayesnuisError as error:
            notes.append(f"The profile likelihood is left out: {error}.")
        curves = self._tabulate_posteriors()
        width = _compute_width(self._baseline) if self._baseline else math.nan
        verdict, spread, driver = build_verdict(rows, width, minos_interval)
        is_sampled = any(
            solution.posterior.seed is not None for solution in self._solutions.values()
        )
        return Sensitivity(
            rows=tuple(rows),
            level=self._level,
            kind=self._kind,
            verdict=verdict,
            spread=spread,
            driver=driver,
            anchor=minos_interval,
            volume=volume_effect,
            posteriors=tuple(curves),
            notes=tuple(dict.fromkeys([*notes, *model.notes])),
            seed=self._solver.seed if is_sampled else None,
            poi=model.poi,
            unit=model.unit,
        )

    def _solve_problem(self, solver: PosteriorSolver, prior: ResolvedPrior) -> _RowSolution:
        """Compute the posterior under ``prior``, and its interval."""
        return self._compute_solution(Posterior(solver, prior))

    def _compute_solution(self, posterior: Posterior) -> _RowSolution:
        """Return ``posterior`` with its interval at the level and kind of the study."""
        return _RowSolution(posterior, posterior.interval(self._level, kind=self._kind))

    def _build_row(self, index: int) -> SensitivityRow:
        """Return a row with its interval and shift, or with the reason why it has none."""
        variation = self._variations[index]
        row = SensitivityRow(
            prior=variation.prior_label,
            nuisance_prior=variation.nuisance_label,
            kind=self._kind,
            choice=variation.choice,
            setting=variation.setting,
        )
        if failure := self._failures.get(index):
            # A variation may be invalid for this model, such as a cutoff below the POI's range.
            is_invalid = isinstance(failure.error, ModelError)
            status = Status.NOT_APPLICABLE if is_invalid else failure.status
            return dataclasses.replace(row, status=status, note=f"{failure.reason}.")
        solution, baseline = self._solutions[index], self._baseline
        assert baseline is not None
        shift, shift_error = _compute_shift(solution, baseline)
        return dataclasses.replace(
            row,
            lower=solution.interval.lower,
            upper=solution.interval.upper,
            error=solution.interval.error,
            shift=shift,
            shift_error=shift_error,
        )

    def _collect_notes(self, rows: Sequence[SensitivityRow]) -> list[str]:
        """Return each note of the intervals once, prefixed by its rows unless all rows have it."""
        row_names_by_note: dict[str, list[str]] = {}
        requested_names = set()
        for index, solution in self._solutions.items():
            row = rows[index]
            notes = list(solution.interval.notes)
            if row.choice == DECLARED_BOUNDS:
                # A row that moves a bound names it, and needs no note on it.
                bound_notes = select_bound_notes(notes)
                notes = [note for note in notes if note not in bound_notes]
            else:
                requested_names.add(row.name)
            for note in notes:
                row_names_by_note.setdefault(note, []).append(row.name)
        return [
            note if requested_names <= set(row_names) else f"{' | '.join(row_names)}: {note}"
            for note, row_names in row_names_by_note.items()
        ]

    def _compute_volume_effect(self) -> VolumeEffect | None:
        """Return the volume effect of the first flat-prior row, if it has nuisance parameters."""
        for index, solution in self._solutions.items():
            variation = self._variations[index]
            labels = (variation.prior_label, variation.nuisance_label)
            if labels == ("flat", DEFAULT_NUISANCE_PRIOR):
                if not solution.posterior.model.nuisances:
                    return None
                return compute_volume_effect(solution.posterior, self._level, self._kind)
        return None

    def _tabulate_posteriors(self) -> list[PosteriorCurve]:
        """Return a curve to plot for each prior on the POI, over a common range if possible."""
        posteriors = [
            solution.posterior
            for index, solution in self._solutions.items()
            if self._variations[index].choice == variations.POI_PRIOR
        ]
        if not posteriors:
            return []
        ranges = [posterior.extent for posterior in posteriors]
        common_lower = min(lower for lower, _ in ranges)
        common_upper = max(upper for _, upper in ranges)
        curves = []
        for posterior, (lower, upper) in zip(posteriors, ranges, strict=True):
            if common_upper - common_lower < _MAX_RANGE_RATIO * (upper - lower):
                curves.append(posterior.tabulate_curve((common_lower, common_upper)))
            else:
                curves.append(posterior.tabulate_curve((lower, upper)))
        return curves


def _compute_width(solution: _RowSolution) -> float:
    """Return the width of the interval or, if it is unbounded, of the central one at its level."""
    interval = solution.interval
    if math.isfinite(interval.upper - interval.lower):
        return interval.upper - interval.lower
    return float(
        np.ptp(solution.posterior.density.curve.compute_credible_set(interval.level, "central"))
    )


def _compute_shift(solution: _RowSolution, baseline: _RowSolution) -> tuple[float, float]:
    """Return the shift from ``baseline`` of the end that moves most, and its numerical error."""
    interval, baseline_interval = solution.interval, baseline.interval
    density, baseline_density = solution.posterior.density, baseline.posterior.density
    lower_shift, upper_shift = (
        0.0 if end == baseline_end else end - baseline_end  # equal ends may be infinite
        for end, baseline_end in zip(interval, baseline_interval, strict=True)
    )
    end_index, shift = (
        (1, upper_shift) if abs(upper_shift) >= abs(lower_shift) else (0, lower_shift)
    )
    if isinstance(density, DensityTabulation) or isinstance(baseline_density, DensityTabulation):
        if density is baseline_density:
            return shift, 0.0
        return shift, math.hypot(interval.error, baseline_interval.error)

    # Both posteriors are sampled. The sum of the squared jackknife deviations is the variance.
    deviations = density.compute_jackknife_deviations(
        interval.pieces, interval.level, interval.kind
    )[:, end_index]
    baseline_deviations = baseline_density.compute_jackknife_deviations(
        baseline_interval.pieces, baseline_interval.level, baseline_interval.kind
    )[:, end_index]
    if (
        density.sample is baseline_density.sample
        and density.draw_count == baseline_density.draw_count
    ):
        # On the same draws the errors are correlated, and partly cancel.
        return shift, math.sqrt(((deviations - baseline_deviations) ** 2).sum())
    return shift, math.sqrt(deviations @ deviations + baseline_deviations @ baseline_deviations)

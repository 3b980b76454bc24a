"""Find the nominal level, or the MINOS cut, at which a method attains a target coverage.

The *nominal level* is the level that is passed to the method. MINOS, the profile-likelihood
interval, converts it to a *cut* on Δ(−2 ln L). Coverage increases with the nominal level, so
`calibrate` brackets it with repeated `coverage` studies on the same toys. If the study is an exact
sum, it may also have the *saw-tooth*: the coverage between the scanned true values.
"""

import dataclasses
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

import numpy as np

from bayesnuis import validation
from bayesnuis.columns import ERROR_COLUMN, Column
from bayesnuis.diagnostics.coverage import verdicts
from bayesnuis.diagnostics.coverage.budget import DEFAULT_BUDGET_SECONDS, predict_seconds
from bayesnuis.diagnostics.coverage.ensembles import CoverageEnsemble
from bayesnuis.diagnostics.coverage.result import Coverage
from bayesnuis.diagnostics.coverage.study import build_evaluators, coverage, run_method_trial
from bayesnuis.diagnostics.coverage.toy_evaluation import ToyEvaluator
from bayesnuis.errors import ModelError, NotApplicable
from bayesnuis.methods.likelihood_ratio.minos import Minos
from bayesnuis.models.model import Model
from bayesnuis.numerics.arrays import StoredFloats
from bayesnuis.results import PoiResult, format_percent

_NORMAL = NormalDist()

# The search runs in z = Φ⁻¹(nominal level).
_SEARCH_HALF_WIDTH = 3.0  # around the z of the target level
_MAX_Z = 7.0  # 1 − Φ(7) is 1e-12, which a float near 1 still resolves
_MIN_Z_TOLERANCE = 1e-4
_NOISE_FRACTION = 0.1  # the search ends at this fraction of the binomial error of the toys
_BATCHED_LEVEL_COUNT = 15  # levels in one study, for a method to which they cost no more than one

_TOY_GROWTH = 1.2  # the factor between the toy counts that are considered
_STORED_CLAIM = "The coverage holds"


@dataclass(frozen=True, repr=False)
class Calibration(PoiResult):
    """The setting at which a method attains a target coverage. `calibrate` returns it.

    Attributes
    ----------
    method, kind : str
        The name of the method, and its kind of interval.
    level : float
        The target coverage.
    nominal : float
        The level at which to run the method.
    delta : float
        For MINOS, the equivalent cut on Δ(−2 ln L); NaN for other methods.
    error : float
        The error of ``nominal``, from the search and from the toys.
    before, after : float
        The lowest coverage with the method at ``level``, and at ``nominal``.
    tried, floors : ndarray, shape (tried_count,)
        The nominal levels that were evaluated, in increasing order, and the lowest coverage at
        each.
    ensemble : str
        A description of what varies between the toys.
    toys : int or None
        The number of toys at each point: 0 for exact sums, or ``None`` if it was not stored.
    """

    method: str
    kind: str
    level: float
    nominal: float
    delta: float
    error: float
    before: float
    after: float
    tried: StoredFloats
    floors: StoredFloats
    ensemble: str
    toys: int | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "notes", tuple(map(_remove_stored_claim, self.notes)))

    @property
    def status(self) -> str:
        """``"covers"`` if a shortfall of a tenth of 1 − level is excluded, else ``"undecided"``.

        Coverage rises with the nominal level, so choosing that level from the same toys does not
        raise the error rate of the test.
        """
        if self.toys:
            is_excluded = verdicts.excludes_shortfall(self.after, self.toys, self.level)
        else:
            is_excluded = self.toys == 0 or self.seed is None
        return verdicts.COVERS if is_excluded else verdicts.UNDECIDED

    @property
    def verdict(self) -> str:
        """`status` in a sentence."""
        subject = f"At the nominal level {self.nominal:.4g}, {self.method}"
        threshold = format_percent(verdicts.get_coverage_threshold(self.level))
        if self.status == verdicts.COVERS:
            return f"{subject} covers: {threshold} or less is excluded."
        if self.toys is None:
            return f"{subject} is undecided: the stored result does not give its number of toys."
        return f"{subject} is undecided: {self.toys:,} toys do not exclude {threshold}."

    @property
    def title(self) -> str:
        """The heading, with the target coverage."""
        return f"Calibration for {format_percent(self.level)} coverage of {self.poi}"

    def build_table_rows(self) -> list[dict[str, Any]]:
        """Return one record, which has the column ``delta`` only for MINOS."""
        record = {
            "method": self.method,
            "kind": self.kind,
            "nominal": self.nominal,
            "error": self.error,
        }
        if not math.isnan(self.delta):
            record["delta"] = self.delta
        return [record | {"lowest_before": self.before, "lowest_after": self.after}]

    def declare_columns(self) -> Iterable[Column]:
        """Declare the error of the nominal level."""
        return (ERROR_COLUMN,)

    def collect_remarks(self) -> tuple[str, ...]:
        """Return the verdict, the description of the ensemble, and the notes."""
        return (self.verdict, f"The ensemble is {self.ensemble}.", *self.notes)


def _remove_stored_claim(note: str) -> str:
    """Reword the note in which a result that was stored without its toy count claims coverage."""
    if not note.startswith(_STORED_CLAIM):
        return note
    scope, _, _ = note.removeprefix(_STORED_CLAIM).partition(",")
    return f"Coverage was checked{scope}."


def calibrate(
    model: Model,
    method: Any,
    *,
    truth: Any,
    level: float,
    between: bool = True,
    toys: int | str | None = None,
    seed: int | None = None,
    executor: Any = None,
    ensemble: str = "frequentist",
    **options: Any,
) -> Calibration:
    """Find the lowest nominal level at which ``method`` has a coverage of ``level`` at every point.

    The search uses the same toys at every nominal level. Failed and improper toys are misses.

    Parameters
    ----------
    model : Model
        The model that the method analyzes.
    method : Method
        The interval method. The ``delta`` of a `Minos` is ignored.
    truth : float or sequence of float
        The true values of the POI.
    level : float
        The target coverage.
    between : bool, default True
        Whether to require the coverage between the truths too, if `coverage` resolves the
        saw-tooth.
    toys : int or "exact", optional
        As in `coverage`. The default number is raised until it can give the verdict "covers", if
        that fits in the default time budget.
    seed : int, optional
        The seed of the toys. By default a new one is drawn.
    executor : optional
        Where the studies run, as in `coverage`.
    ensemble : {"frequentist", "prior", "conditional"}, default "frequentist"
        As in `coverage`.
    **options
        The options ``nuisance``, ``hold``, ``generator`` and ``total`` of `coverage`.

    Returns
    -------
    Calibration

    Raises
    ------
    NotApplicable
        If even the highest level of the search does not attain the coverage.
    """
    level = validation.validate_level(level)
    seed = validation.resolve_seed(seed)
    if isinstance(method, Minos):
        method = dataclasses.replace(method, delta=None)
    toy_ensemble = CoverageEnsemble(model, truth, kind=ensemble, **options)
    (evaluator,) = build_evaluators([method], toy_ensemble.model, [level])
    run_method_trial(evaluator, toy_ensemble)

    def run_study(
        levels: list[float], toys: int | str | None, intervals: int | str | None
    ) -> Coverage:
        study = coverage(
            model,
            method,
            truth=toy_ensemble.truths,
            level=levels,
            toys=toys,
            executor=executor,
            seed=seed,
            ensemble=ensemble,
            intervals=intervals,
            budget_seconds=0,  # every level needs the same toys
            **options,
        )
        return study if between else dataclasses.replace(study, teeth=())

    # The study at the target level determines the toys, and whether there is a saw-tooth.
    may_have_curve = between and toys in (None, "exact")
    initial = run_study([level], toys, None if may_have_curve else 0)
    if toys is None and not initial.exact:
        decisive_count = _choose_toy_count(evaluator, initial.rows[0].toys, len(toy_ensemble))
        if decisive_count != initial.rows[0].toys:
            initial = run_study([level], decisive_count, 0)
    # ``toy_count`` is 0 for exact sums, and `Coverage.teeth` holds the saw-tooth curves.
    toy_count = initial.rows[0].toys
    has_curve = bool(initial.teeth)
    has_cheap_levels = evaluator.is_batched and not evaluator.is_random and not has_curve
    binomial_error = 0.0 if initial.exact else math.sqrt(level * (1 - level) / toy_count)

    # Narrow a bracket whose upper end attains the target coverage.
    lower_level, nominal_level, min_coverages = _search_nominal_level(
        lambda levels: run_study(levels, toy_count or toys, "all" if has_curve else 0),
        initial,
        binomial_error,
        levels_per_study=_BATCHED_LEVEL_COUNT if has_cheap_levels else 1,
    )
    tried_levels = np.array(sorted(min_coverages))
    tried_coverages = np.array([min_coverages[tried_level] for tried_level in tried_levels])
    # Propagate the binomial error through the inverse of the coverage curve.
    error_band = np.interp(
        [level - binomial_error, level + binomial_error],
        np.maximum.accumulate(tried_coverages),
        tried_levels,
    )
    scope = "over the whole range" if has_curve else "at the scanned points"
    scope_note = f"Coverage was checked {scope}, and may be lower elsewhere."
    return Calibration(
        method=initial.rows[0].method,
        kind=initial.rows[0].kind,
        level=level,
        nominal=nominal_level,
        delta=_compute_delta(method, nominal_level),
        error=max(nominal_level - lower_level, float(error_band[1] - error_band[0]) / 2),
        before=min_coverages[level],
        after=min_coverages[nominal_level],
        tried=tried_levels,
        floors=tried_coverages,
        ensemble=initial.ensemble,
        poi=model.poi,
        unit=model.unit,
        notes=(scope_note, *toy_ensemble.build_notes(), *model.notes),
        seed=None if initial.exact and not evaluator.is_random else seed,
        toys=toy_count,
    )


def _choose_toy_count(evaluator: ToyEvaluator, initial_count: int, point_count: int) -> int:
    """Raise the toy count until a coverage equal to the level gives "covers", within the budget."""
    (level,) = evaluator.levels
    toy_count = initial_count
    while not verdicts.excludes_shortfall(level - 1 / toy_count, toy_count, level):
        toy_count = math.ceil(_TOY_GROWTH * toy_count)
        added_seconds = point_count * predict_seconds(evaluator, toy_count - initial_count)
        if added_seconds > DEFAULT_BUDGET_SECONDS:
            return initial_count  # more toys would cost time and still not decide
    return toy_count


def _find_min_coverages(study: Coverage) -> dict[float, float]:
    """Return the lowest coverage at each level, between the truths too if that is known."""
    min_coverages = dict.fromkeys(study.levels, 1.0)
    for row in study.rows:
        min_coverages[row.level] = min(min_coverages[row.level], row.coverage)
    for curve in study.teeth:
        min_coverages[curve.level] = min(min_coverages[curve.level], float(curve.coverage.min()))
    return min_coverages


def _search_nominal_level(
    run_study: Callable[[list[float]], Coverage],
    initial: Coverage,
    binomial_error: float,
    levels_per_study: int,
) -> tuple[float, float, dict[float, float]]:
    """Bracket the lowest sufficient nominal level by repeated subdivision in z = Φ⁻¹(level).

    Parameters
    ----------
    run_study : callable
        Returns the coverage at a list of nominal levels.
    initial : Coverage
        The study whose only level is the target coverage.
    binomial_error : float
        The error of a coverage from the toys, or 0 for exact sums.
    levels_per_study : int
        The number of interior levels in each step; 1 gives bisection.

    Returns
    -------
    lower_level, upper_level : float
        The final bracket. ``upper_level`` attains the target coverage.
    min_coverages : dict of float to float
        The lowest coverage at each evaluated level.
    """
    (target_level,) = initial.levels
    target_z = _NORMAL.inv_cdf(target_level)
    lower_z = target_z - _SEARCH_HALF_WIDTH
    upper_z = min(target_z + _SEARCH_HALF_WIDTH, _MAX_Z)
    if upper_z <= target_z:
        raise ModelError(f"the level {target_level!r} is too near 1 to calibrate")
    # If the upper end of the initial bracket is insufficient, so is every level in it.
    widest_study = run_study([_NORMAL.cdf(upper_z)])
    min_coverages = _find_min_coverages(initial) | _find_min_coverages(widest_study)
    if min_coverages[widest_study.levels[0]] < target_level:
        raise NotApplicable(
            f"no level gives {format_percent(target_level)} coverage throughout: "
            f"{widest_study.verdict} Leave such truths out of the scan, or take another kind of "
            "interval"
        )

    z_tolerance = max(_MIN_Z_TOLERANCE, _NOISE_FRACTION * binomial_error / _NORMAL.pdf(target_z))
    while upper_z - lower_z > z_tolerance:
        z_grid = np.linspace(lower_z, upper_z, levels_per_study + 2).tolist()
        levels = [_NORMAL.cdf(z) for z in z_grid[1:-1]]
        min_coverages |= _find_min_coverages(run_study(levels))
        # Keep the grid cell above the highest insufficient level. The indices are into ``z_grid``.
        insufficient_indices = [
            i for i, level in enumerate(levels, start=1) if min_coverages[level] < target_level
        ]
        lower_index = max(insufficient_indices, default=0)
        lower_z, upper_z = z_grid[lower_index], z_grid[lower_index + 1]
    return _NORMAL.cdf(lower_z), _NORMAL.cdf(upper_z), min_coverages


def _compute_delta(method: object, nominal_level: float) -> float:
    """Return the cut on Δ(−2 ln L) of MINOS at ``nominal_level``, or NaN if there is none."""
    if isinstance(method, Minos) and method.compute_root_threshold(nominal_level) > 0:
        return method.compute_root_threshold(nominal_level) ** 2
    return math.nan

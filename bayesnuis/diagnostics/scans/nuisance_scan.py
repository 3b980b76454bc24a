"""The interval of the POI as a function of the value at which a nuisance parameter is fixed.

Normally a method *eliminates* a nuisance parameter, by integrating or maximizing over it. The scan
shows what each value of one parameter would give instead, with the others still eliminated.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from bayesnuis import progress, validation
from bayesnuis.diagnostics.scans.base import IntervalScan, try_interval
from bayesnuis.diagnostics.systematics.refits import Refitter
from bayesnuis.errors import BayesnuisError, ModelError
from bayesnuis.methods.base import adapt_method
from bayesnuis.methods.bayes import Bayes
from bayesnuis.models.active_bounds import select_bound_notes
from bayesnuis.models.model import Model, require_model
from bayesnuis.numerics.arrays import Floats
from bayesnuis.status import Status

# Far above any real scan; more values are rejected before any work.
_MAX_VALUE_COUNT = 10_000
_DEFAULT_VALUE_COUNT = 11


@dataclass(frozen=True)
class NuisanceScanRow:
    """The result at one value of the scanned parameter.

    Attributes
    ----------
    held : float
        The value at which the parameter is fixed.
    lower, upper, error : float
        The interval of the POI, and its numerical error.
    estimate : float
        The best fit of the POI.
    deficit : float
        The increase of −2 ln L over its global minimum.
    status : Status
        ``"ok"``, or why there is no interval.
    """

    held: float
    lower: float = math.nan
    upper: float = math.nan
    error: float = math.nan
    estimate: float = math.nan
    deficit: float = math.nan
    status: Status = Status.OK


@dataclass(frozen=True, repr=False)
class HeldScan(IntervalScan):
    """Intervals of the POI against the value of a nuisance parameter.

    Attributes
    ----------
    rows : tuple of NuisanceScanRow
        One for each value, in the order of the scan.
    name : str
        The nuisance parameter.
    overall : tuple of float
        The interval with that parameter eliminated.
    """

    rows: tuple[NuisanceScanRow, ...]
    name: str
    overall: tuple[float, float] = (math.nan, math.nan)

    @property
    def title(self) -> str:
        return f"{self.interval_label} with {self.name} fixed: {self.method}"

    def build_table_rows(self) -> list[dict[str, Any]]:
        return [dict(vars(row)) for row in self.rows]


def scan_nuisance(
    model: Model,
    name: str,
    values: ArrayLike | None = None,
    *,
    method: Any = None,
    level: float,
    seed: int | None = None,
) -> HeldScan:
    """Compute the interval of the POI with one nuisance parameter fixed at each of several values.

    Parameters
    ----------
    model : Model
        The model and its data.
    name : str
        A free nuisance parameter.
    values : array_like, optional
        By default, 11 values that span twice its fitted errors, within its bounds.
    method : Method, optional
        By default, ``Bayes()``.
    level : float
        The credibility or confidence level.
    seed : int, optional
        By default a new one, which the result records.

    Returns
    -------
    HeldScan
        A value at which the method fails is a row with its status.
    """
    interval_method = adapt_method(Bayes() if method is None else method)
    level, seed = validation.validate_level(level), validation.resolve_seed(seed)
    require_model(model).require_free_poi()
    name = validation.validate_choice(name, model.nuisances, "nuisance parameter")
    if model.likelihood.missing_role_message:
        interval_method.check(model)
    scan_values = (
        _choose_default_values(model, name)
        if values is None
        else validation.validate_array(values, "values")
    )
    if len(scan_values) > _MAX_VALUE_COUNT:
        raise ModelError(f"a scan takes at most {_MAX_VALUE_COUNT} values, got {len(scan_values)}")
    # All variants are built first, so that an invalid value raises before any interval is computed.
    variants = [model.fix(**{name: value}) for value in scan_values.tolist()]
    rows = []
    # By status: only the first value that has each status gets a note.
    failure_notes: dict[str, str] = {}
    bound_notes: list[str] = []
    with progress.track_task(f"Scanning {name}", len(scan_values)) as advance:
        for value, variant in zip(scan_values.tolist(), variants, strict=True):
            # One seed for every value keeps the noise of sampling from roughening the curve.
            interval, status = try_interval(variant, interval_method, level, seed)
            estimate, deficit = _fit_variant(model, variant)
            rows.append(
                NuisanceScanRow(
                    value, interval.lower, interval.upper, interval.error, estimate, deficit, status
                )
            )
            bound_notes += select_bound_notes(interval.notes)
            if status != Status.OK:
                cause = "the interval is empty." if interval.empty else interval.notes[0]
                failure_notes.setdefault(status, f"At {name} = {value:g}: {cause}")
            advance(1)
    overall = try_interval(model, interval_method, level, seed)[0]
    bound_notes += select_bound_notes(overall.notes)
    return HeldScan(
        tuple(rows),
        name,
        (overall.lower, overall.upper),
        level=level,
        kind=interval_method.kind,
        method=interval_method.name,
        notes=tuple(dict.fromkeys([*failure_notes.values(), *bound_notes, *model.notes])),
        seed=seed,
        poi=model.poi,
        unit=model.unit,
    )


def _fit_variant(model: Model, variant: Model) -> tuple[float, float]:
    """Return the best fit of the POI in ``variant``, and the increase of −2 ln L there."""
    try:
        deficit = max(
            2 * (model.profile.max_log_likelihood - variant.profile.max_log_likelihood), 0.0
        )
    except BayesnuisError:
        return math.nan, math.nan
    return float(variant.profile.best[model.layout.poi_index]), deficit


def _choose_default_values(model: Model, name: str) -> Floats:
    """Return values within two profile errors of the best fit of the parameter ``name``."""
    index = model.parameters.index(name)
    likelihood = model.likelihood
    lower, upper = likelihood.lower[index], likelihood.upper[index]
    lower_error, upper_error = Refitter(model.profile).find_profile_errors(index).distances
    best_value = model.profile.best[index]
    low, high = max(best_value - 2 * lower_error, lower), min(best_value + 2 * upper_error, upper)
    if not math.isfinite(high - low):
        raise ModelError(f"the data do not confine {name} to a range; give the values to scan")
    return np.linspace(low, high, _DEFAULT_VALUE_COUNT)

"""Expected limits: the distribution of a method's upper end if there is no signal.

`quantiles` computes the bands, with `brackets` for fast methods and `ranking` for slow ones. For a
blind analysis, `blinding` first replaces the data, with the checks in `control_data`.

A *band* of k standard deviations is the range between the Φ(−k) and Φ(k) quantiles of the limit,
where Φ is the standard normal CDF. A *blind* analysis does not read the data of its signal region.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from bayesnuis import progress, validation
from bayesnuis.diagnostics.expected.blinding import build_blind_model
from bayesnuis.diagnostics.expected.quantiles import (
    LimitQuantileCalculator,
    compute_cls_quantiles,
)
from bayesnuis.diagnostics.expected.result import Expected, ExpectedScan, ExpectedScanRow
from bayesnuis.errors import ModelError, NotApplicable
from bayesnuis.execution.chunks import map_chunks, validate_executor
from bayesnuis.methods.base import Method, adapt_method, interval
from bayesnuis.methods.upper_limits.cls import CLs
from bayesnuis.models.active_bounds import (
    describe_bounds,
    find_fit_bounds,
    select_bound_notes,
)
from bayesnuis.models.model import Model, require_model
from bayesnuis.status import Failure, run_with_status
from bayesnuis.toys.hypothesis_tests import MAX_TOY_COUNT
from bayesnuis.toys.regimes import get_background_only_poi

__all__ = ["Expected", "ExpectedScan", "ExpectedScanRow", "expected", "expected_scan"]

_MAX_BAND_SIGMAS = 4.0
_MIN_TOY_COUNT = 100


def expected(
    model: Model,
    method: Any,
    *,
    level: float,
    bands: Sequence[float] = (1, 2),
    nuisance: str = "fit",
    control_regions: str | Sequence[str] = (),
    toys: int | None = None,
    executor: Any = None,
    seed: int | None = None,
) -> Expected:
    """Compute the median and the bands of the upper end that ``method`` gives with no signal.

    A model with a few counts is summed exactly, and other models use toys. An expensive method
    runs only on the toys nearest to each band edge, as ranked by their profile likelihood. `CLs`
    uses its configured calculator.

    Parameters
    ----------
    model : Model
        The model and its data.
    method : Method
        Any method that has an upper end.
    level : float
        The confidence or credibility level.
    bands : sequence of float, default (1, 2)
        The half-widths of the bands, in standard deviations; each is at most 4.
    nuisance : {"fit", "measured"}, default "fit"
        The true nuisance parameters: their ``"fit"`` to the data with no signal, which is the LHC
        convention, or as ``"measured"``, for an analysis that is still blind. A blind result has
        no observed limit, and reads no data in bins where the signal contributes.
    control_regions : str or sequence of str, default ()
        Channels or bins that a blind result may read although they contain some signal.
    toys : int, optional
        Use this many toys, at least 100, whatever the model. By default the calculation is chosen
        automatically.
    executor : optional
        Where the limits of toys are computed, as in `coverage`.
    seed : int, optional
        The seed of the toys. By default a new one is drawn.

    Returns
    -------
    Expected

    Raises
    ------
    NotApplicable
        If ``method`` gives a lower limit, or a blind model's background cannot be determined.
    """
    limit_method = adapt_method(method)
    level = validation.validate_level(level)
    seed = validation.resolve_seed(seed)
    _validate_options(limit_method, toys, executor)
    sigmas = _convert_bands_to_sigmas(bands)
    require_model(model).require_free_poi()
    is_blind, region_names = _validate_blinding(nuisance, control_regions)

    # The toys are drawn from ``toy_model`` at its fit with no signal.
    if is_blind:
        toy_model, notes = build_blind_model(model, region_names)
        # This interval only gives the method's name and cost. Some methods need integer counts.
        observed = interval(_round_main_counts(toy_model), limit_method, level=level, seed=seed)
    else:
        toy_model, notes = model, []
        observed = interval(model, limit_method, level=level, seed=seed)
        if model.nuisances:
            notes.append(
                "The true nuisance parameters are at their fit to the data with no signal."
            )

    if isinstance(limit_method, CLs) and toys is None:
        quantiles = compute_cls_quantiles(limit_method, toy_model, sigmas, level, seed, executor)
    else:
        calculator = LimitQuantileCalculator(limit_method, toy_model, sigmas, level, seed, executor)
        quantiles = calculator.compute_quantiles(observed, toys)

    # Report the parameter bounds that affect the fits at no signal or at any of the limits.
    tested_values = [get_background_only_poi(toy_model), *quantiles.limits]
    if not is_blind:
        tested_values.append(observed.upper)
    is_asimov = quantiles.calculation == "asimov"
    active_bounds = find_fit_bounds(toy_model, tested_values, include_nearby=not is_asimov)
    bound_notes = describe_bounds(active_bounds) or select_bound_notes(observed.notes)
    notes += [*quantiles.notes, *bound_notes, *toy_model.notes]
    return Expected(
        sigmas=sigmas,
        limits=tuple(np.maximum.accumulate(quantiles.limits).tolist()),
        errors=tuple(map(float, quantiles.errors)),
        observed=math.nan if is_blind else observed.upper,
        observed_error=math.nan if is_blind else observed.error,
        level=level,
        method=observed.method,
        calculation=quantiles.calculation,
        notes=tuple(dict.fromkeys(notes)),
        seed=seed if quantiles.is_random or observed.seed is not None else None,
        poi=model.poi,
        unit=model.unit,
        kind=observed.kind,
        blind=is_blind,
    )


def expected_scan(
    models: Mapping[float, Model] | Iterable[tuple[float, Model]],
    method: Any,
    *,
    level: float,
    label: str = "mass",
    bands: Sequence[float] = (1, 2),
    nuisance: str = "fit",
    control_regions: str | Sequence[str] = (),
    toys: int | None = None,
    executor: Any = None,
    seed: int | None = None,
) -> ExpectedScan:
    """Run `expected` for the model at each value of a scan. Its plot is the standard band plot.

    A point that fails gives a row with its status, and a gap in the plot.

    Parameters
    ----------
    models : mapping of float to Model, or iterable of (float, Model)
        The model at each value of the scanned quantity.
    method, level, bands, nuisance, control_regions, toys, seed
        As in `expected`, with the same defaults. Every point uses the same seed.
    label : str, default "mass"
        The name of the scanned quantity.
    executor : optional
        Where the points run, as in `coverage`.

    Returns
    -------
    ExpectedScan

    Raises
    ------
    BayesnuisError
        The error of the first point, if every point fails.
    """
    limit_method = adapt_method(method)
    level = validation.validate_level(level)
    seed = validation.resolve_seed(seed)
    _validate_options(limit_method, toys, executor)
    _convert_bands_to_sigmas(bands)  # raises once here, instead of at every point
    _, region_names = _validate_blinding(nuisance, control_regions)
    models_by_value = _validate_scan_models(models, label)

    compute_limits = partial(
        expected,
        method=limit_method,
        level=level,
        bands=bands,
        nuisance=nuisance,
        control_regions=region_names,
        toys=toys,
        seed=seed,
    )

    def compute_point(model: Model) -> Expected | Failure:
        with progress.use_display(None):
            return run_with_status(partial(compute_limits, model))

    values = sorted(models_by_value)
    results = map_chunks(
        compute_point,
        [models_by_value[value] for value in values],
        executor=executor,
        description=f"Limits along {label}",
    )
    return _build_scan(dict(zip(values, results, strict=True)), str(label), level, seed)


def _build_scan(
    results: Mapping[float, Expected | Failure], label: str, level: float, seed: int
) -> ExpectedScan:
    """Combine the ``results`` of the points. A note that all of them have is kept once."""
    successes = [result for result in results.values() if isinstance(result, Expected)]
    if not successes:
        raise next(result.error for result in results.values() if isinstance(result, Failure))
    first = successes[0]
    common_notes = [
        note for note in first.notes if all(note in result.notes for result in successes)
    ]
    rows = []
    point_notes = []
    for value, result in results.items():
        prefix = f"At {label} = {value:g}"
        if isinstance(result, Expected):
            rows.append(ExpectedScanRow(value, result))
            bound_notes = select_bound_notes(result.notes)
            point_notes += [f"{prefix}: {note}" for note in bound_notes if note not in common_notes]
        else:
            rows.append(ExpectedScanRow(value, None, result.status))
            point_notes.append(f"{prefix}: {result.reason}")
    return ExpectedScan(
        rows=tuple(rows),
        label=label,
        level=level,
        method=" and ".join(dict.fromkeys(result.method for result in successes)),
        notes=(*common_notes, *point_notes),
        seed=seed if any(result.seed is not None for result in successes) else None,
        poi=first.poi,
        unit=first.unit,
        kind=first.kind,
    )


def _round_main_counts(model: Model) -> Model:
    """Return ``model`` with its discrete main observations rounded to integers."""
    count_mask = model.likelihood.discrete_mask & ~model.likelihood.auxiliary_mask
    return model.with_data(np.where(count_mask, np.rint(model.data), model.data))


def _validate_options(method: Method, toys: int | None, executor: Any) -> None:
    """Raise if ``method`` has no upper end, or ``toys`` or ``executor`` is invalid."""
    if method.kind == "lower":
        raise NotApplicable(f"{method.name} gives a lower limit; use kind='upper'")
    if toys is not None:
        validation.validate_integer(toys, "toys", _MIN_TOY_COUNT, MAX_TOY_COUNT)
    validate_executor(executor)


def _convert_bands_to_sigmas(bands: Any) -> tuple[float, ...]:
    """Validate ``bands``, and return the sorted signed standard deviations, including 0."""
    half_widths = validation.validate_array(bands, "bands").tolist()
    if not all(0 < half_width <= _MAX_BAND_SIGMAS for half_width in half_widths):
        raise ModelError(f"bands must be above 0 and at most {_MAX_BAND_SIGMAS:g}, got {bands!r}")
    return tuple(sorted({0.0, *half_widths, *(-half_width for half_width in half_widths)}))


def _validate_blinding(
    nuisance: str, control_regions: str | Sequence[str]
) -> tuple[bool, tuple[str, ...]]:
    """Return whether ``nuisance`` asks for a blind result, and the names in ``control_regions``."""
    names = (control_regions,) if isinstance(control_regions, str) else tuple(control_regions)
    is_blind = validation.validate_choice(nuisance, ("fit", "measured"), "nuisance") == "measured"
    if names and not is_blind:
        raise ModelError(f"control_regions={control_regions!r} needs nuisance='measured'")
    return is_blind, names


def _validate_scan_models(models: Any, label: str) -> dict[float, Model]:
    """Return the argument ``models`` of `expected_scan` as a nonempty dictionary."""
    try:
        pairs = list(dict(models).items())
    except TypeError, ValueError:
        raise ModelError(f"a scan maps values to models, got {type(models).__name__}") from None
    if not pairs:
        raise ModelError("a scan needs at least one model")
    return {
        validation.validate_number(value, label): require_model(model) for value, model in pairs
    }

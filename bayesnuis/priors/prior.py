"""Converts a user's specification of the POI's prior to a `ResolvedPrior` for one model.

`parse_prior` interprets the specification without a model. `resolve_prior` then restricts a
density to the POI's bounds, builds an objective prior, or reads the prior that the model declares.

POI means parameter of interest. An *objective* prior follows from the Fisher information (see
`objective`). A *declared* prior is part of the model itself, as in one that is written in PyMC.
"""

import pkgutil
import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from bayesnuis import validation
from bayesnuis.errors import ModelError
from bayesnuis.graph import structure
from bayesnuis.likelihood.densities import (
    FLAT,
    Power,
    UnivariateDensity,
    build_univariate_density,
    get_named_powers,
)
from bayesnuis.models.model import Model
from bayesnuis.numerics.arrays import Floats
from bayesnuis.numerics.optimize.peak import locate_peak
from bayesnuis.priors.forms import parse_prior_form
from bayesnuis.priors.registry import NAMES, OBJECTIVE_PRIORS
from bayesnuis.priors.weights import PriorWeight

_DECLARED_PRIOR_LABEL = "model prior"
_POWER_NAME_PATTERN = r"1/(?:sqrt\()?(?P<variable>.+?)\)?"  # 1/x or 1/sqrt(x)
_MAX_RELATIVE_LOG_DENSITY = 300  # keeps a plotted density from overflowing

# The POI's unit is unknown, so the search for a density's peaks covers 120 decades, with 100
# points in each.
_MIN_MAGNITUDE = 1e-60
_MAX_MAGNITUDE = 1e60
_SCAN_MAGNITUDES = np.geomspace(_MIN_MAGNITUDE, _MAX_MAGNITUDE, 12_001)
_MIN_PEAK_DROP = 1e-9  # a smaller fall of the log-density after a point is a plateau
_MAX_PEAK_COUNT = 12
_BREAKPOINT_OFFSETS = (-8.0, -2.0, 2.0, 8.0)  # from a peak, in units of its half-width


@dataclass(frozen=True)
class ResolvedPrior:
    """A prior for one model: a density of the POI alone, times an optional weight.

    Attributes
    ----------
    label : str
        The name of the prior in tables.
    support : tuple of float
        The range of the POI.
    log_density : callable
        Maps POI values, shape (value_count,), and data, shape (row_count, column_count), to the
        unnormalized log-density, shape (row_count, value_count). The result has one row if it
        does not depend on the data.
    weight : PriorWeight or None
        The factor that involves the nuisance parameters.
    breakpoints : tuple of float
        POI values around the peaks of the density, which an integration grid should include.
    is_informative : bool
        Whether the mass of the prior may be far from the likelihood's, so that a sampler must
        include the prior in its target.
    error : float
        The absolute numerical error of ``log_density``.
    notes : tuple of str
        Notes for the results.
    """

    label: str
    support: tuple[float, float]
    log_density: Callable[[Floats, Floats], Floats]
    weight: PriorWeight | None = None
    breakpoints: tuple[float, ...] = ()
    is_informative: bool = False
    error: float = 0.0
    notes: tuple[str, ...] = ()

    def compute_relative_density(self, model: Model, poi_values: Floats) -> Floats:
        """Compute the density for a plot, at typical values of the nuisance parameters.

        Parameters
        ----------
        model : Model
        poi_values : ndarray, shape (value_count,)
            The values at which the density is evaluated.

        Returns
        -------
        ndarray, shape (value_count,)
            The density, scaled so that the median of its positive finite values is 1.
        """
        log_densities = self.log_density(poi_values, model.data[None])[0]
        if self.weight:
            point = model.penalized_profile.start if model.nuisances else model.likelihood.lower
            points = model.layout.build_points(poi_values, point[model.layout.nuisance_indices])
            log_densities = log_densities + self.weight.compute_log_weights(
                model.likelihood, points, model.data
            )
        finite_values = np.sort(log_densities[np.isfinite(log_densities)])
        log_median = finite_values[finite_values.size // 2] if finite_values.size else 0.0
        return np.exp(np.minimum(log_densities - log_median, _MAX_RELATIVE_LOG_DENSITY))


def parse_prior(prior_spec: Any, poi: str = "mu") -> str | UnivariateDensity | None:
    """Convert a user's specification of a prior to a canonical form.

    Parameters
    ----------
    prior_spec : str, Power, SciPy distribution, callable or None
        A string is a name, or a form such as ``"uniform:0:10"``. The name of a power law may have
        spaces, and either case.
    poi : str, default "mu"
        A name for the variable of a power law, besides ``mu`` and ``μ``.

    Returns
    -------
    str, Power, CustomDensity or None
        A string is one of `registry.OBJECTIVE_PRIORS`. None stays None.

    Raises
    ------
    ModelError
        If ``prior_spec`` is an unknown name, or has another type.
    """
    if prior_spec is None:
        return None
    if not isinstance(prior_spec, str):
        return build_univariate_density(prior_spec)
    if ":" in prior_spec:
        return build_univariate_density(parse_prior_form(prior_spec))
    normalized_name = prior_spec.replace(" ", "").lower()
    for name, power in get_named_powers("mu", "μ", poi).items():
        if name.lower() == normalized_name:
            return power
    return validation.validate_choice(prior_spec, NAMES, "prior")


def format_prior_label(prior_spec: Any) -> str:
    """Return the label that tables show for any specification that `parse_prior` accepts."""
    # Without a model, any variable may be the POI. `resolve_prior` checks that it is.
    poi = "mu"
    if isinstance(prior_spec, str):
        match = re.fullmatch(_POWER_NAME_PATTERN, prior_spec.replace(" ", ""))
        if match:
            poi = match["variable"]
    parsed_prior = parse_prior(prior_spec, poi)
    if parsed_prior is None:
        return _DECLARED_PRIOR_LABEL
    if isinstance(parsed_prior, str):
        return parsed_prior
    return parsed_prior.format_label()


def resolve_prior(model: Model, prior_spec: Any) -> ResolvedPrior:
    """Build the prior that a specification means for a model.

    Parameters
    ----------
    model : Model
    prior_spec : str, Power, SciPy distribution, callable or None
        None means the prior that the model declares, or else a flat one. The caller must handle
        ``"reference-marginal"``, which needs an integration.

    Returns
    -------
    ResolvedPrior

    Raises
    ------
    ModelError
        If the specification is invalid, or incompatible with the POI's bounds.
    NotApplicable
        If the model has no such objective prior.
    """
    parsed_prior = parse_prior(prior_spec, model.poi)
    if parsed_prior is None and model.likelihood.poi_prior is not None:
        return _build_declared_prior(model)
    if isinstance(parsed_prior, str):
        build_prior = pkgutil.resolve_name(f"{__package__}.{OBJECTIVE_PRIORS[parsed_prior]}")
        return build_prior(model)
    return _build_density_prior(model, parsed_prior or FLAT)


def compute_flat_log_density(poi_values: Floats, data: Floats) -> Floats:
    """Return one row of zeros, for a prior that consists of its weight alone."""
    return np.zeros((1, len(poi_values)))


def _build_density_prior(model: Model, density: UnivariateDensity) -> ResolvedPrior:
    """Restrict a density to the POI's bounds."""
    low = max(model.bounds[0], density.support[0])
    high = min(model.bounds[1], density.support[1])
    if not low < high:
        raise ModelError(
            f"the prior {density.format_label()} is zero everywhere within the bounds "
            f"{model.bounds}"
        )
    if isinstance(density, Power):
        if density.exponent != 0 and low < 0:
            raise ModelError(
                f"the prior {density.format_label()} needs {model.poi} ≥ 0, but it may be as low "
                f"as {low:g}; give the model bounds=(0, None)"
            )
        breakpoints: tuple[float, ...] = ()
        # The exponents from −1 to 0 include the flat, 1/√mu and 1/mu priors.
        is_informative = not -1 <= density.exponent <= 0
    else:
        breakpoints = density.breakpoints or _find_breakpoints(
            density.compute_log_density, low, high
        )
        is_informative = True
    return ResolvedPrior(
        density.format_label(),
        (low, high),
        lambda poi_values, data: density.compute_log_density(poi_values)[None],
        breakpoints=breakpoints,
        is_informative=is_informative,
    )


def _build_declared_prior(model: Model) -> ResolvedPrior:
    """Build the prior ``likelihood.poi_prior``: as a weight if a nuisance parameter enters it."""
    likelihood = model.likelihood
    assert likelihood.poi_prior is not None
    graph = likelihood.poi_prior.sum()
    if structure.collect_parameter_names([graph]) & set(model.nuisances):
        return ResolvedPrior(
            _DECLARED_PRIOR_LABEL,
            model.bounds,
            compute_flat_log_density,
            PriorWeight("declared", terms=graph, is_in_integrand=True),
            is_informative=True,
        )

    # No free nuisance parameter enters the graph, so 0 is a placeholder for those.
    nuisance_values = np.where(likelihood.fixed_mask, likelihood.lower, 0.0)[
        model.layout.nuisance_indices
    ]

    def compute_log_density(poi_values: Floats) -> Floats:
        points = model.layout.build_points(poi_values, nuisance_values)
        log_densities = likelihood.evaluate_graph(graph, points, model.data)[:, 0]
        return np.where(np.isnan(log_densities), -np.inf, log_densities)

    return ResolvedPrior(
        _DECLARED_PRIOR_LABEL,
        model.bounds,
        lambda poi_values, data: compute_log_density(poi_values)[None],
        breakpoints=_find_breakpoints(compute_log_density, *model.bounds),
        is_informative=True,
    )


def _find_breakpoints(
    compute_log_density: Callable[[Floats], Floats], low: float, high: float
) -> tuple[float, ...]:
    """Return points around the highest peaks of a density, so that a grid resolves narrow ones."""
    try:
        peaks = _find_peaks(compute_log_density, low, high)
    except ModelError:  # a user's density need not be defined sixty decades from the data
        return ()
    return tuple(
        position + offset * half_width
        for position, half_width in peaks
        if _MIN_MAGNITUDE < half_width < _MAX_MAGNITUDE
        for offset in _BREAKPOINT_OFFSETS
    )


def _find_peaks(
    compute_log_density: Callable[[Floats], Floats], low: float, high: float
) -> list[tuple[float, float]]:
    """Return the position and the half-width of the highest local maxima in [low, high]."""
    # Scan a logarithmic grid of both signs. A peak is at least as high as its left neighbor, and
    # higher than its right one.
    grid = np.concatenate([-_SCAN_MAGNITUDES[::-1], [0.0], _SCAN_MAGNITUDES])
    grid = np.concatenate([[low], grid[(grid > low) & (grid < high)], [high]])
    grid = grid[np.isfinite(grid)]
    values = compute_log_density(grid)
    padded_values = np.pad(values, 1, constant_values=-np.inf)
    is_peak = (values >= padded_values[:-2]) & (values > padded_values[2:] + _MIN_PEAK_DROP)
    peak_indices = np.flatnonzero(is_peak)

    # Each peak is refined between the minima that separate it from its neighbors.
    minima = [grid[left + values[left:right].argmin()] for left, right in pairwise(peak_indices)]
    bracket_ends = [grid[0], *minima, grid[-1]]
    peaks = []
    for i in np.argsort(-values[peak_indices])[:_MAX_PEAK_COUNT]:
        hints = grid[max(peak_indices[i] - 1, 0) : peak_indices[i] + 2].tolist()
        peaks.append(locate_peak(compute_log_density, bracket_ends[i], bracket_ends[i + 1], hints))
    return peaks

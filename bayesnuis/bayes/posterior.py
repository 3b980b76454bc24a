"""The posterior of the parameter of interest (POI).

`posterior` is the entry point. It returns a `Posterior`, which gives intervals, quantiles and
draws from the density that a `PosteriorSolver` computes. `PosteriorCurve` is its storable summary.

If the integral over the POI diverges, it is truncated at a *cutoff*. Each quantity is then computed
with the nearest and the farthest of `CUTOFF_DECADES`, and the two are compared.
"""

import dataclasses
import math
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from bayesnuis import validation
from bayesnuis.bayes import propriety
from bayesnuis.bayes.export import build_data_tree, write_netcdf
from bayesnuis.bayes.solver import PosteriorSolver
from bayesnuis.bayes.truncation import find_truncating_bounds
from bayesnuis.columns import VALUE_COLUMNS, Column
from bayesnuis.errors import ConvergenceError, ImproperPosterior, ModelError
from bayesnuis.models.active_bounds import ParameterBound, describe_bounds
from bayesnuis.models.model import Model, require_model
from bayesnuis.numerics.arrays import Floats, StoredFloats
from bayesnuis.numerics.integrate.axis import CUTOFF_DECADES
from bayesnuis.numerics.integrate.density_curve import DensityCurve
from bayesnuis.numerics.integrate.tabulation import DensityTabulation
from bayesnuis.priors.prior import ResolvedPrior
from bayesnuis.results import Interval, PoiResult

if TYPE_CHECKING:
    from bayesnuis.bayes.mcmc.reweighting import ReweightedPosterior

NUTS_RTOL = 5e-3  # the default relative Monte Carlo error of an interval's endpoints

# The sample is extended to this multiple of the estimated requirement, so that an error estimate
# that is low by chance does not end the run. One extension grows it by a limited factor.
_DRAW_COUNT_MARGIN = 1.3
_MAX_GROWTH_FACTOR = 8
# Sampling is abandoned early if it would need this multiple of the maximum number of draws,
# provided that there are enough draws for that estimate to be reliable.
_MAX_REQUIRED_MULTIPLE = 10
_MIN_DRAWS_TO_ABANDON = 20_000
# In a funnel (see `mcmc.funnels`), rare draws carry much of the tail, so a short run
# underestimates its own error.
_MIN_FUNNEL_DRAW_COUNT = 16_000

# The peak of a normal density of unit width, 1/√(2π): the scale for changes of the density.
_UNIT_PEAK_DENSITY = 0.4
# A moment is refused if ln of its integrand has a larger outward slope at an infinite end.
_MAX_MOMENT_SLOPE = -0.5

_ONE_SIGMA = math.erf(math.sqrt(0.5))
_SUMMARY_PROBABILITIES = (0.05, (1 - _ONE_SIGMA) / 2, 0.5, (1 + _ONE_SIGMA) / 2, 0.9, 0.95)
_PLOT_POINT_COUNT = 301
_PLOT_INSET = 1e-3  # of the plotted range, since a density may be infinite at a bound


@dataclass(frozen=True, repr=False)
class PosteriorCurve(PoiResult):
    """A posterior as plain data, which can be stored and plotted without the model.

    Attributes
    ----------
    prior : str
        The label of the prior.
    engine : {"analytic", "quadrature", "nuts"}
        How the posterior was computed.
    proper : bool
        Whether the posterior has a finite integral without a cutoff.
    x : ndarray, shape (point_count,)
        Values of the POI.
    pdf, cdf : ndarray, shape (point_count,)
        The posterior density and the cumulative probability at `x`.
    prior_density : ndarray, shape (point_count,)
        The prior density at `x`, on an arbitrary scale. A prior that depends on the nuisance
        parameters is evaluated at their starting values.
    rows : tuple of dict
        Quantiles, each with the keys ``probability``, ``value`` and ``error``.
    diagnostics : dict
        See `Posterior.diagnostics`.
    notes : tuple of str
        Caveats on the result.
    seed : int or None
        The seed of the sampler, if one was used.
    poi, unit : str
        The name and the unit of the POI.
    """

    prior: str
    engine: str
    proper: bool
    x: StoredFloats
    pdf: StoredFloats
    cdf: StoredFloats
    prior_density: StoredFloats
    rows: tuple[dict[str, float], ...] = ()
    diagnostics: dict[str, int | float] = field(default_factory=dict)

    @property
    def title(self) -> str:
        """The heading of the printed result."""
        return f"Posterior of {self.poi} under the prior {self.prior} ({self.engine})"

    def build_table_rows(self) -> list[dict[str, Any]]:
        """Return a copy of `rows`."""
        return [dict(row) for row in self.rows]

    def declare_columns(self) -> Iterable[Column]:
        """Declare the quantiles and their numerical error."""
        return VALUE_COLUMNS


class Posterior:
    """The marginal posterior of a model's POI under one prior. Create one with `posterior`.

    Parameters
    ----------
    solver : PosteriorSolver
        The model, with the engine and its settings.
    prior : ResolvedPrior
        A result of ``solver.resolve_prior``.

    Notes
    -----
    A posterior that is not `proper` is normalized with a cutoff. A method then returns a quantity
    only if moving the cutoff over six decades changes it by at most 0.1%, and otherwise raises
    `ImproperPosterior`.

    Examples
    --------
    >>> from bayesnuis.models import counting
    >>> result = posterior(counting(0), "flat")
    >>> result.engine, result.proper
    ('analytic', True)
    >>> round(result.quantile(0.5), 4), round(result.mean(), 4)
    (0.6931, 1.0)
    """

    def __init__(self, solver: PosteriorSolver, prior: ResolvedPrior) -> None:
        self._solver = solver
        self._prior = prior
        self._engine, self._density = solver.solve(prior)

    @property
    def model(self) -> Model:
        """The model and its data."""
        return self._solver.original_model

    @property
    def prior(self) -> str:
        """The label of the prior."""
        return self._prior.label

    @property
    def engine(self) -> str:
        """The engine that was used: ``"analytic"``, ``"quadrature"`` or ``"nuts"``."""
        return self._engine

    @property
    def density(self) -> DensityTabulation | ReweightedPosterior:
        """The engine's representation of the density, without the check of the cutoff."""
        return self._density

    @property
    def _cutoff_nuisances(self) -> list[str]:
        """The nuisance parameters whose integrals have a cutoff."""
        return [] if self.engine == "analytic" else self._solver.cutoff_nuisances

    @property
    def proper(self) -> bool:
        """Whether the integral over all parameters is finite without a cutoff."""
        return not (self._density.divergent_mask.any() or self._cutoff_nuisances)

    @property
    def seed(self) -> int | None:
        """The seed of the sampler, or None if the engine is deterministic."""
        return self._solver.seed if self.engine == "nuts" else None

    @property
    def diagnostics(self) -> dict[str, Any]:
        """The sampler's draw count, R-hat, effective sample sizes and divergences.

        ``weight_efficiency`` is the effective fraction of the draws after reweighting to this
        prior. The dictionary is empty unless the engine is NUTS.
        """
        if isinstance(self._density, DensityTabulation):
            return {}
        return {
            **self._density.sample.sampler.diagnostics,
            "weight_efficiency": self._density.efficiency,
        }

    @property
    def notes(self) -> tuple[str, ...]:
        """Caveats on the prior, on cutoffs, on the sampler, on active bounds and on the model."""
        density = self._density
        notes = list(self._prior.notes)
        if density.divergent_mask.any():
            divergence = propriety.format_divergence(
                density.axis, density.divergent_mask, self.model.poi
            )
            notes.append(
                f"The posterior is formally improper ({divergence}), but changing the cutoff moves "
                "the result by less than 0.1%."
            )
        if self._cutoff_nuisances:
            notes.append(propriety.format_nuisance_note(self._cutoff_nuisances))
        if not isinstance(density, DensityTabulation):
            notes += density.sample.sampler.notes
        return (*notes, *describe_bounds(self.active_bounds), *self.model.notes)

    @cached_property
    def active_bounds(self) -> list[ParameterBound]:
        """The declared bounds, of the model or of the prior, that truncate the posterior."""
        return find_truncating_bounds(self.model, self._density)

    # Dependence on the cutoff

    def _evaluate_with_cutoff_check(
        self, compute_quantity: Callable[[DensityCurve], Floats], min_scale: float = 0.0
    ) -> tuple[Floats, float]:
        """Return a quantity, and its largest absolute change between the extreme cutoffs.

        Raises `ImproperPosterior` if an element changes by more than `MAX_CUTOFF_SHIFT`, relative
        to the larger of its magnitude and ``min_scale``.
        """
        density = self._density
        far_values = compute_quantity(density.curve)
        if not density.divergent_mask.any():
            return far_values, 0.0
        near_values = compute_quantity(density.build_truncated_curve(CUTOFF_DECADES[0]))
        with np.errstate(invalid="ignore"):
            shifts = np.where(far_values == near_values, 0.0, np.abs(far_values - near_values))
            magnitudes = np.minimum(np.abs(far_values), np.abs(near_values))
            relative_shifts = shifts / np.maximum(magnitudes, max(min_scale, 1e-300))
        is_stable = relative_shifts <= propriety.MAX_CUTOFF_SHIFT
        if not is_stable.all():
            # The error message quotes one unstable element at all three cutoffs.
            index = np.flatnonzero(~is_stable)[-1]
            middle_values = compute_quantity(density.build_truncated_curve(CUTOFF_DECADES[1]))
            results = [float(values[index]) for values in (near_values, middle_values, far_values)]
            raise propriety.build_improper_error(
                density.axis, density.divergent_mask, self.model.poi, self.prior, results
            )
        return far_values, float(shifts.max(initial=0.0))

    def _require_stable_quantiles(self) -> None:
        """Raise `ImproperPosterior` if the bulk of the posterior depends on the cutoff."""
        self.quantile([0.05, 0.5, 0.95])

    @property
    def _min_poi_scale(self) -> float:
        """The scale for changes of a POI that can be negative, where 0 is no special value."""
        axis = self._density.axis
        return axis.width if axis.lower < 0 else 0.0

    # Intervals

    def interval(self, level: float, *, kind: str = "central") -> Interval:
        """Compute a credible interval.

        With NUTS, more draws are taken until the endpoints' Monte Carlo error is within ``rtol``.

        Parameters
        ----------
        level : float
            The posterior probability of the interval, between 0 and 1.
        kind : {"central", "upper", "lower", "hpd"}, default "central"
            Equal tails, an upper limit, a lower limit, or the region of highest posterior
            density, which may have several ``pieces``.

        Returns
        -------
        Interval
            Its ``error`` is the numerical error plus the change between cutoffs, if any.

        Raises
        ------
        ImproperPosterior
            If an endpoint depends on the cutoff.
        ConvergenceError
            If NUTS cannot reach ``rtol`` within its maximum number of draws.
        """
        level, kind = validation.validate_level(level), validation.validate_kind(kind)

        def compute_endpoints(default_endpoints: Floats, curve: DensityCurve) -> Floats:
            if curve is self._density.curve:  # its credible set is already computed
                return default_endpoints
            return np.ravel(curve.compute_credible_set(level, kind))[[0, -1]]

        # `pieces` holds the disjoint (low, high) ranges of the credible set. The loop repeats only
        # if NUTS has added draws.
        while True:
            pieces = self._density.curve.compute_credible_set(level, kind)
            endpoints = np.array([pieces[0][0], pieces[-1][1]])
            _, cutoff_shift = self._evaluate_with_cutoff_check(
                partial(compute_endpoints, endpoints), self._min_poi_scale
            )
            error = float(self._density.estimate_endpoint_errors(pieces, kind).max())
            if not self._extend_sample_if_needed(error, endpoints):
                break
        return Interval(
            endpoints[0],
            endpoints[1],
            level,
            kind,
            f"Bayes ({self.prior})",
            error + cutoff_shift,
            pieces,
            notes=self.notes,
            seed=self.seed,
            poi=self.model.poi,
            unit=self.model.unit,
        )

    def _extend_sample_if_needed(self, error: float, endpoints: Floats) -> bool:
        """Add draws if ``error`` exceeds the tolerance, and return whether the density changed."""
        density = self._density
        if isinstance(density, DensityTabulation):
            return False
        from bayesnuis.bayes.mcmc.sampling import MAX_DRAW_COUNT

        # `rtol` is relative to the largest endpoint that is not a bound, or to the posterior's
        # width if that is larger.
        is_interior = (endpoints > density.axis.lower) & (endpoints < density.axis.upper)
        spread = np.ptp(density.curve.quantile(np.array([0.16, 0.84])))
        scale = max(np.abs(endpoints[is_interior]).max(initial=0.0), spread)
        rtol = self._solver.rtol or NUTS_RTOL
        error_ratio = error / (rtol * scale)
        sampler = density.sample.sampler
        draw_count = sampler.draw_count
        if error_ratio <= 1:
            has_funnel = sampler.target.funnels is not None
            is_coarse = error > NUTS_RTOL * scale  # accepted only because of a loose rtol
            if has_funnel and is_coarse and draw_count < _MIN_FUNNEL_DRAW_COUNT:
                sampler.extend(_MIN_FUNNEL_DRAW_COUNT - draw_count)
                return self.include_new_draws()
            return False

        if draw_count == density.draw_count:  # otherwise the chains already have unused draws
            # The Monte Carlo error is proportional to 1/√draw_count.
            required_count = draw_count * error_ratio**2
            is_unreachable = (
                required_count > _MAX_REQUIRED_MULTIPLE * MAX_DRAW_COUNT
                and draw_count > _MIN_DRAWS_TO_ABANDON
            )
            if draw_count >= MAX_DRAW_COUNT or is_unreachable:
                raise ConvergenceError(
                    f"after {draw_count} draws the interval's error is {error_ratio * rtol:.2%}, "
                    f"above rtol = {rtol:g}; ask for a larger rtol or a lower level"
                )
            new_count = min(_DRAW_COUNT_MARGIN * required_count, _MAX_GROWTH_FACTOR * draw_count)
            sampler.extend(int(new_count) - draw_count)
        return self.include_new_draws()

    def include_new_draws(self) -> bool:
        """Update the density with the draws that were added to its chains since it was computed.

        Posteriors from one solver may share chains, so an interval of one can add draws for all.

        Returns
        -------
        bool
            Whether there were new draws.
        """
        density = self._density
        if (
            isinstance(density, DensityTabulation)
            or density.draw_count == density.sample.sampler.draw_count
        ):
            return False
        self._density = type(density)(density.sample, self._prior)
        return True

    # The distribution

    def _evaluate_elementwise(
        self,
        values: ArrayLike,
        function: Callable[[DensityCurve, Floats], Floats],
        min_scale: float,
    ) -> Any:
        """Apply ``function`` to a scalar or an array of any shape, with the check of the cutoff."""
        inputs = np.asarray(values, dtype=float)
        if np.isnan(inputs).any():
            raise ModelError("a posterior cannot be evaluated at NaN")
        outputs, _ = self._evaluate_with_cutoff_check(
            lambda curve: function(curve, inputs.reshape(-1)), min_scale
        )
        return outputs.reshape(inputs.shape) if inputs.ndim else float(outputs[0])

    def pdf(self, x: ArrayLike) -> Any:
        """Evaluate the posterior density.

        Parameters
        ----------
        x : float or array_like
            Values of the POI.

        Returns
        -------
        float or ndarray
            The normalized density, in the shape of ``x``.

        Raises
        ------
        ImproperPosterior
            If the result depends on the cutoff.
        """
        peak_density = _UNIT_PEAK_DENSITY / self._density.axis.width
        return self._evaluate_elementwise(x, DensityCurve.pdf, peak_density)

    def cdf(self, x: ArrayLike) -> Any:
        """Evaluate the cumulative distribution function.

        Parameters
        ----------
        x : float or array_like
            Values of the POI.

        Returns
        -------
        float or ndarray
            The posterior probability that the POI is below ``x``, in the shape of ``x``.

        Raises
        ------
        ImproperPosterior
            If the result depends on the cutoff.
        """
        return self._evaluate_elementwise(
            x, lambda curve, values: curve.compute_tail_probabilities(values)[0], 1.0
        )

    def quantile(self, probability: ArrayLike) -> Any:
        """Evaluate the inverse of `cdf`. Unlike `interval`, this never adds draws.

        Parameters
        ----------
        probability : float or array_like
            Cumulative probabilities, from 0 to 1.

        Returns
        -------
        float or ndarray
            Values of the POI, in the shape of ``probability``.

        Raises
        ------
        ModelError
            If a probability is NaN or outside [0, 1].
        ImproperPosterior
            If the result depends on the cutoff.
        """
        probabilities = np.asarray(probability, dtype=float)
        is_invalid = (probabilities < 0) | (probabilities > 1)
        if is_invalid.any():
            raise ModelError(
                f"a probability lies between 0 and 1, got {probabilities[is_invalid].flat[0]:g}"
            )
        return self._evaluate_elementwise(probabilities, DensityCurve.quantile, self._min_poi_scale)

    def _compute_moment(self, order: int, center: float = 0.0) -> float:
        """Return the expectation of (POI − ``center``)^``order``, for an order of 1 or 2."""
        density, axis = self._density, self._density.axis
        if density.divergent_mask.any():
            raise propriety.build_improper_error(
                axis, density.divergent_mask, self.model.poi, self.prior
            )
        # `tail_exponents` are slopes of the log-density per unit ln |POI|. The factor POI^order
        # adds `order` to each.
        is_unbounded = np.isinf([axis.lower, axis.upper])
        if (is_unbounded & (density.tail_exponents + order > _MAX_MOMENT_SLOPE)).any():
            moment_name = "mean" if order == 1 else "variance"
            raise ImproperPosterior(
                f"the tail of the posterior of {self.model.poi} is too heavy for a "
                f"{moment_name}; use quantiles"
            )
        return density.curve.compute_moment(order, center)

    def mean(self) -> float:
        """Return the posterior mean of the POI.

        Raises
        ------
        ImproperPosterior
            If the integral over the POI diverges, or a tail is too heavy for a mean.
        """
        return self._compute_moment(1)

    def std(self) -> float:
        """Return the posterior standard deviation of the POI.

        Raises
        ------
        ImproperPosterior
            If the integral over the POI diverges, or a tail is too heavy for a variance.
        """
        return math.sqrt(self._compute_moment(2, self.mean()))

    # Draws

    def draws(self, count: int = 4000) -> Floats:
        """Draw equally weighted points from the joint posterior of all parameters.

        A model with nuisance parameters is sampled with NUTS, whatever the `engine`, and the
        points are resampled from those chains. Repeated calls use the same random numbers.

        Parameters
        ----------
        count : int, default 4000
            The number of points.

        Returns
        -------
        ndarray, shape (count, parameter_count)
            The columns are in the order of ``model.parameters``.

        Raises
        ------
        ImproperPosterior
            If the bulk of the posterior depends on the cutoff.
        """
        self._require_stable_quantiles()
        rng = np.random.default_rng([self._solver.seed, count])
        if not self.model.nuisances:
            points = np.tile(self.model.likelihood.lower, (count, 1))
            points[:, self.model.layout.poi_index] = self._density.curve.quantile(rng.random(count))
            return points
        density = self._density
        if isinstance(density, DensityTabulation):
            density = self._solver.solve_by_sampling(self._prior)
        return density.resample_points(count, rng)

    def to_arviz(self) -> Any:
        """Export draws of all free parameters for ArviZ.

        Returns
        -------
        xarray.DataTree
            If the sampler ran under exactly this prior, the group ``posterior`` has its chains
            and ``sample_stats`` its divergences. Otherwise ``posterior`` has the result of `draws`.
        """
        density = self._density
        self._require_stable_quantiles()
        if not isinstance(density, DensityTabulation) and density.is_unweighted:
            diverging = density.sample.sampler.diverging
            points = density.sample.get_natural_draws()
        else:
            diverging = None
            points = self.draws()
        attributes = {"prior": self.prior, "engine": self.engine, "seed": str(self._solver.seed)}
        return build_data_tree(self.model, points, diverging, attributes, self._solver.seed)

    def to_netcdf(self, path: str | os.PathLike[str]) -> Path:
        """Write the result of `to_arviz` to a file that ``arviz.from_netcdf`` opens.

        Parameters
        ----------
        path : str or path-like
            The output file. An existing file is replaced atomically.

        Returns
        -------
        pathlib.Path
            The path of the file.
        """
        return write_netcdf(self.to_arviz, path)

    # Summaries

    @property
    def extent(self) -> tuple[float, float]:
        """A range of the POI for plots: the bulk of the posterior, with a margin."""
        curve = self._density.curve
        low, bulk_low, bulk_high, high = curve.approximate_quantile(
            np.array([1e-3, 0.05, 0.95, 0.998])
        )
        high = min(high, bulk_high + 2 * (bulk_high - bulk_low))  # shortens a heavy tail
        margin = (high - low) / 5
        return max(low - margin, curve.axis.lower), min(high + margin / 2, curve.axis.upper)

    def summary(self) -> PosteriorCurve:
        """Summarize the posterior as a result that can be stored and plotted without the model.

        Returns
        -------
        PosteriorCurve
            The density over `extent`, and the quantiles at 5%, −1σ, 50%, +1σ, 90% and 95%.

        Raises
        ------
        ImproperPosterior
            If a quantile depends on the cutoff.
        """
        quantiles = self.quantile(_SUMMARY_PROBABILITIES)
        # The engines estimate errors for the endpoints of intervals, so the quantiles are paired.
        pairs = tuple(zip(quantiles[::2], quantiles[1::2], strict=True))
        errors = self._density.estimate_endpoint_errors(pairs, "central")
        rows = tuple(
            {"probability": round(probability, 4), "value": float(value), "error": float(error)}
            for probability, value, error in zip(
                _SUMMARY_PROBABILITIES, quantiles, errors, strict=True
            )
        )
        curve = self.tabulate_curve(self.extent)
        return dataclasses.replace(curve, rows=rows, diagnostics=self.diagnostics, notes=self.notes)

    def tabulate_curve(self, extent: tuple[float, float]) -> PosteriorCurve:
        """Evaluate the posterior and the prior on a grid, for a plot.

        Parameters
        ----------
        extent : tuple of float
            The range of the POI. It is clipped to the prior's support.

        Returns
        -------
        PosteriorCurve
            As from `summary`, but without quantiles, diagnostics and notes.
        """
        curve, model = self._density.curve, self.model
        low, high = max(extent[0], curve.axis.lower), min(extent[1], curve.axis.upper)
        x = np.linspace(low, high, _PLOT_POINT_COUNT)
        x[[0, -1]] += np.array([1, -1]) * (high - low) * _PLOT_INSET
        return PosteriorCurve(
            prior=self.prior,
            engine=self.engine,
            proper=self.proper,
            x=x,
            pdf=curve.pdf(x),
            cdf=curve.approximate_cdf(x),
            prior_density=self._prior.compute_relative_density(model, x),
            seed=self.seed,
            poi=model.poi,
            unit=model.unit,
        )

    def to_dict(self) -> dict[str, Any]:
        """Return `summary` as a dictionary of JSON-compatible values."""
        return self.summary().to_dict()

    def to_frame(self) -> Any:
        """Return the quantiles of `summary` as a ``pandas.DataFrame``."""
        return self.summary().to_frame()

    def __repr__(self) -> str:
        try:
            return repr(self.summary())
        except ImproperPosterior as error:
            return f"Posterior of {self.model.poi}: {error}"

    def _repr_html_(self) -> str | None:
        try:
            return self.summary()._repr_html_()
        except ImproperPosterior:
            return None


def posterior(
    model: Model,
    prior: Any = None,
    *,
    engine: str = "auto",
    rtol: float | None = None,
    seed: int | None = None,
) -> Posterior:
    """Compute the posterior of the POI, with the nuisance parameters integrated out.

    Parameters
    ----------
    model : Model
        The model and its data. Its POI must be free.
    prior : str, Power, frozen SciPy distribution or callable, optional
        The prior of the POI: a name in ``bayesnuis.priors.NAMES``, a density, or a function that
        returns the log-density. The default is the prior that a PyMC model declares, and flat
        for other models.
    engine : {"auto", "analytic", "quadrature", "nuts"}, default "auto"
        ``"auto"`` uses a closed form if there is one, else quadrature for up to three coupled
        nuisance parameters, else NUTS.
    rtol : float, optional
        The target relative error. The default is 10⁻⁶ for quadrature and 0.5% for NUTS.
    seed : int, optional
        The seed of the sampler. By default one is generated, and reported in the result.

    Returns
    -------
    Posterior
        The posterior, from which intervals, quantiles and draws are computed.

    Raises
    ------
    NotApplicable
        If ``engine`` or ``prior`` does not support the model.
    ImproperPosterior
        If the integral diverges so strongly that every result would depend on a cutoff.
    ConvergenceError
        If the chains of NUTS fail their diagnostics.

    Examples
    --------
    >>> from bayesnuis.models import counting
    >>> round(posterior(counting(0), "flat").interval(0.9, kind="upper").upper, 4)
    2.3026
    """
    require_model(model).require_free_poi()
    solver = PosteriorSolver(model, engine, rtol, seed)
    return Posterior(solver, solver.resolve_prior(prior))

"""Selects the engine for a posterior, and shares the expensive work among priors.

`PosteriorSolver.solve` tries a closed form, then quadrature, then NUTS. The marginal likelihood
of quadrature and the draws of NUTS are kept, so that another prior on the same model costs only
a new tabulation or a reweighting.

The *marginal likelihood* is the likelihood integrated over the nuisance parameters. A *weight* is a
factor of the POI's prior that depends on the nuisance parameters. Quadrature either includes it in
the integrand, or averages it over the grid as an additional *column* of the result, which lets
several priors share one grid. Other terms are defined in `bayesnuis.bayes`.
"""

import dataclasses
import math
from contextlib import suppress
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from bayesnuis import validation
from bayesnuis.bayes import propriety
from bayesnuis.bayes.closed_forms import build_closed_form
from bayesnuis.bayes.flat_directions import require_no_flat_direction
from bayesnuis.bayes.quadrature import applicability
from bayesnuis.bayes.quadrature.applicability import (
    LikelihoodPeak,
)
from bayesnuis.errors import ConvergenceError, ImproperPosterior, NotApplicable
from bayesnuis.likelihood.nonlinearity import find_nonlinear_parameters
from bayesnuis.models.model import Model
from bayesnuis.numerics.arrays import Floats
from bayesnuis.numerics.integrate.tabulation import DensityTabulation, LogDensitySource
from bayesnuis.numerics.optimize.peak import locate_peak
from bayesnuis.priors.objective import build_conditional_jeffreys, has_linear_rates
from bayesnuis.priors.prior import ResolvedPrior, parse_prior, resolve_prior
from bayesnuis.priors.registry import MARGINAL_REFERENCE
from bayesnuis.priors.weights import PriorWeight, split_weight

if TYPE_CHECKING:
    from bayesnuis.bayes.mcmc.reweighting import ReweightedPosterior
    from bayesnuis.bayes.mcmc.sampled_model import PosteriorSample
    from bayesnuis.bayes.quadrature.marginal import MarginalLikelihood

ENGINES = ("auto", "analytic", "quadrature", "nuts")

# Existing draws are reweighted to another prior only if the effective fraction of draws is at
# least this, and at most this fraction of the mass lies in tails that the chains do not enter.
_MIN_WEIGHT_EFFICIENCY = 0.1
_MAX_EXTRAPOLATED_FRACTION = 1e-4

# Relative tolerances of the density. A *sweep*, the integral over a nuisance parameter with many
# modes, is expensive if there are other nuisance parameters, so its default is then the maximum.
_MIN_TOLERANCE = 1e-11
_DEFAULT_TOLERANCE = 1e-6
_MAX_TOLERANCE = 1e-4
_SAMPLED_SWEEP_TOLERANCE = 0.01  # gives a limit about the error that NUTS would
# Quadrature that misses its tolerance is still accepted below this relative error.
_MAX_QUADRATURE_ERROR = 1e-3

# The degree of the Chebyshev panels along the POI. The nodes of a closed form are cheap.
_ANALYTIC_DEGREE = 24
_QUADRATURE_DEGREE = 12


class PosteriorSolver:
    """Computes posteriors of one model under any number of priors.

    Parameters
    ----------
    model : Model
        The model and its data.
    engine : str, default "auto"
        One of `ENGINES`.
    rtol : float, optional
        The target relative error. The default depends on the engine.
    seed : int or numpy.random.Generator, optional
        The seed of the sampler, or a generator from which to draw it.

    Attributes
    ----------
    original_model : Model
        The argument ``model``, after `propriety.fix_zero_count_parameters`.
    shared_weights : list of PriorWeight
        Append the weights of priors that will be solved later, and quadrature integrates them
        all in one pass over its grid.
    """

    def __init__(
        self,
        model: Model,
        engine: str = "auto",
        rtol: float | None = None,
        seed: int | np.random.Generator | None = None,
    ) -> None:
        self.engine = validation.validate_choice(engine, ENGINES, "engine")
        self.rtol = None if rtol is None else validation.validate_rtol(rtol)
        self.original_model = propriety.fix_zero_count_parameters(model, model.data)
        self.shared_weights: list[PriorWeight] = []
        self._seed = (
            seed if isinstance(seed, np.random.Generator) else validation.resolve_seed(seed)
        )
        self._samples: list[PosteriorSample] = []
        # The first tabulation on each grid, whose panels later ones start from.
        self._first_tabulations: dict[object, DensityTabulation] = {}

    @cached_property
    def seed(self) -> int:
        """The integer seed. It is drawn from a generator only on first use."""
        return validation.resolve_seed(self._seed)

    @cached_property
    def cutoff_nuisances(self) -> list[str]:
        """The nuisance parameters that need a cutoff, as their integrals formally diverge at 0."""
        model = self.original_model

        def find_names() -> list[str]:
            start = model.penalized_profile.start
            require_no_flat_direction(model.likelihood, model.data, start)
            return propriety.find_diverging_nuisances(model, start)

        return model.get_cached("diverging", find_names)

    @cached_property
    def model(self) -> Model:
        """The model that is integrated: `original_model` with cutoffs on `cutoff_nuisances`."""
        if not self.cutoff_nuisances:
            return self.original_model
        return self.original_model.get_cached(
            "cut",
            lambda: propriety.apply_nuisance_cutoffs(self.original_model, self.cutoff_nuisances),
        )

    def resolve_prior(self, prior_spec: Any) -> ResolvedPrior:
        """Return the prior that ``prior_spec``, as accepted by `posterior`, gives this model."""
        if parse_prior(prior_spec, self.original_model.poi) == MARGINAL_REFERENCE:
            from bayesnuis.bayes.marginal_reference import build_marginal_reference_prior

            return self.original_model.get_cached(
                "reference marginal", lambda: build_marginal_reference_prior(self.model)
            )
        return resolve_prior(self.original_model, prior_spec)

    def solve(self, prior: ResolvedPrior) -> tuple[str, DensityTabulation | ReweightedPosterior]:
        """Compute the posterior of the POI with the first engine that applies.

        Parameters
        ----------
        prior : ResolvedPrior
            A result of `resolve_prior`.

        Returns
        -------
        engine : {"analytic", "quadrature", "nuts"}
            The engine that was used.
        density : DensityTabulation or ReweightedPosterior
            The posterior density; a `ReweightedPosterior` from NUTS.

        Raises
        ------
        NotApplicable
            If the requested `engine` does not support this model and prior.
        """
        if self.engine in ("auto", "analytic"):
            tabulation = self._solve_analytically(prior)
            if tabulation is not None:
                return "analytic", tabulation
            if self.engine == "analytic":
                raise NotApplicable("this model and prior have no closed form; use engine='auto'")
        if self.engine != "nuts":
            reason = applicability.get_unsupported_reason(self.model, prior.weight)
            if not reason:
                tabulation = self.solve_by_quadrature(prior)
                error = tabulation.relative_error
                if error < max(_MAX_QUADRATURE_ERROR, self.rtol or self._tolerance):
                    return "quadrature", tabulation
                reason = f"its error stays at {error:.1g}, as the integrand is not smooth"
            if self.engine == "quadrature":
                raise NotApplicable(f"quadrature cannot be used: {reason}; use engine='nuts'")
        return "nuts", self.solve_by_sampling(prior)

    def _tabulate_posterior(
        self,
        log_marginal: LogDensitySource,
        prior: ResolvedPrior,
        peak: LikelihoodPeak,
        tolerance: float,
        degree: int,
    ) -> DensityTabulation:
        """Tabulate the marginal likelihood times ``prior`` along the POI."""
        data = self.original_model.data[None]

        def compute_log_posterior(poi_values: Floats, tolerances: Floats) -> tuple[Floats, Floats]:
            log_marginals, errors = log_marginal(poi_values, tolerances)
            with np.errstate(invalid="ignore"):
                log_products = log_marginals + prior.log_density(poi_values, data)[0]
            return np.where(log_marginals == -np.inf, -np.inf, log_products), errors + prior.error

        axis = peak.build_axis(prior.support)
        breakpoints = prior.breakpoints + peak.breakpoints
        grid_key = (axis, breakpoints, degree)
        tabulation = DensityTabulation(
            compute_log_posterior,
            axis,
            breakpoints,
            tolerance=tolerance,
            degree=degree,
            warm_start=self._first_tabulations.get(grid_key),
        )
        self._first_tabulations.setdefault(grid_key, tabulation)
        return tabulation

    # Closed forms

    def _solve_analytically(self, prior: ResolvedPrior) -> DensityTabulation | None:
        """Tabulate the posterior from a closed form, or return None if there is none."""
        model = self.original_model
        closed_form = build_closed_form(model, prior.weight)
        if closed_form is None:
            return None

        def compute_log_marginal(poi_values: Floats, _: Floats) -> tuple[Floats, Floats]:
            return closed_form(poi_values), np.zeros(len(poi_values))

        # A search along the closed form finds one maximum; only a fit finds several.
        if model.likelihood.may_be_multimodal or find_nonlinear_parameters(model.likelihood).any():
            peak = applicability.find_likelihood_peak(model)
        else:
            peak = model.get_cached("exact peak", lambda: _find_closed_form_peak(model))
        return self._tabulate_posterior(
            compute_log_marginal, prior, peak, _MIN_TOLERANCE, _ANALYTIC_DEGREE
        )

    # Quadrature

    @property
    def _tolerance(self) -> float:
        """The relative tolerance of quadrature."""
        sweep_dimension = (
            len(self.original_model.nuisances)
            if self.original_model.penalized_profile.nuisance_mode_grid
            else 0
        )
        if sweep_dimension > applicability.MAX_COUPLED_NUISANCES:
            # The parameters other than the swept one are integrated by importance sampling.
            return self.rtol or _SAMPLED_SWEEP_TOLERANCE
        default = _MAX_TOLERANCE if sweep_dimension > 1 else _DEFAULT_TOLERANCE
        return min(max(self.rtol or default, _MIN_TOLERANCE), _MAX_TOLERANCE)

    def get_marginal_likelihood(self, weight: PriorWeight | None = None) -> MarginalLikelihood:
        """Return a marginal likelihood that includes ``weight``, from the model's cache if any.

        Parameters
        ----------
        weight : PriorWeight, optional
            The factor of the prior that depends on the nuisance parameters.

        Returns
        -------
        MarginalLikelihood
            It has ``weight`` in its integrand or as a column. A new one also has a column for
            each of `shared_weights` that can use the same grid.
        """
        from bayesnuis.bayes.quadrature.marginal import MarginalLikelihood
        from bayesnuis.bayes.quadrature.sectors import SectorIntegral

        model = self.model
        integrand_weight, column_weight = split_weight(weight)
        # The cached list is appended to below. Reuse an entry that already has this weight.
        marginals: list[MarginalLikelihood] = model.get_cached(
            ("marginals", integrand_weight, self._tolerance), list
        )
        for marginal in marginals:
            if weight == integrand_weight or weight in marginal.integral.weights:
                return marginal

        # Select the columns of a new entry. A callable weight prevents the factorization of the
        # integrand, so it shares no grid with `shared_weights`.
        column_weights = []
        if not (integrand_weight or (weight and weight.function)):
            column_weights += [
                other
                for other in self.shared_weights
                if not (other.is_in_integrand or other.function)
            ]
        is_first = not (marginals or integrand_weight)
        if is_first and applicability.count_coupled_nuisances(model) == len(model.nuisances):
            # This adds little to one pass over the grid, and saves one for the reference prior.
            with suppress(NotApplicable):
                if has_linear_rates(model):
                    column_weights.append(build_conditional_jeffreys(model))
        if column_weight:
            column_weights.append(column_weight)

        integral = SectorIntegral(model, integrand_weight, list(dict.fromkeys(column_weights)))
        integral.set_start(applicability.find_likelihood_peak(self.original_model).modes[0])
        marginals.append(MarginalLikelihood(integral))
        return marginals[-1]

    def solve_by_quadrature(self, prior: ResolvedPrior) -> DensityTabulation:
        """Tabulate the posterior under ``prior`` by quadrature, which must support the model."""
        marginal = self.get_marginal_likelihood(prior.weight)
        _, column_weight = split_weight(prior.weight)
        return self._tabulate_posterior(
            partial(marginal, weight=column_weight),
            prior,
            applicability.find_likelihood_peak(self.original_model),
            self._tolerance / 2,
            _QUADRATURE_DEGREE,
        )

    # NUTS

    def solve_by_sampling(self, prior: ResolvedPrior) -> ReweightedPosterior:
        """Estimate the posterior from NUTS draws.

        Existing draws are reweighted if possible. Otherwise new ones are drawn: first under the
        flat prior, which other priors can reuse, and if that fails under ``prior`` itself.

        Parameters
        ----------
        prior : ResolvedPrior
            A result of `resolve_prior`.

        Returns
        -------
        ReweightedPosterior
            The posterior under ``prior``.

        Raises
        ------
        ImproperPosterior
            If a divergent tail dominates the posterior.
        ConvergenceError
            If the chains fail their diagnostics, or the weights leave too few effective draws.
        """
        from bayesnuis.bayes.mcmc.reweighting import ReweightedPosterior

        for sample in self._samples:
            if (density := _try_reweighting(sample, prior)) is not None:
                return density

        if not (prior.is_informative or self._samples):
            flat_prior = ResolvedPrior(
                "flat", prior.support, lambda mu, data: np.zeros((1, len(mu)))
            )
            sample = self._build_sample(flat_prior)
            if not sample.has_heavy_tail:
                self._start_sample(sample)
                if (density := _try_reweighting(sample, prior)) is not None:
                    return density

        # A weight moves into the integrand, unless it is a callable, which has no gradient.
        weight = prior.weight and dataclasses.replace(
            prior.weight, is_in_integrand=not prior.weight.function
        )
        sample = self._build_sample(dataclasses.replace(prior, weight=weight))
        if sample.has_dominant_tail:
            raise propriety.build_improper_error(
                sample.axis, sample.is_truncated, self.original_model.poi, prior.label
            )
        self._start_sample(sample)
        density = ReweightedPosterior(sample, prior)
        if density.efficiency < _MIN_WEIGHT_EFFICIENCY:
            raise ConvergenceError(
                f"the weights of the prior {prior.label} leave an effective "
                f"{density.efficiency:.1%} of the draws, below the minimum of "
                f"{_MIN_WEIGHT_EFFICIENCY:.0%}; use another prior, or fix nuisance parameters"
            )
        return density

    def _build_sample(self, prior: ResolvedPrior) -> PosteriorSample:
        """Set up chains under ``prior`` without running them."""
        from bayesnuis.bayes.mcmc.sampled_model import PosteriorSample

        peak = applicability.find_likelihood_peak(self.original_model)
        axis = peak.build_axis(prior.support)
        return PosteriorSample(self.model, axis, prior, peak.modes, self.seed, len(self._samples))

    def _start_sample(self, sample: PosteriorSample) -> None:
        """Run the chains of ``sample``, and keep it for other priors."""
        sample.start()
        self._samples.append(sample)


def _find_closed_form_peak(model: Model) -> LikelihoodPeak:
    """Locate the maximum of the closed-form marginal likelihood, without a fit."""
    log_marginal = build_closed_form(model, None)
    assert log_marginal is not None
    low, high = model.bounds
    center, width = locate_peak(log_marginal, low, high)
    if math.isnan(center):
        raise ImproperPosterior(f"the data are impossible at every value of {model.poi}")
    if not width > 0:
        width = high - low if high - low < math.inf else 1.0
    return LikelihoodPeak(np.array([[center]]), width, poi_index=0)


def _try_reweighting(sample: PosteriorSample, prior: ResolvedPrior) -> ReweightedPosterior | None:
    """Reweight ``sample`` to ``prior``, or return None if its draws do not cover that posterior."""
    from bayesnuis.bayes.mcmc.reweighting import ReweightedPosterior

    has_same_support = (sample.axis.lower, sample.axis.upper) == prior.support
    if not has_same_support or sample.integrand.weight not in (None, prior.weight):
        return None
    density = ReweightedPosterior(sample, prior)
    covers_tails = (
        density.divergent_mask.any() or density.extrapolated_fraction < _MAX_EXTRAPOLATED_FRACTION
    )
    return density if covers_tails and density.efficiency >= _MIN_WEIGHT_EFFICIENCY else None

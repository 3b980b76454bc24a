"""Significance tests that need no toys: exact ones, and asymptotic expansions of the likelihood.

Each ``run_`` function maps a `SignificanceProblem` to a `PValue`, whose first argument is Z.
`problem` defines the null, a search and an absent parameter. `is_asymptotic_test_accurate` decides
whether the test ``"auto"`` can omit toys.
"""

import math

import numpy as np

from bayesnuis import validation
from bayesnuis.errors import ConvergenceError, NotApplicable
from bayesnuis.hypotheses.significance.problem import SignificanceProblem
from bayesnuis.likelihood.components import Observation
from bayesnuis.likelihood.families.events import EventFamily
from bayesnuis.likelihood.families.standard import MultivariateNormalFamily, PoissonFamily
from bayesnuis.models import exact_forms
from bayesnuis.models.active_bounds import find_bounds_at
from bayesnuis.numerics.arrays import Floats
from bayesnuis.numerics.special import compute_binomial_z, compute_poisson_z
from bayesnuis.toys.p_values import PValue
from bayesnuis.toys.regimes import has_known_normal_width

_MIN_EFFECTIVE_BACKGROUND = 400  # with more, skewness and discreteness move Z by under 0.03
_MIN_EVENTS = 10  # needed however much Gaussian measurements smooth the counts
_MIN_Z_WITHOUT_TOYS = 100.0  # above it only the exponent of p matters, and λ gives that
_MIN_INFORMATIVE_STATISTIC = 0.01  # below it, the best fit is too near the null to give a direction
# Many nuisance parameters, each known from few events, bias the likelihood ratio. These limit their
# number, if bins with under _MIN_EVENTS give more than this fraction of the score's variance.
_MAX_NUISANCES_WITH_SPARSE_BINS = 5
_MAX_SPARSE_VARIANCE_FRACTION = 0.1


def is_gaussian(observation: Observation) -> bool:
    """Return whether ``observation`` is normal or multivariate normal, with known covariance."""
    return has_known_normal_width(observation) or isinstance(
        observation.family, MultivariateNormalFamily
    )


def is_asymptotic_test_accurate(problem: SignificanceProblem) -> bool:
    """Return whether the likelihood is so nearly Gaussian, or Z so large, that toys add nothing."""
    model = problem.model
    if problem.is_impossible or problem.signed_root > _MIN_Z_WITHOUT_TOYS:
        return True
    # An absent parameter has no meaningful fit under the null, so use its start value.
    null_point = np.where(problem.absent_mask, model.profile.start, problem.null_point)
    has_nuisance_on_bound = any(
        bound.parameter_index != model.layout.poi_index
        for bound in find_bounds_at(model, null_point)
    )
    if problem.is_search or has_nuisance_on_bound:
        return False
    statistic = problem.signed_root**2
    if statistic < _MIN_INFORMATIVE_STATISTIC:
        alternative_point = model.profile.fit_conditional_point(problem.poi_one_width_above_null)
        return _is_score_nearly_normal(problem, alternative_point, statistic=1.0)
    return _is_score_nearly_normal(problem, problem.best_point, statistic)


def _is_score_nearly_normal(
    problem: SignificanceProblem, alternative_point: Floats, statistic: float
) -> bool:
    """Return whether the score towards ``alternative_point`` is nearly normal under the null.

    For Poisson rates b that change by the fractions c, the score is Σ (n − b) c. Its variance is
    Σ b c² and its third cumulant is Σ b c³. It needs a low skewness, and an effective number of
    main events, (Σ b c)² / Σ b c², of at least `_MIN_EVENTS`.

    ``statistic`` is −2 ln λ between the two points, which includes any Gaussian data.
    """
    likelihood = problem.model.likelihood
    # Σ rate × (relative change of rate)ᵏ for k = 1, 2, 3, over the main and the auxiliary counts.
    main_sums, auxiliary_sums = np.zeros(3), np.zeros(3)
    sparse_variance = 0.0  # the part of the score's variance from bins with few events
    all_arguments = likelihood.compute_family_arguments(
        np.array([problem.null_point, alternative_point])
    )
    for observation, arguments in zip(likelihood.observations, all_arguments, strict=True):
        if isinstance(observation.family, PoissonFamily | EventFamily):
            # The first argument is the rates, with one row for each of the two points.
            rates, alternative_rates = arguments[0]
            changes = np.abs(alternative_rates - rates) / np.where(rates > 0, rates, np.inf)
            sums = auxiliary_sums if observation.auxiliary else main_sums
            sums += rates @ changes[:, None] ** np.arange(1, 4)
            if isinstance(observation.family, PoissonFamily):
                sparse_variance += (rates * changes**2)[rates < _MIN_EVENTS].sum()
        elif not (observation.auxiliary or is_gaussian(observation)):
            return False

    _, variance, third_cumulant = main_sums + auxiliary_sums
    if (
        len(problem.model.nuisances) > _MAX_NUISANCES_WITH_SPARSE_BINS
        and sparse_variance > _MAX_SPARSE_VARIANCE_FRACTION * variance
    ):
        return False
    has_enough_events = main_sums[0] ** 2 >= _MIN_EVENTS * main_sums[1]
    # For one count with background b, the skewness is 1/√b. That defines b for any model.
    has_low_skewness = (
        max(variance, statistic) ** 3 >= _MIN_EFFECTIVE_BACKGROUND * third_cumulant**2
    )
    return bool(has_enough_events and has_low_skewness)


def run_poisson_test(problem: SignificanceProblem) -> PValue:
    """Compute P(N ≥ n) for one count with a known background, or raise `NotApplicable`."""
    form = problem.exact_form
    if not isinstance(form, exact_forms.KnownBackgroundForm):
        raise NotApplicable(
            'the test "poisson" needs one count with a known background; use "auto" or "toys"'
        )
    rate = max(form.signal * problem.null + form.background, 0.0)
    return PValue(float(compute_poisson_z(problem.model.data[form.column], rate)))


def run_binomial_test(problem: SignificanceProblem) -> PValue:
    """Test two counts conditionally on their sum, or raise `NotApplicable`.

    Under the null, the first count is then binomial, with odds equal to the ratio of the rates.
    This is Z_Bi of Cousins, Linnemann and Tucker, NIM A 595 (2008) 480.
    """
    form, data = problem.exact_form, problem.model.data
    if isinstance(form, exact_forms.PoissonRatioForm):
        other_column, odds = form.other_column, form.scale * problem.null
    elif isinstance(form, exact_forms.OnOffForm) and problem.null == 0:
        other_column, odds = form.off_column, 1 / form.tau
    else:
        raise NotApplicable(
            'the test "binomial" needs a ratio of two counts, or one count and a sideband with '
            'the null at 0; use "auto" or "toys"'
        )
    return PValue(float(compute_binomial_z(data[form.column], data[other_column], odds)))


def _build_local_p_value_notes(problem: SignificanceProblem) -> tuple[str, ...]:
    """Build the note that an asymptotic p-value is local, if ``problem`` is a search."""
    names = [problem.model.parameters[i] for i in np.flatnonzero(problem.searched_mask)]
    if not names:
        return ()
    return (
        f"Under the null {validation.format_name_list(names, 5)} has no effect, so the asymptotic "
        "p-value "
        'is local. The test "toys" includes the look-elsewhere effect.',
    )


def run_likelihood_ratio_test(problem: SignificanceProblem) -> PValue:
    """Compute the asymptotic Z = ±√(−2 ln λ).

    See Li and Ma, ApJ 272 (1983) 317, and Cowan and others, EPJC 71 (2011) 1554.
    """
    return PValue(problem.signed_root, notes=_build_local_p_value_notes(problem))


def run_r_star_test(problem: SignificanceProblem) -> PValue:
    """Compute Z = r*, the signed root with Barndorff-Nielsen's correction.

    For counts it approximates the mid-p.
    """
    from bayesnuis.methods.likelihood_ratio import higher_order

    model = problem.model
    higher_order.require_regular_family(model)
    if problem.is_impossible:
        return PValue(math.inf)
    roots = higher_order.compute_modified_roots(model, model.data, problem.null)
    if math.isnan(roots.r_star[0]):
        raise ConvergenceError('a fit that r* needs did not converge; use the test "toys"')
    notes = _build_local_p_value_notes(problem)
    if not roots.adjusted_mask[0]:
        notes += ("r* is undefined for a fit on a boundary, so its row shows r.",)
    return PValue(float(roots.r_star[0]), notes=notes)

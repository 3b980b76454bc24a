"""The p-values of two hypotheses, and their correction for ties between equal counts.

Redrawn auxiliary data break the ties between equal counts, however small the uncertainties are,
which lowers a profiled p-value. `restore_ties` makes it tend to the exact one for known nuisance
parameters as the uncertainties vanish.

A *tie* is an outcome whose statistic equals the observed one, and which therefore counts towards a
p-value. The *neighbors* of non-integer counts are integer rows of data with weights (see
`toys.fractional_counts`). Integer data are their own only neighbor, with the weight 1.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bayesnuis.errors import ConvergenceError
from bayesnuis.hypotheses.model_comparison.hypothesis import (
    Hypothesis,
    HypothesisPair,
    build_profiled_hypothesis,
    compute_ratio_statistic,
)
from bayesnuis.hypotheses.model_comparison.preparation import list_main_observations
from bayesnuis.hypotheses.model_comparison.ratio_ensemble import (
    LikelihoodRatioEnsemble,
    enumerate_ensemble,
)
from bayesnuis.toys.fractional_counts import WeightedRow
from bayesnuis.toys.p_values import PValue, interpolate_p_values
from bayesnuis.toys.statistics import TIE_TOLERANCE
from bayesnuis.toys.tail_estimation import has_too_few_toys

_MAX_TIED_COUNTS = 6  # with more counts, the outcomes are too many to sum
_TIE_EXCLUSION_MARGIN = 5 * TIE_TOLERANCE  # in the statistic; puts the ties outside the tail
_MIN_TIE_EFFECT = 1e-6  # in ln p; a smaller change is rounding error


class ComparisonPValues(NamedTuple):
    """The tail probabilities of the observed t = −2 ln(L₀/L₁).

    Attributes
    ----------
    p0, p1 : PValue
        P(t ≥ observed | H0) and P(t ≤ observed | H1).
    cls : float
        ``p1`` over P(t ≤ observed | H0).
    is_cls_saturated : bool
        Whether toys give only a bound on that denominator, so that ``cls`` is its upper bound, 1.
    """

    p0: PValue
    p1: PValue
    cls: float
    is_cls_saturated: bool


def compute_p_values(
    ensemble: LikelihoodRatioEnsemble,
    hypotheses: HypothesisPair,
    neighbors: Sequence[WeightedRow],
    margin: float = 0.0,
) -> ComparisonPValues:
    """Compute the tail probabilities of the data.

    Parameters
    ----------
    ensemble : LikelihoodRatioEnsemble
    hypotheses : (Hypothesis, Hypothesis)
    neighbors : sequence of (float, ndarray)
        Weighted rows of H0's data, between which the p-values are interpolated.
    margin : float, default 0
        Each tail starts this far beyond the statistic of the data.

    Returns
    -------
    ComparisonPValues
    """
    weights = [weight for weight, _ in neighbors]
    rows = np.array([row[hypotheses[0].source.column_indices] for _, row in neighbors])
    statistics = compute_ratio_statistic(hypotheses, rows).tolist()

    def compute_tail(hypothesis_index: int, sign: int, *, is_p_value: bool) -> PValue:
        """Compute one tail for each neighbor, and interpolate. ``sign`` is 1 for the upper tail."""
        tails = []
        for statistic in statistics:
            if is_p_value and sign * statistic == math.inf:  # the hypothesis forbids the data
                tails.append(PValue(math.inf))
            else:
                threshold = statistic + sign * margin
                tails.append(ensemble.estimate_tail(hypothesis_index, sign, threshold))
        return interpolate_p_values(weights, tails)

    p0 = compute_tail(0, 1, is_p_value=True)
    p1 = compute_tail(1, -1, is_p_value=True)
    denominator = compute_tail(0, -1, is_p_value=False)
    cls = 1.0 if denominator.bound else math.exp(min(p1.log_p - denominator.log_p, 0.0))
    return ComparisonPValues(p0, p1, cls, denominator.bound)


def restore_ties(
    profiled: ComparisonPValues, hypotheses: HypothesisPair, neighbors: Sequence[WeightedRow]
) -> ComparisonPValues:
    """Raise each ``profiled`` p-value towards that for known nuisance parameters.

    With the measured parameters fixed, let p₊ include the ties and p₋ exclude them. Then p becomes
    max(p, min(p × p₊/p₋, p₊)). The factor p₊/p₋ limits the change if p₊ is larger for another
    reason, as when the main data pull the parameters away from their measured values.

    Parameters
    ----------
    profiled : ComparisonPValues
        The result of `compute_p_values` with profiled nuisance parameters.
    hypotheses, neighbors
        The arguments that gave that result.

    Returns
    -------
    ComparisonPValues
        ``profiled`` itself if nothing is measured, or the main data are not a few counts.
    """
    fixed_hypotheses = _fix_measured_parameters(hypotheses)
    if fixed_hypotheses is None:
        return profiled
    observed = compute_ratio_statistic(fixed_hypotheses, fixed_hypotheses[0].observed_data)[0]
    if not np.isfinite(observed):
        return profiled
    sources = [hypothesis.source for hypothesis in fixed_hypotheses]
    ensemble = enumerate_ensemble(fixed_hypotheses, sources)
    if ensemble is None:
        return profiled

    with_ties = compute_p_values(ensemble, fixed_hypotheses, neighbors)
    without_ties = compute_p_values(ensemble, fixed_hypotheses, neighbors, _TIE_EXCLUSION_MARGIN)
    log_factor0 = with_ties.p0.log_p - without_ties.p0.log_p
    log_factor1 = with_ties.p1.log_p - without_ties.p1.log_p
    # CLs is proportional to p1, so it rises by the same factor, within the same limits.
    log_cls = math.log(profiled.cls) + log_factor1 if profiled.cls else -math.inf
    return ComparisonPValues(
        _raise_p_value(profiled.p0, log_factor0, max_log_p=with_ties.p0.log_p),
        _raise_p_value(profiled.p1, log_factor1, max_log_p=with_ties.p1.log_p),
        max(profiled.cls, min(with_ties.cls, math.exp(min(log_cls, 0.0)))),
        profiled.is_cls_saturated,
    )


def _raise_p_value(p_value: PValue, log_factor: float, max_log_p: float) -> PValue:
    """Add ``log_factor`` to ln p, up to ``max_log_p``. A p of 0, or from too few toys, is kept."""
    if has_too_few_toys(p_value) or not p_value.log_p > -math.inf:
        return p_value
    log_p = min(p_value.log_p + log_factor, max_log_p)
    if not log_p > p_value.log_p + _MIN_TIE_EFFECT:
        return p_value
    return dataclasses.replace(p_value, z=PValue.from_log(log_p).z)


def _fix_measured_parameters(hypotheses: HypothesisPair) -> HypothesisPair | None:
    """Return the hypotheses of the main data alone, with measured parameters fixed as measured.

    The result is ``None`` if nothing is measured, if the main data are not a few discrete values,
    or if a fit fails.
    """
    likelihood = hypotheses[0].model.likelihood
    is_main = ~likelihood.auxiliary_mask
    if (
        is_main.all()
        or is_main.sum() > _MAX_TIED_COUNTS
        or not likelihood.discrete_mask[is_main].all()
    ):
        return None

    def fix_parameters(hypothesis: Hypothesis) -> Hypothesis:
        model = hypothesis.model
        centers = model.likelihood.compute_constraint_centers(model.data)[0].tolist()
        fixed_values = {
            name: center
            for name, center in zip(model.parameters, centers, strict=True)
            if not math.isnan(center)
        }
        main_names = list_main_observations(model)
        names = tuple(name for name in hypothesis.source.observation_names if name in main_names)
        return build_profiled_hypothesis(model.fix(**fixed_values), names)

    try:
        return fix_parameters(hypotheses[0]), fix_parameters(hypotheses[1])
    except ConvergenceError:
        return None  # the data exclude the measured values

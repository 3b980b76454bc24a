"""Credible intervals as a `Method`, so that they can be compared and their coverage studied."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from bayesnuis import validation
from bayesnuis.bayes.posterior import Posterior
from bayesnuis.bayes.solver import ENGINES, PosteriorSolver
from bayesnuis.errors import ModelError
from bayesnuis.methods.base import Method, Outcome, Outcomes, build_outcomes
from bayesnuis.models.model import Model
from bayesnuis.numerics.arrays import Floats
from bayesnuis.priors.prior import format_prior_label
from bayesnuis.results import Interval


@dataclass(frozen=True)
class Bayes(Method):
    """The credible interval of the marginal posterior of the POI.

    Parameters
    ----------
    prior : optional
        The prior on the POI, as for `bayesnuis.posterior`, which also defines the default.
    kind : {"central", "hpd", "upper", "lower"}, default "central"
        The kind of interval.
    engine : str, default "auto"
        How the posterior is computed, as for `bayesnuis.posterior`.
    rtol : float, optional
        The target numerical precision, as for `bayesnuis.posterior`.
    """

    prior: Any = None
    _: KW_ONLY
    kind: str = "central"
    engine: str = "auto"
    rtol: float | None = None

    reports_bounds = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "kind", validation.validate_kind(self.kind))
        validation.validate_choice(self.engine, ENGINES, "engine")
        format_prior_label(self.prior)  # raises if the prior is invalid

    @property
    def name(self) -> str:
        return "Bayes" if self.prior is None else f"Bayes ({format_prior_label(self.prior)})"

    def check(self, model: Model) -> None:
        PosteriorSolver(model, self.engine, self.rtol).resolve_prior(self.prior)

    def interval(self, model: Model, *, level: float, rng: np.random.Generator) -> Interval:
        """Compute the posterior, and return its credible interval.

        The parameters and the result are those of `Method.interval`.
        """
        solver = PosteriorSolver(model, self.engine, self.rtol, _recover_seed(rng))
        return Posterior(solver, solver.resolve_prior(self.prior)).interval(level, kind=self.kind)

    def judge(
        self,
        model: Model,
        data: Floats,
        value: float,
        *,
        levels: Sequence[float],
        rng: np.random.Generator,
    ) -> Outcomes:
        """Classify toys from their posteriors, which are computed in one batch.

        Each posterior is evaluated with a near and a far cutoff of its tails. A toy whose coverage
        depends on the cutoff is `Outcome.IMPROPER`. The parameters and the result are those of
        `Method.judge`.
        """
        from bayesnuis.bayes.batch.scores import CredibleCoverageQuery
        from bayesnuis.bayes.batch.toy_posteriors import score_toys

        if not model.bounds[0] <= value <= model.bounds[1]:
            raise ModelError(f"{model.poi} = {value:g} is outside the bounds {model.bounds}")
        query = CredibleCoverageQuery(
            self.prior, self.kind, float(value), tuple(levels), self.engine
        )
        scores = score_toys(query, model, data, rng)
        near_outcomes, far_outcomes = (
            build_outcomes(*query.find_misses(cutoff_scores, scores.is_mostly_above))
            for cutoff_scores in scores.log_odds.T
        )
        depends_on_cutoff = (near_outcomes == Outcome.COVERS) != (far_outcomes == Outcome.COVERS)
        outcomes = np.where(
            depends_on_cutoff | scores.has_no_posterior, Outcome.IMPROPER, far_outcomes
        )
        failed_mask = np.isnan(scores.log_odds).any(axis=1)
        return np.where(failed_mask, Outcome.FAILED, outcomes).astype(np.int8)


def _recover_seed(rng: np.random.Generator) -> int | np.random.Generator:
    """Return the integer seed of ``rng`` if it has drawn nothing yet, and otherwise ``rng``.

    With the integer, the method reuses the cached chains of ``bn.posterior(seed=...)``.
    """
    seed = getattr(rng.bit_generator.seed_seq, "entropy", None)
    if isinstance(seed, int) and rng.bit_generator.state == np.random.PCG64(seed).state:
        return seed
    return rng

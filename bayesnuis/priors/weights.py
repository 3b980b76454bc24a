"""Factors of a prior that involve the nuisance parameters, and so stay inside the integral.

The integral is that of likelihood × prior over the nuisance parameters. A *weight* is either part
of its integrand, or is applied by *reweighting*: it multiplies the contributions of the nodes or
samples that were selected without it, so that several priors can share them.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

from bayesnuis.graph import expression as ex
from bayesnuis.graph.expression import Expr
from bayesnuis.likelihood.likelihood import Likelihood
from bayesnuis.numerics.arrays import Floats


@dataclass(frozen=True)
class PriorWeight:
    """The prior factor exp(Σ ``terms``) × √(Σ ``information``) × exp(``function``(points)).

    Each of the three parts is optional.

    Attributes
    ----------
    key : str
        Identifies the weight: two weights of one model are equal if their keys are.
    terms : Expr or None
        Terms of the logarithm.
    information : Expr or None
        Terms of a Fisher information.
    function : callable or None
        Maps points, shape (point_count, parameter_count), to the part of the logarithm that is
        not a graph, shape (point_count,).
    is_in_integrand : bool
        Whether the weight can shift the posterior of the nuisance parameters far. It must then be
        part of the integrand, and cannot be applied by reweighting.
    """

    key: str
    terms: Expr | None = field(default=None, compare=False)
    information: Expr | None = field(default=None, compare=False)
    function: Callable[[Floats], Floats] | None = field(default=None, compare=False)
    is_in_integrand: bool = field(default=False, compare=False)

    @cached_property
    def graph(self) -> Expr:
        """The logarithm of the weight without ``function``."""
        log_terms = []
        if self.terms is not None:
            log_terms.append(self.terms)
        if self.information is not None:
            log_terms.append(0.5 * ex.log(self.information.sum()))
        return ex.sum_all(log_terms)

    def compute_log_weights(self, likelihood: Likelihood, points: Floats, data: Floats) -> Floats:
        """Compute the logarithm of the weight with NumPy, which suits a few points.

        Parameters
        ----------
        likelihood : Likelihood
        points : ndarray, shape (point_count, parameter_count)
            The values of the POI and of the nuisance parameters.
        data : ndarray, shape (column_count,)
            The values of the observations.

        Returns
        -------
        ndarray, shape (point_count,)
            The logarithm of the product of all three parts, at each point.
        """
        log_weights = likelihood.evaluate_graph(self.graph, points, data)[:, 0]
        if self.function is None:
            return log_weights
        return log_weights + self.function(points)


def split_weight(weight: PriorWeight | None) -> tuple[PriorWeight | None, PriorWeight | None]:
    """Assign a weight to the integrand or to a reweighting.

    Parameters
    ----------
    weight : PriorWeight or None

    Returns
    -------
    integrand_weight, reweighting_weight : PriorWeight or None
        One is ``weight``, according to its ``is_in_integrand``, and the other is None.
    """
    if weight is not None and weight.is_in_integrand:
        return weight, None
    return None, weight

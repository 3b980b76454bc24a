"""The Fisher information of independent values of any density, by quadrature over each value.

The information is I = Σ E[s sᵀ], where s is the score of one value. `_QuadratureInformationRoot`
computes it in three steps:

1. Pilot draws from the family locate the mass of each value.
2. The draws give the nodes: consecutive integers for a discrete family, and otherwise
   Gauss-Legendre nodes on panels that are bisected adaptively.
3. The nodes are accepted if they reproduce two known integrals: 1 for the density, and 0 for the
   mean of the score.

`build_information_pairs` expresses the result in the form of `Family.build_information`.

The *score* is the gradient of a value's log-density in the parameters. A *panel* is one interval of
a composite rule, and a *root* of I is a matrix R with RᵀR = I. Draws, edges, nodes and weights are
arrays with one column for each value, or a single column if all values have one distribution.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from bayesnuis.errors import NotApplicable
from bayesnuis.graph import expression as ex
from bayesnuis.graph import structure
from bayesnuis.graph.backends.program import Program
from bayesnuis.graph.expression import Expr
from bayesnuis.graph.finite_differences import FiniteDifferenceOperation
from bayesnuis.graph.shaped import ShapedExpr, matmul
from bayesnuis.likelihood.families.standard import Family
from bayesnuis.numerics.arrays import Bools, Floats
from bayesnuis.numerics.integrate.rules import build_gauss_legendre_rule, build_gauss_lobatto_rule
from bayesnuis.numerics.linalg import compute_square_roots

# Every 8th of 257 sorted pilot draws is a panel edge, the first and the last included.
_PILOT_DRAW_COUNT = 257
_DRAWS_PER_PANEL = 8
_POINTS_PER_RULE = 64  # points that try the nodes built for the first of them
_REFINEMENT_FACTORS = (1, 4, 16)  # successive attempts to pass the checks
_CHECK_TOLERANCE = 1e-7  # on the known integrals: 1 for the density and 0 for the score
_PANEL_TOLERANCE = 1e-3 * _CHECK_TOLERANCE  # the errors of many panels add up
_SCORE_WEIGHT = 1e-3  # in refinement; the score has more rounding noise than the density
_MIN_NODE_MASS = 1e-100  # a node with less mass is ignored, since its score may not be finite
_MAX_FLOAT_COUNT = 2**23  # limits the memory of the scores at all nodes
_MAX_PANEL_BISECTIONS = 40
_SUPPORT_BISECTION_COUNT = 60  # more than the 53 bits of a float64
# The distances of the tail panels' edges from the pilot draws, in units of the draws' range.
_TAIL_OFFSETS = 2.0 ** np.arange(-6, 34)[:, None]

# Two rules on (0, 1). Their difference estimates the error of a panel.
_GAUSS_NODES, _GAUSS_WEIGHTS = build_gauss_legendre_rule(8, lower=0.0)
_LOBATTO_NODES, _LOBATTO_WEIGHTS = build_gauss_lobatto_rule(7, lower=0.0)
_ERROR_RULE_NODES = np.append(_GAUSS_NODES, _LOBATTO_NODES)
_ERROR_RULE_WEIGHTS = np.append(_GAUSS_WEIGHTS, -_LOBATTO_WEIGHTS)


def build_numerical_information(
    family: Family, value_count: int, names: Sequence[str], arguments: Sequence[Expr], theta: Expr
) -> list[tuple[Expr, Expr]]:
    """Build the Fisher information of a family that has no closed form for it.

    Parameters
    ----------
    family : Family
        A distribution of independent values. Its draws only show where to put the nodes, so
        they should cover rare mixture components too.
    value_count : int
        The number of values.
    names : sequence of str
        The parameters of ``arguments``.
    arguments : sequence of Expr
        The arguments of ``family``.
    theta : Expr
        The values of ``names`` at which the information is evaluated.

    Returns
    -------
    list of (Expr, Expr)
        Pairs as in `Family.build_information`. Evaluating them raises `NotApplicable` if the
        quadrature fails its checks.
    """
    root = _QuadratureInformationRoot(family, value_count, tuple(names), tuple(arguments))
    return build_information_pairs(root, theta)


def build_information_pairs(
    root: FiniteDifferenceOperation, theta: Expr
) -> list[tuple[Expr, Expr]]:
    """Express an information matrix I in the form of `Family.build_information`.

    Parameters
    ----------
    root : FiniteDifferenceOperation
        Maps ``theta`` to a flattened matrix R with RᵀR = I.
    theta : Expr
        The parameter values.

    Returns
    -------
    list of (Expr, Expr)
        One pair: coordinates whose Jacobian is R, and weights of 1.
    """
    coordinates = ex.apply_external(_WhitenedCoordinates(root), [theta])
    return [(coordinates, ex.broadcast(1.0, theta.size))]


class _WhitenedCoordinates:
    """An external graph operation for coordinates in which the information is the identity.

    Only their Jacobian, ``root``, is defined. Their values are a placeholder of zeros.
    """

    def __init__(self, root: FiniteDifferenceOperation) -> None:
        self.root = root
        self.size = math.isqrt(root.size)
        self.key = f"whitened {root.key}"

    def __call__(self, *values: Floats) -> Floats:
        return np.zeros_like(values[0])

    def _build_jacobian(self, args: Sequence[Expr]) -> ShapedExpr:
        return ShapedExpr(ex.apply_external(self.root, args), (self.size, self.size))

    def build_tangent(self, args: Sequence[Expr], tangents: Sequence[Expr]) -> Expr:
        """Build the Jacobian-vector product."""
        return matmul(self._build_jacobian(args), ShapedExpr(tangents[0], (self.size,))).flat

    def build_adjoints(self, args: Sequence[Expr], adjoint: Expr) -> Sequence[Expr]:
        """Build the vector-Jacobian product."""
        return [matmul(ShapedExpr(adjoint, (self.size,)), self._build_jacobian(args)).flat]


@dataclass(eq=False)
class _QuadratureInformationRoot(FiniteDifferenceOperation):
    """Maps each point to a flattened matrix R, where RᵀR is the Fisher information."""

    family: Family
    value_count: int
    names: tuple[str, ...]
    arguments: tuple[Expr, ...]

    def __post_init__(self) -> None:
        self.log_terms = self.family.build_log_terms(
            ex.input_block("y", self.value_count), *self.arguments
        )
        self.size = len(self.names) ** 2
        self.key = structure.compute_graph_digest([self.log_terms])
        self._last_call: tuple[bytes, Floats] = (b"", np.empty(0))

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_programs"}

    @cached_property
    def _programs(self) -> dict[int, Program]:
        """Programs of the log-density and the score, by size: of all values, and of the first."""
        first_term = structure.restrict_to_elements(self.log_terms, np.array([0]))
        repeated_value = ex.broadcast(ex.input_block("y", 1), self.value_count)
        (first_term,) = ex.substitute([first_term], blocks={"y": repeated_value})
        return {
            graph.size: Program(graph, self.names, {"y": slice(0, graph.size)}, (graph, self.names))
            for graph in (self.log_terms, first_term)
        }

    def __call__(self, *values: Floats) -> Floats:
        # Each direction of a Jacobian repeats the call with the same points.
        points = values[0]
        if points.tobytes() != self._last_call[0]:
            self._last_call = points.tobytes(), self._compute_roots(points)
        return self._last_call[1]

    def _compute_roots(self, points: Floats) -> Floats:
        """Return the flattened root at each point, and NaN at a point outside the model."""
        unique_points, inverse_indices = np.unique(points, axis=0, return_inverse=True)
        roots = np.full((len(unique_points), self.size), np.nan)
        pending_rows = np.flatnonzero(np.isfinite(unique_points).all(axis=1))
        while len(pending_rows):
            rows = pending_rows[:_POINTS_PER_RULE]
            matrices, is_accurate = self._integrate_information(unique_points[rows])
            accurate_roots = compute_square_roots(matrices[is_accurate])
            roots[rows[is_accurate]] = accurate_roots.reshape(-1, self.size)
            # The nodes were built for the first row, so only the others get another attempt.
            retried_rows = rows[1:][~is_accurate[1:]]
            pending_rows = np.concatenate([retried_rows, pending_rows[_POINTS_PER_RULE:]])
        return roots[inverse_indices.ravel()]

    def _draw_pilot(self, points: Floats) -> tuple[Program, Floats]:
        """Draw values at the first point; return the program for their column count, and the draws.

        If all values are identically distributed at all ``points``, the draws have one column.
        """

        def draw_rows(row_count: int) -> Floats:
            repeated_point = np.tile(points[0], (row_count, 1))
            arguments = ex.evaluate(self.arguments, self.names, repeated_point, {})
            return self.family.draw_values(np.random.default_rng(0), *arguments)

        # Test for identical distributions: compare the log-densities at the two extreme draws.
        program = self._programs[self.value_count]
        pooled_draws = draw_rows(_PILOT_DRAW_COUNT // self.value_count + 1).ravel()
        extreme_draws = np.unique(pooled_draws)[[0, -1]]
        log_densities = (program(points, np.full(self.value_count, y)) for y in extreme_draws)
        if all((terms == terms[:, :1]).all() for terms in log_densities):
            return self._programs[1], pooled_draws[:_PILOT_DRAW_COUNT, None]
        return program, draw_rows(_PILOT_DRAW_COUNT)

    def _integrate_information(self, points: Floats) -> tuple[Floats, Bools]:
        """Return the information at ``points``, and where the first point's nodes were accurate."""
        matrices = np.zeros((len(points), len(self.names), len(self.names)))
        is_accurate = np.zeros(len(points), dtype=bool)
        first_point = points[0]
        # Step 1: pilot draws. At an invalid first point, no result is accurate.
        try:
            program, pilot_draws = self._draw_pilot(points)
        except NotApplicable:
            raise
        except ValueError:  # the point is outside the model
            return matrices, is_accurate
        if not np.isfinite(program(first_point, pilot_draws)).any():
            return matrices, is_accurate

        # Steps 2 and 3: refine the nodes until they pass the checks, then apply them to all points.
        edges = _build_panel_edges(
            np.sort(pilot_draws, axis=0), lambda y: np.isfinite(program(first_point, y))
        )
        for refinement in _REFINEMENT_FACTORS:
            if self.family.is_discrete:
                nodes, weights = _build_discrete_rule(pilot_draws, refinement)
            else:
                nodes, weights = _build_continuous_rule(program, first_point, edges, refinement)
            if nodes.size * len(self.names) > _MAX_FLOAT_COUNT:
                break
            matrices[0], is_accurate[0] = _apply_rule(program, first_point, nodes, weights)
            if is_accurate[0]:
                for i in range(1, len(points)):
                    matrices[i], is_accurate[i] = _apply_rule(program, points[i], nodes, weights)
                # A single column represents `value_count` identically distributed values.
                return matrices * (self.value_count / pilot_draws.shape[1]), is_accurate

        formatted_point = ", ".join(
            f"{name} = {value:g}" for name, value in zip(self.names, first_point, strict=True)
        )
        raise NotApplicable(
            f"the Fisher information of a {self.family.name} observation cannot be integrated at "
            f"{formatted_point:.200}: its density is not normalised, has point masses, has a "
            "support that depends on parameters, or has too many values; use a flat or a custom "
            "prior"
        )


def _apply_rule(
    program: Program, point: Floats, nodes: Floats, weights: Floats
) -> tuple[Floats, bool]:
    """Return Σ E[s sᵀ] at ``point``, and whether the rule reproduces the known integrals."""
    # The shapes are (node, value) and (node, parameter, value).
    log_density, score = program.evaluate_with_jacobian(point, nodes)
    mass = np.nan_to_num(weights * np.exp(log_density), posinf=0.0)
    score = np.where(mass[:, None] > _MIN_NODE_MASS, score, 0.0)
    weighted_score = score * mass[:, None]
    matrix = np.tensordot(weighted_score, score, axes=([0, 2], [0, 2]))

    # The mean score is compared with its standard deviation, so that units cancel.
    is_normalized = np.abs(mass.sum(axis=0) - 1) < _CHECK_TOLERANCE
    mean_score = np.abs(weighted_score.sum(axis=(0, 2)))
    is_centered = mean_score**2 <= 10 * _CHECK_TOLERANCE * np.diagonal(matrix) * nodes.shape[1]
    return matrix, bool(is_normalized.all() and is_centered.all())


def _build_discrete_rule(pilot_draws: Floats, refinement: int) -> tuple[Floats, Floats]:
    """Return the integers within ``refinement`` × (10 + 6σ) of the draws, and weights of 1."""
    margin = np.ceil(refinement * (10 + 6 * pilot_draws.std(axis=0)))
    span = int((np.ptp(pilot_draws, axis=0) + 2 * margin).max())
    span = min(span, _MAX_FLOAT_COUNT // pilot_draws.shape[1])
    nodes = pilot_draws.min(axis=0) - margin + np.arange(span + 1)[:, None]
    return nodes, np.ones_like(nodes)


def _build_panel_edges(sorted_draws: Floats, is_in_support: Callable[[Floats], Bools]) -> Floats:
    """Return ascending edges for each value: quantiles of the draws, and a tail on each side."""
    draw_range = sorted_draws[-1] - sorted_draws[0]
    lower_tail = _build_tail_edges(sorted_draws[0], -1, draw_range, is_in_support)
    upper_tail = _build_tail_edges(sorted_draws[-1], 1, draw_range, is_in_support)
    return np.vstack([lower_tail[::-1], sorted_draws[::_DRAWS_PER_PANEL], upper_tail])


def _build_tail_edges(
    extreme_draw: Floats, side: int, draw_range: Floats, is_in_support: Callable[[Floats], Bools]
) -> Floats:
    """Return the edges beyond ``extreme_draw`` on one ``side`` (±1), from the inside outwards.

    Panels double in width, and are clipped at the end of the support. If that end is within
    ``draw_range`` of the draws, they halve in width towards it instead.
    """
    widening_edges = extreme_draw + side * draw_range * _TAIL_OFFSETS
    is_outside = ~is_in_support(widening_edges)
    is_bounded = is_outside.any(axis=0)

    # Bisect between the extreme draw and the first edge outside the support.
    support_end = extreme_draw
    if is_bounded.any():
        outside = widening_edges[is_outside.argmax(axis=0), np.arange(len(extreme_draw))]
        for _ in range(_SUPPORT_BISECTION_COUNT):
            midpoint = (support_end + outside) / 2
            is_inside = is_in_support(midpoint)[0]
            support_end = np.where(is_inside, midpoint, support_end)
            outside = np.where(is_inside, outside, midpoint)

    is_end_near = is_bounded & (np.abs(support_end - extreme_draw) < draw_range)
    # These edges are at 1/2, 1/4, 1/8, ... of the distance from the end to the extreme draw.
    narrowing_edges = (
        support_end + (extreme_draw - support_end) * _TAIL_OFFSETS[0] / _TAIL_OFFSETS / 2
    )
    is_beyond_end = is_bounded & (side * (widening_edges - support_end) > 0)
    clipped_edges = np.where(is_beyond_end, support_end, widening_edges)
    return np.where(is_end_near, narrowing_edges, clipped_edges)


def _build_continuous_rule(
    program: Program, point: Floats, edges: Floats, refinement: int
) -> tuple[Floats, Floats]:
    """Return nodes and weights that resolve both the density and the squared score.

    The score may be large where the density is small. A first rule, for the density alone,
    provides its scale.
    """
    density_rule = _refine_panels(edges, refinement, lambda y: np.exp(program(point, y)))
    diagonal = np.diagonal(_apply_rule(program, point, *density_rule)[0])
    score_weights = _SCORE_WEIGHT / np.where(diagonal > 0, diagonal, np.inf)

    def compute_integrand(y: Floats) -> Floats:
        log_density, score = program.evaluate_with_jacobian(point, y)
        return np.exp(log_density) * (1 + np.tensordot(score**2, score_weights, axes=(1, 0)))

    return _refine_panels(edges, refinement, compute_integrand)


def _refine_panels(
    edges: Floats, refinement: int, compute_integrand: Callable[[Floats], Floats]
) -> tuple[Floats, Floats]:
    """Return Gauss nodes and weights on panels that are bisected until their error is small.

    Each interval of ``edges`` starts as ``refinement`` equal panels. The error estimate includes
    a panel's ends, so it also detects a discontinuity outside the Gauss nodes.
    """
    value_count = edges.shape[1]
    fractions = np.linspace(0, 1, refinement + 1)[:-1, None, None]
    left_edges = (edges[:-1] + fractions * np.diff(edges, axis=0)).reshape(-1, value_count)
    widths = np.tile(np.diff(edges, axis=0) / refinement, (refinement, 1))
    nodes, weights = [], []
    for bisection_count in range(_MAX_PANEL_BISECTIONS + 1):
        # The axes are (node of either rule, panel, value).
        abscissas = left_edges + widths * _ERROR_RULE_NODES[:, None, None]
        values = np.nan_to_num(compute_integrand(abscissas.reshape(-1, value_count)), posinf=0.0)
        rule_differences = np.tensordot(_ERROR_RULE_WEIGHTS, values.reshape(abscissas.shape), 1)
        needs_bisection = (np.abs(rule_differences) * widths > _PANEL_TOLERANCE).any(axis=1)
        if bisection_count == _MAX_PANEL_BISECTIONS or abscissas.size >= _MAX_FLOAT_COUNT / 4:
            needs_bisection[:] = False

        # Store the Gauss nodes of the accurate panels, and split the others for the next pass.
        accepted_weights = _GAUSS_WEIGHTS[:, None, None] * widths[~needs_bisection]
        nodes.append(abscissas[: len(_GAUSS_NODES), ~needs_bisection].reshape(-1, value_count))
        weights.append(accepted_weights.reshape(-1, value_count))
        if not needs_bisection.any():
            break
        half_widths = widths[needs_bisection] / 2
        left_edges = left_edges[needs_bisection]
        left_edges = np.vstack([left_edges, left_edges + half_widths])
        widths = np.vstack([half_widths, half_widths])
    return np.vstack(nodes), np.vstack(weights)

"""Adaptive quadrature over independent scalar variables, written as a graph.

For each variable, the graph finds the mode of the integrand on successively finer grids, measures
how far the integrand extends on each side, and applies a Gauss-Legendre rule to each side. The
first two steps use only comparisons, which have no derivative. Fits therefore differentiate only
the final weighted sum, and the compiled kernel runs all of it.

On each side of the mode, the *core width* is roughly the distance at which the log-integrand has
fallen by `_CORE_DROP`, and the *extent* is that at which it has fallen by `_RANGE_DROP`. A *node*
here is an abscissa of the rule. Arrays of nodes have one column for each variable.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bayesnuis.graph import expression as ex
from bayesnuis.graph import shaped
from bayesnuis.graph.expression import Expr, Operand, apply_elementwise
from bayesnuis.graph.shaped import ShapedExpr
from bayesnuis.graph.sparse import SparseMatrix
from bayesnuis.numerics.integrate.rules import build_gauss_legendre_rule

VARIABLE_BLOCK = "\0integration variable"
SEARCH_RADIUS = 32.0  # in standardized variables; a normal density falls by e^512 there
DEFAULT_ORDER = 20  # Gauss-Legendre nodes on each side of the mode: 1e-10 for a normal integrand
_SEARCH_OFFSETS = np.arange(-4.0, 5.0)  # the grid of one pass of the mode search, in steps
_SEARCH_PASS_COUNT = 8  # each pass divides the step by 4, down to 5e-4
# The distances from the mode at which the integrand is probed: first in ratios of 4, and then
# at these multiples of the last distance within range, in ratios of √2.
_COARSE_DISTANCES = 2 * SEARCH_RADIUS / 4.0 ** np.arange(1, 9)
_FINE_FACTORS = 2.0 ** np.array([0.5, 1.0, 1.5])
_RANGE_DROP = 20.0  # the range ends where the log-integrand has fallen by this much
_CORE_DROP = 2.0  # node spacing grows geometrically beyond this fall


@dataclass(frozen=True, eq=False)
class GraphQuadrature:
    """The integrals of exp(``log_integrand``), one for each variable.

    Attributes
    ----------
    log_integrand : Expr
        Element i depends on element i of the block `VARIABLE_BLOCK` alone. No external operation
        depends on that block.
    lower, upper : Expr
        The limits of each integral.
    """

    log_integrand: Expr
    lower: Expr
    upper: Expr

    def build_log_integrals(self) -> Expr:
        """Build the logarithm of each integral."""
        _, log_masses = self.build_rule()
        return shaped.log_sum_exp(log_masses, [0]).flat

    def build_rule(self, order: int = DEFAULT_ORDER) -> tuple[ShapedExpr, ShapedExpr]:
        """Build the nodes and their contributions to the integrals.

        The rule is in the variable t of x = mode ± core_width × sinh t. This substitution
        resolves both a narrow peak and a wide tail.

        Parameters
        ----------
        order : int, default 20
            The number of nodes on each side of the mode.

        Returns
        -------
        nodes, log_masses : ShapedExpr, shape (2 * order, variable_count)
            The nodes x, and ln(weight × integrand) at each.
        """
        abscissas, weights = build_gauss_legendre_rule(order, lower=0.0)
        mode, log_peak = self._locate_mode()
        offsets, log_weights = [], []
        for sign in (-1.0, 1.0):
            core_width, extent = self._measure_side(mode, log_peak, sign)
            # t runs from 0 to the value at which core_width × sinh t equals the extent.
            ratio = extent / core_width
            max_t = ex.log(ratio + apply_elementwise("sqrt", 1.0 + ratio * ratio))  # arcsinh(ratio)
            exp_t = ex.exp(_build_outer_product(abscissas, max_t).flat)
            half_width = _reshape_to_row(0.5 * core_width).broadcast_flat((order, mode.size))
            # The offset is core_width × sinh t, and its Jacobian is core_width × cosh t.
            offsets.append(sign * half_width * (exp_t - 1.0 / exp_t))
            t_weights = _build_outer_product(weights, max_t).flat
            log_weights.append(ex.log(half_width * (exp_t + 1.0 / exp_t) * t_weights))
        shape = (2 * order, mode.size)
        nodes = ShapedExpr(_reshape_to_row(mode).broadcast_flat(shape) + ex.concat(offsets), shape)
        return nodes, ShapedExpr(self._evaluate_nodes(nodes) + ex.concat(log_weights), shape)

    def _evaluate_nodes(self, nodes: ShapedExpr) -> Expr:
        """Return the log-integrand at ``nodes``, and −∞ where it is undefined."""
        values = _replicate_graph(self.log_integrand, VARIABLE_BLOCK, nodes.flat, nodes.shape[0])
        return ex.where(apply_elementwise("less", values, math.inf), values, -math.inf)

    def _evaluate_within_limits(self, nodes: ShapedExpr) -> Expr:
        """Return `_evaluate_nodes`, and −∞ outside the limits."""
        lower = _reshape_to_row(self.lower).broadcast_flat(nodes.shape)
        upper = _reshape_to_row(self.upper).broadcast_flat(nodes.shape)
        is_outside = apply_elementwise("less", nodes.flat, lower) + apply_elementwise(
            "less", upper, nodes.flat
        )
        return ex.where(is_outside, -math.inf, self._evaluate_nodes(nodes))

    def _locate_mode(self) -> tuple[Expr, Expr]:
        """Return the mode and the log-integrand there, from successively finer grids."""
        mode = ex.zeros(self.log_integrand.size)
        step = SEARCH_RADIUS / _SEARCH_OFFSETS[-1]
        for _ in range(_SEARCH_PASS_COUNT):
            offsets = shaped.as_shaped(step * _SEARCH_OFFSETS[:, None])
            nodes = shaped.map_elementwise(Expr.__add__, offsets, _reshape_to_row(mode))
            values = ShapedExpr(self._evaluate_within_limits(nodes), nodes.shape)
            log_peak = shaped.reduce_over_axes("maximum", values, [0], -math.inf).flat
            # A graph has no argmax, so select the largest node that attains the maximum.
            is_peak = apply_elementwise(
                "equal", values.flat, _reshape_to_row(log_peak).broadcast_flat(nodes.shape)
            )
            mode = _select_largest(is_peak, nodes, -math.inf)
            step = step / _SEARCH_OFFSETS[-1]
        return mode, log_peak

    def _measure_side(self, mode: Expr, log_peak: Expr, sign: float) -> tuple[Expr, Expr]:
        """Return the core width and the extent of the integrand on one side (±1) of ``mode``."""

        def build_drops(distances: ShapedExpr) -> Expr:
            nodes = shaped.map_elementwise(
                lambda origin, distance: origin + sign * distance, _reshape_to_row(mode), distances
            )
            log_peaks = _reshape_to_row(log_peak).broadcast_flat(nodes.shape)
            return log_peaks - self._evaluate_within_limits(nodes)

        # Bracket both distances to a factor of 4. The core width is the geometric midpoint.
        min_distance = _COARSE_DISTANCES[-1] / 4
        coarse_distances = _build_outer_product(_COARSE_DISTANCES, ex.broadcast(1.0, mode.size))
        coarse_drops = build_drops(coarse_distances)
        is_in_core = apply_elementwise("less", coarse_drops, _CORE_DROP)
        core_width = 2.0 * _select_largest(is_in_core, coarse_distances, min_distance)

        # Refine the extent to a factor of √2.
        is_in_range = apply_elementwise("less", coarse_drops, _RANGE_DROP)
        inner_distance = _select_largest(is_in_range, coarse_distances, min_distance)
        fine_distances = _build_outer_product(_FINE_FACTORS, inner_distance)
        is_in_range = apply_elementwise("less", build_drops(fine_distances), _RANGE_DROP)
        inner_distance = _select_largest(is_in_range, fine_distances, inner_distance)

        # Round the extent up to the next probed distance, and clip it to the limit.
        limit = self.upper if sign > 0 else self.lower
        distance_to_limit = apply_elementwise("maximum", sign * (limit - mode), 0.0)
        return core_width, apply_elementwise(
            "minimum", _FINE_FACTORS[0] * inner_distance, distance_to_limit
        )


def _replicate_graph(output: Expr, block_name: str, values: Expr, copy_count: int) -> Expr:
    """Return ``output`` at each of ``copy_count`` consecutive values of a block, concatenated.

    ``values`` has ``copy_count`` times the size of the block ``block_name``. Each graph node that
    depends on the block gets one *replica*, which is ``copy_count`` times as large. So the result
    has about as many graph nodes as ``output``, and work that does not read the block is shared.
    """
    copy_indices = np.arange(copy_count)[:, None]
    replicas: dict[Expr, Expr] = {}

    def get_replica(node: Expr) -> Expr:
        return replicas.get(node) or ex.take(node, np.tile(np.arange(node.size), copy_count))

    def replicate_node(node: Expr) -> Expr:
        args = [get_replica(arg) for arg in node.args]
        input_size = node.args[0].size
        if node.op == "take":
            # Copy c of the argument starts at the index c × input_size.
            return ex.take(args[0], copy_indices * input_size + node.detail)
        if node.op == "concat":
            parts = (ShapedExpr(arg, (copy_count, arg.size // copy_count)) for arg in args)
            return shaped.rearrange_elements(lambda *blocks: np.hstack(blocks), *parts).flat
        if node.op == "linear":
            matrix = node.detail
            block_diagonal = SparseMatrix.from_entries(
                (copy_indices * node.size + matrix.entry_rows).ravel(),
                (copy_indices * input_size + matrix.columns).ravel(),
                np.tile(matrix.weights, copy_count),
                (copy_count * node.size, copy_count * input_size),
            )
            return ex.apply_matrix(block_diagonal, args[0])
        return ex.rebuild_node(node, args)

    for node in ex.sort_topologically([output]):
        if node.op == "block" and node.detail == block_name:
            replicas[node] = values
        elif any(arg in replicas for arg in node.args):
            replicas[node] = replicate_node(node)
    return get_replica(output)


def _build_outer_product(factors: Sequence[float] | np.ndarray, values: Expr) -> ShapedExpr:
    """Return the matrix with elements ``factors[i] * values[j]``."""
    return shaped.map_elementwise(
        Expr.__mul__, shaped.as_shaped(factors)[:, None], _reshape_to_row(values)
    )


def _reshape_to_row(values: Expr) -> ShapedExpr:
    """Give ``values`` the shape (1, size)."""
    return ShapedExpr(values, (1, values.size))


def _select_largest(condition: Expr, candidates: ShapedExpr, floor: Operand) -> Expr:
    """Return each column's largest candidate for which ``condition`` is 1, at least ``floor``."""
    masked = ShapedExpr(ex.where(condition, candidates.flat, -math.inf), candidates.shape)
    return apply_elementwise(
        "maximum", shaped.reduce_over_axes("maximum", masked, [0], -math.inf).flat, floor
    )

"""A change of variables that moves the boundary at which a Poisson rate is 0 to infinity.

An additive nuisance parameter can make a rate negative, where the likelihood is 0. The posterior
of an empty bin is highest on that boundary, so neither a sampler nor a quadrature rule converges
well. Each such bin gets a direction in parameter space along which only its rate changes, and
the parameters are shifted along it so that the rate is a softplus of its untransformed value. Far
from the boundary this is the identity. Near it, the variable is the logarithm of the rate.

Along its direction a rate must be r + a·t + c·t² with constant c, where t is in conditional
standard deviations. That covers Gaussian backgrounds and simplified likelihoods, with or without
third moments.

Here r is the rate before the shift, t is the length of the shift (not the POI's axis variable), and
a and c are called the *derivative* and the *curvature*. `_DirectionSearch` finds the directions,
and `_build_from_directions` selects one of the four `_map_to_*` functions for each bin. A *pole* is
a point at which the Jacobian of the transform is 0.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from bayesnuis.graph import expression as ex
from bayesnuis.graph import structure
from bayesnuis.graph.backends.program import Program, build_hessian_program
from bayesnuis.graph.derivatives import build_tangents
from bayesnuis.graph.expression import Expr, apply_elementwise
from bayesnuis.graph.sparse import SparseMatrix
from bayesnuis.likelihood.likelihood import Likelihood
from bayesnuis.likelihood.nonlinearity import find_polynomial_parameters
from bayesnuis.numerics.arrays import Bools, Floats, Ints

# A bin is transformed if its expected count is below `_LOW_COUNT` and within `_LOW_COUNT_SIGMAS`
# standard deviations of 0, or if any expected count is within `_HIGH_COUNT_SIGMAS`.
_LOW_COUNT = 30.0
_LOW_COUNT_SIGMAS = 6.0
_HIGH_COUNT_SIGMAS = 3.0
# A transform with more matrix entries than this slows each gradient, so it is limited to the bins
# within `_COSTLY_SIGMAS`. `smooth_boundaries` handles any other that the data drive to 0.
_MAX_CHEAP_ENTRIES = 1000
_COSTLY_SIGMAS = 2.5
# The part of a bin's unit gradient that must be orthogonal to those of the bins before it.
_MIN_INDEPENDENCE = 0.03
_NEGLIGIBLE_BRANCH_SIGMAS = 7.0  # to the vertex of a parabola whose far branch holds no mass
_NEGLIGIBLE_CURVATURE = 1e-6  # c/a; the roots of a flatter parabola lose too many digits
_PROBE_COUNT = 6  # random points at which the form of a rate is verified
_PROBE_RTOL = 1e-9
# A smaller entry of a unit direction is rounding error, which must not couple parameters that
# quadrature could integrate separately.
_MIN_DIRECTION_ENTRY = 1e-13
_DISTANCE_DECIMALS = 9  # distances to 0 that agree to this precision are ties
_OVERSHOOT = 1 + 1e-10  # keeps a rate that rounds to 0 from becoming negative
_POLE_RADIUS = 0.05  # in t; a leapfrog step that ends this close to a pole may diverge
_START_DISTANCE = 0.3  # from the boundary, of a start that was on or beyond it


@dataclass(frozen=True)
class _Steps:
    """For some bins, t of the transform and of its approximate inverse, and the log Jacobian."""

    forward: Expr
    backward: Expr
    log_jacobian: Expr


@dataclass(frozen=True)
class RateTransform:
    """The transform, as graphs in all parameters of the likelihood.

    Attributes
    ----------
    bins : ndarray of int, shape (bin_count,)
        The indices of the rates that the transform keeps positive.
    names : tuple of str
        The parameters that it changes.
    forward : Expr
        Their values with positive rates, from unconstrained values.
    backward : Expr
        An approximate inverse of `forward`, for start points.
    log_jacobian : Expr
        Terms that sum to the log Jacobian of `forward`.
    near_pole : Expr
        For each such term that has a pole: 1 close to the pole, else 0.
    """

    bins: Ints
    names: tuple[str, ...]
    forward: Expr
    backward: Expr
    log_jacobian: Expr
    near_pole: Expr


@dataclass(frozen=True)
class _Directions:
    """Column j of ``matrix`` changes the rate of bin ``bins[j]`` and of no other of ``bins``.

    ``curvatures`` holds each bin's c, ``derivatives`` its a at the reference point, and
    ``spreads`` the marginal standard deviation of its t.
    """

    bins: Ints
    matrix: Floats
    derivatives: Floats
    curvatures: Floats
    spreads: Floats


def build_rate_transform(
    likelihood: Likelihood,
    unbounded_mask: Bools,
    draw_points: Callable[[int, np.random.Generator], Floats],
    poi_may_be_negative: bool,
) -> RateTransform | None:
    """Build the transform that removes the zero-rate boundaries of ``likelihood``.

    Parameters
    ----------
    likelihood : Likelihood
        The model.
    unbounded_mask : ndarray of bool, shape (parameter_count,)
        Marks the free nuisance parameters whose support is the real line.
    draw_points : callable
        Returns a given number of points within the supports: the nominal point, then random ones.
    poi_may_be_negative : bool
        Whether the POI alone may take a low rate to 0, however well that rate is known.

    Returns
    -------
    RateTransform or None
        None if no rate both needs a transform and has the required form.
    """
    if not (unbounded_mask.any() and likelihood.rate_graph.size):
        return None
    candidates = np.flatnonzero(unbounded_mask & find_polynomial_parameters(likelihood))
    if not len(candidates):
        return None
    points = draw_points(_PROBE_COUNT, np.random.default_rng(0))
    search = _DirectionSearch(likelihood, candidates, points, poi_may_be_negative)
    directions = search.find_best_directions()
    if directions is None:
        return None
    return _build_from_directions(likelihood, search.names, directions)


def _build_from_directions(
    likelihood: Likelihood, candidate_names: Sequence[str], directions: _Directions
) -> RateTransform:
    """Select a map for each bin from the shape of its rate, and combine them into one shift."""
    is_shifted = directions.matrix.any(axis=1)
    names = tuple(np.array(candidate_names)[is_shifted].tolist())
    matrix = directions.matrix[is_shifted]
    rates, derivatives = _build_rates_and_derivatives(likelihood, directions.bins, names, matrix)
    curvatures = directions.curvatures
    # `kinds` is, for each bin, the index in `builders` of the map that suits its parabola.
    is_linear = np.abs(curvatures) < _NEGLIGIBLE_CURVATURE * directions.derivatives
    has_far_vertex = (
        directions.derivatives > 2 * curvatures * _NEGLIGIBLE_BRANCH_SIGMAS * directions.spreads
    )
    builders = (_map_to_half_line, _map_to_interval, _map_to_near_branch, _map_to_both_branches)
    kinds = np.select([is_linear, curvatures < 0, has_far_vertex], [0, 1, 2], 3)
    steps = []
    for kind, build_steps in enumerate(builders):
        mask = kinds == kind
        if mask.any():
            steps.append(build_steps(rates[mask], derivatives[mask], curvatures[mask]))
    # `steps` is ordered by kind, so the columns of the matrix are sorted the same way.
    shift = SparseMatrix.from_dense(matrix[:, np.argsort(kinds, kind="stable")])
    parameters = ex.parameters(*names)
    has_pole = kinds == builders.index(_map_to_both_branches)
    offset, root = _find_parabola(rates[has_pole], derivatives[has_pole], curvatures[has_pole])
    return RateTransform(
        directions.bins,
        names,
        parameters + ex.apply_matrix(shift, ex.concat(step.forward for step in steps)),
        parameters + ex.apply_matrix(shift, ex.concat(step.backward for step in steps)),
        ex.concat(step.log_jacobian for step in steps),
        apply_elementwise(
            "less",
            apply_elementwise("abs", offset),
            apply_elementwise("minimum", root, _POLE_RADIUS),
        ),
    )


def _build_rates_and_derivatives(
    likelihood: Likelihood, bins: Ints, names: Sequence[str], matrix: Floats
) -> tuple[Expr, Expr]:
    """Return r and a of ``bins``. Each direction changes one rate, so their sum gives every a."""
    rates = structure.restrict_to_elements(likelihood.rate_graph, bins)
    return rates, build_tangents([rates], names, matrix.sum(axis=1))[0]


class _DirectionSearch:
    """Finds directions among the parameters at ``indices``. ``points[0]`` is the reference."""

    def __init__(
        self, likelihood: Likelihood, indices: Ints, points: Floats, poi_may_be_negative: bool
    ) -> None:
        self._likelihood = likelihood
        self._indices = indices
        self._points = points
        self.names = [likelihood.names[i] for i in indices]
        self._poi_may_be_negative = poi_may_be_negative
        rates, layout = likelihood.rate_graph, likelihood.layout
        # Evaluate the rates at the reference, at the reference with a POI of 1, and at a random
        # point.
        with_signal = layout.build_points(1.0, points[0, layout.nuisance_indices])
        program = Program(
            rates, likelihood.names, likelihood.column_slices, jacobian=(rates, self.names)
        )
        values, jacobians = program.evaluate_with_jacobian(
            np.array([points[0], with_signal, points[-1]]), likelihood.observed
        )
        self._rates = values[0]
        self._signals = values[1] - values[0]
        self._jacobian = np.nan_to_num(jacobians[0].T, posinf=0.0, neginf=0.0)
        # For each parameter: whether its derivatives are the same at the second and at the third
        # point as at the reference.
        is_unchanged = np.isclose(jacobians[1:], jacobians[0], rtol=_PROBE_RTOL, atol=0.0)
        self._ignores_poi, self._has_constant_gradient = is_unchanged.all(axis=2)

        # The search works in units of each parameter's conditional standard deviation.
        precision = self._compute_constraint_precision()
        self._units = np.diagonal(precision) ** -0.5
        scaled_precision = precision * np.outer(self._units, self._units)
        self._scaled_covariance = np.linalg.pinv(scaled_precision, hermitian=True)

    def _compute_constraint_precision(self) -> Floats:
        """Return the precision matrix of the parameters from all terms but the Poisson counts."""
        likelihood = self._likelihood
        pairs = zip(likelihood.observations, likelihood.observation_terms, strict=True)
        constraints = [terms for o, terms in pairs if o.family.build_rates(*o.arguments) is None]
        total = ex.sum_all([*constraints, likelihood.penalty, likelihood.prior])
        program = build_hessian_program(
            total, likelihood.names, likelihood.column_slices, self.names
        )
        precision = -program.evaluate_with_jacobian(self._points[0], likelihood.observed)[1][0]
        precision = np.nan_to_num(precision, posinf=0.0, neginf=0.0)
        # A parameter without a constraint takes its scale from the counts.
        from_counts = self._jacobian.T**2 @ (1 / np.fmax(self._rates, 1.0))
        diagonal = np.where(np.diagonal(precision) > 0, np.diagonal(precision), from_counts)
        np.fill_diagonal(precision, np.where(diagonal > 0, diagonal, 1.0))
        return precision

    def find_best_directions(self) -> _Directions | None:
        """Try several subsets of the parameters, and return the directions for the most bins."""
        gradients = np.abs(self._jacobian * self._units * self._ignores_poi)
        is_dominant = np.isin(np.arange(len(self.names)), gradients.argmax(axis=1))
        best_directions, best_count = None, 0
        # The subsets are all parameters, those in which the rates are linear, and those that have
        # the largest gradient in some bin.
        for subset in (True, self._has_constant_gradient, is_dominant):
            proposal = self._propose_directions(self._ignores_poi & subset)
            if proposal is None:
                continue
            bins, matrix, spreads = proposal
            directions = self._verify_directions(bins, matrix, spreads)
            if len(directions.bins) > best_count:
                best_directions, best_count = directions, len(directions.bins)
            if len(directions.bins) == len(bins):
                break
        return best_directions

    def _propose_directions(self, subset: Bools) -> tuple[Ints, Floats, Floats] | None:
        """Return the bins that ``subset`` can take to 0, their directions, and their spreads."""
        gradients = self._jacobian * self._units * subset
        # The standard deviation of each rate, by linear error propagation.
        sigmas = np.sqrt(np.abs((gradients @ self._scaled_covariance * gradients).sum(axis=1)))
        with np.errstate(divide="ignore", invalid="ignore"):
            distances, signals = self._rates / sigmas, self._signals / sigmas
        low_count_sigmas = np.inf if self._poi_may_be_negative else _LOW_COUNT_SIGMAS
        limits = np.where(self._rates < _LOW_COUNT, low_count_sigmas, _HIGH_COUNT_SIGMAS)
        bins = np.flatnonzero((distances < limits) & (sigmas > 0))
        if len(bins) * np.count_nonzero(gradients[bins].any(axis=0)) > _MAX_CHEAP_ENTRIES:
            bins = bins[distances[bins] < _COSTLY_SIGMAS]
        # Of dependent bins, the one that reaches 0 first is kept.
        bins = bins[np.lexsort((signals[bins], distances[bins].round(_DISTANCE_DECIMALS)))]
        bins = np.sort(bins[_select_independent_rows(gradients[bins])])
        if not len(bins):
            return None
        # Column j of the pseudo-inverse changes rate j by one standard deviation, and no other.
        matrix = np.linalg.pinv(gradients[bins] / sigmas[bins, None])
        spreads = np.linalg.norm(matrix, axis=0)
        matrix /= spreads
        matrix[np.abs(matrix) < _MIN_DIRECTION_ENTRY] = 0.0
        return bins, matrix * self._units[:, None], spreads

    def _verify_directions(self, bins: Ints, matrix: Floats, spreads: Floats) -> _Directions:
        """Keep the bins whose rates have the required form at random points and random t.

        The rates are polynomials in these parameters, so agreement there proves the identity.
        """
        likelihood, points = self._likelihood, self._points
        rates, derivatives = _build_rates_and_derivatives(likelihood, bins, self.names, matrix)
        steps = np.random.default_rng(0).uniform(1, 2, (len(points), len(bins)))
        shifted = points.copy()
        shifted[:, self._indices] += steps @ matrix.T
        before = likelihood.evaluate_graph(rates, points, likelihood.observed)
        after = likelihood.evaluate_graph(rates, shifted, likelihood.observed)
        derivative_values = likelihood.evaluate_graph(derivatives, points, likelihood.observed)
        with np.errstate(invalid="ignore"):
            # Solve after = r + a·t + c·t² for c, which must be the same at every point.
            curvatures = (after - before - derivative_values * steps) / steps**2
            tolerance = _PROBE_RTOL * (np.abs(before) + np.abs(derivative_values) + np.abs(after))
            is_valid = (np.abs(curvatures - curvatures[0]) <= tolerance + tolerance[0]).all(axis=0)
        return _Directions(
            bins[is_valid],
            matrix[:, is_valid],
            derivative_values[0, is_valid],
            curvatures[0, is_valid],
            spreads[is_valid],
        )


def _select_independent_rows(matrix: Floats) -> list[int]:
    """Select rows in order, skipping each that is nearly a combination of earlier ones."""
    basis = np.empty_like(matrix)
    selected_rows: list[int] = []
    for index, row in enumerate(matrix / np.linalg.norm(matrix, axis=1, keepdims=True)):
        spanned = basis[: len(selected_rows)]
        residual = row - spanned @ row @ spanned
        length = np.linalg.norm(residual)
        if length > _MIN_INDEPENDENCE:
            basis[len(selected_rows)] = residual / length
            selected_rows.append(index)
    return selected_rows


def _apply_softplus(distance: Expr) -> _Steps:
    """Return the steps that turn ``distance`` from a boundary into its softplus, and back."""
    # softplus(d) = d + softplus(−d), and the log of its derivative is −softplus(−d).
    step = apply_elementwise("softplus", -distance)
    # The inverse of softplus is y + ln(1 − e^(−y)).
    inside = apply_elementwise("maximum", distance, _START_DISTANCE)
    backward = inside - distance + ex.log(-apply_elementwise("expm1", -inside))
    return _Steps(step * _OVERSHOOT, backward, -step)


def _find_parabola(rates: Expr, derivatives: Expr, curvatures: Floats) -> tuple[Expr, Expr]:
    """Return the distance in t from the vertex, and that of the roots from it (0 if none)."""
    # Completing the square gives rate = c · (offset² − root²).
    offset = derivatives / (2 * curvatures)
    return offset, apply_elementwise(
        "sqrt", apply_elementwise("maximum", offset * offset - rates / curvatures, 1e-200)
    )


def _map_to_half_line(rates: Expr, derivatives: Expr, curvatures: Floats) -> _Steps:
    """Return the steps for c = 0, where the rate is positive on one side of its root."""
    steps = _apply_softplus(rates / apply_elementwise("abs", derivatives))
    sign = apply_elementwise("sign", derivatives)
    return _Steps(sign * steps.forward, sign * steps.backward, steps.log_jacobian)


def _map_to_near_branch(rates: Expr, derivatives: Expr, curvatures: Floats) -> _Steps:
    """Return the steps for c > 0, if only the branch with the reference point has any mass."""
    offset, root = _find_parabola(rates, derivatives, curvatures)
    return _apply_softplus(offset - root)


def _map_to_interval(rates: Expr, derivatives: Expr, curvatures: Floats) -> _Steps:
    """Return the steps for c < 0, where the rate is positive between the roots."""
    offset, root = _find_parabola(rates, derivatives, curvatures)
    low, high = _apply_softplus(root + offset), _apply_softplus(root - offset)
    log_jacobian = (
        low.log_jacobian + high.log_jacobian + ex.log(-apply_elementwise("expm1", root * -2.0))
    )
    return _Steps(low.forward - high.forward, low.backward - high.backward, log_jacobian)


def _map_to_both_branches(rates: Expr, derivatives: Expr, curvatures: Floats) -> _Steps:
    """Return the steps for c > 0 to the rate's signed square root, which skips negative rates."""
    offset, root = _find_parabola(rates, derivatives, curvatures)
    sign, square = apply_elementwise("sign", offset), offset * offset
    # The forward map replaces offset² by offset² + root², so that the rate is c · offset².
    outer = apply_elementwise("sqrt", square + root * root)
    inner = apply_elementwise(
        "sqrt", apply_elementwise("maximum", square - root * root, _START_DISTANCE * root)
    )
    return _Steps(sign * outer - offset, sign * inner - offset, ex.log(sign * offset / outer))

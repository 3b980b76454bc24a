"""The compiled steps of `cubature`: the width and extent of each grid, its nodes, and their sum.

A *row* is one integral. Its *axes* are the columns of its peak from ``first_column`` on, and along
each the variable is peak + σ·a·sinh(t/a), with a = `_SINH_SCALE`. A *ray* is one side of one axis
of one row, numbered as in a flattened array of shape (row_count, axis_count, 2), lower side first.

A ray is *probed* at increasing t to find its *extent*, at which the integrand is negligible. For
*labels* and *factors*, see `cubature.IntegrandFamily`. Some indices are ``uint64``, for which Numba
omits the test for a negative index.
"""

import math

import numpy as np
from numpy import uint64

from bayesnuis.numerics.arrays import Bools, Floats, Ints
from bayesnuis.numerics.jit import jit
from bayesnuis.numerics.optimize.newton import factor_cholesky

_SINH_SCALE = 3.0
# The values of t at which a ray is probed, and their offsets from the peak in units of σ.
PROBE_DISTANCES = np.array([0.0, 2.5, 3.5, 4.5, 6.0, 7.5, 9.5, 12.0, 15.0, 19.0, 25.0, 34.0])
_PROBE_OFFSETS = _SINH_SCALE * np.sinh(PROBE_DISTANCES / _SINH_SCALE)

# Widths. A density in a logarithm has a steep edge about 1 wide however flat its peak is, so its
# curvature is increased.
_LOGARITHMIC_EXTRA_CURVATURE = 0.3
_INDEFINITE_WIDTH_RATIO = 3  # the assumed marginal / conditional width, for an indefinite Hessian
_MAX_PRODUCT_GRID_WIDTH_RATIO = 1.35  # above this ratio, a product grid's corners are mostly empty

# Extents. Interpolation between probes underestimates the extent before a steep edge. So the
# extent covers a minimum fraction of the interval, and all of it if √decrease far exceeds √depth.
_MIN_PROBE_FRACTION = 0.25
_STEEP_EDGE_RATIO = 3
_MAX_LOG_DECREASE = 1e4  # replaces infinity and NaN
_MAX_FACTOR_RATIO = 1e300  # replaces infinity

# With a fine rule, a nearly normal axis converges with fewer nodes, so its scale is increased.
# Nearly normal means that sinh(extent / a) is large and similar on both sides.
_MAX_FINE_STEP = 0.6
_NORMAL_SCALE_FACTOR = 1.55
_MIN_NORMAL_EXTENT = 1.5
_MAX_NORMAL_ASYMMETRY = 1.35

_NEGLIGIBLE_LOG_WEIGHT = -80.0  # relative to the largest node of the row


@jit
def compute_widths(
    hessians: Floats, fixed_count: int, logarithmic_mask: Bools
) -> tuple[Floats, Floats, Floats, Bools]:
    """Compute the normal approximation in the variables after the first ``fixed_count``.

    Parameters
    ----------
    hessians : ndarray, shape (row_count, variable_count, variable_count)
        The Hessians of the log-integrands at their peaks.
    fixed_count : int
        The number of leading variables to omit.
    logarithmic_mask : ndarray of bool, shape (variable_count,)
        The variables that are logarithms or logits.

    Returns
    -------
    conditional_widths, marginal_widths : ndarray, shape (row_count, variable_count - fixed_count)
        The standard deviation of each variable, with the others fixed and integrated out.
    log_volumes : ndarray, shape (row_count,)
        The log of integral / peak value, in Laplace's approximation.
    correlated_mask : ndarray of bool, shape (row_count,)
        Whether the variables are too strongly correlated for a product grid.
    """
    row_count = len(hessians)
    size = hessians.shape[1] - fixed_count
    conditional_widths = np.empty((row_count, size))
    marginal_widths = np.empty((row_count, size))
    log_volumes = np.empty(row_count)
    correlated_mask = np.empty(row_count, dtype=np.bool_)
    factor = np.empty((size, size))
    inverse_column = np.empty(size)
    for row in range(row_count):
        # Copy the lower triangle of −Hessian, with a positive diagonal, for the factorization.
        for i in range(size):
            for j in range(i + 1):
                factor[i, j] = -hessians[row, fixed_count + i, fixed_count + j]
            if not 0 < factor[i, i] < math.inf:
                factor[i, i] = 1.0
            is_logarithmic = logarithmic_mask[fixed_count + i]
            factor[i, i] += _LOGARITHMIC_EXTRA_CURVATURE if is_logarithmic else 0.0
            conditional_widths[row, i] = 1 / math.sqrt(factor[i, i])

        is_definite = factor_cholesky(factor, size)
        volume = 1.0
        correlated_mask[row] = False
        for i in range(size):
            # The marginal variance is the squared norm of a column of the factor's inverse.
            variance = 0.0
            for j in range(i, size if is_definite else 0):
                inverse_column[j] = 1.0 if j == i else 0.0
                for k in range(i, j):
                    inverse_column[j] -= factor[j, k] * inverse_column[k]
                inverse_column[j] /= factor[j, j]
                variance += inverse_column[j] ** 2
            width = conditional_widths[row, i]
            marginal_width = math.sqrt(variance) if is_definite else _INDEFINITE_WIDTH_RATIO * width
            marginal_widths[row, i] = marginal_width
            volume *= math.sqrt(2 * math.pi) * (1 / factor[i, i] if is_definite else width)
            correlated_mask[row] |= marginal_width > _MAX_PRODUCT_GRID_WIDTH_RATIO * width
        log_volumes[row] = math.log(volume)
    return conditional_widths, marginal_widths, log_volumes, correlated_mask


@jit
def build_probe_points(
    peaks: Floats,
    labels: Ints,
    first_column: int,
    scales: Floats,
    rays: Ints,
    start: int,
    stop: int,
) -> tuple[Floats, Ints]:
    """Build the points at ``PROBE_DISTANCES[start:stop]`` along each of ``rays``.

    Parameters
    ----------
    peaks : ndarray, shape (row_count, column_count)
        The center of each grid.
    labels : ndarray of int, shape (row_count,)
        The label of each row.
    first_column : int
        The column of ``peaks`` that the first axis varies.
    scales : ndarray, shape (row_count, axis_count)
        The σ of each axis.
    rays : ndarray of int
        The indices of the rays to probe.
    start, stop : int
        The range of indices in `PROBE_DISTANCES`.

    Returns
    -------
    points : ndarray, shape (len(rays) * (stop - start), column_count)
        The points, grouped by ray.
    point_labels : ndarray, shape (len(points),)
        The label of each point's row.
    """
    points = np.empty((len(rays) * (stop - start), peaks.shape[1]))
    point_labels = np.empty(len(points), dtype=np.intp)
    point_index = 0
    for ray in rays:
        row, axis = divmod(ray // 2, scales.shape[1])
        # An even ray is the lower side, and an odd ray the upper.
        signed_scale = (ray % 2 * 2 - 1) * scales[row, axis]
        for probe in range(start, stop):
            for j in range(peaks.shape[1]):
                points[point_index, j] = peaks[row, j]
            points[point_index, first_column + axis] += signed_scale * _PROBE_OFFSETS[probe]
            point_labels[point_index] = labels[row]
            point_index += 1
    return points, point_labels


@jit
def update_extents(
    values: Floats,
    peak_values: Floats,
    grid_factor_count: int,
    depth: float,
    rays: Ints,
    start: int,
    root_decreases: Floats,
    extents: Floats,
) -> int:
    """Set the extent of each ray along which the log-integrand has decreased by ``depth``.

    The decrease includes the growth of the Jacobian, and that of the factors that the grid covers.

    Parameters
    ----------
    values, peak_values : ndarray, shapes (point_count, ...) and (row_count, ...)
        The family's values at the points of `build_probe_points`, and at the peaks.
    grid_factor_count, depth
        As in `IntegrandFamily` and `CubatureRule`.
    rays, start
        The arguments of `build_probe_points`. The unfinished rays are moved to the front.
    root_decreases : ndarray, shape (ray_count,)
        √decrease, which is nearly linear in t, at each ray's previous probe. Updated in place.
    extents : ndarray, shape (ray_count,)
        The extent of each ray in t. Updated in place.

    Returns
    -------
    int
        The number of unfinished rays.
    """
    target = math.sqrt(depth)
    probe_count = len(values) // len(rays)
    rays_per_row = len(extents) // len(peak_values)
    active_count = 0
    for i in range(len(rays)):
        ray = rays[i]
        row = ray // rays_per_row
        for k in range(probe_count):
            point_index = i * probe_count + k
            t, previous_t = PROBE_DISTANCES[start + k], PROBE_DISTANCES[start + k - 1]
            max_ratio = 1.0
            for j in range(1, 1 + grid_factor_count):
                ratio = values[point_index, j] / peak_values[row, j]
                max_ratio = min(ratio, _MAX_FACTOR_RATIO) if ratio > max_ratio else max_ratio
            decrease = (
                peak_values[row, 0] - values[point_index, 0] - t / _SINH_SCALE - math.log(max_ratio)
            )
            decrease = max(decrease, 0.0) if decrease < _MAX_LOG_DECREASE else _MAX_LOG_DECREASE
            root = math.sqrt(decrease)
            if root > target:
                # The target is between this probe and the previous one, so interpolate.
                previous_root = root_decreases[ray]
                fraction = _MIN_PROBE_FRACTION + (1 - _MIN_PROBE_FRACTION) * (
                    target - previous_root
                ) / (root - previous_root)
                is_steep = root > _STEEP_EDGE_RATIO * target
                extents[ray] = t if is_steep else previous_t + fraction * (t - previous_t)
                break
            root_decreases[ray] = root
        else:  # no probe reached the target
            rays[active_count] = ray
            active_count += 1
    return active_count


@jit
def plan_grids(
    extents: Floats, scales: Floats, marginal_widths: Floats, step: float, shifted: Bools
) -> tuple[Floats, Ints, Ints]:
    """Compute the range of nodes along each axis.

    Parameters
    ----------
    extents : ndarray, shape (ray_count,)
        The extent of each ray in t, for the σ in ``scales``.
    scales : ndarray, shape (row_count, axis_count)
        The σ of each axis. That of a nearly normal axis is increased in place.
    marginal_widths : ndarray, shape (row_count, axis_count)
        The σ for which the grid must cover ``extents``.
    step : float
        The spacing of the nodes in t.
    shifted : ndarray of bool, shape (row_count,)
        The rows whose nodes are shifted by half a step.

    Returns
    -------
    min_t, node_counts : ndarray, shape (row_count, axis_count)
        The first node and the number of nodes along each axis.
    row_ends : ndarray, shape (row_count,)
        The cumulative number of nodes in the grids.
    """
    row_count, axis_count = scales.shape
    min_t = np.empty((row_count, axis_count))
    node_counts = np.empty((row_count, axis_count), dtype=np.intp)
    row_ends = np.empty(row_count, dtype=np.intp)
    total_count = 0
    for row in range(row_count):
        grid_size = 1
        shift = 0.5 * shifted[row]
        for axis in range(axis_count):
            ray = 2 * (row * axis_count + axis)
            # The distances from the peak, in units of σ·a.
            lower_extent = math.sinh(extents[ray] / _SINH_SCALE)
            upper_extent = math.sinh(extents[ray + 1] / _SINH_SCALE)
            shorter, longer = min(lower_extent, upper_extent), max(lower_extent, upper_extent)
            is_normal = shorter > max(_MIN_NORMAL_EXTENT, longer / _MAX_NORMAL_ASYMMETRY)
            scale_factor = _NORMAL_SCALE_FACTOR if step < _MAX_FINE_STEP and is_normal else 1.0
            # Rescale the distances to the final σ, and convert them to numbers of steps in t.
            ratio = marginal_widths[row, axis] / scales[row, axis] / scale_factor
            lower_count = math.ceil(_SINH_SCALE * math.asinh(lower_extent * ratio) / step + shift)
            upper_count = math.ceil(_SINH_SCALE * math.asinh(upper_extent * ratio) / step - shift)
            min_t[row, axis] = (shift - lower_count) * step
            node_counts[row, axis] = lower_count + upper_count + 1
            scales[row, axis] *= scale_factor
            grid_size *= node_counts[row, axis]
        total_count += grid_size
        row_ends[row] = total_count
    return min_t, node_counts, row_ends


@jit
def build_grid_nodes(
    peaks: Floats,
    labels: Ints,
    first_column: int,
    scales: Floats,
    min_t: Floats,
    node_counts: Ints,
    step: float,
    total_count: int,
) -> tuple[Floats, Floats, Ints]:
    """Build the nodes of the product grids that `plan_grids` describes, row after row.

    Parameters
    ----------
    peaks, labels, first_column, scales
        As in `build_probe_points`.
    min_t, node_counts : ndarray, shape (row_count, axis_count)
        The first node and the number of nodes along each axis.
    step : float
        The spacing of the nodes in t.
    total_count : int
        The number of nodes in all grids.

    Returns
    -------
    points : ndarray, shape (total_count, column_count)
        The nodes.
    volumes : ndarray, shape (total_count,)
        Their quadrature weights, negated for the nodes on the edge of a grid.
    node_labels : ndarray, shape (total_count,)
        The label of each node's row.
    """
    column_count = uint64(peaks.shape[1])
    flat_points = np.empty(total_count * peaks.shape[1])
    volumes = np.empty(total_count)
    node_labels = np.empty(total_count, dtype=np.intp)
    exp_step = math.exp(step / _SINH_SCALE)
    start = uint64(0)
    for row in range(len(peaks)):
        for j in range(column_count):
            flat_points[start * column_count + j] = peaks[row, j]
        volumes[start] = 1.0
        grid_size = uint64(1)
        # Each axis replicates the grid of the previous axes once for each of its nodes. The nodes
        # are visited in reverse, so that the original, at node 0, is overwritten last.
        for axis in range(node_counts.shape[1]):
            node_count, scale = node_counts[row, axis], scales[row, axis]
            column = uint64(first_column + axis)
            exp_t = math.exp((min_t[row, axis] + (node_count - 1) * step) / _SINH_SCALE)
            for node in range(node_count - 1, -1, -1):
                target = start + uint64(node) * grid_size
                exp_minus_t = 1 / exp_t
                # sinh and cosh of t/a come from `exp_t`, which is updated by division.
                value = peaks[row, column] + scale * (_SINH_SCALE / 2) * (exp_t - exp_minus_t)
                weight = scale * step * (exp_t + exp_minus_t) / 2
                is_edge = node == 0 or node == node_count - 1
                for k in range(grid_size * column_count if node else uint64(0)):
                    flat_points[target * column_count + k] = flat_points[start * column_count + k]
                for k in range(grid_size):
                    flat_points[(target + k) * column_count + column] = value
                    volume = volumes[start + k] * weight
                    volumes[target + k] = -abs(volume) if is_edge else volume
                exp_t /= exp_step
            grid_size *= uint64(node_count)
        for k in range(grid_size):
            node_labels[start + k] = labels[row]
        start += grid_size
    return flat_points.reshape((total_count, peaks.shape[1])), volumes, node_labels


@jit
def subtract_row_maxima(values: Floats, row_ends: Ints, table: Floats) -> Floats:
    """Subtract from each log-integrand the maximum of its row, and store that in ``table[:, 0]``.

    Parameters
    ----------
    values : ndarray, shape (node_count, 1 + factor_count)
        The family's values at the nodes. Column 0 is the log-integrand.
    row_ends : ndarray of int, shape (row_count,)
        The cumulative number of nodes.
    table : ndarray, shape (row_count, 1 + factor_count)
        Column 0 receives the maxima.

    Returns
    -------
    ndarray, shape (node_count,)
        The differences. Those that are negligible, or NaN from overflow, are set just below
        `_NEGLIGIBLE_LOG_WEIGHT`, because exp is slow for −∞.
    """
    log_weights = np.empty(len(values))
    start = uint64(0)
    for row in range(len(row_ends)):
        end = uint64(row_ends[row])
        maximum = -math.inf
        for node in range(start, end):
            maximum = values[node, 0] if maximum < values[node, 0] < math.inf else maximum
        for node in range(start, end):
            difference = values[node, 0] - maximum
            is_usable = _NEGLIGIBLE_LOG_WEIGHT < difference <= 0
            log_weights[node] = difference if is_usable else _NEGLIGIBLE_LOG_WEIGHT - 1
        table[row, 0] = maximum
        start = end
    return log_weights


@jit
def sum_rows(
    weights: Floats,
    values: Floats,
    volumes: Floats,
    inner_edge_fractions: Floats,
    row_ends: Ints,
    table: Floats,
    edge_fractions: Floats,
) -> None:
    """Sum over the nodes of each row.

    Parameters
    ----------
    weights : ndarray, shape (node_count,)
        The exponential of the result of `subtract_row_maxima`. It is overwritten.
    values : ndarray, shape (node_count, 1 + factor_count)
        The family's values at the nodes.
    volumes : ndarray, shape (node_count,)
        The signed volumes from `build_grid_nodes`.
    inner_edge_fractions : ndarray, shape (node_count,) or (0,)
        For a nested grid, the edge fraction of the inner integral at each node.
    row_ends : ndarray, shape (row_count,)
        The cumulative number of nodes.
    table, edge_fractions : ndarray
        Receive the fields of a `CubatureResult`. ``table[:, 0]`` must hold the row maxima.
    """
    start = uint64(0)
    for row in range(len(row_ends)):
        end = uint64(row_ends[row])
        total_mass, edge_mass = 0.0, 0.0
        for node in range(start, end):
            weight = weights[node]
            is_usable = weight > math.exp(_NEGLIGIBLE_LOG_WEIGHT)
            weights[node] = weight * abs(volumes[node]) if is_usable else 0.0
            total_mass += weights[node]
            edge_mass += weights[node] if volumes[node] < 0 else 0.0
        # For a nested grid, add the edge mass of the inner integrals at the interior nodes.
        for node in range(start, end if len(inner_edge_fractions) else start):
            is_interior = min(weights[node], volumes[node]) > 0
            edge_mass += weights[node] * inner_edge_fractions[node] if is_interior else 0.0
        # The mean of each factor.
        for j in range(1, values.shape[1]):
            weighted_sum = 0.0
            for node in range(start, end):
                weighted_sum += weights[node] * values[node, j] if weights[node] > 0 else 0.0
            table[row, j] = weighted_sum / total_mass if total_mass > 0 else 0.0
        table[row, 0] += math.log(total_mass)
        edge_fractions[row] = edge_mass / total_mass if total_mass > 0 else 0.0
        start = end

"""Higher-order likelihood for independent Poisson, normal and binomial observations.

The model is replaced by its tangent exponential model at the estimate (Fraser, Reid and Wu,
Biometrika 86 (1999) 249; for counts, Davison, Fraser and Reid, J. R. Stat. Soc. B 68 (2006) 495).
Its canonical parameter is φ = Vᵀ ∂ln L/∂y, where y are the data and V = ∂y/∂θ is their derivative
with respect to the parameters θ at fixed pulls.

In the formulas, ψ is the POI, λ are the nuisance parameters, j is the observed information and i
is the expected information. `TangentExponentialModel` gives the modified root r* and two
adjustments of the profile likelihood.

A *pull* is (y − mean) / width of a normal observation. The signed root r is defined in
`signed_roots`. With the estimate θ̂, the conditional fit θ at the tested ψ, and determinants |·|,

    r* = r + ln(Q/r)/r,
    Q = |φ(θ̂) − φ(θ), ∂φ/∂λ(θ)| / |∂φ/∂θ(θ̂)| × (|j(θ̂)| / |j_λλ(θ)|)^½.

Q takes the sign of r.
"""

from typing import NamedTuple

import numpy as np

from bayesnuis.errors import NotApplicable
from bayesnuis.graph import expression as ex
from bayesnuis.graph import structure
from bayesnuis.graph.backends.program import Program
from bayesnuis.likelihood.families.standard import BinomialFamily, NormalFamily, PoissonFamily
from bayesnuis.likelihood.layout import ParameterLayout
from bayesnuis.likelihood.likelihood import Likelihood
from bayesnuis.likelihood.simulation import find_unique_rows
from bayesnuis.methods.counts import require_roles
from bayesnuis.methods.likelihood_ratio.minos import remove_poi_bounds
from bayesnuis.models.model import Model
from bayesnuis.numerics.arrays import Bools, Floats, Ints
from bayesnuis.numerics.integrate.rules import build_gauss_legendre_rule

# The correction ln(Q/r)/r amplifies the error of a fit at small r, so fits are unusually precise.
_FIT_TOLERANCE = 1e-13
# Within this many standard deviations of the estimate the correction is 0/0, and is interpolated.
_SINGULAR_SIGMAS = 0.05
# The step of a finite-difference derivative, in standard deviations.
_DIFFERENCE_STEP = 1e-4
# A fit is stationary if a Newton step would increase 2 ln L by less than this.
_MAX_NEWTON_DECREMENT = 1e-5
# Keeps the Newton decrement finite along a direction without curvature.
_MIN_EIGENVALUE = 1e-16
# Smaller relative singular values are rounding errors: in the test of rank, and in an inverse.
_RANK_RTOL = 1e-13
_INVERSE_RTOL = 1e-14
# The order of the Gauss–Legendre rule for the integral in the Cox–Reid adjustment.
_COX_REID_NODE_COUNT = 6
# Each row needs dense matrices in the parameters, so their number and the batch size are limited.
_MAX_PARAMETER_COUNT = 400
_MAX_BATCH_FLOATS = 2**21


class ModifiedRoots(NamedTuple):
    """The signed likelihood root of each row of data, and its modification.

    Attributes
    ----------
    r, r_star : ndarray, shape (row_count,)
        They are positive if the unbounded estimate exceeds the tested value.
    adjusted_mask : ndarray of bool, shape (row_count,)
        Where r* exists. Elsewhere ``r_star`` equals ``r``.
    """

    r: Floats
    r_star: Floats
    adjusted_mask: Bools


def require_regular_family(model: Model) -> None:
    """Raise `NotApplicable` unless ``model`` has a tangent exponential model."""
    require_roles(model)
    likelihood = model.likelihood
    has_supported_families = all(
        type(observation.family) in (PoissonFamily, NormalFamily, BinomialFamily)
        for observation in likelihood.observations
    )
    if not has_supported_families or likelihood.penalty.op != "constant":
        raise NotApplicable(
            "higher-order likelihood needs Poisson, normal or binomial observations and no "
            "penalty; use Minos"
        )
    if likelihood.get_cached("morphed", lambda: _has_piecewise_dependence(model)):
        raise NotApplicable(
            "higher-order likelihood needs a curvature that changes little within a standard "
            "deviation, which interpolated systematics do not have; use Minos or toys"
        )
    if len(model.nuisances) >= min(int(likelihood.informative_mask.sum()), _MAX_PARAMETER_COUNT):
        raise NotApplicable(
            f"higher-order likelihood needs at most {_MAX_PARAMETER_COUNT} parameters, and no more "
            "than there are observations; use Minos"
        )


def _has_piecewise_dependence(model: Model) -> bool:
    """Return whether a free parameter enters the likelihood through a piecewise interpolation."""
    free_names = (model.poi, *model.nuisances)
    return any(
        structure.compute_dependence_masks(node, free_names).any()
        for node in ex.sort_topologically([model.likelihood.log_likelihood_graph])
        if node.op in ("interpolate", "abs")
    )


def _build_sample_space_program(likelihood: Likelihood) -> Program:
    """Build the program of the derivatives of ln L with respect to the data y.

    Its outputs are two blocks, ∂ln L/∂y and the pulls. Its Jacobian has three: the derivatives of
    ∂ln L/∂y, of the means and of the widths. Each block has one entry for each data column. Counts
    have zero pulls and widths.
    """
    blocks = []
    for observation in likelihood.observations:
        zeros = ex.zeros(len(observation.values))
        if isinstance(observation.family, NormalFamily):
            mean, sigma = observation.arguments
            pull = (observation.symbol - mean) / sigma
            blocks.append((-pull / sigma, mean, sigma, pull))
        elif isinstance(observation.family, PoissonFamily):
            rate = observation.arguments[0]
            blocks.append((ex.log(rate + 1e-300), rate, zeros, zeros))
        else:
            trials, probability = observation.arguments
            log_odds = ex.log(probability) - ex.log(1.0 - probability)
            blocks.append((log_odds, trials * probability, zeros, zeros))
    data_gradients, means, widths, pulls = zip(*blocks, strict=True)
    differentiated = ex.concat([*data_gradients, *means, *widths])
    outputs = ex.concat([*data_gradients, *pulls])
    names = likelihood.names
    return Program(outputs, names, likelihood.column_slices, (differentiated, names))


def _compute_log_determinants(matrices: Floats) -> Floats:
    """Return ln |det| of each matrix, treating NaN entries as 0."""
    return np.linalg.slogdet(np.nan_to_num(matrices)).logabsdet


def _zero_non_finite(values: Floats) -> Floats:
    """Return a copy of ``values`` with 0 in place of NaN and infinities."""
    return np.nan_to_num(values, posinf=0.0, neginf=0.0)


def _is_stationary(gradients: Floats, information: Floats) -> Bools:
    """Return, for each row, whether a Newton step would leave ln L nearly unchanged.

    The size of the gradient is not enough: along a ridge, a small gradient gives a large increase.
    """
    eigenvalues, eigenvectors = np.linalg.eigh(_zero_non_finite(information))
    projections = (gradients[:, None] @ eigenvectors)[:, 0]
    decrements = projections**2 / np.maximum(eigenvalues, _MIN_EIGENVALUE)
    return decrements.sum(axis=1) < _MAX_NEWTON_DECREMENT


def _has_full_rank(matrices: Floats) -> Bools:
    """Return whether each matrix is non-singular.

    For ∂φ/∂θ this means that the parameters are identifiable. The POI and an unmeasured efficiency,
    for example, are not.
    """
    singular_values = np.linalg.svd(_zero_non_finite(matrices), compute_uv=False)
    return singular_values[:, -1] > _RANK_RTOL * singular_values[:, 0]


class TangentExponentialModel:
    """The unbounded fit to each row of data, and the tangent exponential model at that fit.

    All matrices are over the free parameters. Each parameter is in units of its conditional
    standard deviation, so the results do not depend on its scale.

    Parameters
    ----------
    model : Model
        A model that passes `require_regular_family`.
    rows : ndarray, shape (row_count, column_count)
        The data.

    Attributes
    ----------
    regular_mask : ndarray of bool, shape (row_count,)
        The rows whose maximum is finite and not on a boundary or a ridge. The tangent model exists
        only for those.
    poi_estimates, poi_sigmas : ndarray, shape (row_count,)
        The unbounded estimate of the POI, and its standard deviation.
    """

    def __init__(self, model: Model, rows: Floats) -> None:
        self.model = remove_poi_bounds(model)
        self.rows = rows
        likelihood = self.model.likelihood
        self._free_indices = np.flatnonzero(~likelihood.fixed_mask)
        self._free_layout = ParameterLayout(tuple(likelihood.names[i] for i in self._free_indices))
        self._best_fit = self.model.profile.fit_data(rows, tolerance=_FIT_TOLERANCE)
        self.poi_estimates = self._best_fit.point[:, model.layout.poi_index]
        self._program = likelihood.get_cached_for_graph(
            "sample space", lambda: _build_sample_space_program(likelihood)
        )

        with np.errstate(all="ignore"):
            outputs, hessians = likelihood.hessian_program.evaluate_with_jacobian(
                self._best_fit.point, rows
            )
            # The conditional standard deviations, from the diagonal of each Hessian.
            self._scales = 1 / np.sqrt(-hessians[:, self._free_indices, self._free_indices])
            self._directions = self._compute_directions()
            self._best_phi, phi_jacobians, information = self._evaluate_phi(
                self._best_fit.point, np.arange(len(rows))
            )
            log_information = _compute_log_determinants(information)
            # The factor of Q that does not depend on the tested value: |j|^½ / |∂φ/∂θ| at the fit.
            self._log_q_factor = log_information / 2 - _compute_log_determinants(phi_jacobians)
            # The variance of the POI is the ψψ element of j⁻¹, which is |j_λλ| / |j|.
            log_variance = self._compute_nuisance_log_determinants(information) - log_information
            poi_scales = self._scales[:, self._free_layout.poi_index]
            self.poi_sigmas = poi_scales * np.exp(log_variance / 2)
            # The marginal standard deviations, in units of the conditional ones, so at least 1.
            covariance = np.linalg.pinv(_zero_non_finite(information), _INVERSE_RTOL)
            variances = np.diagonal(covariance, axis1=1, axis2=2)
            self._marginal_sigmas = np.sqrt(np.maximum(variances, 1.0))

            gradients = outputs[:, 1 + self._free_indices] * self._scales  # output 0 is ln L
            self.regular_mask = (
                self._best_fit.converged
                & _is_stationary(gradients, information)
                & np.isfinite(self._log_q_factor + log_variance)
                & _has_full_rank(phi_jacobians)
            )
        # The last test needs another fit, so it is applied only to rows that passed the others.
        candidate_rows = np.flatnonzero(self.regular_mask)
        self.regular_mask[candidate_rows] = self._has_finite_maximum(candidate_rows)

    def _compute_directions(self) -> Floats:
        """Return V = ∂mean/∂θ + pull ∂width/∂θ, shape (row_count, free_count, column_count)."""
        column_count = self.rows.shape[1]
        outputs, jacobians = self._program.evaluate_with_jacobian(self._best_fit.point, self.rows)
        jacobians = jacobians[:, self._free_indices] * self._scales[:, :, None]
        mean_jacobians = jacobians[..., column_count : 2 * column_count]
        width_jacobians = jacobians[..., 2 * column_count :]
        pulls = outputs[:, None, column_count:]
        return mean_jacobians + width_jacobians * pulls

    def _has_finite_maximum(self, row_indices: Ints) -> Bools:
        """Return whether ln L decreases above each estimate.

        A fit to a maximum at infinity passes the test of stationarity, but not this one.
        """
        offsets = _SINGULAR_SIGMAS * self.poi_sigmas[row_indices]
        _, roots = self.fit_conditionally(self.poi_estimates[row_indices] + offsets, row_indices)
        return -roots > _SINGULAR_SIGMAS / 2

    def _compute_nuisance_log_determinants(self, matrices: Floats) -> Floats:
        """Return ln |det| of the λλ block of each matrix."""
        nuisances = self._free_layout.nuisance_indices
        return _compute_log_determinants(matrices[:, nuisances, nuisances])

    def _evaluate_phi(self, points: Floats, row_indices: Ints) -> tuple[Floats, Floats, Floats]:
        """Return φ, ∂φ/∂θ with the axes (row, parameter, component), and j at each row's point."""
        rows = self.rows[row_indices]
        scales = self._scales[row_indices]
        directions = self._directions[row_indices]
        free_indices = self._free_indices
        column_count = rows.shape[1]

        outputs, jacobians = self._program.evaluate_with_jacobian(points, rows)
        # A column that depends on no parameter is masked, since its ∂ln L/∂y may not be finite.
        is_constant = (directions == 0).all(axis=1, keepdims=True)
        data_gradients = np.where(is_constant, 0.0, outputs[:, None, :column_count])
        mixed_derivatives = np.where(
            is_constant, 0.0, jacobians[:, free_indices, :column_count] * scales[:, :, None]
        )
        phi = (directions * data_gradients).sum(axis=2)
        phi_jacobians = mixed_derivatives @ directions.transpose(0, 2, 1)

        _, hessians = self.model.likelihood.hessian_program.evaluate_with_jacobian(points, rows)
        free_hessians = hessians[:, free_indices][:, :, free_indices]
        information = -free_hessians * scales[:, :, None] * scales[:, None]
        return phi, phi_jacobians, information

    def fit_conditionally(self, poi_values: Floats, row_indices: Ints) -> tuple[Floats, Floats]:
        """Fit the nuisance parameters of each selected row at a fixed POI value.

        Parameters
        ----------
        poi_values, row_indices : ndarray, shape (fit_count,)
            The POI value and the row of data for each fit.

        Returns
        -------
        points : ndarray, shape (fit_count, parameter_count)
            The conditional fits.
        roots : ndarray, shape (fit_count,)
            The signed root r; NaN where a fit failed.
        """
        best_fit = self._best_fit
        conditional_fit = self.model.profile.fit_data(
            self.rows[row_indices],
            poi=poi_values,
            start=best_fit.point[row_indices],
            tolerance=_FIT_TOLERANCE,
        )
        is_impossible = conditional_fit.value == -np.inf
        is_valid = best_fit.converged[row_indices] & (conditional_fit.converged | is_impossible)
        with np.errstate(invalid="ignore"):
            q = np.maximum(2 * (best_fit.value[row_indices] - conditional_fit.value), 0.0)
            magnitudes = np.sqrt(q)
        signs = np.sign(self.poi_estimates[row_indices] - poi_values)
        return conditional_fit.point, np.where(is_valid, signs * magnitudes, np.nan)

    def _compute_corrections(self, poi_values: Floats, row_indices: Ints) -> tuple[Floats, Floats]:
        """Return r and the correction ln(Q/r)/r, for each row at its POI value."""
        points, r = self.fit_conditionally(poi_values, row_indices)
        with np.errstate(all="ignore"):
            phi, matrices, information = self._evaluate_phi(points, row_indices)
            # Q is proportional to the determinant of (φ(θ̂) − φ, ∂φ/∂λ).
            matrices[:, self._free_layout.poi_index] = self._best_phi[row_indices] - phi
            log_q = (
                _compute_log_determinants(matrices)
                + self._log_q_factor[row_indices]
                - self._compute_nuisance_log_determinants(information) / 2
            )
            return r, (log_q - np.log(np.abs(r))) / r

    def compute_roots(self, value: float) -> ModifiedRoots:
        """Compute r and r* = r + ln(Q/r)/r for every row, at the POI ``value``."""
        row_indices = np.arange(len(self.rows))
        r, corrections = self._compute_corrections(np.full(len(row_indices), value), row_indices)
        # Near r = 0, interpolate the correction linearly between the two sides of the estimate.
        singular_rows = row_indices[self.regular_mask & (np.abs(r) < _SINGULAR_SIGMAS)]
        if singular_rows.size:
            centers = self.poi_estimates[singular_rows]
            steps = _SINGULAR_SIGMAS * self.poi_sigmas[singular_rows]
            _, left = self._compute_corrections(centers - steps, singular_rows)
            _, right = self._compute_corrections(centers + steps, singular_rows)
            linear_terms = (right - left) / 2 * (value - centers) / steps
            corrections[singular_rows] = (right + left) / 2 + linear_terms
        is_adjusted = self.regular_mask & np.isfinite(corrections)
        return ModifiedRoots(r, r + np.where(is_adjusted, corrections, 0.0), is_adjusted)

    def compute_barndorff_nielsen_adjustment(self, points: Floats, row_indices: Ints) -> Floats:
        """Return ½ ln|j_λλ| − ln|∂φ_λ/∂λ|, the term that is added to the profile log-likelihood.

        Parameters
        ----------
        points : ndarray, shape (fit_count, parameter_count)
            Conditional fits, as from `fit_conditionally`.
        row_indices : ndarray, shape (fit_count,)
            The row of data of each fit.

        Returns
        -------
        ndarray, shape (fit_count,)
        """
        _, phi_jacobians, information = self._evaluate_phi(points, row_indices)
        log_information = self._compute_nuisance_log_determinants(information)
        return log_information / 2 - self._compute_nuisance_log_determinants(phi_jacobians)

    def compute_cox_reid_adjustment(self, points: Floats, row_indices: Ints) -> Floats:
        """Return −½ ln|j| of nuisance parameters that are orthogonal to the POI.

        Such parameters are constant along the flow dλ/dψ = −i_λλ⁻¹ i_λψ, so the log of their
        Jacobian is the integral of the divergence of that flow. The integral is taken along the
        profile, from the estimate to ``points``. The parameters and the shape of the result are
        those of `compute_barndorff_nielsen_adjustment`.
        """
        nodes, weights = build_gauss_legendre_rule(_COX_REID_NODE_COUNT)
        estimates = self.poi_estimates[row_indices]
        half_lengths = (points[:, self.model.layout.poi_index] - estimates) / 2
        # One conditional fit for each pair of a quadrature node and a row, ordered by node.
        path_values = (estimates + half_lengths * (1 + nodes[:, None])).reshape(-1)
        path_rows = np.tile(row_indices, len(nodes))
        path_points, _ = self.fit_conditionally(path_values, path_rows)
        divergences = self._compute_flow_divergences(path_points, path_rows)
        log_jacobians = half_lengths * (weights @ divergences.reshape(len(nodes), -1))
        _, _, information = self._evaluate_phi(points, row_indices)
        return -self._compute_nuisance_log_determinants(information) / 2 - log_jacobians

    def _compute_flow_divergences(self, points: Floats, row_indices: Ints) -> Floats:
        """Return the divergence of dλ/dψ = −i_λλ⁻¹ i_λψ at each point, by forward differences."""
        free_indices = self._free_indices
        nuisances = self._free_layout.nuisance_indices
        scales = self._scales[row_indices]

        def compute_flow(flow_points: Floats) -> Floats:
            fisher = self.model.likelihood.compute_fisher_information(flow_points)
            fisher = fisher[:, free_indices][:, :, free_indices]
            fisher = np.nan_to_num(fisher * scales[:, :, None] * scales[:, None])
            cross_terms = fisher[:, nuisances, self._free_layout.poi_indices]
            return -(np.linalg.pinv(fisher[:, nuisances, nuisances]) @ cross_terms)[..., 0]

        flow = compute_flow(points)
        # Along a narrow ridge, rounding would dominate a step in conditional standard deviations.
        steps = _DIFFERENCE_STEP * self._marginal_sigmas[row_indices, nuisances]
        poi_scales = scales[:, self._free_layout.poi_index]
        nuisance_scales = scales[:, nuisances]
        divergences = np.zeros(len(points))
        for k, parameter_index in enumerate(free_indices[nuisances]):
            shifted_points = points.copy()
            shifted_points[:, parameter_index] += steps[:, k] * nuisance_scales[:, k]
            divergences += (compute_flow(shifted_points) - flow)[:, k] / (steps[:, k] * poi_scales)
        return divergences


def split_into_batches(model: Model, rows: Floats) -> list[Floats]:
    """Split ``rows`` of data into consecutive batches whose Jacobians fit in memory."""
    floats_per_row = 3 * rows.shape[1] * len(model.parameters)
    batch_size = max(_MAX_BATCH_FLOATS // floats_per_row, 1)
    return [rows[start : start + batch_size] for start in range(0, len(rows), batch_size)]


def compute_modified_roots(model: Model, data: Floats, value: float) -> ModifiedRoots:
    """Compute the signed root r and r* = r + ln(Q/r)/r for each row of data.

    Parameters
    ----------
    model : Model
    data : ndarray, shape (row_count, column_count) or (column_count,)
    value : float
        The tested value of the POI.

    Returns
    -------
    ModifiedRoots

    Raises
    ------
    NotApplicable
        If ``model`` does not pass `require_regular_family`.
    """
    require_regular_family(model)
    rows, inverse_indices = find_unique_rows(np.atleast_2d(data))
    batch_roots = [
        TangentExponentialModel(model, batch).compute_roots(value)
        for batch in split_into_batches(model, rows)
    ]
    fields = zip(*batch_roots, strict=True)
    return ModifiedRoots(*(np.concatenate(field)[inverse_indices] for field in fields))

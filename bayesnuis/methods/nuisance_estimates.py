"""Point estimates of the nuisance parameters, for methods that treat them as known."""

import numpy as np

from bayesnuis.models.model import Model
from bayesnuis.numerics.arrays import Bools, Floats


def estimate_nuisances(model: Model, data: Floats | None = None) -> Floats:
    """Estimate the nuisance parameters from each row of data.

    The estimate is the best fit, unless there is only one main (non-auxiliary) datum. That datum
    determines the POI alone, so the measured values of the nuisance parameters are returned. They
    equal the best fit with an unbounded POI.

    Parameters
    ----------
    model : Model
    data : ndarray, shape (row_count, column_count), optional
        By default, the observed data as a single row.

    Returns
    -------
    ndarray, shape (row_count, parameter_count)
        Points with NaN where a fit failed. The POI column is not meaningful, and may be NaN.
    """
    likelihood = model.likelihood
    if (~likelihood.auxiliary_mask).sum() == 1:
        centers = likelihood.compute_constraint_centers(model.data if data is None else data)
        if has_nuisance_estimates(model, centers).all():
            return centers
        return np.where(np.isnan(centers), model.profile.compute_nominal_points(data), centers)
    if data is None:
        return model.profile.best[None]
    fit_result = model.profile.fit_data(data)
    return np.where(fit_result.converged[:, None], fit_result.point, np.nan)


def has_nuisance_estimates(model: Model, points: Floats) -> Bools:
    """Return, for each of ``points``, whether none of its nuisance parameters is NaN."""
    return ~np.isnan(points[..., model.layout.nuisance_indices]).any(axis=-1)


def fix_nuisances(model: Model, point: Floats) -> Model:
    """Return a copy of ``model`` with every free nuisance parameter fixed as in ``point``."""
    layout = model.layout
    values = dict(zip(layout.nuisance_names, point[layout.nuisance_indices].tolist(), strict=True))
    return model.fix(**{name: values[name] for name in model.nuisances})

"""The input of every significance test, with the fits and masks that the tests share.

Terms that the tests use:

- The *null* is the tested value of the POI, and λ is the profile likelihood ratio there.
- *Main* observations are those that are not auxiliary measurements.
- An *absent* parameter does not affect the main data under the null, as a signal's mass.
- A *search* is a test in which the fit scans an absent parameter, such as that mass.
- A *true point* is a parameter point, with the POI at the null, at which a p-value is computed.
- The POI's *width* is `Profile.width`, the distance from the best fit to −2 ln λ = 1.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bayesnuis.errors import ConvergenceError
from bayesnuis.fitting import fit as fits
from bayesnuis.graph import expression as ex
from bayesnuis.graph import structure
from bayesnuis.hypotheses.significance.search import find_searchable_parameters
from bayesnuis.likelihood.families.standard import BinomialFamily, NormalFamily, PoissonFamily
from bayesnuis.models import exact_forms
from bayesnuis.models.model import Model
from bayesnuis.numerics.arrays import Bools, Floats
from bayesnuis.toys.tail_estimation import compute_default_toy_count

# Toy budgets for each p-value. The maxima hold at _DEFAULT_RTOL, and scale as 1/rtol².
_DEFAULT_RTOL = 0.02
_MAX_TOYS = 400_000
_MAX_SEARCH_TOYS = 6000  # each fit of a search scans the range of the searched parameters
_MIN_TOYS = 300
_MIN_TOYS_WITH_SHARED_BUDGET = 200
_MAX_PARAMETERS_FOR_RETRY = 20  # the fallback optimizers are slow for more


@dataclass(frozen=True)
class SignificanceProblem:
    """A test of whether the data of ``model`` reject the value ``null`` of its POI.

    Attributes
    ----------
    model : Model
    null : float
        The tested value of the POI.
    seed : int
        The seed of the toys.
    toy_count : int, optional
        A fixed number of toys. By default they are drawn until p has the relative error ``rtol``.
    uses_importance_sampling : bool, default True
        ``False`` draws every toy under the null.
    rtol : float, default 0.02
        The target relative error of a p-value from toys.
    p_value_count : int, default 1
        The number of p-values that share the budget of toys.
    median_toy_point : ndarray, shape (parameter_count,), optional
        If given, the median statistic of toys drawn there replaces that of the data. An expected
        significance needs this for a search, which finds a fluctuation in every toy and none in
        Asimov data.
    is_asimov : bool, default False
        Whether the data are expected values. They are tested without interpolation between integer
        counts.
    """

    model: Model
    null: float
    seed: int
    toy_count: int | None = None
    uses_importance_sampling: bool = True
    rtol: float = _DEFAULT_RTOL
    p_value_count: int = 1
    median_toy_point: Floats | None = None
    is_asimov: bool = False

    @cached_property
    def absent_mask(self) -> Bools:
        """The free nuisance parameters on which, under the null, no main observation depends."""
        likelihood = self.model.likelihood
        main_arguments = [
            argument
            for observation in likelihood.observations
            if not observation.auxiliary
            for argument in observation.arguments
        ]
        # Substituting the null simplifies the graphs: at mu = 0, mu × efficiency becomes 0.
        fixed_indices = np.flatnonzero(likelihood.fixed_mask)
        fixed_names = [self.model.poi, *(likelihood.names[i] for i in fixed_indices)]
        fixed_values = np.append(self.null, likelihood.lower[fixed_indices])
        null_arguments = ex.substitute(main_arguments, fixed_names, fixed_values)
        used_names = structure.collect_parameter_names([*null_arguments, likelihood.penalty])
        used_names = used_names | set(fixed_names)
        for observation in likelihood.observations:
            # A measurement of any other family may correlate several parameters.
            is_univariate = isinstance(
                observation.family, PoissonFamily | NormalFamily | BinomialFamily
            )
            if observation.auxiliary and not is_univariate:
                used_names |= structure.collect_parameter_names(observation.arguments)
        return np.array([name not in used_names for name in likelihood.names])

    @cached_property
    def searched_mask(self) -> Bools:
        """The parameters, such as a mass, that exist only with a signal and are searched over."""
        if not self.absent_mask.any():
            return self.absent_mask
        return self.absent_mask & find_searchable_parameters(self.model)

    @property
    def is_search(self) -> bool:
        """Whether any parameter is searched over, so that there is a look-elsewhere effect."""
        return bool(self.searched_mask.any())

    @property
    def max_toy_count(self) -> int:
        """The budget for one p-value if ``toy_count`` is ``None``. It scales as 1/``rtol``²."""
        max_count = _MAX_SEARCH_TOYS if self.is_search else _MAX_TOYS
        min_count = _MIN_TOYS if self.p_value_count == 1 else _MIN_TOYS_WITH_SHARED_BUDGET
        total = compute_default_toy_count(self.model.likelihood, max_count * self.p_value_count)
        return max(round(total / self.p_value_count * (_DEFAULT_RTOL / self.rtol) ** 2), min_count)

    @property
    def has_minimal_toy_budget(self) -> bool:
        """Whether toys are so few that their noise hides what other true points would change."""
        return self.toy_count is None and self.max_toy_count <= _MIN_TOYS

    @cached_property
    def reduced_model(self) -> Model:
        """The model with the absent parameters fixed if it has one main value; else ``model``."""
        likelihood = self.model.likelihood
        absent_indices = np.flatnonzero(self.absent_mask)
        if not len(absent_indices) or (~likelihood.auxiliary_mask).sum() > 1:
            return self.model
        start_point = self.model.profile.start
        return self.model.fix(**{likelihood.names[i]: start_point[i] for i in absent_indices})

    @cached_property
    def exact_form(self) -> exact_forms.ExactForm | None:
        """The textbook case, such as on/off counts, that ``model`` or `reduced_model` matches."""
        return exact_forms.find_exact_form(self.model) or exact_forms.find_exact_form(
            self.reduced_model
        )

    @cached_property
    def is_impossible(self) -> bool:
        """Whether the data cannot occur under the null."""
        return bool(self.model.profile.fit_data(poi=self.null).value[0] == -np.inf)

    @cached_property
    def null_point(self) -> Floats:
        """The conditional fit under the null. Raises `ConvergenceError` if that fit fails."""
        if not (self.model.profile.fit_data(poi=self.null).converged[0] or self.is_impossible):
            raise ConvergenceError(
                f"the fit at {self.model.poi} = {self.null:g} did not converge; bound or fix "
                "the parameters that the data do not constrain"
            )
        return self.model.profile.fit_conditional_point(self.null)

    @cached_property
    def best_point(self) -> Floats:
        """The best fit. Except in a search, it continues beyond a bound of the POI."""
        model = self.model
        poi_index = model.layout.poi_index
        bounded_point = model.profile.best
        bounded_poi = bounded_point[poi_index]
        if bounded_poi not in model.bounds or self.is_search:
            return bounded_point
        # The estimate is on a bound. Fit again without the bounds, and keep a result beyond it.
        likelihood = model.likelihood.unbounded_poi_copy
        retry = len(bounded_point) <= _MAX_PARAMETERS_FOR_RETRY
        fit = fits.maximize_likelihood(
            likelihood, model.data, [bounded_point], likelihood.fixed_mask, retry=retry
        )
        unbounded_poi = fit.point[0, poi_index]
        if bounded_poi == model.bounds[0]:
            is_beyond_bound = unbounded_poi < bounded_poi
        else:
            is_beyond_bound = unbounded_poi > bounded_poi
        # A fit that stalled at a rate of 0 still shows the downward fluctuation.
        is_usable = fit.converged[0] or fit.value[0] > model.profile.max_log_likelihood
        return fit.point[0] if is_beyond_bound and is_usable else bounded_point

    @cached_property
    def signed_root(self) -> float:
        """√(−2 ln λ) of the data, negative if the POI of `best_point` is below the null."""
        best_log_likelihood, null_log_likelihood = self.model.likelihood.compute_log_likelihood(
            np.array([self.best_point, self.null_point]), self.model.data
        )
        root = math.sqrt(max(2 * (best_log_likelihood - null_log_likelihood), 0.0))
        sign = np.sign(self.best_point[self.model.layout.poi_index] - self.null)
        return float(sign * root) + 0.0  # adding 0.0 turns −0.0 into 0.0

    @property
    def poi_one_width_above_null(self) -> float:
        """The POI value one width above the null, or the upper bound if that is lower."""
        return min(self.null + self.model.profile.width, self.model.bounds[1])

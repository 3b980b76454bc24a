"""`Model`: a likelihood, its observed data and its description.

Every analysis takes a `Model`. Built-in models and file readers create one with
`Model.from_likelihood`; the constructor reads a PyMC model through `bayesnuis.pymc_adapter`,
which is imported only then. Models are immutable: methods such as `Model.fix` return a modified
copy that shares the compiled programs of the original.

Terms
-----
point, row of data
    One value for each parameter, and one value for each observed quantity (a *column*).
base prior
    A nuisance parameter's prior before its measurement. It enters posteriors, but never fits.
role
    How a PyMC prior or Potential is treated. For example, a *measurement* is an observation that
    varies in toys (simulated data sets); a *penalty* enters fits and posteriors, but does not vary
    in toys; a *prior term* enters posteriors only.
deferred model
    A model whose construction needs a fit, and is therefore completed on first use.
"""

import copy
import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from bayesnuis import validation
from bayesnuis.errors import ModelError
from bayesnuis.graph import expression as ex
from bayesnuis.likelihood import simulation
from bayesnuis.likelihood.densities import (
    UnivariateDensity,
    build_univariate_density,
    get_named_powers,
)
from bayesnuis.likelihood.description import ModelDescription
from bayesnuis.likelihood.families.events import EventFamily
from bayesnuis.likelihood.layout import ParameterLayout
from bayesnuis.likelihood.likelihood import Likelihood
from bayesnuis.likelihood.parameter_types import get_prior_floor, restrict_to_prior_floors
from bayesnuis.numerics.arrays import Floats

if TYPE_CHECKING:
    from bayesnuis.fitting.profile import Profile
    from bayesnuis.likelihood.latent.variables import LatentVariables
    from bayesnuis.pymc_adapter.roles.prior_terms import ModelSpecification

# The attributes that a deferred model sets on first access; see `Model._finish_loading`.
_DEFERRED_ATTRIBUTES = frozenset(
    {"likelihood", "data", "description", "latent", "rebuild", "_changed_fields", "_cache"}
)
# `Model.with_data` lists the data in the description only up to this number of values.
_MAX_LISTED_VALUES = 50


class Model:
    """A statistical model with one parameter of interest (POI), and its observed data.

    Parameters
    ----------
    pymc_model : pymc.Model
        Any PyMC model with continuous parameters. It is not modified.
    poi : str
        The name of the parameter of interest, or of one element: ``"theta[2]"``.
    auxiliary : sequence of str, default ()
        The names of the observed variables that are calibrations.
    roles : mapping of str to str, optional
        Overrides the role of a nuisance prior or a Potential: ``"measurement"``, ``"penalty"``,
        ``"prior"``, ``"latent"`` or ``"likelihood"``. By default each role is selected
        automatically. The property `roles` has the roles in effect.
    bounds : (float or None, float or None), optional
        The range of the POI, where ``None`` means unbounded. The default is its support.
    unit : str, default ""
        The unit of the POI, for plots and reports.

    Attributes
    ----------
    likelihood : Likelihood
        The parameters, observations, penalties and prior terms.
    data : ndarray, shape (column_count,)
        The data to analyze. After `with_data` it differs from the likelihood's observed values.
    description : ModelDescription
        The text for results and reports.
    latent : LatentVariables or None
        The random effects that are integrated out of the likelihood.
    rebuild : callable or None
        Rebuilds the model for other data, for `reselect_roles`. It is ``None`` unless a fit
        selects the roles of the priors.

    Raises
    ------
    ModelError
        If an argument is invalid, or if ``pymc_model`` uses an unsupported feature.
    """

    likelihood: Likelihood
    data: Floats
    description: ModelDescription
    latent: LatentVariables | None
    rebuild: Callable[[Mapping[str, Floats] | None], Model] | None
    # The `Parameter` fields that were replaced since construction, by parameter name.
    _changed_fields: Mapping[str, Mapping[str, Any]]
    _cache: dict[object, Any]
    _build_final_model: Callable[[], Model]

    def __init__(
        self,
        pymc_model: Any,
        poi: str,
        *,
        auxiliary: Sequence[str] = (),
        roles: Mapping[str, str] | None = None,
        bounds: tuple[float | None, float | None] | None = None,
        unit: str = "",
    ) -> None:
        from bayesnuis.pymc_adapter.external_operations import suppress_warnings_and_compiler
        from bayesnuis.pymc_adapter.reader import read_model

        specification = read_model(pymc_model, poi, auxiliary, roles or {}, bounds, unit)
        with suppress_warnings_and_compiler():
            draft = _build_pymc_model(specification)
        # The draft has provisional roles. The fit that revises them is deferred to first use.
        self._build_final_model = partial(_finalize_pymc_model, specification, draft)

    @classmethod
    def from_factory(cls, build_model: Callable[[], Model]) -> Model:
        """Create a model that ``build_model`` builds on first use, since that takes a fit."""
        model = cls.__new__(cls)
        model._build_final_model = build_model
        return model

    def _finish_loading(self) -> None:
        """Set the attributes of a model whose construction was deferred."""
        build_final_model = vars(self).get("_build_final_model")
        if build_final_model is not None:
            self.__dict__ = vars(build_final_model())

    if not TYPE_CHECKING:  # with `__getattr__`, a type checker would accept every attribute

        def __getattr__(self, name: str) -> Any:
            if name in _DEFERRED_ATTRIBUTES:
                self._finish_loading()
            return object.__getattribute__(self, name)

    @classmethod
    def from_likelihood(cls, likelihood: Likelihood, description: ModelDescription) -> Model:
        """Create a model whose data are the observed values of ``likelihood``.

        Parameters
        ----------
        likelihood : Likelihood
            The parameters and observations.
        description : ModelDescription
            The text for results and reports.

        Returns
        -------
        Model
        """
        model = cls.__new__(cls)
        model.likelihood = likelihood
        model.description = description
        model.data = likelihood.observed
        model.latent = None
        model.rebuild = None
        model._changed_fields = {}
        model._cache = {}
        return model

    def __getstate__(self) -> dict[str, Any]:
        # `copy.copy` also calls this method, so every copy starts with an empty cache.
        self._finish_loading()
        return {**self.__dict__, "_cache": {}}

    def __repr__(self) -> str:
        poi_names = self.layout.poi_names
        pois = f"POI {', '.join(poi_names)}" if poi_names else "no POI"
        nuisance_count = len(set(self.nuisances).difference(poi_names))
        return f"<Model: {self.description.title}; {pois}, {nuisance_count} nuisance parameters>"

    def get_cached[T](self, key: object, compute_value: Callable[[], T]) -> T:
        """Memoize a value that depends on this model and its data.

        Parameters
        ----------
        key : hashable
            Identifies the value. Modified copies of the model do not inherit the cache.
        compute_value : callable
            Computes the value if ``key`` is not in the cache.

        Returns
        -------
        object
            The cached value.
        """
        if key not in self._cache:
            self._cache[key] = compute_value()
        return self._cache[key]

    # Properties

    @property
    def layout(self) -> ParameterLayout:
        """The columns of a point, by role."""
        return self.likelihood.layout

    @property
    def poi(self) -> str:
        """The name of the parameter of interest."""
        return self.layout.poi_name

    @property
    def bounds(self) -> tuple[float, float]:
        """The (lower, upper) bounds of the POI, which may be infinite."""
        poi_index = self.layout.poi_index
        return float(self.likelihood.lower[poi_index]), float(self.likelihood.upper[poi_index])

    @property
    def parameters(self) -> tuple[str, ...]:
        """All parameter names, in the order of a point's values. The POI is first."""
        return self.likelihood.names

    @property
    def nuisances(self) -> tuple[str, ...]:
        """The names of the nuisance parameters that are not fixed."""
        fixed_mask = self.likelihood.fixed_mask[self.layout.nuisance_indices]
        return tuple(
            name
            for name, is_fixed in zip(self.layout.nuisance_names, fixed_mask, strict=True)
            if not is_fixed
        )

    @property
    def free_parameters(self) -> tuple[str, ...]:
        """The names of all parameters that are not fixed, including the POIs."""
        pairs = zip(self.parameters, self.likelihood.fixed_mask, strict=True)
        return tuple(name for name, is_fixed in pairs if not is_fixed)

    @property
    def has_free_poi(self) -> bool:
        """Whether the model has a POI, and the primary one is not fixed."""
        return self.layout.has_poi and not self.likelihood.fixed_mask[self.layout.poi_index]

    @property
    def observed(self) -> dict[str, Any]:
        """The data by observation name: a float for a single value, otherwise a new array."""
        values_by_name = {}
        for name, columns in self.likelihood.column_slices.items():
            values = self.data[columns]
            values_by_name[name] = float(values[0]) if len(values) == 1 else values.copy()
        return values_by_name

    @property
    def unit(self) -> str:
        """The unit of the POI, or an empty string."""
        return self.description.unit

    @property
    def notes(self) -> tuple[str, ...]:
        """The notes that every result for this model repeats."""
        return self.description.notes

    @property
    def roles(self) -> dict[str, str]:
        """The role of each nuisance prior and Potential of a PyMC model."""
        return dict(self.description.roles)

    @property
    def fingerprint(self) -> str:
        """A SHA-256 hash of the likelihood, bounds, base priors and data."""
        return self.get_cached("fingerprint", lambda: self.likelihood.compute_digest(self.data))

    @property
    def profile(self) -> Profile:
        """The best fit and the profile likelihood, for the data and for batches of toys."""
        return self.get_cached("profile", lambda: _build_profile(self.likelihood, self.data))

    @property
    def penalized_profile(self) -> Profile:
        """`profile` with every prior term as a penalty, to approximate the posterior mode."""
        likelihood = restrict_to_prior_floors(self.likelihood)
        if likelihood is self.likelihood and not (
            likelihood.prior.size or likelihood.missing_role_message
        ):
            return self.profile

        def build_penalized_profile() -> Profile:
            penalized = Likelihood(
                likelihood.parameters,
                likelihood.observations,
                penalty=ex.concat([likelihood.penalty, likelihood.prior]),
                may_be_multimodal=likelihood.may_be_multimodal,
                poi_count=likelihood.layout.poi_count,
            )
            # Copies of the model share one penalized likelihood, and so its compiled programs.
            shared = likelihood.get_cached_for_graph("penalized", lambda: penalized)
            return _build_profile(shared.with_parameters(likelihood.parameters), self.data)

        return self.get_cached("penalized profile", build_penalized_profile)

    def require_free_poi(self) -> None:
        """Raise `ModelError` if the POI is fixed."""
        if self.likelihood.fixed_mask[self.layout.poi_index]:
            raise ModelError(f"{self.poi} is fixed at {self.bounds[0]:g}, so it has no interval")

    # Modified copies

    def _copy_with_changes(
        self, changes: Mapping[int, Mapping[str, Any]], call_code: str | None
    ) -> Model:
        """Return a copy with new `Parameter` fields, which ``changes`` gives by parameter index.

        ``call_code`` is the method call to append to the description's code, or ``None`` if the
        change cannot be written as code.
        """
        model = copy.copy(self)
        model.likelihood = (
            self.likelihood.with_parameter_fields(changes) if changes else self.likelihood
        )
        # Record the changes by name, so that `reselect_roles` can reapply them.
        if self.rebuild and changes:
            changed_fields = dict(self._changed_fields)
            for index, fields in changes.items():
                name = self.parameters[index]
                changed_fields[name] = {**changed_fields.get(name, {}), **fields}
            model._changed_fields = changed_fields
        code = self.description.code
        model.description = dataclasses.replace(
            self.description, code=code + call_code if code and call_code else None
        )
        return model

    def reselect_roles(self, main_data: Mapping[str, Floats] | None) -> Model:
        """Return the model as if it had been built with ``main_data``, keeping later changes.

        The roles of a PyMC model's weak priors depend on a fit to its data. For any other model
        this method only replaces the data.

        Parameters
        ----------
        main_data : mapping of str to ndarray, or None
            New values by observation name. With ``None`` the data are unchanged, and the roles
            are those from before the fit.

        Returns
        -------
        Model
        """
        if self.rebuild is None:
            return self.with_data(main_data) if main_data else self
        rebuilt = self.rebuild(main_data)
        # Reapply what methods such as `fix` and `with_data` changed after construction. Data carry
        # over unless `main_data` replaces them, or the rebuilt observation has another size.
        changes = {
            index: self._changed_fields[name]
            for index, name in enumerate(rebuilt.parameters)
            if name in self._changed_fields
        }
        changed_data = {
            name: self.data[columns]
            for name, columns in self.likelihood.column_slices.items()
            if name not in (main_data or ())
            and (self.data[columns] != self.likelihood.observed[columns]).any()
            and np.size(rebuilt.observed.get(name, ())) == len(self.data[columns])
        }
        return rebuilt._copy_with_changes(changes, None).with_data(changed_data)

    def with_parameter_fields(self, index: int, **fields: Any) -> Model:
        """Return a copy in which one parameter has other fields, without validating them.

        Parameters
        ----------
        index : int
            The index of the parameter in `parameters`.
        **fields
            New values for fields of `Parameter`, such as ``lower`` and ``upper``.

        Returns
        -------
        Model
        """
        return self._copy_with_changes({index: fields}, None)

    def with_data(self, data: Floats | Mapping[str, Any]) -> Model:
        """Return a copy with other data.

        Parameters
        ----------
        data : array_like, shape (column_count,), or mapping
            A complete row of data, or new values by observation name.

        Returns
        -------
        Model

        Raises
        ------
        ModelError
            If a name is unknown, the number of values is wrong, or a count is negative.
        """
        model = self._copy_with_changes({}, None)
        model.data = self._build_data_row(data)
        inputs: tuple[tuple[str, str], ...] = ()
        if len(model.data) <= _MAX_LISTED_VALUES:
            rows = zip(self.likelihood.column_labels, model.data.tolist(), strict=True)
            inputs = tuple((label, f"{value:g}") for label, value in rows)
        model.description = dataclasses.replace(model.description, inputs=inputs)
        return model

    def _build_data_row(self, data: Floats | Mapping[str, Any]) -> Floats:
        """Validate the argument of `with_data` and convert it to a complete row."""
        if isinstance(data, Mapping):
            row = self.data.copy()
            for name, raw_values in data.items():
                column_mask = self.likelihood.select_named_columns(name)
                values = validation.validate_array(raw_values, name)
                if len(values) != column_mask.sum():
                    raise ModelError(f"{name} has {column_mask.sum()} values, got {len(values)}")
                row[column_mask] = values
        else:
            row = validation.validate_array(data, "data")
        if row.shape != self.data.shape:
            raise ModelError(f"a row of data has {len(self.data)} values, got {len(row)}")
        row = np.where(self.likelihood.discrete_mask, validation.snap_counts(row), row)
        counts = row[self.likelihood.poisson_mask]
        if (counts < 0).any():
            raise ModelError(f"a count must not be negative, got {counts[counts < 0][0]:g}")
        return row

    def fix(self, /, **values: Any) -> Model:
        """Return a copy with fixed parameters. Fixing the POI defines a hypothesis.

        Parameters
        ----------
        **values : float or array_like
            The value of each parameter, by name. A vector takes one value for all of its
            elements, or one value for each. A fixed parameter can be fixed at another value.

        Returns
        -------
        Model

        Raises
        ------
        ModelError
            If a name is unknown, the number of values is wrong, or a value is out of bounds.
        """
        changes = {}
        for name, raw_values in values.items():
            indices = self.likelihood.find_parameter_indices(name)
            element_values = validation.validate_array(raw_values, name)
            if len(element_values) not in (1, len(indices)):
                raise ModelError(
                    f"{name} has {len(indices)} elements, got {len(element_values)} values"
                )
            element_values = np.resize(element_values, len(indices))
            for index, value in zip(indices, element_values.tolist(), strict=True):
                parameter = self.likelihood.parameters[index]
                if not (
                    # A parameter is fixed by equal bounds, which must not restrict its new value.
                    parameter.lower <= value <= parameter.upper or self.likelihood.fixed_mask[index]
                ):
                    raise ModelError(
                        f"{parameter.name} = {value:g} is outside its bounds "
                        f"({parameter.lower:g}, {parameter.upper:g})"
                    )
                changes[index] = {"lower": value, "upper": value}
        fixed_values = {
            self.parameters[index]: fields["lower"] for index, fields in changes.items()
        }
        model = self._copy_with_changes(changes, f".fix(**{fixed_values!r})")
        rows = tuple((name, f"fixed at {value:g}") for name, value in fixed_values.items())
        model.description = dataclasses.replace(
            model.description, inputs=self.description.inputs + rows
        )
        return model

    def with_bounds(self, bounds: tuple[float | None, float | None]) -> Model:
        """Return a copy with another range for the POI.

        Parameters
        ----------
        bounds : (float or None, float or None)
            The lower and upper bound, where ``None`` means unbounded.

        Returns
        -------
        Model
        """
        lower, upper = validation.validate_bounds(bounds)
        bounds_literal = tuple(bound if math.isfinite(bound) else None for bound in (lower, upper))
        changes = {self.layout.poi_index: {"lower": lower, "upper": upper}}
        return self._copy_with_changes(changes, f".with_bounds({bounds_literal})")

    def with_base_priors(self, priors: Mapping[str, Any]) -> Model:
        """Return a copy with other base priors on nuisance parameters.

        Parameters
        ----------
        priors : mapping
            The base prior for each parameter name: the name of a power law such as
            ``"1/theta"``, a `Power`, a SciPy distribution or a callable log-density.

        Returns
        -------
        Model

        Raises
        ------
        ModelError
            If a name is unknown or is that of the POI, or if a prior is invalid.
        """
        changes = {}
        for name, prior_spec in priors.items():
            for index in self.likelihood.find_parameter_indices(name):
                parameter = self.likelihood.parameters[index]
                prior = resolve_base_prior(prior_spec, parameter.name, get_prior_floor(parameter))
                changes[index] = {"prior": prior}
        if self.layout.has_poi and self.layout.poi_index in changes:
            raise ModelError(f"{self.poi} is the POI; its prior is an argument of bn.posterior")
        has_only_names = all(isinstance(prior_spec, str) for prior_spec in priors.values())
        call_code = f".with_base_priors({dict(priors)!r})" if has_only_names else None
        return self._copy_with_changes(changes, call_code)

    def tag(
        self, *names: str, category: int | None = None, groups: str | Iterable[str] = ()
    ) -> Model:
        """Return a copy whose parameters have tags for ``bn.systematics``.

        Parameters
        ----------
        *names : str
            The names of the parameters or vectors to tag.
        category : {1, 2, 3}, optional
            The class of the uncertainty (Sinervo, PHYSTAT 2003). By default it is unchanged.
        groups : str or iterable of str, default ()
            Group names to add to the current ones.

        Returns
        -------
        Model
        """
        category, groups = validate_tags(category, groups)
        changes = {}
        for name in names:
            for index in self.likelihood.find_parameter_indices(name):
                parameter = self.likelihood.parameters[index]
                changes[index] = {
                    "category": category or parameter.category,
                    "groups": tuple(dict.fromkeys(parameter.groups + groups)),
                }
        call_code = f".tag(*{names!r}, category={category}, groups={groups!r})"
        return self._copy_with_changes(changes, call_code)

    # Evaluation and simulation

    def simulate(
        self, point: Floats, toys: int, rng: np.random.Generator, hold: str | Iterable[str] = ()
    ) -> Floats:
        """Simulate toy data sets.

        Parameters
        ----------
        point : ndarray, shape (parameter_count,) or (toys, parameter_count)
            The true parameter values, for all toys or for each toy.
        toys : int
            The number of toys.
        rng : numpy.random.Generator
            The source of random numbers.
        hold : str or iterable of str, default ()
            The observations that keep their values in `data`.

        Returns
        -------
        ndarray, shape (toys, column_count)
            One row of data for each toy.
        """
        fixed_mask = self.likelihood.select_named_columns(hold) if hold else None
        return simulation.simulate_data(self.likelihood, point, toys, rng, self.data, fixed_mask)

    def append_latent_draws(
        self, points: Floats, rng: np.random.Generator
    ) -> tuple[tuple[str, ...], Floats]:
        """Extend points by draws of the random effects that are integrated out.

        The effects are drawn conditionally on each point and on the data, so draws from the
        marginal posterior are extended to draws from the joint posterior.

        Parameters
        ----------
        points : ndarray, shape (point_count, parameter_count)
            The parameter values.
        rng : numpy.random.Generator
            The source of random numbers.

        Returns
        -------
        names : tuple of str
            The parameter names, followed by the names of the effects.
        points : ndarray, shape (point_count, len(names))
            The extended points.
        """
        if self.latent is None:
            return self.parameters, points
        values = self.latent.draw_values(self.likelihood, points, self.data, rng)
        return (*self.parameters, *self.latent.names), np.hstack([points, values])

    def twice_nll(self, point: Floats | Mapping[str, Any]) -> float:
        """Compute −2 ln L, including all normalization constants.

        Parameters
        ----------
        point : array_like, shape (parameter_count,), or mapping
            The values of all parameters, or a value for each free parameter by name.

        Returns
        -------
        float

        Raises
        ------
        ModelError
            If a name is unknown, or if a free parameter has no value.
        """
        values = np.where(self.likelihood.fixed_mask, self.likelihood.lower, np.nan)
        if isinstance(point, Mapping):
            for name, value in point.items():
                values[self.likelihood.find_parameter_indices(name)] = value
        else:
            values[:] = point
        missing_names = [
            name for name, value in zip(self.parameters, values, strict=True) if np.isnan(value)
        ]
        if missing_names:
            raise ModelError(f"no value for {validation.format_name_list(missing_names)}")
        unnormalized = self.likelihood.compute_log_likelihood(values, self.data)
        log_likelihood = unnormalized + self.likelihood.compute_log_constant(self.data)
        return -2 * float(log_likelihood[0])

    def to_pymc(self) -> Any:
        """Export the model to PyMC.

        Returns
        -------
        pymc.Model
            A native model with the same posterior. Fixed parameters are replaced by constants.
        """
        from bayesnuis.pymc_adapter.model_export import export_model

        return export_model(self.likelihood, self.data)


def _build_profile(likelihood: Likelihood, data: Floats) -> Profile:
    """Create the profile, with a search over scales if the likelihood may be multimodal."""
    from bayesnuis.fitting.profile import Profile
    from bayesnuis.fitting.scale_profile import ScaleProfile

    has_events = any(
        isinstance(observation.family, EventFamily) for observation in likelihood.observations
    )
    if likelihood.may_be_multimodal and not has_events:
        return ScaleProfile(likelihood, data)
    return Profile(likelihood, data)


def _build_pymc_model(specification: ModelSpecification) -> Model:
    """Build the model whose priors have exactly the roles in ``specification``."""
    likelihood = specification.build_likelihood()
    model = Model.from_likelihood(likelihood, specification.build_description(likelihood))
    model.latent = specification.latent
    return model


def _finalize_pymc_model(specification: ModelSpecification, draft: Model) -> Model:
    """Return the model with the roles that the fit of ``draft`` implies."""
    from bayesnuis.pymc_adapter.roles.revision import revise_roles

    model, specification = revise_roles(specification, draft, _build_pymc_model)
    if specification.has_automatic_terms:
        model.rebuild = partial(_rebuild_pymc_model, specification)
    return model


def _rebuild_pymc_model(
    specification: ModelSpecification, main_data: Mapping[str, Floats] | None
) -> Model:
    """Select the roles for ``main_data``; with ``None``, keep those from before the fit."""
    if main_data is None:
        return _build_pymc_model(specification)
    specification = specification.with_data(main_data)
    return _finalize_pymc_model(specification, _build_pymc_model(specification))


def require_model(model: Any) -> Model:
    """Return ``model`` if it is a `Model`, and raise `ModelError` otherwise."""
    if not isinstance(model, Model):
        hint = "; wrap it: bn.Model(pymc_model, poi=...)" if hasattr(model, "free_RVs") else ""
        raise ModelError(f"expected a bayesnuis model, got {type(model).__name__}{hint}")
    return model


def resolve_base_prior(prior_spec: Any, name: str, lower: float) -> UnivariateDensity:
    """Convert a user's specification to the base prior of a nuisance parameter.

    Parameters
    ----------
    prior_spec : str, Power, SciPy distribution or callable
        The name of a power law, such as ``"1/theta"``, or a density or log-density.
    name : str
        The name of the parameter, which may replace ``theta`` in ``prior_spec``.
    lower : float
        The lower bound of the parameter.

    Returns
    -------
    density
        The base prior.

    Raises
    ------
    ModelError
        If ``prior_spec`` is invalid, or is a non-flat power law on a range with negative values.
    """
    if isinstance(prior_spec, str):
        priors_by_name = get_named_powers("theta", "θ", "mu", name)
        prior_spec = priors_by_name[
            validation.validate_choice(prior_spec, priors_by_name, "base prior")
        ]
    prior = build_univariate_density(prior_spec)
    if getattr(prior, "exponent", 0) != 0 and max(lower, prior.support[0]) < 0:
        raise ModelError(
            f"the base prior {prior.format_label('theta')} needs {name} to be positive"
        )
    return prior


def validate_tags(category: Any, groups: str | Iterable[str]) -> tuple[int | None, tuple[str, ...]]:
    """Validate the tags of a parameter.

    Parameters
    ----------
    category : {1, 2, 3} or None
        Sinervo's class of the uncertainty. Any other value raises `ModelError`.
    groups : str or iterable of str
        One group name, or several.

    Returns
    -------
    category : int or None
    groups : tuple of str
    """
    if category not in (None, 1, 2, 3):
        raise ModelError(f"category is Sinervo's class 1, 2 or 3, got {category!r}")
    group_names = (groups,) if isinstance(groups, str) else tuple(groups)
    return category, group_names

"""The joint likelihood of all observations.

`Likelihood` builds expression graphs from the families of its observations, compiles each graph
into a `Program` on first use, and evaluates the programs on batches of points and data.

A *family* is the type of an observation's distribution (`families.standard.Family`). *Terms* are a
graph whose elements are to be summed. POI means parameter of interest, and `ParameterLayout`
defines the primary one. A *toy* is a simulated data set. `components` defines auxiliary
observations.
"""

import copy
import dataclasses
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from bayesnuis import validation
from bayesnuis.errors import ModelError
from bayesnuis.graph import expression as ex
from bayesnuis.graph import structure
from bayesnuis.graph.backends.program import (
    NO_ROWS,
    Program,
    build_gradient_program,
    build_hessian_program,
)
from bayesnuis.graph.backends.program_cache import GraphTemplate, ProgramBuilder
from bayesnuis.graph.derivatives import build_tangents
from bayesnuis.graph.expression import Expr
from bayesnuis.likelihood.components import Observation, Parameter, find_name_indices
from bayesnuis.likelihood.layout import ParameterLayout
from bayesnuis.numerics.arrays import Bools, Floats, Ints


class Likelihood:
    """The product of the distributions of all observations, as a function of the parameters.

    A *point* is a row with a value for every parameter. *Data* are a row with the values of every
    observation, side by side. Methods take batches of both, of shapes
    (row_count, parameter_count) and (row_count, column_count); a single row broadcasts.

    Parameters
    ----------
    parameters : sequence of Parameter
        The parameters, in the order of `layout`: the POIs come first.
    observations : sequence of Observation
        The observations, in the order of the data columns.
    penalty : Expr, optional
        Terms that are added to ln L in fits and posteriors, and that do not fluctuate in toys.
    prior : Expr, optional
        Terms of a log-prior, which enter posteriors only.
    poi_prior : Expr, optional
        The log of the prior that the model declares for its POI.
    missing_role_message : str, default ""
        If not empty, fits raise `ModelError` with this message, as for random effects that
        cannot be integrated out.
    may_be_multimodal : bool, default False
        Whether fits must search for several local maxima.
    poi_count : int, default 1
        The number of POIs, which may be 0.

    Attributes
    ----------
    names : tuple of str
        The names of the parameters.
    layout : ParameterLayout
        The columns of a point, by role.
    lower, upper : ndarray, shape (parameter_count,)
        The bounds of the parameters.
    fixed_mask : ndarray of bool, shape (parameter_count,)
        True for a parameter whose bounds are equal.
    column_slices : dict of str to slice
        The data columns of each observation, by name.
    observed : ndarray, shape (column_count,)
        The values with which the observations were built.

    Raises
    ------
    ModelError
        If two parameters, or two observations, have the same name.
    """

    def __init__(
        self,
        parameters: Sequence[Parameter],
        observations: Sequence[Observation],
        *,
        penalty: Expr | None = None,
        prior: Expr | None = None,
        poi_prior: Expr | None = None,
        missing_role_message: str = "",
        may_be_multimodal: bool = False,
        poi_count: int = 1,
    ) -> None:
        self.observations = tuple(observations)
        self.penalty = penalty or ex.zeros(0)
        self.prior = prior or ex.zeros(0)
        self.poi_prior = poi_prior
        self.missing_role_message = missing_role_message
        self.may_be_multimodal = may_be_multimodal
        self.names = tuple(parameter.name for parameter in parameters)
        self.layout = ParameterLayout(self.names, poi_count)
        _validate_unique_names(self.names, "parameters")
        _validate_unique_names([observation.name for observation in observations], "observations")
        self._set_parameters(parameters)
        self.column_slices = _assign_columns(self.observations)
        observed_blocks = [observation.values for observation in self.observations]
        self.observed = np.concatenate(observed_blocks).astype(float)
        self._graph_cache: dict[object, Any] = {}

    def _set_parameters(self, parameters: Sequence[Parameter]) -> None:
        """Set the attributes that depend on ``parameters``, and start an empty cache for them."""
        self.parameters = tuple(parameters)
        self.lower = np.array([parameter.lower for parameter in parameters], dtype=float)
        self.upper = np.array([parameter.upper for parameter in parameters], dtype=float)
        self.fixed_mask: Bools = self.lower == self.upper
        self._cache: dict[object, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_cache": {}, "_graph_cache": {}}

    # Copies

    def with_parameter_fields(self, changes: Mapping[int, Mapping[str, Any]]) -> Likelihood:
        """Return a copy in which some parameters have other bounds, priors or tags.

        Parameters
        ----------
        changes : mapping
            Maps the index of a parameter to the new values of its `Parameter` fields.

        Returns
        -------
        Likelihood
            A copy that shares its compiled programs with this one.
        """
        parameters = list(self.parameters)
        for index, fields in changes.items():
            parameters[index] = dataclasses.replace(parameters[index], **fields)
        return self.with_parameters(parameters)

    def with_parameters(self, parameters: Sequence[Parameter]) -> Likelihood:
        """Return a copy with other `Parameter` records.

        Parameters
        ----------
        parameters : sequence of Parameter
            The new records, with the same names in the same order.

        Returns
        -------
        Likelihood
            A copy that shares its compiled programs with this one.
        """
        variant = copy.copy(self)
        # `copy.copy` calls `__getstate__`, which empties both caches.
        variant._graph_cache = self._graph_cache
        variant._set_parameters(parameters)
        return variant

    @property
    def unbounded_poi_copy(self) -> Likelihood:
        """The copy whose primary POI has no bounds.

        Copies that differ only in the POI's bounds return the same object, so the values in its
        `get_cached` serve all of them.
        """

        def get_shared_copy() -> Likelihood:
            # The key identifies this copy's bounds, start values and priors, except the POI's
            # bounds.
            nuisance_indices = self.layout.nuisance_indices
            starts = [parameter.start for parameter in self.parameters]
            numeric_fields = (self.lower[nuisance_indices], self.upper[nuisance_indices], starts)
            other_fields = tuple(
                (parameter.prior, parameter.measured, parameter.is_nominal_fitted)
                for parameter in self.parameters
            )
            key = ("unbounded POI", np.concatenate(numeric_fields).tobytes(), other_fields)
            changes = {self.layout.poi_index: {"lower": -np.inf, "upper": np.inf}}
            return self.get_cached_for_graph(key, lambda: self.with_parameter_fields(changes))

        return self.get_cached("unbounded POI", get_shared_copy)

    # Caches

    def get_cached[T](self, key: object, compute_value: Callable[[], T]) -> T:
        """Memoize a value that depends on this copy's bounds, priors or start values.

        Parameters
        ----------
        key : hashable
            Identifies the value.
        compute_value : callable
            Called without arguments on the first use of ``key``.

        Returns
        -------
        object
            The stored result of ``compute_value``.
        """
        if key not in self._cache:
            self._cache[key] = compute_value()
        return self._cache[key]

    def get_cached_for_graph[T](self, key: object, compute_value: Callable[[], T]) -> T:
        """Memoize a value that depends only on the graph and on ``key``.

        Parameters
        ----------
        key : hashable
            Identifies the value.
        compute_value : callable
            Called without arguments on the first use of ``key``. Every copy made by
            `with_parameter_fields` or `with_parameters` shares the result, so it must read no
            bound, prior or start value that ``key`` omits.

        Returns
        -------
        object
            The stored result of ``compute_value``.
        """
        if key not in self._graph_cache:
            self._graph_cache[key] = compute_value()
        return self._graph_cache[key]

    # Graphs

    @property
    def observation_terms(self) -> list[Expr]:
        """For each observation, the terms of ln L that its family contributes."""

        def build_terms() -> list[Expr]:
            return [
                observation.family.build_log_terms(observation.symbol, *observation.arguments)
                for observation in self.observations
            ]

        return self.get_cached_for_graph("terms", build_terms)

    @property
    def log_likelihood_graph(self) -> Expr:
        """The graph of ln L with its penalties, up to terms that depend on the data alone."""
        return self.get_cached_for_graph(
            "value", lambda: ex.sum_all([*self.observation_terms, self.penalty])
        )

    @property
    def poi_information_terms(self) -> Expr:
        """Terms whose sum is the Fisher information on the primary POI, the others being known."""

        def build_terms() -> Expr:
            poi_name = self.layout.poi_name
            pairs = _collect_information_pairs(
                observation
                for observation in self.observations
                if poi_name in structure.collect_parameter_names(observation.arguments)
            )
            derivatives = build_tangents([coordinate for coordinate, _ in pairs], (poi_name,))
            terms = [
                ex.multiply_absorbing_zero(derivative * derivative, weight)
                for derivative, (_, weight) in zip(derivatives, pairs, strict=True)
            ]
            nonzero_terms = [term for term in terms if term.uniform_value != 0]
            return ex.concat(nonzero_terms or [0.0])

        return self.get_cached_for_graph("poi information", build_terms)

    @property
    def rate_graph(self) -> Expr:
        """The graph of the Poisson rates, with one element for each column in `poisson_mask`."""

        def build_graph() -> Expr:
            rates = map(_build_rates, self.observations)
            return ex.concat(rate for rate in rates if rate is not None)

        return self.get_cached_for_graph("rates", build_graph)

    # Columns of data, and indices of parameters

    def select_columns(self, predicate: Callable[[Observation], bool]) -> Bools:
        """Return the mask of the data columns whose observation satisfies ``predicate``.

        Parameters
        ----------
        predicate : callable
            Takes an `Observation` and returns a bool.

        Returns
        -------
        ndarray of bool, shape (column_count,)
        """
        masks = [
            np.full(len(observation.values), predicate(observation))
            for observation in self.observations
        ]
        return np.concatenate(masks)

    @property
    def poisson_mask(self) -> Bools:
        """A new mask of the data columns that are Poisson counts."""

        def build_mask() -> Bools:
            return self.select_columns(lambda observation: _build_rates(observation) is not None)

        return self.get_cached_for_graph("counts", build_mask).copy()

    @property
    def discrete_mask(self) -> Bools:
        """The mask of the data columns whose distribution is on the integers."""
        return self.get_cached_for_graph(
            "discrete",
            lambda: self.select_columns(lambda observation: observation.family.is_discrete),
        )

    @property
    def auxiliary_mask(self) -> Bools:
        """A new mask of the data columns of auxiliary observations."""
        return self.select_columns(lambda observation: observation.auxiliary)

    @property
    def informative_mask(self) -> Bools:
        """The mask of the data columns whose distribution depends on a free parameter."""
        free_names = tuple(
            name for name, is_fixed in zip(self.names, self.fixed_mask, strict=True) if not is_fixed
        )

        def build_mask() -> Bools:
            masks = []
            for observation, terms in zip(self.observations, self.observation_terms, strict=True):
                is_dependent = structure.compute_dependence_masks(terms, free_names) != 0
                if len(is_dependent) != len(observation.values):
                    # The terms do not correspond to single values, so all values count alike.
                    is_dependent = np.full(len(observation.values), is_dependent.any())
                masks.append(is_dependent)
            return np.concatenate(masks)

        return self.get_cached_for_graph(("informative", free_names), build_mask)

    @property
    def column_labels(self) -> list[str]:
        """A name for each data column."""
        labels: list[str] = []
        for observation in self.observations:
            labels += observation.labels or observation.element_names
        return labels

    def select_named_columns(self, names: str | Iterable[str]) -> Bools:
        """Return the mask of the data columns with the given names.

        Parameters
        ----------
        names : str or iterable of str
            Names of observations, or column labels. The label of an auxiliary measurement is the
            name of the parameter that it measures.

        Returns
        -------
        ndarray of bool, shape (column_count,)

        Raises
        ------
        ModelError
            If a name matches no column.
        """
        if isinstance(names, str):
            names = [names]
        selected_mask = np.zeros(len(self.observed), dtype=bool)
        for name in names:
            if name in self.column_slices:
                selected_mask[self.column_slices[name]] = True
            elif column_indices := find_name_indices(name, self.column_labels):
                selected_mask[column_indices] = True
            else:
                known_names = list(self.column_slices)
                for observation in self.observations:
                    known_names += observation.labels
                raise ModelError(
                    f"unknown observation {name!r}; known: "
                    f"{validation.format_name_list(known_names)}"
                )
        return selected_mask

    def find_parameter_indices(self, name: str) -> list[int]:
        """Return the index of a scalar parameter, or the indices of a vector's elements.

        Parameters
        ----------
        name : str
            The name of a parameter, of a vector, or of one element such as ``"theta[2]"``.

        Returns
        -------
        list of int

        Raises
        ------
        ModelError
            If no parameter has that name.
        """
        parameter_indices = find_name_indices(name, self.names)
        if not parameter_indices:
            raise ModelError(
                f"unknown parameter {name!r}; known: {validation.format_name_list(self.names)}"
            )
        return parameter_indices

    # Programs

    def get_program(self, key: object, build_graph: Callable[[], Expr]) -> Program:
        """Return the compiled program of a graph in the parameters and the data.

        Parameters
        ----------
        key : hashable
            Identifies the graph in `get_cached_for_graph`.
        build_graph : callable
            Returns the graph. It is called on the first use of ``key``.

        Returns
        -------
        Program
        """
        return self.get_cached_for_graph(
            key, lambda: Program(build_graph(), self.names, self.column_slices)
        )

    def _get_log_likelihood_program(self, build_program: ProgramBuilder) -> Program:
        """Return the program that ``build_program`` makes from `log_likelihood_graph`."""
        template = self.get_cached_for_graph(
            "template",
            lambda: GraphTemplate([self.log_likelihood_graph], self.names, self.column_slices),
        )
        return self.get_cached_for_graph(
            build_program, lambda: template.build_program(build_program)
        )

    @property
    def gradient_program(self) -> Program:
        """The program whose rows hold ln L in column 0, followed by its gradient."""
        return self._get_log_likelihood_program(build_gradient_program)

    @property
    def hessian_program(self) -> Program:
        """The program with the output of `gradient_program`, and the Hessian as its Jacobian."""
        return self._get_log_likelihood_program(build_hessian_program)

    # Evaluation

    def evaluate_graph(self, graph: Expr, points: Floats, data: Floats) -> Floats:
        """Evaluate a graph with NumPy, for small work that should not wait for Numba to load.

        Parameters
        ----------
        graph : Expr
            A graph in the parameters and the data.
        points : ndarray, shape (row_count, parameter_count)
            The values of the parameters.
        data : ndarray, shape (row_count, column_count)
            The values of the observations.

        Returns
        -------
        ndarray, shape (row_count, graph.size)
            The elements of ``graph`` for each row.
        """
        data = np.atleast_2d(data)
        blocks = {name: data[:, columns] for name, columns in self.column_slices.items()}
        return ex.evaluate([graph], self.names, np.atleast_2d(points), blocks)[0]

    def compute_log_likelihood(self, points: Floats, data: Floats, rows: Ints = NO_ROWS) -> Floats:
        """Compute ln L with its penalties, up to a constant that depends on the data.

        The result suits differences between points on the same data. `compute_log_constant`
        gives the omitted constant.

        Parameters
        ----------
        points : ndarray, shape (row_count, parameter_count)
            The values of the parameters.
        data : ndarray, shape (row_count, column_count)
            The values of the observations.
        rows : ndarray of int, shape (row_count,), optional
            For each point, the index of its row of ``data``. By default the rows correspond.

        Returns
        -------
        ndarray, shape (row_count,)
            ln L at each point.
        """
        return self._get_log_likelihood_program(Program)(points, data, rows)[:, 0]

    def compute_log_constant(self, data: Floats) -> Floats:
        """Compute the part of the normalized log-density that `compute_log_likelihood` omits.

        Parameters
        ----------
        data : ndarray, shape (row_count, column_count)
            The values of the observations.

        Returns
        -------
        ndarray, shape (row_count,)
            The constant to add to ln L, for each row.
        """
        terms = (
            observation.family.build_log_constant(observation.symbol, *observation.arguments)
            for observation in self.observations
        )
        graph = self.get_cached_for_graph("constant", lambda: ex.sum_all(terms))
        return self.evaluate_graph(graph, np.zeros(len(self.names)), data)[:, 0]

    def compute_fisher_information(self, points: Floats) -> Floats:
        """Compute the expected Fisher information, Σ w ∇a ∇aᵀ (see `Family.build_information`).

        Parameters
        ----------
        points : ndarray, shape (row_count, parameter_count)
            The values of the parameters.

        Returns
        -------
        ndarray, shape (row_count, parameter_count, parameter_count)
            The matrix at each point. Penalties and priors do not contribute.

        Raises
        ------
        NotApplicable
            If the information of an observation's family is not known.
        """

        def build_program() -> Program:
            pairs = [
                (coordinate, weight)
                for coordinate, weight in _collect_information_pairs(self.observations)
                if coordinate.op != "constant"
            ]
            coordinates = ex.concat(coordinate for coordinate, _ in pairs)
            weights = ex.concat(weight for _, weight in pairs)
            return Program(
                weights, self.names, self.column_slices, jacobian=(coordinates, self.names)
            )

        program = self.get_cached_for_graph("information", build_program)
        # `weights` has shape (row, coordinate), and `jacobian` (row, parameter, coordinate).
        weights, jacobian = program.evaluate_with_jacobian(points, self.observed)
        with np.errstate(invalid="ignore"):
            # A zero derivative contributes 0 even where its weight is infinite.
            weighted_jacobian = np.where(jacobian == 0, 0.0, jacobian * weights[:, None, :])
            return weighted_jacobian @ jacobian.transpose(0, 2, 1)

    def compute_rates(self, points: Floats, data: Floats) -> Floats:
        """Compute the Poisson rates.

        Parameters
        ----------
        points : ndarray, shape (row_count, parameter_count)
            The values of the parameters.
        data : ndarray, shape (row_count, column_count)
            The values of the observations.

        Returns
        -------
        ndarray, shape (row_count, rate_count)
            One rate for each column in `poisson_mask`.
        """
        return self.get_program("rates program", lambda: self.rate_graph)(points, data)

    def compute_asimov_data(self, points: Floats) -> Floats:
        """Compute the Asimov data, in which every observation equals its expectation.

        Parameters
        ----------
        points : ndarray, shape (row_count, parameter_count)
            The true values of the parameters.

        Returns
        -------
        ndarray, shape (row_count, column_count)
            A row of data for each point.

        Raises
        ------
        NotApplicable
            If an observation's family has no Asimov values.
        """
        asimov_values = (
            observation.family.build_asimov_values(*observation.arguments)
            for observation in self.observations
        )
        return self.get_program("asimov", lambda: ex.concat(asimov_values))(points, self.observed)

    def compute_family_arguments(self, points: Floats) -> list[list[Floats]]:
        """Compute the arguments of each observation's family.

        Parameters
        ----------
        points : ndarray, shape (row_count, parameter_count)
            The values of the parameters.

        Returns
        -------
        list of list of ndarray
            For each observation and each of its arguments, an array of shape
            (row_count, argument.size).
        """
        graphs = [graph for observation in self.observations for graph in observation.arguments]
        values = self.get_program("arguments", lambda: ex.concat(graphs))(points, self.observed)
        # One program evaluates all arguments. Split its columns, and group them by observation.
        blocks = iter(np.split(values, np.cumsum([graph.size for graph in graphs]), axis=1))
        return [[next(blocks) for _ in observation.arguments] for observation in self.observations]

    def compute_measured_values(self, data: Floats) -> Floats:
        """Compute each parameter's fixed or measured value, clipped to its bounds.

        Parameters
        ----------
        data : ndarray, shape (row_count, column_count)
            The values of the observations.

        Returns
        -------
        ndarray, shape (row_count, parameter_count)
            NaN for a free parameter that has no measurement, or that has ``is_nominal_fitted``.
        """
        is_fitted = np.array([parameter.is_nominal_fitted for parameter in self.parameters])
        return np.where(is_fitted & ~self.fixed_mask, np.nan, self.compute_constraint_centers(data))

    def compute_constraint_centers(self, data: Floats) -> Floats:
        """Compute the center of each parameter's constraint, clipped to its bounds.

        Unlike `compute_measured_values`, this includes the center of every prior that is read as
        a measurement.

        Parameters
        ----------
        data : ndarray, shape (row_count, column_count)
            The values of the observations.

        Returns
        -------
        ndarray, shape (row_count, parameter_count)
            The value of a fixed parameter, and NaN for a free one without a constraint.
        """
        center_graphs = (
            np.nan if parameter.measured is None else parameter.measured
            for parameter in self.parameters
        )
        graph = self.get_cached("measured", lambda: ex.concat(center_graphs))
        centers = self.evaluate_graph(graph, np.zeros(len(self.names)), data)
        return np.where(self.fixed_mask, self.lower, np.clip(centers, self.lower, self.upper))

    def compute_digest(self, data: Floats) -> str:
        """Compute a hash of the graph, the bounds, the priors and ``data``.

        Parameters
        ----------
        data : ndarray, shape (column_count,)
            The values of the observations.

        Returns
        -------
        str
            A hexadecimal SHA-256 digest, which is the same in every process.
        """
        graphs = [self.log_likelihood_graph, self.prior, self.poi_prior or ex.zeros(0)]
        prior_labels = [parameter.prior.format_label() for parameter in self.parameters]
        return structure.compute_graph_digest(
            graphs, self.names, self.lower, self.upper, prior_labels, data
        )


def _validate_unique_names(names: Iterable[str], plural_noun: str) -> None:
    """Raise `ModelError` for the first of ``names`` that occurs more than once."""
    for name, occurrence_count in Counter(names).items():
        if occurrence_count > 1:
            raise ModelError(f"two {plural_noun} are named {name!r}")


def _assign_columns(observations: Iterable[Observation]) -> dict[str, slice]:
    """Return consecutive slices of a data row, by observation name."""
    column_slices = {}
    start = 0
    for observation in observations:
        stop = start + len(observation.values)
        column_slices[observation.name] = slice(start, stop)
        start = stop
    return column_slices


def _build_rates(observation: Observation) -> Expr | None:
    """Return the Poisson rates of ``observation``, or None if its values are not Poisson counts."""
    return observation.family.build_rates(*observation.arguments)


def _collect_information_pairs(observations: Iterable[Observation]) -> list[tuple[Expr, Expr]]:
    """Return the (coordinate, weight) pairs of `Family.build_information`, concatenated."""
    pairs = []
    for observation in observations:
        pairs += observation.family.build_information(*observation.arguments)
    return pairs

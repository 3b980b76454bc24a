"""The ensemble of a coverage study: the true parameter values, and the data that are redrawn.

A data set has one *column* for each observed value. *Auxiliary* columns measure nuisance
parameters, and are their *constraints*. A *held* or *fixed* column keeps its observed value in
every toy (simulated data set). The *generator* is the model from which the toys are drawn.
"""

import itertools
import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from bayesnuis import validation
from bayesnuis.diagnostics.coverage.generator import NO_SOURCE, ToyTranslator
from bayesnuis.errors import ModelError
from bayesnuis.graph import structure
from bayesnuis.likelihood import simulation
from bayesnuis.likelihood.components import find_name_indices
from bayesnuis.likelihood.families.standard import NormalFamily
from bayesnuis.models.active_bounds import (
    ParameterBound,
    describe_bounds,
    find_bounds_within_errors,
    find_fit_bounds,
)
from bayesnuis.models.event_data import align_generator_grid
from bayesnuis.models.exact_forms import OnOffForm, find_exact_form
from bayesnuis.models.model import Model, require_model
from bayesnuis.numerics.arrays import Bools, Floats, Ints

ENSEMBLE_KINDS = ("frequentist", "prior", "conditional")
MAX_POINT_COUNT = 100_000
# Array elements in one trial simulation. It bounds the memory that validation needs.
_MAX_TRIAL_ELEMENTS = 2**18
# The probability that an enumeration may omit. It enters the error of an exact sum.
_DEFAULT_TAIL_PROBABILITY = 1e-10
# Sinervo's classes of uncertainty that come from an assumption or from theory.
_ASSUMED_CATEGORIES = (2, 3)

Names = str | Iterable[str]


class CoverageEnsemble:
    """The true points of a study, and the distribution of the data at each of them.

    There is one *point* for each true value of the POI and each *setting* (combination of values)
    of the scanned nuisance parameters. The POI varies slowest, so that
    ``point_index = truth_index * len(nuisance_settings) + setting_index``, and ``len(ensemble)``
    is the number of points.

    *Rows* are data sets in the generator's columns; `convert_to_model_data` converts them to the
    model's columns.

    Parameters
    ----------
    model : Model
        The model that the methods analyze.
    truth, nuisance, hold, generator, total
        As in `coverage`.
    kind : {"frequentist", "prior", "conditional"}, default "frequentist"
        The option ``ensemble`` of `coverage`.

    Attributes
    ----------
    model : Model
        The analyzed model. For unbinned data it is rebuilt on one grid with the generator.
    generator : Model
        The model that draws the toys. It is ``model`` itself unless another was supplied.
    truths : ndarray, shape (truth_count,)
        The true values of the POI.
    scanned_values : dict of str to ndarray
        The true values of each scanned nuisance parameter.
    nuisance_settings : list of tuple of float
        Every combination of ``scanned_values``. With no scan it holds one empty tuple.

    Raises
    ------
    ModelError
        If an option is invalid, or the generator cannot be simulated at some point.
    """

    def __init__(
        self,
        model: Model,
        truth: Any,
        *,
        nuisance: Mapping[str, Any] | None = None,
        hold: Names = (),
        kind: str = "frequentist",
        generator: Model | None = None,
        total: Names = (),
    ) -> None:
        require_model(model).require_free_poi()
        if generator is not None:
            model, generator = align_generator_grid(model, require_model(generator))
        self.model = model
        self.generator = generator or model
        self.kind = validation.validate_choice(kind, ENSEMBLE_KINDS, "ensemble")
        for likelihood in (model.likelihood, self.generator.likelihood):
            if likelihood.missing_role_message:
                raise ModelError(likelihood.missing_role_message)
        self._translator = None if generator is None else ToyTranslator(generator, model)

        # The true points.
        self.truths = self._validate_truths(truth)
        self.scanned_values = self._validate_scanned_values({} if nuisance is None else nuisance)
        self.nuisance_settings = list(
            itertools.product(*(values.tolist() for values in self.scanned_values.values()))
        )
        self._base_points, self._specified_mask = self._build_base_points()

        # The columns that toys do not redraw, and those whose total they preserve.
        self._model_fixed_mask, self._generator_fixed_mask = self._find_fixed_columns(
            validation.validate_names(hold, "hold")
        )
        self._summed_mask = self._find_summed_columns(validation.validate_names(total, "total"))
        self._validate_simulation()

    # Construction

    def _validate_truths(self, truth: Any) -> Floats:
        """Return ``truth`` as an array that is within the POI's bounds in both models."""
        truths = _validate_values(truth, "truth")
        for model in (self.model, self.generator):
            lower, upper = model.bounds
            outside_values = truths[(truths < lower) | (truths > upper)]
            if len(outside_values):
                raise ModelError(
                    f"truth {outside_values[0]:g} is outside the bounds of {model.poi} "
                    f"({lower:g}, {upper:g})"
                )
        return truths

    def _validate_scanned_values(self, nuisance: Mapping[str, Any]) -> dict[str, Floats]:
        """Return ``nuisance`` with arrays as values, if its grid is within `MAX_POINT_COUNT`."""
        if not isinstance(nuisance, Mapping):
            raise ModelError(f"nuisance maps names to true values, got {nuisance!r:.80}")
        scanned_values = {name: _validate_values(values, name) for name, values in nuisance.items()}
        point_count = len(self.truths) * math.prod(map(len, scanned_values.values()))
        if point_count > MAX_POINT_COUNT:
            raise ModelError(f"a study has at most {MAX_POINT_COUNT:,} points, got {point_count:,}")
        return scanned_values

    def _build_base_points(self) -> tuple[Floats, Bools]:
        """Build the generator's true parameter values for each nuisance setting.

        A parameter that is not scanned takes its measured value, or else its nominal fit.

        Returns
        -------
        points : ndarray, shape (setting_count, parameter_count)
            The true values. `build_points` fills in the POI.
        specified_mask : ndarray of bool, shape (parameter_count,)
            The parameters whose true values the caller specified: the POI and the scanned ones.
        """
        likelihood = self.generator.likelihood
        measured_point = likelihood.compute_measured_values(self.generator.data)
        points = np.tile(measured_point, (len(self.nuisance_settings), 1))
        # Insert the scanned values. The name of a vector parameter selects all of its elements.
        specified_mask = ~likelihood.layout.nuisance_mask
        for scan_index, (name, values) in enumerate(self.scanned_values.items()):
            for index in likelihood.find_parameter_indices(str(name)):
                if index == likelihood.layout.poi_index:
                    raise ModelError(f"{name} is the POI; its true values go in truth")
                lower, upper = likelihood.lower[index], likelihood.upper[index]
                outside_values = values[(values < lower) | (values > upper)]
                # The true value of a fixed parameter may differ from the value that fits assume.
                if lower < upper and len(outside_values):
                    raise ModelError(
                        f"{name} = {outside_values[0]:g} is outside its bounds "
                        f"({lower:g}, {upper:g})"
                    )
                points[:, index] = [setting[scan_index] for setting in self.nuisance_settings]
                specified_mask[index] = True
        # A parameter that has no auxiliary measurement is still NaN.
        unmeasured_mask = np.isnan(points[0]) & ~specified_mask
        if unmeasured_mask.any():
            points[:, unmeasured_mask] = self.generator.profile.compute_nominal_points()[
                0, unmeasured_mask
            ]
        return points, specified_mask

    def _find_fixed_columns(self, hold_names: list[str]) -> tuple[Bools, Bools]:
        """Return masks of the model's and the generator's data columns that are not redrawn."""
        model_mask = _resolve_hold_names(self.model, hold_names)
        generator_mask = ~simulation.find_varied_columns(self.generator.likelihood)
        if self.kind == "prior":
            model_mask |= self.model.likelihood.auxiliary_mask
            generator_mask |= self.generator.likelihood.auxiliary_mask
        if self._translator is None:
            generator_mask |= model_mask
        else:
            # Fix the generator's columns from which the model's fixed columns are computed.
            source_columns = self._translator.source_columns
            generator_mask[source_columns[model_mask & (source_columns != NO_SOURCE)]] = True
        if generator_mask.all():
            raise ModelError("every observation is held, so there is nothing to redraw")
        return model_mask, generator_mask

    def _find_summed_columns(self, total_names: list[str]) -> Bools | None:
        """Return a mask of the counts whose total is fixed, or ``None`` if not conditional."""
        likelihood = self.generator.likelihood
        if self.kind != "conditional":
            if total_names:
                raise ModelError("total= belongs to ensemble='conditional'")
            return None
        redrawn_count_mask = likelihood.poisson_mask & ~self._generator_fixed_mask
        if total_names:
            summed_mask = likelihood.select_named_columns(total_names)
        elif isinstance(find_exact_form(self.generator), OnOffForm):
            # An on/off experiment is conditioned on its main count plus its auxiliary count.
            summed_mask = redrawn_count_mask
        else:
            summed_mask = redrawn_count_mask & ~likelihood.auxiliary_mask
        if summed_mask.sum() < 2 or (summed_mask & ~redrawn_count_mask).any():
            raise ModelError(
                "conditioning on a total needs two or more Poisson counts that are not held; "
                "name them with total="
            )
        total_count = self.generator.data[summed_mask].sum()
        if total_count % 1:
            raise ModelError(f"conditioning needs an integer total count, got {total_count:g}")
        return summed_mask

    def _validate_simulation(self) -> None:
        """Draw one toy at each point, and raise `ModelError` if a column is always NaN."""
        rng = np.random.default_rng(0)
        elements_per_toy = len(self.generator.data) + len(self.generator.parameters)
        batch_size = max(_MAX_TRIAL_ELEMENTS // elements_per_toy, 1)
        for start in range(0, len(self), batch_size):
            point_indices = np.arange(start, min(start + batch_size, len(self)))
            points = self.build_points(self.get_truths(point_indices), point_indices)
            with np.errstate(all="ignore"):
                rows = self._simulate_rows(points, len(points), rng)
            if np.isnan(rows).all(axis=0).any() and not np.isnan(self.generator.data).any():
                raise ModelError("the model cannot be simulated: it gives NaN at these true values")

    # True points

    def __len__(self) -> int:
        return len(self.truths) * len(self.nuisance_settings)

    def get_truth(self, point_index: int) -> float:
        """Return the true value of the POI at one point."""
        return float(self.truths[point_index // len(self.nuisance_settings)])

    def get_truths(self, point_indices: Ints) -> Floats:
        """Return the true value of the POI at each of ``point_indices``."""
        return self.truths[point_indices // len(self.nuisance_settings)]

    def get_nuisance_values(self, point_index: int) -> dict[str, float]:
        """Return the true values of the scanned nuisance parameters at one point, by name."""
        setting = self.nuisance_settings[point_index % len(self.nuisance_settings)]
        return dict(zip(self.scanned_values, setting, strict=True))

    def build_points(self, truths: float | Floats, point_indices: int | Ints = 0) -> Floats:
        """Build the generator's parameter values for any true values of the POI.

        Parameters
        ----------
        truths : float or ndarray, shape (point_count,)
            Values of the POI, which need not be among the scanned ones.
        point_indices : int or ndarray, shape (point_count,), default 0
            The points whose nuisance settings to use. It broadcasts against ``truths``.

        Returns
        -------
        ndarray, shape (point_count, parameter_count)
        """
        poi_values, indices = np.broadcast_arrays(np.atleast_1d(truths), point_indices)
        points = self._base_points[indices % len(self.nuisance_settings)]
        points[:, self.generator.layout.poi_index] = poi_values
        return points

    def build_true_point(self, point_index: int) -> Floats:
        """Build the generator's parameter values at one point, shape (1, parameter_count)."""
        return self.build_points(self.get_truth(point_index), point_index)

    def build_setting_points(self, truth: float) -> Floats:
        """Build the point of each setting at ``truth``, shape (setting_count, parameter_count)."""
        return self.build_points(truth, np.arange(len(self.nuisance_settings)))

    # Toys

    def draw_toys(self, point_index: int, toy_count: int, rng: np.random.Generator) -> Floats:
        """Draw toys at one point.

        Parameters
        ----------
        point_index : int
            The true point, in ``range(len(self))``.
        toy_count : int
            The number of data sets to draw.
        rng : numpy.random.Generator
            The source of random numbers.

        Returns
        -------
        ndarray, shape (toy_count, column_count)
            The toys, in the model's columns.
        """
        rows = self._simulate_rows(self.build_true_point(point_index), toy_count, rng)
        return self.convert_to_model_data(rows)

    def convert_to_model_data(self, rows: Floats) -> Floats:
        """Convert data sets of the generator to the model's columns.

        Parameters
        ----------
        rows : ndarray, shape (row_count, generator_column_count)

        Returns
        -------
        ndarray, shape (row_count, model_column_count)
            Held columns have their observed values. Without a separate generator it is ``rows``.
        """
        if self._translator is None:
            return rows
        return np.where(self._model_fixed_mask, self.model.data, self._translator.translate(rows))

    def _simulate_rows(self, points: Floats, toy_count: int, rng: np.random.Generator) -> Floats:
        """Draw ``toy_count`` rows of the generator at ``points``: one point, or one per row."""
        generator = self.generator
        if self.kind == "prior":
            from bayesnuis.bayes.nuisance_prior import draw_feasible_points

            # NaN marks the parameters to draw from their priors, separately for each toy.
            specified_values = np.where(self._specified_mask, points, np.nan)
            points = draw_feasible_points(
                self._fix_scanned_parameters(), specified_values, toy_count, rng
            )
        fixed_mask = self._generator_fixed_mask
        arguments = (generator.likelihood, points, toy_count, rng, generator.data, fixed_mask)
        if self._summed_mask is None:
            return simulation.simulate_data(*arguments)
        return simulation.simulate_given_total(*arguments, self._summed_mask)

    def _fix_scanned_parameters(self) -> Model:
        """Return the generator with the scanned parameters fixed, since they need no prior."""
        fixed_values = {name: float(values[0]) for name, values in self.scanned_values.items()}
        return self.generator.get_cached(
            ("unscanned", *fixed_values.items()), lambda: self.generator.fix(**fixed_values)
        )

    # Exact sums

    def find_gaussian_column(self) -> int | None:
        """Return the redrawn continuous column, if there is exactly one and it is Gaussian."""
        likelihood = self.generator.likelihood
        continuous_mask = ~self._generator_fixed_mask & ~likelihood.discrete_mask
        gaussian_mask = likelihood.select_columns(
            lambda observation: type(observation.family) is NormalFamily
        )
        if continuous_mask.sum() == 1 and gaussian_mask[continuous_mask].all():
            return int(continuous_mask.argmax())
        return None

    def compute_gaussian_moments(self, point_index: int, column: int) -> tuple[float, float]:
        """Return the mean and the standard deviation of a Gaussian ``column`` at one point."""
        likelihood = self.generator.likelihood
        # An observation spans a slice of columns. Find the one that contains ``column``.
        observation_index, columns = next(
            (i, columns)
            for i, columns in enumerate(likelihood.column_slices.values())
            if column < columns.stop
        )
        element_index = column - columns.start
        means, sigmas = likelihood.compute_family_arguments(self.build_true_point(point_index))[
            observation_index
        ]
        return float(means[0, element_index]), float(sigmas[0, element_index])

    def enumerate_rows(
        self,
        point: Floats,
        max_row_count: int,
        *,
        tail_probability: float = _DEFAULT_TAIL_PROBABILITY,
        excluded_column: int | None = None,
    ) -> tuple[Floats, Floats] | None:
        """Enumerate the generator's probable data sets at ``point``.

        Parameters
        ----------
        point : ndarray, shape (parameter_count,) or (1, parameter_count)
            The true parameter values.
        max_row_count : int
            The largest acceptable number of rows.
        tail_probability : float, default 1e-10
            The probability that may be omitted.
        excluded_column : int, optional
            A column that keeps its observed value, so that the caller can integrate over it.

        Returns
        -------
        tuple of ndarray, or None
            The rows, shape (row_count, column_count), and their probabilities. It is ``None`` if
            the data are continuous, the rows are too many, or the ensemble is ``"prior"``.
        """
        if self.kind == "prior":
            return None
        fixed_mask = self._generator_fixed_mask.copy()
        if excluded_column is not None:
            fixed_mask[excluded_column] = True
        return simulation.enumerate_data(
            self.generator.likelihood,
            point,
            self.generator.data,
            fixed_mask,
            max_row_count=max_row_count,
            omitted_probability=tail_probability,
            summed_mask=self._summed_mask,
        )

    def compute_probabilities(self, points: Floats, rows: Floats) -> Floats:
        """Compute the probability of enumerated data sets at several true points.

        Parameters
        ----------
        points : ndarray, shape (point_count, parameter_count)
            The generator's parameter values, from `build_points`.
        rows : ndarray, shape (row_count, generator_column_count)
            Data sets from `enumerate_rows`.

        Returns
        -------
        ndarray, shape (point_count, row_count)
            The probabilities of the redrawn columns, given the total in a conditional ensemble.
        """
        return simulation.compute_row_probabilities(
            self.generator.likelihood, points, rows, self._generator_fixed_mask, self._summed_mask
        )

    # Descriptions

    def format_description(self) -> str:
        """Return the phrase that completes "The ensemble is ..." in a result."""
        likelihood = self.model.likelihood
        listed_mask = self._model_fixed_mask
        if self.kind == "prior":
            text = "prior: nuisance values drawn from their priors, auxiliary observations held"
            listed_mask = listed_mask & ~likelihood.auxiliary_mask
        elif self._summed_mask is not None:
            summed_labels = np.array(self.generator.likelihood.column_labels)[self._summed_mask]
            names = validation.format_name_list(summed_labels, 4)
            total_count = self.generator.data[self._summed_mask].sum()
            text = f"conditional: the total of {names} is fixed at {total_count:.0f}"
        else:
            text = "frequentist: true values fixed, main and auxiliary observations redrawn"
        if listed_mask.any():
            fixed_labels = np.array(likelihood.column_labels)[listed_mask]
            text += f"; held as observed: {validation.format_name_list(fixed_labels, 6)}"
        if self._translator is not None:
            text += f"; toys from another model ({self.generator.description.title})"
        return text

    def build_notes(self) -> list[str]:
        """Return notes on the default true values, on unmeasured constraints and on bounds."""
        likelihood = self.generator.likelihood
        notes = []
        default_indices = np.flatnonzero(~self._specified_mask & ~likelihood.fixed_mask)
        if len(default_indices) and self.kind != "prior":
            assignments = (
                f"{likelihood.names[i]} = {self._base_points[0, i]:.4g}" for i in default_indices
            )
            notes.append(
                "True nuisance values are as measured, or best fit where unmeasured: "
                f"{validation.format_name_list(assignments, 5)}."
            )
        if self._translator is not None:
            missing_mask = self._translator.source_columns == NO_SOURCE
            if missing_mask.any():
                names = validation.format_name_list(
                    np.array(self.model.likelihood.column_labels)[missing_mask], 5
                )
                notes.append(f"The generator does not measure {names}, which stays as observed.")
        return [*notes, *self._build_category_notes(), *describe_bounds(self._find_active_bounds())]

    def _find_active_bounds(self) -> list[ParameterBound]:
        """Return the declared bounds that truncate the toys' fits or posteriors."""
        if self._translator is not None:  # the true values are of another model's parameters
            extreme_truths = [float(self.truths.min()), float(self.truths.max())]
            return find_fit_bounds(self.model, extreme_truths, include_nearby=True)
        # Two points, with every parameter at its lowest and at its highest true value.
        extreme_points = np.array([self._base_points.min(axis=0), self._base_points.max(axis=0)])
        extreme_points[:, self.model.layout.poi_index] = self.truths.min(), self.truths.max()
        return find_bounds_within_errors(self.model, extreme_points) + find_fit_bounds(self.model)

    def _build_category_notes(self) -> list[str]:
        """Return notes on how the study treats parameters of Sinervo's classes 2 and 3.

        These come from an assumption and from theory, so no repeated experiment redraws their
        constraints.
        """
        model = self.model
        labels_by_treatment: dict[str, list[str]] = {}
        for parameter in model.likelihood.parameters[model.layout.nuisance_indices]:
            name, category = parameter.name, parameter.category
            if category not in _ASSUMED_CATEGORIES or name not in model.nuisances:
                continue
            constraint_mask = _find_constraint_columns(model, [name])
            is_scanned = any(
                find_name_indices(scanned_name, [name]) for scanned_name in self.scanned_values
            )
            if self.kind == "prior" and not is_scanned:
                treatment = "the true value is drawn from its prior, so the coverage is an average"
            elif (constraint_mask & ~self._model_fixed_mask).any():
                treatment = (
                    "the constraint is redrawn as if it were a measurement; "
                    f"hold='class {category}' keeps it, and nuisance= scans the truth"
                )
            elif is_scanned:
                treatment = "the constraint is held and the true value is scanned"
            else:
                treatment = "the constraint is held at one true value, which nuisance= can scan"
            labels_by_treatment.setdefault(treatment, []).append(f"{name} (class {category})")
        return [
            f"There is no real ensemble for {validation.format_name_list(labels, 5)}: here "
            f"{treatment}."
            for treatment, labels in labels_by_treatment.items()
        ]

    def get_checkpoint_settings(self) -> dict[str, Any]:
        """Return the options that a checkpoint must have in common with this ensemble, as JSON."""
        summed_columns = []
        if self._summed_mask is not None:
            summed_columns = np.flatnonzero(self._summed_mask).tolist()
        return {
            "truth": self.truths.tolist(),
            "nuisance": [[name, values.tolist()] for name, values in self.scanned_values.items()],
            "hold": np.flatnonzero(self._model_fixed_mask).tolist(),
            "ensemble": [self.kind, summed_columns],
        }


def _validate_values(values: Any, name: str) -> Floats:
    """Return one number or an iterable of them as an array, without exhausting an iterator."""
    if isinstance(values, Iterable) and not isinstance(values, str | np.ndarray):
        values = list(itertools.islice(values, MAX_POINT_COUNT + 1))
    return validation.validate_array(values, name)


def _find_constraint_columns(model: Model, parameter_names: list[str]) -> Bools:
    """Return a mask of the auxiliary data columns that depend on any of ``parameter_names``."""
    likelihood = model.likelihood
    column_mask = np.zeros(len(model.data), dtype=bool)
    pairs = zip(likelihood.observations, likelihood.observation_terms, strict=True)
    for observation, terms in pairs:
        if not observation.auxiliary:
            continue
        term_mask = structure.compute_dependence_masks(terms, parameter_names) != 0
        # An observation with one joint log-density term is selected entirely or not at all.
        has_term_per_column = len(term_mask) == len(observation.values)
        columns = likelihood.column_slices[observation.name]
        column_mask[columns] = term_mask if has_term_per_column else term_mask.any()
    return column_mask


def _resolve_hold_names(model: Model, names: list[str]) -> Bools:
    """Return a mask of the data columns that the option ``hold`` selects.

    Each name is that of an observation or a column, ``"auxiliary"``, or that of a parameter, a
    group or a class, which selects the constraints of those parameters.
    """
    likelihood = model.likelihood
    column_mask = np.zeros(len(model.data), dtype=bool)
    for name in names:
        if name in likelihood.column_slices or find_name_indices(name, likelihood.column_labels):
            column_mask |= likelihood.select_named_columns(name)
            continue
        if name == "auxiliary":
            column_mask |= likelihood.auxiliary_mask
            continue
        # Any other name selects parameters, and through them their auxiliary columns.
        parameter_names = [
            parameter.name
            for parameter in likelihood.parameters
            if find_name_indices(name, [parameter.name])
            or name in (*parameter.groups, f"class {parameter.category}")
        ]
        if not parameter_names:
            known = validation.format_name_list(
                dict.fromkeys(["auxiliary", *likelihood.column_labels])
            )
            raise ModelError(f"hold: unknown observation, group or class {name!r}; known: {known}")
        constraint_mask = _find_constraint_columns(model, parameter_names)
        if not constraint_mask.any():
            raise ModelError(f"{name} has no auxiliary observation to hold")
        column_mask |= constraint_mask
    return column_mask

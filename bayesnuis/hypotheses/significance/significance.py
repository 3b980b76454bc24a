"""The `significance` function: select and run tests of one value of the POI, and report them.

Each test in `_TESTS` runs on two `SignificanceProblem` objects: that of the observed data, and the
*expected* problem, whose data are the means for a given signal (Asimov data). The *main* test is
the one in the first row of the result. A `PValue` is a *bound* if the toys give only an upper limit
on p.
"""

import dataclasses
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from bayesnuis import validation
from bayesnuis.columns import Column
from bayesnuis.errors import BayesnuisError, ModelError, NotApplicable
from bayesnuis.graph import expression as ex
from bayesnuis.hypotheses.significance import analytic_tests, hybrid, supremum, toy_tests
from bayesnuis.hypotheses.significance.problem import SignificanceProblem
from bayesnuis.models import exact_forms
from bayesnuis.models.active_bounds import describe_bounds, find_fit_bounds
from bayesnuis.models.model import Model, require_model
from bayesnuis.results import PoiResult, convert_to_json
from bayesnuis.status import Status
from bayesnuis.toys.fractional_counts import list_integer_neighbors
from bayesnuis.toys.p_values import PValue, declare_p_value_columns, interpolate_p_values
from bayesnuis.toys.tail_estimation import has_too_few_toys, validate_toy_count

_TESTS: dict[str, Callable[[SignificanceProblem], PValue]] = {
    "poisson": analytic_tests.run_poisson_test,
    "binomial": analytic_tests.run_binomial_test,
    "likelihood": analytic_tests.run_likelihood_ratio_test,
    "rstar": analytic_tests.run_r_star_test,
    "toys": toy_tests.run_toy_test,
    "supremum": supremum.run_supremum_test,
    "hybrid": hybrid.run_hybrid_test,
    "feldman-cousins": toy_tests.run_feldman_cousins_test,
}
_TEST_SYNONYMS = {"r*": "rstar", "asymptotic": "likelihood", "fc": "feldman-cousins"}
# These compare the data with integer outcomes, so non-integer counts need interpolation.
_INTERPOLATED_TESTS = ("toys", "supremum", "hybrid", "feldman-cousins")

_MIN_RTOL = 1e-4
_MAX_RTOL = 0.5
_EXPECTED_RTOL_FACTOR = 2.5  # an expected Z needs less precision than an observed p-value
_MIN_UNCHECKED_Z = 8.0  # above it, no error of the asymptotic Z changes a conclusion
# The two causes for which the toys give only a bound on an expected Z, as they begin a note.
_TOO_FEW_TOYS = "Too few toys"
_TOO_MANY_FAILURES = "Too many fits failed"


@dataclass(frozen=True)
class SignificanceRow:
    """The results of one test.

    Attributes
    ----------
    test : str
        The name of the test.
    observed, expected : PValue
        Its results for the data, and for the data that the signal would give on average.
    """

    test: str
    observed: PValue
    expected: PValue


@dataclass(frozen=True, repr=False)
class Significance(PoiResult):
    """The result of `significance`.

    Attributes
    ----------
    p, z, log_p : float
        The p-value of ``test``, its one-sided normal deviate, and ln p, which stays finite where
        ``p`` underflows.
    error : float
        The numerical error of ``p``.
    bound : bool
        Whether ``p`` is only a 95% upper bound, and ``z`` a lower bound.
    expected : float
        The Z of the Asimov data at the POI value ``signal``. For toys that search over a parameter,
        it is their median Z there. Where toys give only a bound on it, it is asymptotic or else
        NaN, and a note says so.
    test : str
        The test that gave these values.
    null, signal : float
        The tested POI value, and that of ``expected`` (NaN if there is none).
    rows : tuple of SignificanceRow
        The results of every requested test, ``test`` first.
    notes : tuple of str
    seed : int or None
        The seed, if toys were drawn.
    poi, unit : str
        The name and unit of the POI.
    """

    p: float
    z: float
    log_p: float
    error: float
    bound: bool
    expected: float
    test: str
    null: float
    signal: float
    rows: tuple[SignificanceRow, ...]

    @property
    def title(self) -> str:
        """The heading of the printed table."""
        return f"Significance against {self.poi} = {self.null:g} {self.unit}".rstrip()

    def build_table_rows(self) -> list[dict[str, Any]]:
        """Return one row for each test, with its expected Z if there is a ``signal``."""
        table = []
        for row in self.rows:
            columns = {"test": row.test, **row.observed.to_columns()}
            if not math.isnan(self.signal):
                columns["expected_z"] = round(row.expected.z, 3)
            table.append(columns)
        return table

    def declare_columns(self) -> Iterable[Column]:
        """Declare the columns of the p-values."""
        return declare_p_value_columns(row.observed for row in self.rows)

    def to_dict(self) -> dict[str, Any]:
        """Return the result as strict JSON data, with the table under ``"rows"``."""
        return {**super().to_dict(), "rows": convert_to_json(self.build_table_rows())}


def significance(
    model: Model,
    *,
    test: str = "auto",
    null: float = 0.0,
    signal: float | None = None,
    toys: int | None = None,
    rtol: float = 0.02,
    importance: bool = True,
    seed: int | None = None,
) -> Significance:
    """Compute the probability of an excess at least as large as observed, if the POI is ``null``.

    Parameters
    ----------
    model : Model
        Its POI must be free.
    test : str, default "auto"
        ``"poisson"`` and ``"binomial"`` are exact. ``"likelihood"`` and ``"rstar"`` are
        asymptotic. ``"toys"`` simulates the likelihood ratio at the fitted nuisance parameters,
        ``"supremum"`` also 2σ to either side, and ``"hybrid"`` averages over their priors.
        ``"feldman-cousins"`` is two-sided. ``"auto"`` is exact where it can be, ``"likelihood"``
        at high counts and otherwise ``"supremum"``. ``"all"`` adds a row for each that applies.
    null : float, default 0
        The tested value of the POI, within its bounds.
    signal : float, optional
        The value of the POI for the expected significance. By default it is 1, if that lies above
        the null and within the bounds.
    toys : int, optional
        The number of toys; it turns the test ``"likelihood"`` into ``"toys"``. By default a few
        counts are summed over exactly, and otherwise ``rtol`` sets the number.
    rtol : float, default 0.02
        Toys are drawn until p has this relative error, or as many as the model's size allows.
    importance : bool, default True
        Whether to use importance sampling. ``False`` draws every toy under the null.
    seed : int, optional
        The seed of the toys. By default a fresh one is drawn and recorded.

    Returns
    -------
    Significance

    Raises
    ------
    ModelError
        If an argument is invalid, or the POI is fixed.
    NotApplicable
        If ``test`` does not apply to the model.
    ConvergenceError
        If the fit to the data fails, or the fits of more than 5% of the toys do.

    Examples
    --------
    >>> from bayesnuis.models import on_off
    >>> round(significance(on_off(4, 5, tau=5)).z, 2)
    1.66
    """
    test = validation.validate_choice(test, ("auto", "all", *_TESTS, *_TEST_SYNONYMS), "test")
    test = _TEST_SYNONYMS.get(test, test)
    problem = _build_problem(model, null, toys, rtol, importance, seed)
    signal, expected_problem = _build_expected_problem(problem, signal)

    # Run the tests. With few toys, "toys" replaces "supremum" for the expected Z.
    main_test, observed, main_error = _run_main_test(test, problem)
    uses_cheaper_test = (
        main_test == "supremum"
        and expected_problem is not None
        and expected_problem.has_minimal_toy_budget
    )
    expected = _run_expected_test("toys" if uses_cheaper_test else main_test, expected_problem)
    rows = [SignificanceRow(main_test, observed, expected)]
    if test == "all":
        rows += _run_other_tests(main_test, problem, expected_problem)
    if main_error and all(row.observed.status != Status.OK for row in rows):
        raise main_error

    # Collect the notes: on the main test, the expected Z, each row, and parameters on bounds.
    notes = _describe_main_test(test, problem, rows[0])
    if expected_problem is not None:
        is_median = expected_problem.median_toy_point is not None and expected.toys
        source = "median toy" if is_median else "Asimov data"
        suffix = ', by the test "toys"' if uses_cheaper_test else ""
        notes.append(f"The expected Z is that of the {source} at {model.poi} = {signal:g}{suffix}.")
    notes += _collect_row_notes(rows)
    has_toys = any(row.observed.toys or row.expected.toys for row in rows)
    notes += describe_bounds(find_fit_bounds(model, [problem.null], include_nearby=has_toys))
    return Significance(
        p=observed.p,
        z=observed.z,
        log_p=observed.log_p,
        error=observed.error * observed.p,
        bound=observed.bound,
        expected=expected.z,
        test=main_test,
        null=problem.null,
        signal=signal,
        rows=tuple(rows),
        notes=tuple(dict.fromkeys([*notes, *model.notes])),
        seed=problem.seed if has_toys else None,
        poi=model.poi,
        unit=model.unit,
    )


def _build_problem(
    model: Model, null: float, toys: int | None, rtol: float, importance: bool, seed: int | None
) -> SignificanceProblem:
    """Validate the arguments of `significance`, and build the problem of the observed data."""
    if require_model(model).likelihood.fixed_mask[model.layout.poi_index]:
        raise ModelError(f"{model.poi} is fixed, so no value of it can be tested; use null=")
    if model.likelihood.missing_role_message:
        raise ModelError(model.likelihood.missing_role_message)
    null = _validate_poi_value(model, null, "the null")
    if not _MIN_RTOL <= validation.validate_number(rtol, "rtol") <= _MAX_RTOL:
        raise ModelError(f"rtol must be from {_MIN_RTOL:g} to {_MAX_RTOL:g}, got {rtol:g}")
    return SignificanceProblem(
        model, null, validation.resolve_seed(seed), validate_toy_count(toys), bool(importance), rtol
    )


def _validate_poi_value(model: Model, value: float, description: str) -> float:
    """Return ``value`` as a float, or raise `ModelError` if it is outside the POI's bounds."""
    lower, upper = model.bounds
    if not lower <= validation.validate_number(value, description) <= upper:
        raise ModelError(
            f"{description} {model.poi} = {value:g} is outside its bounds ({lower:g}, {upper:g})"
        )
    return float(value)


def _build_expected_problem(
    problem: SignificanceProblem, signal: float | None
) -> tuple[float, SignificanceProblem | None]:
    """Return the signal and the problem of its Asimov data, or NaN and ``None`` if there is none.

    See Cowan and others, EPJC 71 (2011) 1554.
    """
    model, likelihood = problem.model, problem.model.likelihood
    is_default_signal = signal is None
    if is_default_signal and not problem.null < 1 <= model.bounds[1]:
        return math.nan, None
    signal = 1.0 if signal is None else _validate_poi_value(model, signal, "the signal")
    try:
        # The Asimov data are the means at the signal, with nominal nuisance parameters.
        point = model.profile.compute_nominal_points()[0]
        point[model.layout.poi_index] = signal
        means = ex.concat(
            observation.family.build_asimov_values(*observation.arguments)
            for observation in likelihood.observations
        )
        data = likelihood.evaluate_graph(means, point, model.data)[0]
        validation.validate_count(
            np.max(data[likelihood.poisson_mask], initial=0.0), "the expected count"
        )
        return signal, dataclasses.replace(
            problem,
            model=model.with_data(data),
            rtol=min(_EXPECTED_RTOL_FACTOR * problem.rtol, _MAX_RTOL),
            is_asimov=True,
            median_toy_point=point if problem.is_search else None,
        )
    except BayesnuisError:
        if not is_default_signal:
            raise
        return math.nan, None  # for example, 1 is no meaningful signal in the unit of the POI


def _run_main_test(
    test: str, problem: SignificanceProblem
) -> tuple[str, PValue, BayesnuisError | None]:
    """Return the name and result of the first row's test, and any error that ``"all"`` defers."""
    if test not in ("auto", "all"):
        name = "toys" if test == "likelihood" and problem.toy_count is not None else test
        return name, _run_test(name, problem), None
    try:
        name, p_value = run_automatic_test(problem)
    except BayesnuisError as error:
        if test == "auto":
            raise
        return _select_test(problem), PValue.from_error(error), error
    return name, p_value, None


def run_automatic_test(problem: SignificanceProblem) -> tuple[str, PValue]:
    """Run the test that suits the model, and return its name and result.

    The asymptotic test replaces it, with a note, if toys cannot be drawn, or if they give only a
    bound on a very large local Z.
    """
    name = _select_test(problem)
    try:
        p_value = _run_test(name, problem)
    except NotApplicable as error:
        note = f"The p-value is asymptotic, and toys cannot check it: {error}."
    else:
        may_be_asymptotic = problem.toy_count is None and not problem.is_search
        if not (p_value.bound and may_be_asymptotic and problem.signed_root > _MIN_UNCHECKED_Z):
            return name, p_value
        note = f"The p-value is asymptotic. Toys show only that Z is above {p_value.z:.2f}."
    asymptotic = analytic_tests.run_likelihood_ratio_test(problem)
    return "likelihood", dataclasses.replace(asymptotic, notes=(note, *asymptotic.notes))


def _select_test(problem: SignificanceProblem) -> str:
    """Select an exact test if there is one, else the asymptotic one if accurate, else toys."""
    form = problem.exact_form
    if isinstance(form, exact_forms.KnownBackgroundForm):
        return "poisson"
    if isinstance(form, exact_forms.PoissonRatioForm):
        return "binomial"
    if isinstance(form, exact_forms.OnOffForm) and problem.null == 0:
        return "binomial"
    if isinstance(form, exact_forms.KnownSigmaForm):
        return "likelihood"
    if problem.toy_count is None and analytic_tests.is_asymptotic_test_accurate(problem):
        return "likelihood"
    return "supremum" if problem.model.nuisances and not problem.is_search else "toys"


def _run_test(name: str, problem: SignificanceProblem) -> PValue:
    """Run the test ``name``, interpolating between integer counts if it needs them."""
    run_test = _TESTS[name]
    if name not in _INTERPOLATED_TESTS or problem.is_asimov:
        return run_test(problem)
    neighbors = list_integer_neighbors(problem.model)
    if not neighbors:
        return run_test(problem)
    p_values = [
        run_test(dataclasses.replace(problem, model=problem.model.with_data(row)))
        for _, row in neighbors
    ]
    return interpolate_p_values([weight for weight, _ in neighbors], p_values)


def _try_test(name: str, problem: SignificanceProblem) -> PValue:
    """Run the test ``name``, and return any `BayesnuisError` as the status of the result."""
    try:
        return _run_test(name, problem)
    except BayesnuisError as error:
        return PValue.from_error(error)


def _run_expected_test(name: str, expected_problem: SignificanceProblem | None) -> PValue:
    """Run the test ``name`` on the expected data. A bound from toys is never given as a value."""
    if expected_problem is None:
        return PValue(math.nan)
    p_value = _try_test(name, expected_problem)
    if not p_value.bound:
        return p_value
    if has_too_few_toys(p_value):
        cause = f"{_TOO_FEW_TOYS} of {name!r} are as extreme as the expected data"
    else:
        cause = f"{_TOO_MANY_FAILURES} in the toys of {name!r} for the expected data"
    # The likelihood ratio of a search is local, and would overstate the global Z.
    if expected_problem.median_toy_point is None:
        asymptotic = _try_test("likelihood", expected_problem)
        if asymptotic.z > p_value.z:
            return dataclasses.replace(asymptotic, notes=(f"{cause}, so their Z is asymptotic.",))
    note = f"{cause}: their Z is above {p_value.z:.2f}."
    return dataclasses.replace(p_value, z=math.nan, notes=(note,))


def _run_other_tests(
    main_test: str, problem: SignificanceProblem, expected_problem: SignificanceProblem | None
) -> list[SignificanceRow]:
    """Run every applicable test but ``main_test``."""
    rows = []
    for name in _TESTS:
        duplicates_toy_test = name == "supremum" and not problem.model.nuisances
        if name == main_test or duplicates_toy_test:
            continue
        observed = _try_test(name, problem)
        if observed.status != Status.NOT_APPLICABLE:
            rows.append(SignificanceRow(name, observed, _run_expected_test(name, expected_problem)))
    return rows


def _describe_main_test(
    requested_test: str, problem: SignificanceProblem, row: SignificanceRow
) -> list[str]:
    """Build the notes on the choice of the first row's test and on its observed result."""
    notes = []
    if requested_test == "all":
        notes.append(f"The automatic choice is the test {row.test!r}.")
    if row.observed.z == math.inf:
        notes.append(
            f"The data are impossible if {problem.model.poi} = {problem.null:g}, so p is exactly 0."
        )
    if row.observed.bound and requested_test != "all":
        notes.append(f"The asymptotic approximation gives Z = {problem.signed_root:.2f}.")
    return notes


def _collect_row_notes(rows: list[SignificanceRow]) -> list[str]:
    """Collect the notes of the observed results, then those on missing or replaced expected Z."""
    notes = [note for row in rows for note in row.observed.notes]
    for row in rows:
        if row.observed.status != Status.OK:
            continue
        if row.expected.status != Status.OK:
            notes.append(f"The test {row.test!r} gives no expected Z: {row.expected.notes[0]}.")
        else:
            notes += [
                note
                for note in row.expected.notes
                if note.startswith((_TOO_FEW_TOYS, _TOO_MANY_FAILURES))
            ]
    return notes

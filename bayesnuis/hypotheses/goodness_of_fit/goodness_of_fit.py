"""The `goodness_of_fit` function: select and run tests of a model against its data."""

import math
from typing import Any

from bayesnuis import validation
from bayesnuis.errors import ConvergenceError, ImproperPosterior, NotApplicable
from bayesnuis.hypotheses.goodness_of_fit import posterior_predictive, sample_tests, saturated
from bayesnuis.hypotheses.goodness_of_fit.discrepancies import is_binned
from bayesnuis.hypotheses.goodness_of_fit.problem import GoodnessOfFitProblem
from bayesnuis.hypotheses.goodness_of_fit.result import GoodnessOfFit, GoodnessOfFitRow
from bayesnuis.hypotheses.goodness_of_fit.spectrum import build_spectrum
from bayesnuis.models.active_bounds import describe_bounds, find_fit_bounds
from bayesnuis.models.model import Model, require_model
from bayesnuis.toys.p_values import PValue
from bayesnuis.toys.tail_estimation import validate_toy_count

_TESTS = {
    "saturated": saturated.run_saturated_test,
    "kolmogorov-smirnov": sample_tests.run_kolmogorov_smirnov_test,
    "combined": sample_tests.run_combined_test,
    "posterior-predictive": posterior_predictive.run_posterior_predictive_test,
}
_TEST_SYNONYMS = {
    "ks": "kolmogorov-smirnov",
    "chi2": "saturated",
    "posterior": "posterior-predictive",
}


def goodness_of_fit(
    model: Model,
    *,
    test: str = "auto",
    calculator: str = "auto",
    prior: Any = None,
    toys: int | None = None,
    seed: int | None = None,
) -> GoodnessOfFit:
    """Test the best fit of ``model`` against its data, without an alternative hypothesis.

    Parameters
    ----------
    model : Model
        Fix its POI, with ``model.fix``, to test that hypothesis.
    test : str, default "auto"
        ``"saturated"`` for counts and normal data, ``"kolmogorov-smirnov"`` for the shape of a
        sample, ``"combined"`` for samples with other data, or ``"posterior-predictive"``.
        ``"auto"`` is the one of the first three that tests all the data; ``"all"`` adds the last.
    calculator : {"auto", "asymptotic", "toys"}, default "auto"
        ``"asymptotic"`` uses χ², and ``"toys"`` fits each toy again. ``"auto"`` uses χ² only for
        normal data and high counts, and sums exactly over a few counts.
    prior : optional
        The prior on the POI for the posterior predictive check; by default that of `bn.posterior`.
    toys : int, optional
        The number of toys. By default they are drawn until p is known to 2%, within a budget.
    seed : int, optional
        The seed of the toys. By default a fresh one is drawn and recorded.

    Returns
    -------
    GoodnessOfFit

    Raises
    ------
    ModelError
        If an argument is invalid.
    NotApplicable
        If the first test does not apply, as for a model with as many free parameters as data.
    ConvergenceError, ImproperPosterior
        If every requested test fails. Otherwise a failed test is a row with that status.
    """
    test = validation.validate_choice(test, ("auto", "all", *_TESTS, *_TEST_SYNONYMS), "test")
    test = _TEST_SYNONYMS.get(test, test)
    calculator = validation.validate_choice(
        calculator, ("auto", "asymptotic", "toys"), "calculator"
    )
    problem = GoodnessOfFitProblem(
        require_model(model),
        calculator,
        prior,
        validate_toy_count(toys),
        validation.resolve_seed(seed),
    )
    test_names = [_select_test(problem) if test in ("auto", "all") else test]
    if test == "all":
        test_names.append("posterior-predictive")
    rows = _run_tests(test_names, problem)

    notes = [note for row in rows for note in row.found.notes]
    if test == "kolmogorov-smirnov" and _select_test(problem) == "combined":
        notes.append('This tests the shape of one sample. The test "auto" takes in all the data.')
    has_toys = any(row.found.toys for row in rows)
    notes += describe_bounds(find_fit_bounds(model, include_nearby=has_toys))
    main_row = rows[0]
    p_value = main_row.found
    return GoodnessOfFit(
        p=p_value.p,
        z=p_value.z,
        error=p_value.error * p_value.p,
        bound=p_value.bound,
        statistic=main_row.statistic,
        dof=main_row.dof,
        test=main_row.test,
        calculator=main_row.calculator,
        rows=tuple(rows),
        spectrum=build_spectrum(model, problem.best_point),
        notes=tuple(dict.fromkeys([*notes, *model.notes])),
        seed=problem.seed if has_toys else None,
    )


def _select_test(problem: GoodnessOfFitProblem) -> str:
    """Select the frequentist test that uses all the data: counts, one sample, or several parts."""
    if is_binned(problem.model):
        return "saturated"
    return "kolmogorov-smirnov" if problem.is_single_sample else "combined"


def _run_tests(test_names: list[str], problem: GoodnessOfFitProblem) -> list[GoodnessOfFitRow]:
    """Run the tests, recording each failure as a row.

    The first error is raised if all tests fail, or if the first does not apply: the model then has
    nothing to be tested.
    """
    rows: list[GoodnessOfFitRow] = []
    errors: list[Exception] = []
    for name in test_names:
        try:
            rows.append(_TESTS[name](problem))
        except (NotApplicable, ImproperPosterior, ConvergenceError) as error:
            errors.append(error)
            rows.append(GoodnessOfFitRow(name, "toys", math.nan, 0, PValue.from_error(error)))
    if len(errors) == len(test_names) or rows[0].found.status == "not applicable":
        raise errors[0]
    return rows

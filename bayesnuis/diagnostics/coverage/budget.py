"""Add toys at the points whose verdict is undecided, within a budget of predicted time.

The prediction reads only the model's size and the kind of method, never a clock. A seed therefore
gives the same table on any executor and after a resume.

A *point* is one set of true parameter values. Its *verdict* is decided by the tests in `verdicts`,
and a *look* is a toy count at which they may be applied. `chunks` defines the *tally*, which counts
toys by outcome. The unit of cost is one toy under MINOS, the profile-likelihood interval.
"""

import math
from collections.abc import Mapping

import numpy as np

from bayesnuis.diagnostics.coverage import verdicts
from bayesnuis.diagnostics.coverage.chunks import (
    POSSIBLE_HIT_OUTCOMES,
    TALLY_COLUMN_COUNT,
    CoverageJob,
)
from bayesnuis.diagnostics.coverage.plan import ChunkRange, CoveragePlan
from bayesnuis.diagnostics.coverage.toy_evaluation import ToyEvaluator
from bayesnuis.execution.checkpoint import ChunkResult
from bayesnuis.methods.base import Outcome
from bayesnuis.methods.bayes import Bayes
from bayesnuis.methods.likelihood_ratio.minos import Minos

DEFAULT_BUDGET_SECONDS = 10.0  # for each method
# Each round extends a third of the candidate points. That detects under-coverage before the budget
# has been divided among all of them.
_CANDIDATES_PER_SELECTED_POINT = 3

# The cost model, measured on the models of benchmarks/surface.py. It is good to a factor of 3 or 4.
_SECONDS_PER_VALUE = 1e-6  # MINOS on one toy, for each observed value
_SECONDS_PER_JACOBIAN_ENTRY = 5e-8  # and for each pair of a value and a parameter
_SEARCH_FACTOR = 12  # for fits that search for a mass or a frequency
_METHOD_FACTOR = 8  # quadrature, and any method that draws no random numbers, relative to MINOS
_CHAIN_SECONDS = 0.01  # to start a NUTS chain
_CHAIN_FACTOR = 100  # a NUTS chain, relative to MINOS
_NESTED_TOYS_FACTOR = 1000  # a method that draws toys for each toy
_PYTHON_CALL_SECONDS = 4e-5  # a method that is called once for each toy
_BATCH_SECONDS = 1.4e-3  # the fixed cost of MINOS on a batch of toys


def predict_seconds(evaluator: ToyEvaluator, toy_count: int) -> float:
    """Predict the time on one core that ``evaluator`` takes for ``toy_count`` toys at one point."""
    model = evaluator.model
    minos_seconds = len(model.data) * (
        _SECONDS_PER_VALUE + _SECONDS_PER_JACOBIAN_ENTRY * len(model.parameters)
    )
    if model.likelihood.may_be_multimodal and model.penalized_profile.mode_grid:
        minos_seconds *= _SEARCH_FACTOR
    if evaluator.is_expensive:
        factor = _CHAIN_FACTOR if isinstance(evaluator.method, Bayes) else _NESTED_TOYS_FACTOR
        return toy_count * (_CHAIN_SECONDS + factor * minos_seconds)
    factor = 1 if isinstance(evaluator.method, Minos) else _METHOD_FACTOR
    if not evaluator.is_batched:
        return toy_count * (_PYTHON_CALL_SECONDS + factor * minos_seconds)
    return factor * (_BATCH_SECONDS + toy_count * minos_seconds)


class ToyAllocator:
    """Doubles one method's toys at its undecided points, those with the lowest coverage first.

    Parameters
    ----------
    plan : CoveragePlan
        A study with toys.
    method_index : int
        The index of the method in the study.
    budget_seconds : float
        The predicted time on one core that the added toys may take.

    Attributes
    ----------
    look_count : int
        The number of possible toy counts at a point: ``plan.toy_count`` × 1, 2, 4, ...
    """

    def __init__(self, plan: CoveragePlan, method_index: int, budget_seconds: float) -> None:
        self._plan = plan
        self._method_index = method_index
        self._evaluator = plan.runner.evaluators[method_index]
        self._remaining_seconds = budget_seconds
        self.look_count = self._count_looks()

        # The state of each point and level.
        shape = (len(plan.ensemble), len(self._evaluator.levels))
        self._tallies = np.zeros((*shape, TALLY_COLUMN_COUNT))
        self._toy_counts = [0] * len(plan.ensemble)
        self._statuses = np.full(shape, verdicts.UNDECIDED, dtype=object)
        self._priorities = np.zeros(shape)
        # The ranges that have been allocated, but are not yet in `_tallies`.
        self._pending_ranges = [
            chunk_range
            for chunk_range in plan.chunk_ranges
            if chunk_range.job == CoverageJob.TOYS and chunk_range.method_index == method_index
        ]

    def allocate_toys(self, chunk_results: Mapping[str, ChunkResult]) -> list[ChunkRange]:
        """Choose the toys of the next round, and charge their predicted time to the budget.

        Parameters
        ----------
        chunk_results : mapping of str to ChunkResult
            Results by chunk name. They must include all chunks of the previous rounds.

        Returns
        -------
        list of ChunkRange
            The toys to run. It is empty if the verdicts are decided or the budget is exhausted.
        """
        if self.look_count == 1:
            return []
        for chunk_range in self._pending_ranges:
            self._add_results(chunk_range, chunk_results)

        # Double the toys of the points with the highest priority, as far as the budget allows.
        candidate_indices = self._rank_candidate_points()
        selected_count = math.ceil(len(candidate_indices) / _CANDIDATES_PER_SELECTED_POINT)
        chunk_size = self._plan.compute_chunk_size(self._evaluator)
        self._pending_ranges = []
        for point_index in candidate_indices[:selected_count]:
            toy_count = self._toy_counts[point_index]
            seconds = predict_seconds(self._evaluator, toy_count)
            if seconds <= self._remaining_seconds:
                self._remaining_seconds -= seconds
                self._pending_ranges.append(
                    ChunkRange(
                        CoverageJob.TOYS,
                        self._method_index,
                        point_index,
                        start=toy_count,
                        stop=2 * toy_count,
                        chunk_size=chunk_size,
                    )
                )
        return self._pending_ranges

    def _count_looks(self) -> int:
        """Double the toy count until it is decisive, or one point would exceed the budget."""
        level = max(self._evaluator.levels)
        point_count = len(self._plan.ensemble)
        toy_count = self._plan.toy_count
        look_count = 1
        seconds = 0.0
        while toy_count < verdicts.estimate_decisive_toy_count(level, point_count, look_count):
            seconds += predict_seconds(self._evaluator, toy_count)
            if seconds > self._remaining_seconds:
                break
            look_count += 1
            toy_count *= 2
        return look_count

    def _add_results(
        self, chunk_range: ChunkRange, chunk_results: Mapping[str, ChunkResult]
    ) -> None:
        """Add the toys of ``chunk_range`` to the tally of its point, and update the verdicts."""
        point_index = chunk_range.point_index
        tally = sum(chunk_results[chunk.name].values for chunk in chunk_range.iterate_chunks())
        self._tallies[point_index] += np.reshape(tally, self._tallies.shape[1:])
        self._toy_counts[point_index] = chunk_range.stop
        for level_index in range(len(self._evaluator.levels)):
            self._update_status(point_index, level_index)

    def _update_status(self, point_index: int, level_index: int) -> None:
        """Set a point's verdict, and its priority: the shortfall in σ, or −∞ to add no toys."""
        tally = self._tallies[point_index, level_index]
        toy_count = self._toy_counts[point_index]
        level = self._evaluator.levels[level_index]
        # Failed and improper toys are misses in ``coverage``, and hits in ``coverage_max``.
        coverage = tally[Outcome.COVERS] / toy_count
        coverage_max = tally[POSSIBLE_HIT_OUTCOMES].sum() / toy_count
        status = verdicts.decide_from_toys(
            coverage, coverage_max, toy_count, level, len(self._toy_counts), self.look_count
        )
        threshold = verdicts.get_coverage_threshold(level)
        # If the threshold is significantly between the two coverages, more toys are of no use.
        depends_on_failed_toys = (
            verdicts.excludes_shortfall(coverage_max, toy_count, level, self.look_count)
            and verdicts.compute_lower_tail(coverage, toy_count, threshold) < verdicts.ERROR_RATE
        )
        priority = -math.inf
        if status == verdicts.UNDECIDED and not depends_on_failed_toys:
            priority = (level - coverage_max) * math.sqrt(toy_count / (level * (1 - level)))
        self._statuses[point_index, level_index] = status
        self._priorities[point_index, level_index] = priority

    def _rank_candidate_points(self) -> list[int]:
        """Return the undecided points whose toys can be doubled, by decreasing priority."""
        # One point that under-covers decides its level.
        is_undecided_level = ~(self._statuses == verdicts.UNDER_COVERS).any(axis=0)
        priorities = np.where(is_undecided_level, self._priorities, -math.inf).max(axis=1)
        max_toy_count = self._plan.toy_count * 2 ** (self.look_count - 1)
        return [
            index
            for index in np.argsort(-priorities, kind="stable").tolist()
            if priorities[index] > -math.inf
            and self._toy_counts[index] < max_toy_count
            and predict_seconds(self._evaluator, self._toy_counts[index]) <= self._remaining_seconds
        ]

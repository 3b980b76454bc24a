"""Decide whether a checkpoint belongs to a coverage study, by what the study computes.

A checkpoint stores a *record* of the study's options and of its *probes*: values that the models
and methods give at fixed inputs, each with a tolerance (see `probes`). Its layout is::

    settings  the true values, the held columns, the kind of ensemble, and the levels
    models    for "model" and any "generator": parameter "points", and the probe "values"
    toys      the mean of each data column over a fixed sample of toys
    methods   for each method: its "settings", and the probes "prior", "intervals", "outcomes"
"""

import dataclasses
import math
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from bayesnuis.diagnostics.coverage.checkpoints.probes import (
    Probe,
    Prober,
    probe_model,
    probe_prior,
)
from bayesnuis.diagnostics.coverage.checkpoints.replay import replay_chunks
from bayesnuis.diagnostics.coverage.plan import CoveragePlan
from bayesnuis.diagnostics.coverage.toy_evaluation import ToyEvaluator
from bayesnuis.execution.checkpoint import ChunkResult, encode_numbers
from bayesnuis.execution.serialization import run_chunk
from bayesnuis.models.model import Model
from bayesnuis.numerics.arrays import Floats
from bayesnuis.priors.prior import parse_prior

_FALSE_REFUSAL_RATE = 1e-4  # for each compared quantity of a method that is not reproducible
_MIN_T_TEST_SIZE = 16  # probes; with fewer the test would accept any method
_SETTING_RTOL = 1e-12  # admits rounding errors only

# Computes the requested number of probes or, for ``None``, as many as fit in a time limit.
type _ProbeFunction = Callable[[int | None], list[Probe]]


class CoverageIdentity:
    """The `StudyIdentity` of a coverage study.

    Parameters
    ----------
    plan : CoveragePlan
        The study.
    executor
        Where to recompute the chunks of a file in version 1 of the format.
    """

    def __init__(self, plan: CoveragePlan, executor: Any) -> None:
        ensemble = plan.ensemble
        self._plan = plan
        self._executor = executor
        self._evaluators = plan.runner.evaluators
        self._prober = Prober(ensemble)
        self._models: dict[str, Model] = {"model": ensemble.model}
        if ensemble.generator is not ensemble.model:
            self._models["generator"] = ensemble.generator
        self._settings = ensemble.get_checkpoint_settings() | {"level": self._evaluators[0].levels}

    def build_record(self) -> dict[str, Any]:
        """Return the study's settings and probe values as JSON data."""
        # Inside `run_chunk`, a method starts no worker pool and shows no progress.
        return run_chunk(lambda _: self._build_record(), None)  # type: ignore[no-any-return]

    def find_differences(self, record: dict[str, Any]) -> list[str]:
        """Return the parts of the study that differ from a stored ``record``."""
        return run_chunk(self._find_differences, record)  # type: ignore[no-any-return]

    def find_version_1_differences(
        self, settings: dict[str, Any], chunks: dict[str, ChunkResult]
    ) -> list[str]:
        """Compare the ``settings`` of a version 1 file, and recompute some of its ``chunks``.

        Its hashes of the model and the methods are ignored, because they depend on the versions
        of Python and bayesnuis.
        """
        differences = self._compare_settings(settings, len(settings["methods"]))
        return differences or replay_chunks(self._plan, chunks, self._executor)

    def _build_record(self) -> dict[str, Any]:
        """Probe the models, the methods and the toys."""
        points = {name: self._prober.choose_points(model) for name, model in self._models.items()}
        models = {
            name: {
                "points": [encode_numbers(point) for point in points[name]],
                "values": encode_numbers(probe_model(model, points[name]).values),
            }
            for name, model in self._models.items()
        }
        methods = [
            self._build_method_record(evaluator, points["model"]) for evaluator in self._evaluators
        ]
        toys = encode_numbers(self._prober.probe_toys().values)
        return {"settings": self._settings, "models": models, "toys": toys, "methods": methods}

    def _build_method_record(self, evaluator: ToyEvaluator, points: Floats) -> dict[str, Any]:
        """Return one method's settings, its prior near ``points``, and its results on toys."""
        record: dict[str, Any] = {
            "settings": _get_method_settings(evaluator),
            "prior": encode_numbers(probe_prior(evaluator, points).values),
        }
        for name, compute_probes in self._get_probe_functions(evaluator).items():
            record[name] = [encode_numbers(probe.values) for probe in compute_probes(None)]
        return record

    def _get_probe_functions(self, evaluator: ToyEvaluator) -> dict[str, _ProbeFunction]:
        """Return the functions that run a method on the probe toys, by their key in the record."""
        return {
            "intervals": partial(self._prober.probe_intervals, evaluator),
            "outcomes": partial(self._prober.probe_outcomes, evaluator),
        }

    def _compare_settings(self, settings: dict[str, Any], method_count: int) -> list[str]:
        """Return the names of the options that differ from the stored ``settings``."""
        differences = [
            name for name, value in self._settings.items() if not _is_close(value, settings[name])
        ]
        if method_count != len(self._evaluators):
            differences.append("methods")
        return differences

    def _find_differences(self, record: dict[str, Any]) -> list[str]:
        """Compare settings, models, toys and methods, in that order.

        The comparison stops at the first stage that differs, because the later ones depend on it.
        """
        stored_models, stored_methods = record["models"], record["methods"]
        if differences := self._compare_settings(record["settings"], len(stored_methods)):
            return differences
        if stored_models.keys() != self._models.keys():
            return ["generator"]
        points = {
            name: np.array(stored["points"], dtype=float) for name, stored in stored_models.items()
        }
        # Evaluate each model at the stored points, so that the values are comparable.
        for name, model in self._models.items():
            if points[name].shape[1] != len(model.parameters):
                return [name]
            if not probe_model(model, points[name]).matches(stored_models[name]["values"]):
                return [name]
        if not self._prober.probe_toys().matches(record["toys"]):
            source_name = "generator" if "generator" in self._models else "model"
            return [f"{source_name}: it draws other toys"]
        changed_names = [
            evaluator.method.name
            for evaluator, stored in zip(self._evaluators, stored_methods, strict=True)
            if not self._is_same_method(evaluator, stored, points["model"])
        ]
        return [f"methods: {', '.join(changed_names)}"] if changed_names else []

    def _is_same_method(
        self, evaluator: ToyEvaluator, stored: dict[str, Any], points: Floats
    ) -> bool:
        """Return whether a method matches the ``stored`` output of `_build_method_record`."""
        # A setting that only one side has was added or removed by another version of bayesnuis.
        settings = _get_method_settings(evaluator)
        common_names = settings.keys() & stored["settings"].keys()
        return (
            all(_is_close(settings[name], stored["settings"][name]) for name in common_names)
            and probe_prior(evaluator, points).matches(stored["prior"])
            and all(
                _match_method_probes(compute_probes, stored[name])
                for name, compute_probes in self._get_probe_functions(evaluator).items()
            )
        )


def _is_close(value: Any, stored: Any) -> bool:
    """Compare JSON data, allowing for rounding in floats."""
    if isinstance(value, list) and isinstance(stored, list):
        return len(value) == len(stored) and all(map(_is_close, value, stored, strict=True))
    if isinstance(value, float) and isinstance(stored, float):
        return math.isclose(value, stored, rel_tol=_SETTING_RTOL)
    return bool(value == stored)


def _get_method_settings(evaluator: ToyEvaluator) -> dict[str, Any]:
    """Return what selects a method's chunks and random stream, and a built-in's scalar fields."""
    method = evaluator.method
    settings: dict[str, Any] = {
        "class": type(method).__name__ if evaluator.is_builtin else None,
        "batched": evaluator.is_batched,
        "stream": f"{method.name} {method.kind}" if evaluator.is_random else None,
    }
    if evaluator.is_builtin and dataclasses.is_dataclass(method):
        for field in dataclasses.fields(method):
            if not field.compare:
                continue
            value = getattr(method, field.name)
            if field.name == "prior" and isinstance(value, str):
                value = parse_prior(value, evaluator.model.poi)
            if isinstance(value, np.generic):
                value = value.item()
            # Any other object, such as a density, is identified by the probes.
            is_scalar = isinstance(value, str | int | float | None)
            settings[field.name] = value if is_scalar else "object"
    return settings


def _match_method_probes(compute_probes: _ProbeFunction, stored: list[list[Any]]) -> bool:
    """Compare a method's probes with the ``stored`` ones: exactly if it is reproducible.

    A method with an internal random generator or other state differs from itself on a second
    evaluation. Such a method matches unless a paired t-test finds a systematic change.
    """
    probe = Probe.concatenate(compute_probes(len(stored)))
    stored_values = np.array(stored, dtype=float)
    if probe.matches(stored_values):
        return True
    if stored_values.size != probe.values.size or len(probe.values) < _MIN_T_TEST_SIZE:
        return False
    # If a second evaluation equals the first, the method is reproducible, and so has changed.
    repeated_probe = Probe.concatenate(compute_probes(len(stored)))
    if probe.matches(repeated_probe.values):
        return False
    return not _has_systematic_change(probe, stored_values.reshape(probe.values.shape))


def _has_systematic_change(probe: Probe, stored_values: Floats) -> bool:
    """Return whether a paired t-test finds that any column of ``probe`` has changed.

    A pair with a value that is not finite contributes only the sign of its difference, with NaN
    ordered as −∞.
    """
    from scipy import stats

    pairs = np.array([probe.values, stored_values])
    current, stored = np.nan_to_num(pairs, nan=-np.inf, posinf=np.inf, neginf=-np.inf)
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # a column of constant differences
        signs = 1.0 * (current > stored) - (current < stored)
        differences = np.where(np.isfinite(pairs).all(axis=0), probe.values - stored_values, signs)
        differences[np.abs(differences) <= probe.tolerances] = 0.0
        return bool((stats.ttest_1samp(differences, 0.0).pvalue < _FALSE_REFUSAL_RATE).any())

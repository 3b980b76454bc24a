"""Bayesian limits with nuisance parameters, and their frequentist diagnostics.

Each public name is imported on first use, so ``import bayesnuis`` loads no numerical library.
"""

from bayesnuis import lazy

__version__ = "0.1.0"

# Maps each public name to the module that defines it, relative to this package.
_EXPORT_MODULES = {
    "BayesnuisError": "errors",
    "ConvergenceError": "errors",
    "ExecutorError": "errors",
    "ImproperPosterior": "errors",
    "ModelError": "errors",
    "NotApplicable": "errors",
    "Interval": "results",
    "Model": "models.model",
    "Posterior": "bayes.posterior",
    "posterior": "bayes.posterior",
    "interval": "methods.base",
    "load": "formats.loading",
    "compare": "diagnostics.comparison",
    "coverage": "diagnostics.coverage.study",
    "expected": "diagnostics.expected",
    "region": "diagnostics.regions.region",
    "sensitivity": "diagnostics.sensitivity.study",
    "systematics": "diagnostics.systematics.study",
    "bayes_factor": "hypotheses.model_comparison.bayes_factor",
    "goodness_of_fit": "hypotheses.goodness_of_fit.goodness_of_fit",
    "hypothesis_test": "hypotheses.model_comparison.two_hypotheses",
    "significance": "hypotheses.significance.significance",
    "plot": "reporting.plots",
    "report": "reporting.document.report",
    "calibrate": "diagnostics.coverage.calibration",
    "expected_scan": "diagnostics.expected",
    "ladder": "diagnostics.coverage.ladder",
    "simulation_calibration": "diagnostics.coverage.rank_calibration",
    "scan_nuisance": "diagnostics.scans.nuisance_scan",
    "sigma_half_range": "models.shifts",
    "sigma_uniform": "models.shifts",
    "scan_patches": "diagnostics.scans.patch_scan",
    "profile_likelihood": "diagnostics.scans.profile_scan",
    "save": "reporting.saving",
    "load_result": "reporting.storage",
    "reporting": "reporting",
    "methods": "methods",
    "models": "models",
    "priors": "priors",
}

__all__ = list(_EXPORT_MODULES)
__getattr__ = lazy.create_lazy_getattr(__name__, _EXPORT_MODULES)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]

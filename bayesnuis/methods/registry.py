"""The table of built-in interval methods.

To add a method, write its module and add one entry to `METHOD_REGISTRY`. That exports the class
from `bayesnuis.methods` and gives it a name on the command line. Entries name their classes by
strings, so importing this module imports no method.
"""

import importlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from bayesnuis import validation
from bayesnuis.errors import ModelError

if TYPE_CHECKING:
    from bayesnuis.methods.base import Method

TWO_SIDED_KINDS = ("central", "hpd")


class MethodEntry(NamedTuple):
    """How to construct the method that has one command-line name.

    Attributes
    ----------
    module : str
        The module that defines the class, relative to `bayesnuis.methods`.
    class_name : str
        The name of the `Method` subclass.
    options : mapping
        Keyword arguments for the constructor.
    fixed_kind : str or None
        The kind of interval, if the method gives only one. If ``None``, the constructor receives
        the requested ``kind``.
    """

    module: str
    class_name: str
    options: Mapping[str, Any] = {}
    fixed_kind: str | None = None


_NEYMAN = MethodEntry("neyman.classical", "Neyman")
_FELDMAN_COUSINS = MethodEntry("neyman.feldman_cousins", "FeldmanCousins", {}, "unified")
_CLS = MethodEntry("upper_limits.cls", "CLs", {}, "upper")
_MODIFIED_PROFILE = MethodEntry("likelihood_ratio.modified_profile", "ModifiedProfile")

METHOD_REGISTRY = {
    "bayes": MethodEntry("bayes", "Bayes"),
    "minos": MethodEntry("likelihood_ratio.minos", "Minos"),
    "neyman": _NEYMAN,
    "crow-gardner": MethodEntry("neyman.classical", "Neyman", {"kind": "shortest"}, "shortest"),
    "feldman-cousins": _FELDMAN_COUSINS,
    "feldman-cousins-raw": _FELDMAN_COUSINS._replace(options={"monotonic": False, "widen": False}),
    "feldman-cousins-marginal": _FELDMAN_COUSINS._replace(options={"nuisance": "marginal"}),
    "projected-neyman": MethodEntry("neyman.projected_neyman", "ProjectedNeyman", {}, "unified"),
    "cls": _CLS,
    "cls-exact": _CLS._replace(options={"calculator": "exact"}),
    "cls-marginal": _CLS._replace(options={"calculator": "marginal"}),
    "cls-toys": _CLS._replace(options={"calculator": "toys"}),
    "cls-asymptotic": _CLS._replace(options={"calculator": "asymptotic"}),
    "cousins-highland": MethodEntry(
        "upper_limits.cousins_highland", "CousinsHighland", {}, "upper"
    ),
    "power-constrained": MethodEntry(
        "upper_limits.power_constrained", "PowerConstrained", {}, "upper"
    ),
    "rolke": MethodEntry("likelihood_ratio.rolke", "Rolke"),
    "roe-woodroofe": MethodEntry("neyman.roe_woodroofe", "RoeWoodroofe", {}, "unified"),
    "mandelkern-schultz": MethodEntry(
        "neyman.mandelkern_schultz", "MandelkernSchultz", {}, "two-sided"
    ),
    "student-t": MethodEntry("neyman.student_t", "StudentT"),
    "r-star": MethodEntry("likelihood_ratio.r_star", "RStar"),
    "modified-profile": _MODIFIED_PROFILE,
    "cox-reid": _MODIFIED_PROFILE._replace(options={"adjustment": "cox-reid"}),
    "plug-in": MethodEntry("approximate.plug_in", "PlugIn"),
    "rms": MethodEntry("approximate.estimate_rms", "EstimateRms"),
}
METHOD_NAMES = tuple(METHOD_REGISTRY)

_ALIASES = {
    "fc": "feldman-cousins",
    "pcl": "power-constrained",
    "r*": "r-star",
    "barndorff-nielsen": "modified-profile",
    "likelihood": "minos",
    "estimate-rms": "rms",
}


def _normalize_name(name: str) -> str:
    """Return ``name`` in lower case, without spaces, hyphens, en dashes or underscores."""
    return "".join(character for character in name.lower() if character not in " -–_")


def build_method(name: str, *, kind: str | None = None, prior: Any = None) -> Method:
    """Construct the method that has a command-line name.

    Parameters
    ----------
    name : str
        A key of `METHOD_REGISTRY` or an alias such as ``"fc"``. Case and hyphens are ignored.
    kind : str, optional
        The kind of interval; ``"central"`` by default. A method with a ``fixed_kind`` keeps that
        kind, and its result states it.
    prior : optional
        The prior on the POI. Only ``"bayes"`` uses it.

    Returns
    -------
    Method

    Raises
    ------
    ModelError
        If ``name`` is unknown, or ``kind`` is ``"lower"`` for a method of upper limits.
    """
    canonical_names = {_normalize_name(key): key for key in METHOD_REGISTRY}
    canonical_names |= {_normalize_name(alias): key for alias, key in _ALIASES.items()}
    name = canonical_names.get(_normalize_name(str(name)), name)
    name = validation.validate_choice(name, METHOD_REGISTRY, "method")
    entry = METHOD_REGISTRY[name]
    kind = validation.validate_kind(kind or "central")

    options = dict(entry.options)
    if entry.fixed_kind is None:
        options["kind"] = kind
    elif entry.fixed_kind == "upper" and kind == "lower":
        raise ModelError(f"{name} gives upper limits only; for a lower limit use minos or bayes")
    if name == "bayes":
        options["prior"] = prior
    module = importlib.import_module(f"bayesnuis.methods.{entry.module}")
    return getattr(module, entry.class_name)(**options)

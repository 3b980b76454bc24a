"""The options that choose methods, and the executor of their work.

A *method* is an object of `bayesnuis.methods` that computes an interval, such as a Bayesian or a
CLs limit. An *executor* runs its tasks, on local cores or on a Dask cluster.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Annotated, Any

from bayesnuis.cli import parsers
from bayesnuis.cli.options import Text, Texts, declare_option
from bayesnuis.errors import ModelError

_METHOD_HELP = "bayes, minos, neyman, feldman-cousins, cls and others; an unknown name lists all"
Method = Annotated[Text, declare_option(f"{_METHOD_HELP}. Default: bayes.", "NAME")]
Methods = Annotated[Texts, declare_option(f"Methods, between commas: {_METHOD_HELP}.", "NAMES")]
Scheduler = Annotated[Text, declare_option("Run on the Dask cluster at this address.", "ADDRESS")]
Workers = Annotated[int | None, declare_option("Use at most this many local cores.", "INT")]


def build_method(name: str | None, kind: str | None, prior: str | None) -> Any:
    """Build the method from the values of ``--method``, ``--kind`` and ``--prior``.

    Parameters
    ----------
    name : str or None
        The method's name in `methods.registry`. ``None`` is ``"bayes"``.
    kind : str or None
        The kind of interval, such as ``"upper"``. ``None`` is ``"central"``.
    prior : str or None
        The prior on the parameter of interest, as a name or as in ``uniform:0:10``. It is an
        error if the method takes none.

    Returns
    -------
    object
        The method, for `bn.interval`.
    """
    from bayesnuis.methods import registry

    method = registry.build_method(
        "bayes" if name is None else name, kind=kind, prior=parsers.parse_prior(prior)
    )
    if prior is not None and not hasattr(method, "prior"):
        raise ModelError(f"--prior is for --method bayes, and {name} takes none")
    return method


def build_methods(names: list[str], kind: str | None, priors: Texts) -> list[Any]:
    """Build the named methods, with one Bayesian method for each of the ``priors``.

    Parameters
    ----------
    names : list of str
        The names of the methods. They must include ``"bayes"`` if there are ``priors``.
    kind : str or None
        The kind of interval of every method, as in `build_method`.
    priors : list of str or None
        The value of each ``--prior``, which may list several priors between commas.

    Returns
    -------
    list
        The methods, in the order of ``names``.
    """
    if priors and "bayes" not in map(str.lower, names):
        raise ModelError("--prior needs bayes among the methods")
    methods = []
    for name in names:
        if priors and name.lower() == "bayes":
            methods += [build_method(name, kind, prior) for prior in parsers.parse_names(priors)]
        else:
            methods.append(build_method(name, kind, None))
    return methods


def open_executor(scheduler: str | None, workers: int | None) -> AbstractContextManager[Any]:
    """Return a context manager for the ``executor=`` that ``--scheduler`` or ``--workers`` name."""
    if scheduler is None:
        return nullcontext(workers)
    if workers is not None:
        raise ModelError("--workers is for local cores, and does not go with --scheduler")
    from bayesnuis.execution.remote import connect_dask_client

    return connect_dask_client(scheduler)

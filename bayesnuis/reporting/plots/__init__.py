"""A plot for every result.

`draw` dispatches on the type of the result. Every module in this package is imported on first use,
so a new module adds a plot with ``@draw.register``.
"""

import importlib
import pkgutil
from functools import cache, singledispatch
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bayesnuis.errors import ModelError
from bayesnuis.reporting.plots import style


@singledispatch
def draw(result: Any, ax: Axes, **options: Any) -> None:
    """Draw ``result`` on ``ax``, with the function that is registered for its type."""
    raise _create_type_error(result)


def _create_type_error(result: Any) -> ModelError:
    return ModelError(f"there is no plot of a {type(result).__name__}; give a result or a model")


@cache
def _import_plot_modules() -> None:
    """Import every module of this package once, which registers its functions with `draw`."""
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")


def has_plot(result: Any) -> bool:
    """Return whether a function is registered for the type of ``result``."""
    _import_plot_modules()
    return draw.dispatch(type(result)) is not draw.dispatch(object)


def plot(result: Any, ax: Axes | None = None, **options: Any) -> Axes:
    """Draw a result, a posterior, or the profile likelihood of a model.

    Parameters
    ----------
    result : Result, Posterior or Model
        What to draw.
    ax : matplotlib.axes.Axes, optional
        By default, the axes of a new pyplot figure.
    **options
        Options for this type of result, such as ``view="map"`` for a coverage study, or
        ``level=0.9`` for a posterior.

    Returns
    -------
    matplotlib.axes.Axes
    """
    if not has_plot(result):
        raise _create_type_error(result)
    if ax is not None and not isinstance(ax, Axes):
        raise ModelError(f"ax must be Matplotlib axes, got {type(ax).__name__}")
    if ax is None:
        # Outside the style's context, whose exit would undo a notebook's choice of backend.
        from matplotlib import pyplot

        new_figure = pyplot.figure()
    with matplotlib.rc_context(style.SETTINGS):
        ax = ax or style.create_axes(new_figure)
        draw(result, ax, **options)
        style.typeset_axis_offsets(ax)
    return ax


def create_figure(result: Any, **options: Any) -> Figure:
    """Call `plot` on a new figure that pyplot does not manage, so that no window opens."""
    new_figure = Figure()
    with matplotlib.rc_context(style.SETTINGS):
        plot(result, style.create_axes(new_figure), **options)
    return new_figure

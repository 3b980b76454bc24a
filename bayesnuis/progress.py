"""Progress reporting that is independent of any user interface.

A long calculation reports through `track_task`. A caller that shows progress, such as the
command-line interface, installs a display with `use_display`. By default nothing is shown.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar

# Called with the amount of work completed since the previous call.
AdvanceCallback = Callable[[float], None]
# Called with the arguments of `track_task`. The context is open while the task runs.
ProgressDisplay = Callable[[str, float | None], AbstractContextManager[AdvanceCallback]]

_current_display: ContextVar[ProgressDisplay | None] = ContextVar("display", default=None)


def track_task(
    description: str, total: float | None = None
) -> AbstractContextManager[AdvanceCallback]:
    """Report the progress of a task to the current display, if there is one.

    Parameters
    ----------
    description : str
        The label of the task.
    total : float, optional
        The total amount of work, if it is known.

    Returns
    -------
    context manager
        It yields a callback, to be called with each amount of work completed.
    """
    display = _current_display.get()
    if display is None:
        return nullcontext(lambda amount: None)
    return display(description, total)


@contextmanager
def use_display(display: ProgressDisplay | None) -> Iterator[None]:
    """Send the tasks that start inside this context to ``display``. ``None`` hides them."""
    token = _current_display.set(display)
    try:
        yield
    finally:
        _current_display.reset(token)

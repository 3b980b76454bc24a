"""Displays progress: bars on a terminal, and occasional lines in the log of a batch job.

`create_display` implements `bayesnuis.progress.ProgressDisplay`. Tasks may be nested: the outermost
one starts a thread, which shows all running tasks until that task ends.
"""

import datetime
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TextIO

from bayesnuis.progress import AdvanceCallback, ProgressDisplay

# A shorter task gets no bar, which would only flicker.
_BAR_DELAY_SECONDS = 0.7
_REDRAW_SECONDS = 0.12
# The interval between lines grows geometrically, so that the log of a long job stays short.
_LOG_INTERVAL_SECONDS = 20.0
_LOG_INTERVAL_GROWTH = 1.2
# `datetime.timedelta` overflows on the estimate from a tiny completed fraction.
_MAX_DURATION_SECONDS = 1e12


@dataclass(eq=False)
class _Task:
    """A running task. ``completed`` has the unit of ``total``, which is None if it is unknown."""

    description: str
    total: float | None
    completed: float = 0.0
    start_time: float = field(default_factory=time.monotonic)

    def advance(self, amount: float) -> None:
        self.completed += amount

    @property
    def elapsed(self) -> float:
        """The seconds since the task started."""
        return time.monotonic() - self.start_time

    @property
    def status(self) -> str:
        """The elapsed time, with the completed fraction and the remaining time if known."""
        if not (self.total and self.completed):
            return _format_duration(self.elapsed)
        fraction = min(self.completed / self.total, 1.0)
        remaining = _format_duration(self.elapsed * (1 / fraction - 1))
        return f"{fraction:.0%} in {_format_duration(self.elapsed)}, {remaining} left"


def _format_duration(seconds: float) -> str:
    return str(datetime.timedelta(seconds=round(min(seconds, _MAX_DURATION_SECONDS))))


def create_display(stream: TextIO) -> ProgressDisplay:
    """Return a display that writes the running tasks to ``stream`` from a background thread."""
    tasks: list[_Task] = []
    show_tasks = _draw_bars if stream.isatty() else _write_lines

    @contextmanager
    def display_task(description: str, total: float | None) -> Iterator[AdvanceCallback]:
        task = _Task(description, total)
        finished = threading.Event()
        display_thread = threading.Thread(
            target=show_tasks, args=(stream, tasks, finished), daemon=True
        )
        tasks.append(task)
        is_outermost = len(tasks) == 1
        if is_outermost:
            display_thread.start()
        try:
            yield task.advance
        finally:
            tasks.remove(task)
            if is_outermost:
                finished.set()
                display_thread.join()

    return display_task


def _select_distinct_tasks(tasks: list[_Task]) -> list[_Task]:
    """Return the innermost task of each name, since a report's section may share its name."""
    # `list(tasks)` is a snapshot, because another thread modifies the list.
    return list({task.description: task for task in list(tasks)}.values())


def _write_lines(stream: TextIO, tasks: list[_Task], finished: threading.Event) -> None:
    """Print the status of ``tasks`` at growing intervals, until ``finished`` is set."""
    interval_seconds = _LOG_INTERVAL_SECONDS
    while not finished.wait(interval_seconds):
        parts = [f"{task.description}: {task.status}" for task in _select_distinct_tasks(tasks)]
        print("bayesnuis:", "; ".join(parts), file=stream, flush=True)
        interval_seconds *= _LOG_INTERVAL_GROWTH


def _draw_bars(stream: TextIO, tasks: list[_Task], finished: threading.Event) -> None:
    """Redraw a bar for each of ``tasks`` until ``finished`` is set, and then erase the bars."""
    if finished.wait(_BAR_DELAY_SECONDS):
        return
    from rich.console import Console
    from rich.live import Live
    from rich.progress_bar import ProgressBar
    from rich.table import Table
    from rich.text import Text

    options = {"auto_refresh": False, "redirect_stdout": False, "redirect_stderr": False}
    with Live(console=Console(file=stream), transient=True, **options) as live:  # type: ignore[arg-type]
        while not finished.wait(_REDRAW_SECONDS):
            grid = Table.grid(padding=(0, 2))
            for task in _select_distinct_tasks(tasks):
                if task.elapsed > _BAR_DELAY_SECONDS:
                    bar = ProgressBar(task.total, task.completed, width=24)
                    grid.add_row(Text(task.description), bar, task.status)
            live.update(grid, refresh=True)

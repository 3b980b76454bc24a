"""The command line: results on standard output, all else on standard error."""

import gc
import io
import logging
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import typer

from bayesnuis import lazy, progress
from bayesnuis.cli.application import app
from bayesnuis.cli.progress_bars import create_display
from bayesnuis.errors import BayesnuisError, ImproperPosterior, ModelError

EXIT_NO_RESULT = 1
EXIT_INVALID_INPUT = 2
EXIT_INTERNAL_ERROR = 3
EXIT_INTERRUPTED = 130  # 128 + SIGINT, as shells report it
DEBUG_VARIABLE = "BAYESNUIS_DEBUG"
_PROPER_PRIOR_HINT = (
    "On the command line: --prior reference, uniform:LOW:HIGH or power:EXPONENT:LOW:HIGH."
)


def run_program() -> int:
    """Call `main` as the entry point of a process, with less time spent on garbage collection."""
    lazy.reduce_gc_frequency()
    status = main()
    gc.freeze()  # the collection at interpreter exit then skips all existing objects
    return status


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command.

    Parameters
    ----------
    arguments : sequence of str, optional
        The subcommand and its options. By default, those of the process.

    Returns
    -------
    int
        The exit status: 0, or one of the ``EXIT_`` constants.
    """
    arguments = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for terminals with no Greek
    try:
        with _silence_libraries(), progress.use_display(create_display(sys.stderr)):
            return int(app(arguments, prog_name="bayesnuis", standalone_mode=False) or 0)
    except typer.TyperException as error:
        return _report_error(EXIT_INVALID_INPUT, "error", error.format_message())
    except ModelError as error:
        return _report_error(EXIT_INVALID_INPUT, "error", str(error))
    except BayesnuisError as error:
        print(f"bayesnuis: no result: {error}", file=sys.stderr)
        if isinstance(error, ImproperPosterior):
            print(_PROPER_PRIOR_HINT, file=sys.stderr)
        return EXIT_NO_RESULT
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED
    except Exception as error:
        if os.environ.get(DEBUG_VARIABLE):
            raise
        advice = f"set {DEBUG_VARIABLE}=1 for a traceback"
        return _report_error(
            EXIT_INTERNAL_ERROR, "unexpected error", f"{type(error).__name__}: {error} ({advice})"
        )


def _report_error(status: int, category: str, message: str) -> int:
    """Print ``message`` as one line on standard error, and return ``status``."""
    print(f"bayesnuis: {category}: {' '.join(message.split())}", file=sys.stderr)
    return status


@contextmanager
def _silence_libraries() -> Iterator[None]:
    """Drop the warnings and logs of libraries. What affects a result is in its notes."""
    # PyMC and PyTensor add handlers of their own only if the root logger has none.
    handler = logging.StreamHandler(sys.stderr)
    with warnings.catch_warnings():
        if not os.environ.get(DEBUG_VARIABLE):
            warnings.simplefilter("ignore")
            handler.addFilter(logging.Filter("bayesnuis"))
        logging.root.addHandler(handler)
        try:
            yield
        finally:
            logging.root.removeHandler(handler)

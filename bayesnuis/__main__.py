"""Entry point of ``python -m bayesnuis``, which runs the command-line interface."""

from bayesnuis.cli import run_program

if __name__ == "__main__":
    raise SystemExit(run_program())

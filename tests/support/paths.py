"""The directories from which tests read files."""

from pathlib import Path

PROJECT_DIRECTORY = Path(__file__).resolve().parents[2]
EXAMPLES_DIRECTORY = PROJECT_DIRECTORY / "examples"
DATA_DIRECTORY = PROJECT_DIRECTORY / "tests" / "data"
# Public likelihoods are third-party data, so they are stored outside the repository.
SHARED_DIRECTORY = PROJECT_DIRECTORY.parent / "shared"

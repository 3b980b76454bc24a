"""The head of a datacard: its bins, observations, processes and rates.

For example, with one column for each process in each bin::

    imax 1
    bin          sr
    observation  5
    bin          sr      sr
    process      signal  background
    process      0       1
    rate         1.5     3.2

The second process line gives each process an index, which is 0 or less for a signal. The lines
below the rates are *directives*; see `directives`.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from bayesnuis import validation
from bayesnuis.errors import ModelError
from bayesnuis.formats.datacard.tokens import (
    DIRECTIVES,
    CardLine,
    is_column_entry,
    is_integer,
    is_number,
    parse_number,
    validate_decoded_names,
)
from bayesnuis.formats.text import locate_errors

# The keywords that declare the numbers of bins, of processes minus 1, and of nuisance parameters.
_SIZE_KEYWORDS = ("imax", "jmax", "kmax")
_HEAD_KEYWORDS = (*_SIZE_KEYWORDS, "shapes", "bin", "observation", "process", "rate")

# The lines of the head by keyword. The key "bin" is the line above the processes, "observed bin"
# the one above the observations, and "second process" the later of the two process lines.
type _HeadLines = dict[str, CardLine]


class RateColumn(NamedTuple):
    """One process in one bin, with its nominal rate. A signal has an index of 0 or less."""

    bin: str
    process: str
    is_signal: bool
    rate: float


@dataclass(frozen=True)
class RateTable:
    """The content of the head of a datacard.

    Attributes
    ----------
    observed_counts : dict of str to float
        The count of each bin.
    columns : list of RateColumn
        The columns of the rate line.
    size_lines : dict of str to CardLine
        The lines imax, jmax and kmax that the card has, by keyword.
    """

    observed_counts: dict[str, float]
    columns: list[RateColumn]
    size_lines: dict[str, CardLine]

    def validate_size(self, keyword: str, actual_count: int, label: str) -> None:
        """Raise `ModelError` if the card declares a size other than ``actual_count``.

        Parameters
        ----------
        keyword : {"imax", "jmax", "kmax"}
            The line to check. One that is absent, or has the value ``*``, matches any size.
        actual_count : int
            The size that the rest of the card implies.
        label : str
            What is counted, such as ``"bins"``, for the message.
        """
        line = self.size_lines.get(keyword)
        if line is None:
            return
        declared_count = line.words[1]
        if declared_count != "*" and int(declared_count) != actual_count:
            raise ModelError(
                f"{line}: {keyword} is {declared_count}, but the number of {label} is "
                f"{actual_count}; correct one of them, or write {keyword} *"
            )


def parse_rate_table(lines: Iterator[CardLine]) -> RateTable:
    """Consume ``lines`` up to and including the rate line, and return their content.

    As in Combine, any other text among them is a title, and is ignored.

    Raises
    ------
    ModelError
        If a line is missing, repeated or inconsistent with the others.
    """
    head_lines: _HeadLines = {}
    bin_lines: list[CardLine] = []
    for line in lines:
        keyword, arguments = line.words[0].lower(), line.words[1:]
        with locate_errors(line):
            if _is_title(keyword, arguments, is_first=not head_lines):
                if _is_directive(line.words):
                    raise ModelError(f"a {arguments[0]} line must come after the rate line")
            elif keyword == "shapes":
                _validate_fake_shapes(arguments)
            else:
                _record_head_line(head_lines, keyword, line)
        if keyword == "bin":
            bin_lines.append(line)
        if "rate" in head_lines:
            table = _build_table(head_lines)
            _validate_unused_bin_lines(table, bin_lines, head_lines)
            return table
    if not head_lines:
        raise ModelError("is not a HistFactory workspace, a Combine datacard or a TOML model")
    raise ModelError("the datacard has no rate line")


def _is_title(keyword: str, arguments: list[str], is_first: bool) -> bool:
    """Return whether a line is free text. ``is_first`` says that no head line precedes it."""
    if keyword not in _HEAD_KEYWORDS:
        return True
    # A first line such as "Observation of ..." is prose.
    has_number = bool(arguments) and is_number(arguments[0])
    return is_first and keyword in ("observation", "process", "rate") and not has_number


def _is_directive(words: list[str]) -> bool:
    """Return whether ``words`` have the form of a line that belongs below the rates."""
    directive = DIRECTIVES.get(words[1].lower()) if len(words) > 1 else None
    arguments = words[2:]
    match directive:
        case None:
            return False
        case "group":
            return arguments[:1] in (["="], ["+="])
        case "edit":
            return words[0] == "nuisance"
        case "flatParam" | "rateParam" | "extArg" | "autoMCStats":
            return True  # these words do not occur in prose
        case "param" | "shape" | "discrete":
            return len(arguments) > 1 and all(map(is_column_entry, arguments[:2]))
    return bool(arguments) and is_column_entry(arguments[0])


def _validate_fake_shapes(arguments: list[str]) -> None:
    """Raise unless the arguments of a shapes line are ``process bin FAKE``."""
    if len(arguments) < 3 or arguments[2].upper() != "FAKE":
        source = f" from {arguments[2]!r:.80}" if len(arguments) > 2 else ""
        raise ModelError(
            f"shapes{source} need ROOT; only counting datacards (shapes ... FAKE) are read. "
            "Write each bin as a counting bin, or convert the model to HistFactory JSON"
        )


def _record_head_line(head_lines: _HeadLines, keyword: str, line: CardLine) -> None:
    """Add ``line`` to ``head_lines``. Only a bin line may replace an earlier one."""
    arguments = line.words[1:]
    if keyword in _SIZE_KEYWORDS:
        has_size = bool(arguments) and (arguments[0] == "*" or is_integer(arguments[0]))
        if not has_size:
            raise ModelError(f"{keyword} must be an integer or *, got {' '.join(arguments)!r:.40}")
    # A bin line is known to label the observations only once the observation line follows it.
    if keyword == "observation" and "bin" in head_lines and "process" not in head_lines:
        head_lines["observed bin"] = head_lines.pop("bin")
    key = "second process" if keyword == "process" and "process" in head_lines else keyword
    if key in head_lines and key != "bin":
        raise ModelError(f"{line.words[0]} is already given on {head_lines[key]}")
    head_lines[key] = line


def _build_table(head_lines: _HeadLines) -> RateTable:
    """Return the table of a head that ends with its rate line."""
    for key in ("bin", "process", "second process", "observation"):
        if key not in head_lines:
            raise ModelError(f"{head_lines['rate']}: there is no {key} line before the rates")
    columns = _parse_columns(head_lines)
    size_lines = {key: head_lines[key] for key in _SIZE_KEYWORDS if key in head_lines}
    table = RateTable(_parse_observed_counts(head_lines), columns, size_lines)
    process_count = len({column.process for column in columns})
    table.validate_size("imax", len(table.observed_counts), "bins")
    table.validate_size("jmax", process_count - 1, "processes minus one")
    return table


def _parse_columns(head_lines: _HeadLines) -> list[RateColumn]:
    """Return the columns of the bin line, the two process lines and the rate line."""
    bin_line, rate_line = head_lines["bin"], head_lines["rate"]
    name_line, index_line = head_lines["process"], head_lines["second process"]
    # Every line must have one entry for each column.
    for line in (name_line, index_line, rate_line):
        if len(line.words) != len(bin_line.words) or len(line.words) == 1:
            raise ModelError(
                f"{line}: {line.words[0]} has {len(line.words) - 1} entries, "
                f"but bin on {bin_line} has {len(bin_line.words) - 1}"
            )
    for line in (bin_line, name_line, index_line, head_lines.get("observed bin", bin_line)):
        with locate_errors(line):
            validate_decoded_names(line.words)
    # The two process lines may be in either order.
    if is_integer(name_line.words[1]) and not is_integer(index_line.words[1]):
        name_line, index_line = index_line, name_line
    for word in index_line.words[1:]:
        if not is_integer(word):
            raise ModelError(f"{index_line}: a process index is an integer, got {word!r:.40}")
    with locate_errors(rate_line):
        rates = [parse_number(word, "a rate") for word in rate_line.words[1:]]
    signal_flags = [int(word) <= 0 for word in index_line.words[1:]]
    bins, processes = bin_line.words[1:], name_line.words[1:]
    columns = list(map(RateColumn, bins, processes, signal_flags, rates, strict=True))
    _validate_processes(columns, name_line, index_line)
    return columns


def _validate_processes(
    columns: list[RateColumn], name_line: CardLine, index_line: CardLine
) -> None:
    """Raise unless there is a signal, and each process has one role and is once in each bin."""
    is_signal_by_process: dict[str, bool] = {}
    seen_pairs = set()
    for column in columns:
        if is_signal_by_process.setdefault(column.process, column.is_signal) != column.is_signal:
            raise ModelError(f"{index_line}: {column.process!r} is both a signal and a background")
        if (column.bin, column.process) in seen_pairs:
            raise ModelError(f"{name_line}: {column.process!r} is twice in bin {column.bin!r}")
        seen_pairs.add((column.bin, column.process))
    if not any(is_signal_by_process.values()):
        raise ModelError(
            f"{index_line}: there is no signal, a process with an index of 0 or less. For another "
            "POI, give any process such an index and fix r at 1 (--fix r=1)"
        )


def _parse_observed_counts(head_lines: _HeadLines) -> dict[str, float]:
    """Return the count of each bin. Without a bin line above them, the columns give the order."""
    observation_line = head_lines["observation"]
    column_bins = list(dict.fromkeys(head_lines["bin"].words[1:]))
    bins = head_lines["observed bin"].words[1:] if "observed bin" in head_lines else column_bins
    with locate_errors(observation_line):
        counts = [
            validation.validate_count(parse_number(word, "a count"), "a count")
            for word in observation_line.words[1:]
        ]
        if len(counts) != len(bins) or len(set(bins)) != len(bins):
            raise ModelError(f"{len(counts)} observations for {len(set(bins))} different bins")
    observed_counts = dict(zip(bins, counts, strict=True))
    for name in column_bins:
        if name not in observed_counts:
            raise ModelError(
                f"{head_lines['bin']}: bin {name!r} has no observation; "
                f"known: {validation.format_name_list(bins)}"
            )
    return observed_counts


def _validate_unused_bin_lines(
    table: RateTable, bin_lines: list[CardLine], head_lines: _HeadLines
) -> None:
    """Raise if a superseded bin line lists the bins in another order than those that are read."""
    valid_orders = (list(table.observed_counts), head_lines["bin"].words[1:])
    for line in bin_lines:
        if line in head_lines.values():
            continue
        names = line.words[1:]
        is_title = any(name not in table.observed_counts for name in names)
        if not is_title and names not in valid_orders:
            raise ModelError(
                f"{line}: this bin line is not used; write one directly above the observation "
                "line, and one above the process lines"
            )

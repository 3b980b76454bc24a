"""The expected counts of a binned model, as a graph of a few large nodes.

A *cell* is one bin of one sample. It holds (nominal + shifts) × factors, and the rate of a bin is
the sum of its cells. `YieldGraph` groups the modifiers of all samples by type, and evaluates each
group for all cells at once.

Cells are numbered sample by sample. For a channel of two bins with two samples:

    cell      0  1  2  3
    sample    0  0  1  1
    bin       0  1  0  1

A *sample factor* scales all cells of a sample, and a *cell factor* one cell. The modifiers are
defined in `spec`; α is the parameter of one that is interpolated between α = −1 and +1.
"""

from collections.abc import Sequence
from functools import cached_property
from itertools import chain
from operator import attrgetter

import numpy as np

from bayesnuis.errors import ModelError
from bayesnuis.graph import expression as ex
from bayesnuis.graph import structure
from bayesnuis.graph.expression import Expr
from bayesnuis.graph.sparse import SparseMatrix
from bayesnuis.likelihood.components import Observation, build_observation
from bayesnuis.likelihood.families.standard import POISSON
from bayesnuis.models.histogram.formulas import build_formula_graphs
from bayesnuis.models.histogram.interpolation import (
    build_piecewise_linear_sums,
    compute_code4_table,
)
from bayesnuis.models.histogram.spec import (
    MAX_FACTORS_PER_SAMPLE,
    BinnedModelSpec,
    CorrelatedShift,
    FormulaFactor,
    HistoSys,
    LogNormalFactor,
    LumiFactor,
    NormFactor,
    NormSys,
    ShapeFactor,
    ShapeSys,
    StatError,
    name_bin_parameters,
    name_staterror_parameters,
)
from bayesnuis.numerics.arrays import Bools, Floats, Ints

# The |α| beyond which a histosys is linear (HistFactory), and an lnN exponential (Combine).
_HISTOSYS_THRESHOLD = 1.0
_LOG_NORMAL_THRESHOLD = 0.5

type Factor = str | Expr  # a parameter's name, or a graph of size 1


class _ModifierGroup[M: (NormSys, LogNormalFactor, HistoSys)]:
    """The interpolated modifiers of one type in all samples, with the sample index of each."""

    def __init__(self) -> None:
        self.modifiers: list[M] = []
        self.sample_indices: list[int] = []

    @cached_property
    def names(self) -> list[str]:
        """The parameter name of every modifier. Read it only after the last one is added."""
        return self.get_column("name")

    def get_column(self, attribute: str) -> list:
        """Return one attribute (``"name"``, ``"down"`` or ``"up"``) of every modifier."""
        return list(map(attrgetter(attribute), self.modifiers))


class YieldGraph:
    """The builder of a specification's main observation: the Poisson counts of all bins.

    Parameters
    ----------
    spec : BinnedModelSpec
        The model.

    Raises
    ------
    ModelError
        If a sample has more than `MAX_FACTORS_PER_SAMPLE` free factors.
    """

    def __init__(self, spec: BinnedModelSpec) -> None:
        self._spec = spec
        self._lay_out_cells()
        self._sample_factors: list[list[Factor]] = [[] for _ in spec.samples]
        self._cell_factors: dict[int, list[Factor]] = {}
        self._normsys = _ModifierGroup[NormSys]()
        self._log_normal = _ModifierGroup[LogNormalFactor]()
        self._histosys = _ModifierGroup[HistoSys]()
        self._correlated_shifts: list[tuple[int, Expr]] = []  # with the sample index
        self._group_modifiers()
        self._shifts, shifted_mask = self._build_shifts()
        self._nonzero_mask = (self._nominal_yields != 0) | shifted_mask  # by cell

    def build_observation(self, poi: str) -> Observation:
        """Return the counts, with rate = poi × signal + background wherever the POI is a factor.

        The POI is applied last, so that a scan over it recomputes only the bins, not the cells.

        Parameters
        ----------
        poi : str
            The name of the parameter of interest.

        Returns
        -------
        Observation
            The observation ``"n"``, with one value for each bin of each channel.

        Raises
        ------
        ModelError
            If a bin has events, but a rate of 0 for all parameter values.
        """
        counts = [count for channel in self._spec.channels for count in channel.observed_counts]
        labels = self._get_bin_labels()
        self._validate_counts(counts, labels)

        # Take one factor of the POI out of each sample that has it: those are the signal.
        other_factors = [list(factors) for factors in self._sample_factors]
        signal_sample_mask = np.array([poi in factors for factors in other_factors])
        for sample_index in np.flatnonzero(signal_sample_mask):
            other_factors[sample_index].remove(poi)
        sample_factors = (
            _build_products(other_factors)
            * self._build_normsys_factors()
            * self._build_log_normal_factors()
        )

        # Compute the yield of every cell, without that factor.
        cell_count = len(self._bin_indices)
        cell_factors = _build_products([self._cell_factors.get(i, []) for i in range(cell_count)])
        sample_sizes = [len(cells) for cells in self._cell_ranges]
        sample_indices = np.repeat(np.arange(len(sample_sizes)), sample_sizes)
        shifted_yields = self._shifts + self._nominal_yields
        cell_yields = shifted_yields * ex.take(sample_factors, sample_indices) * cell_factors

        # The matrix has a 1 at (bin, cell) for each cell of the bin that `cell_mask` selects.
        def sum_cells_by_bin(cell_mask: Bools) -> Expr:
            shape = (len(counts), cell_count)
            matrix = SparseMatrix.from_entries(
                self._bin_indices, np.arange(cell_count), cell_mask, shape
            )
            return ex.apply_matrix(matrix, cell_yields)

        signal_mask = self._nonzero_mask & signal_sample_mask[sample_indices]
        signal = sum_cells_by_bin(signal_mask)
        background = sum_cells_by_bin(self._nonzero_mask & ~signal_mask)
        rates = ex.parameters(poi) * signal + background
        return build_observation("n", counts, POISSON, rates, labels=labels)

    def get_scaled_yields(self, name: str) -> Floats | None:
        """Return the nominal yields of the cells that the parameter ``name`` multiplies.

        The result is None if the parameter is in a formula, or scales a sample more than once.
        """
        all_factors = chain.from_iterable(self._sample_factors)
        formulas = [factor for factor in all_factors if isinstance(factor, Expr)]
        if formulas and name in structure.collect_parameter_names(formulas):
            return None
        if any(factors.count(name) > 1 for factors in self._sample_factors):
            return None
        cell_indices = [i for i, factors in self._cell_factors.items() if name in factors]
        for factors, cells in zip(self._sample_factors, self._cell_ranges, strict=True):
            if name in factors:
                cell_indices += cells
        return self._nominal_yields[cell_indices]

    def find_effective_parameters(self) -> set[str]:
        """Return the names of the parameters on which a yield may depend.

        These are the parameters of all shifts and interpolated factors, and those of the other
        factors of at least one cell that can be non-zero.
        """
        is_nonzero = self._nonzero_mask.tolist()
        factors: set[Factor] = {shift for _, shift in self._correlated_shifts}
        for sample_factors, cells in zip(self._sample_factors, self._cell_ranges, strict=True):
            if any(is_nonzero[cells.start : cells.stop]):
                factors.update(sample_factors)
        for cell_index, cell_factors in self._cell_factors.items():
            if is_nonzero[cell_index]:
                factors.update(cell_factors)
        names = {factor for factor in factors if isinstance(factor, str)}
        for group in (self._normsys, self._log_normal, self._histosys):
            names.update(group.names)
        graphs = [factor for factor in factors if isinstance(factor, Expr)]
        if graphs:
            names |= structure.collect_parameter_names(graphs)
        return names

    def _lay_out_cells(self) -> None:
        """Number the cells in the order of the samples, and record the bin and yield of each."""
        bins_by_channel = {}
        bin_count = 0
        for channel in self._spec.channels:
            first_bin = bin_count
            bin_count += len(channel.observed_counts)
            bins_by_channel[channel.name] = range(first_bin, bin_count)
        self._cell_ranges: list[range] = []  # by sample
        bin_indices: list[int] = []
        nominal_yields: list[float] = []
        for sample in self._spec.samples:
            first_cell = len(bin_indices)
            bin_indices += bins_by_channel[sample.channel]
            nominal_yields += sample.nominal_yields
            self._cell_ranges.append(range(first_cell, len(bin_indices)))
        self._bin_indices = np.array(bin_indices, dtype=np.intp)
        self._nominal_yields = np.array(nominal_yields, dtype=float)

    def _group_modifiers(self) -> None:
        """Sort the modifiers of all samples by type, omitting factors that are always 1."""
        formula_graphs = build_formula_graphs(self._spec.formulas)
        normsys, log_normal, histosys = self._normsys, self._log_normal, self._histosys
        staterror_samples: dict[str, list[int]] = {}
        for sample_index, sample in enumerate(self._spec.samples):
            sample_factors = self._sample_factors[sample_index]
            for modifier in sample.modifiers:
                if isinstance(modifier, NormSys):
                    if modifier.down != 1 or modifier.up != 1:
                        normsys.modifiers.append(modifier)
                        normsys.sample_indices.append(sample_index)
                elif isinstance(modifier, HistoSys):
                    histosys.modifiers.append(modifier)
                    histosys.sample_indices.append(sample_index)
                elif isinstance(modifier, LogNormalFactor):
                    if modifier.down != 1 or modifier.up != 1:
                        log_normal.modifiers.append(modifier)
                        log_normal.sample_indices.append(sample_index)
                elif isinstance(modifier, (NormFactor, LumiFactor)):
                    self._append_factor(sample_factors, modifier.name, sample_index)
                elif isinstance(modifier, StatError):
                    staterror_samples.setdefault(modifier.name, []).append(sample_index)
                elif isinstance(modifier, (ShapeFactor, ShapeSys)):
                    names = name_bin_parameters(modifier.name, len(sample.nominal_yields))
                    self._add_cell_factors(sample_index, names)
                elif isinstance(modifier, FormulaFactor):
                    self._append_factor(sample_factors, formula_graphs[modifier.name], sample_index)
                else:
                    shift = _build_correlated_shift(modifier)
                    self._correlated_shifts.append((sample_index, shift))
        for name, sample_indices in staterror_samples.items():
            self._add_staterror_factors(name, sample_indices)

    def _add_staterror_factors(self, name: str, sample_indices: list[int]) -> None:
        """Scale the cells of all the samples that have the staterror ``name``."""
        samples = self._spec.samples
        bin_counts = {samples[i].channel: len(samples[i].nominal_yields) for i in sample_indices}
        names_by_channel = name_staterror_parameters(name, bin_counts)
        for i in sample_indices:
            self._add_cell_factors(i, names_by_channel[samples[i].channel])

    def _add_cell_factors(self, sample_index: int, names: Sequence[str]) -> None:
        """Scale each cell of a sample by the corresponding parameter of ``names``."""
        for cell_index, name in zip(self._cell_ranges[sample_index], names, strict=True):
            self._append_factor(self._cell_factors.setdefault(cell_index, []), name, sample_index)

    def _append_factor(self, factors: list[Factor], factor: Factor, sample_index: int) -> None:
        """Append to the factors of a sample or of one of its cells, enforcing the limit."""
        if len(factors) == MAX_FACTORS_PER_SAMPLE:
            sample = self._spec.samples[sample_index]
            raise ModelError(
                f"a sample is scaled by at most {MAX_FACTORS_PER_SAMPLE} parameters, but "
                f"{sample.name!r:.60} in {sample.channel!r:.60} has more"
            )
        factors.append(factor)

    def _get_bin_labels(self) -> list[str]:
        """Return ``channel[i]`` for each bin, or ``channel`` for a channel's only bin."""
        labels = []
        for channel in self._spec.channels:
            bin_count = len(channel.observed_counts)
            if bin_count == 1:
                labels.append(channel.name)
            else:
                labels += [f"{channel.name}[{i}]" for i in range(bin_count)]
        return labels

    def _validate_counts(self, counts: Sequence[float], labels: Sequence[str]) -> None:
        """Raise if a bin has events, but no cell that can be non-zero."""
        impossible_counts = np.array(counts)
        impossible_counts[self._bin_indices[self._nonzero_mask]] = 0
        if impossible_counts.any():
            index = int(impossible_counts.argmax())
            raise ModelError(f"bin {labels[index]!r} has {counts[index]:g} events but expects none")

    def _build_shifts(self) -> tuple[Expr, Bools]:
        """Return the total shift of each cell, and the mask of the cells that can be shifted."""
        cell_count = len(self._nominal_yields)
        shifts = ex.zeros(cell_count)
        shifted_mask = np.zeros(cell_count, dtype=bool)
        if self._histosys.modifiers:
            # Flatten the modifiers to one entry for each (modifier, cell) pair. `down` and `up` are
            # the differences from the cell's nominal yield.
            cell_ranges = [self._cell_ranges[i] for i in self._histosys.sample_indices]
            cell_indices = np.fromiter(chain.from_iterable(cell_ranges), np.intp)
            nominal = self._nominal_yields[cell_indices]
            down, up = (
                np.fromiter(chain.from_iterable(self._histosys.get_column(side)), float) - nominal
                for side in ("down", "up")
            )
            names = self._histosys.names
            alpha, alpha_indices = _index_parameters(names, list(dict.fromkeys(names)))
            shifts = build_piecewise_linear_sums(
                alpha,
                cell_indices,
                np.repeat(alpha_indices, list(map(len, cell_ranges))),
                down,
                up,
                row_count=cell_count,
                threshold=_HISTOSYS_THRESHOLD,
            )
            shifted_mask[cell_indices[(up != 0) | (down != 0)]] = True
        for sample_index, shift in self._correlated_shifts:
            cells = self._cell_ranges[sample_index]
            shifts = shifts + ex.scatter_add(shift, cells, cell_count)
            shifted_mask[cells] = True
        return shifts, shifted_mask

    def _build_log_normal_factors(self) -> Expr:
        """Return the product of each sample's `LogNormalFactor` modifiers, or the constant 1."""
        group = self._log_normal
        if not group.modifiers:
            return ex.constant(1.0)
        names = group.names
        used_names = set(names)
        distinct_names = [name for name in self._spec.parameters if name in used_names]
        distinct_names += used_names.difference(distinct_names)  # undeclared; `build_model` raises
        alpha, alpha_indices = _index_parameters(names, distinct_names)
        # The logarithm of each factor is interpolated, so a sample's product is a sum.
        log_factors = build_piecewise_linear_sums(
            alpha,
            np.array(group.sample_indices),
            alpha_indices,
            np.log(group.get_column("down")),
            np.log(group.get_column("up")),
            row_count=len(self._spec.samples),
            threshold=_LOG_NORMAL_THRESHOLD,
        )
        return ex.exp(log_factors)

    def _build_normsys_factors(self) -> Expr:
        """Return the product of each sample's `NormSys` modifiers, or the constant 1."""
        group = self._normsys
        if not group.modifiers:
            return ex.constant(1.0)
        names = group.names
        alpha, alpha_indices = _index_parameters(names, sorted(set(names)))
        # In order of parameter, so that the interpreter finds long runs with one argument.
        order = np.argsort(alpha_indices, kind="stable")
        down = np.array(group.get_column("down"))[order]
        up = np.array(group.get_column("up"))[order]
        table = compute_code4_table(down, up)
        factors = ex.interpolate(ex.take(alpha, alpha_indices[order]), table)
        sample_indices = np.array(group.sample_indices)[order]
        shape = (len(self._spec.samples), len(names))
        # Row i of the pattern selects the factors of sample i.
        pattern = SparseMatrix.from_entries(sample_indices, np.arange(len(names)), 1.0, shape)
        return ex.multiply_rows(pattern, factors)


def _build_correlated_shift(modifier: CorrelatedShift) -> Expr:
    """Return the shift of each bin of the modifier's sample."""
    linear_shift = ex.apply_matrix(
        SparseMatrix.from_dense(modifier.loadings), ex.parameters(*modifier.names)
    )
    return linear_shift + linear_shift * linear_shift * modifier.quadratic_coefficients


def _index_parameters(names: Sequence[str], distinct_names: Sequence[str]) -> tuple[Expr, Ints]:
    """Return the node of the parameters ``distinct_names``, and the index in it of each name."""
    index_by_name = {name: i for i, name in enumerate(distinct_names)}
    indices = np.fromiter(map(index_by_name.__getitem__, names), np.intp, len(names))
    return ex.parameters(*distinct_names), indices


def _build_products(rows: Sequence[Sequence[Factor]]) -> Expr:
    """Return the product of each row of factors.

    Layer k is the vector of the k-th factor of every row, and the result is the element-wise
    product of the layers. `ex.multiply_rows` does not apply, since a factor may be exactly 0.
    """
    products = ex.broadcast(1.0, len(rows))
    for depth in range(max(map(len, rows))):
        # None stands for a factor of 1, in a row that has no more factors.
        layer = [row[depth] if depth < len(row) else None for row in rows]
        # Concatenate the layer's distinct factors, and index that vector once for each row.
        names = list(dict.fromkeys(factor for factor in layer if isinstance(factor, str)))
        graphs = list(dict.fromkeys(factor for factor in layer if isinstance(factor, Expr)))
        index_by_factor = {factor: i for i, factor in enumerate([*names, *graphs, None])}
        source = ex.concat([ex.parameters(*names), *graphs, 1.0])
        products = products * ex.take(source, [index_by_factor[factor] for factor in layer])
    return products

"""Splits an integrand into factors that share no nuisance parameter.

The integral of such a product is the product of low-dimensional integrals. Factors with the same
graph, such as the bins of a histogram, form one `FactorGroup` and share its compiled programs.

A weight may contain √I, where the information I is a sum over the factors. That is no product,
but √I = ∫ (1 − e^(−sI)) s^(−3/2) ds / (2√π), and e^(−sI) is one. Each factor therefore also
computes its *Laplace-transform terms*, 1 − e^(−sI), at the nodes s of a rule for that integral.

Here a *weight* is a part of the POI's prior that depends on the nuisance parameters; see
`PriorWeight`. A *bitmask* is a set of nuisance variables, in which bit i stands for variable i.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from bayesnuis.bayes.density.integrand import Integrand
from bayesnuis.graph import expression as ex
from bayesnuis.graph import structure
from bayesnuis.graph.backends.program import Program, build_hessian_program
from bayesnuis.graph.backends.program_cache import GraphTemplate
from bayesnuis.graph.derivatives import build_tangents
from bayesnuis.graph.expression import Expr
from bayesnuis.numerics.arrays import Floats, Ints
from bayesnuis.priors.weights import PriorWeight

# The trapezoid rule in t, where ln s = 2 sinh(t/2), for the integral that gives √I.
_LAPLACE_STEP = 0.42
_LAPLACE_T = _LAPLACE_STEP * np.arange(-17, 18)
LAPLACE_NODES = np.exp(2 * np.sinh(_LAPLACE_T / 2))
LAPLACE_WEIGHTS = _LAPLACE_STEP * np.cosh(_LAPLACE_T / 2) / np.sqrt(4 * np.pi * LAPLACE_NODES)

# The columns of a factor's point: the POI, a typical value of I by which I is divided so that the
# rule above is centered, and the factor's integration variables.
POI_COLUMN = 0
SCALE_COLUMN = 1
VARIABLE_COLUMNS = slice(2, None)
_SCALE_NAME = "\0scale"


@dataclass(frozen=True)
class FactorGroup:
    """Factors that have the same graph, and differ only in variables, data and constants.

    The data of a program are a factor's columns of the model's data, followed by its constants.

    Attributes
    ----------
    value_program : Program
        Gives the log of a factor, a multiplier for each weight, the Laplace-transform terms if
        there are any, and the derivative of the log in the POI if it was requested.
    hessian_program : Program or None
        Gives the log with its gradient and Hessian in the variables. None without variables.
    variables : ndarray of int, shape (factor_count, variable_count)
        Each factor's indices among the integrand's nuisance variables.
    data_columns : ndarray of int, shape (factor_count, column_count)
        Each factor's columns of the model's data.
    constants : ndarray, shape (factor_count, constant_count)
        Each factor's numerical constants.
    """

    value_program: Program
    hessian_program: Program | None
    variables: Ints
    data_columns: Ints
    constants: Floats


class _Factor(NamedTuple):
    """One row of the arrays of a `FactorGroup`."""

    variables: list[int]
    data_columns: Ints
    constants: Floats


def factorize_integrand(
    integrand: Integrand, weights: Sequence[PriorWeight], include_score: bool
) -> tuple[list[FactorGroup], bool]:
    """Split ``integrand`` and ``weights`` into independent factors, and compile them.

    Parameters
    ----------
    integrand : Integrand
        The likelihood times the base priors.
    weights : sequence of PriorWeight
        Factors of priors to average over the integrand. A callable one prevents splitting.
    include_score : bool
        Whether to add the derivative of each factor's log in the POI as its last output.

    Returns
    -------
    groups : list of FactorGroup
        The factors, grouped by their graph.
    has_laplace_terms : bool
        Whether the outputs include the Laplace-transform terms.
    """
    layout = integrand.layout
    # Split the graphs. Each factor gets the list [log terms, information, terms of each weight].
    weight_terms = [weight.terms or ex.zeros(1) for weight in weights]
    information = next((w.information for w in weights if w.information), ex.zeros(1))
    *weight_terms, information = integrand.transform_graphs([*weight_terms, information])
    is_single_factor = len(integrand.coupled_bitmasks) < 2 or any(
        weight.function for weight in weights
    )
    if is_single_factor:
        bitmasks = [2 ** len(integrand.free_indices) - 1]
        factor_graphs = [[ex.sum_all(integrand.terms), information, *weight_terms]]
    else:
        bitmasks = [*integrand.coupled_bitmasks, 0]  # the last factor has no variables
        graphs = [ex.concat(integrand.terms), information, *weight_terms]
        factor_graphs = _split_graphs(graphs, bitmasks, layout.nuisance_names)
    has_laplace_terms = information.uniform_value != 0 and not is_single_factor

    # Build each factor's outputs. A template is a graph without its names, data and constants, so
    # factors of the same form have equal templates.
    factors_by_template: dict[GraphTemplate, list[_Factor]] = defaultdict(list)
    for bitmask, graphs in zip(bitmasks, factor_graphs, strict=True):
        log_terms, factor_information, *factor_weight_terms = graphs
        log_factor = log_terms.sum()
        outputs = [log_factor]
        for weight, terms in zip(weights, factor_weight_terms, strict=True):
            has_root = weight.information and is_single_factor
            multiplier = ex.exp(terms.sum())
            root = ex.apply_elementwise("sqrt", factor_information.sum()) if has_root else 1.0
            outputs.append(multiplier * root)
        if has_laplace_terms:
            relative_information = factor_information.sum() / ex.parameters(_SCALE_NAME)
            outputs.append(-ex.apply_elementwise("expm1", relative_information * -LAPLACE_NODES))
        if include_score:
            outputs += build_tangents([log_factor], (layout.poi_name,))
        variables = _list_set_bits(bitmask)
        names = [layout.poi_name, _SCALE_NAME, *(layout.nuisance_names[i] for i in variables)]
        template = GraphTemplate(outputs, names, integrand.likelihood.column_slices, lift_data=True)
        factor = _Factor(variables, template.data_columns, template.constant_values)
        factors_by_template[template].append(factor)

    groups = [
        FactorGroup(
            *_compile_template(template),
            variables=np.array([factor.variables for factor in factors], dtype=np.intp),
            data_columns=np.array([factor.data_columns for factor in factors], dtype=np.intp),
            constants=np.array([factor.constants for factor in factors], dtype=float),
        )
        for template, factors in factors_by_template.items()
    ]
    return groups, has_laplace_terms


def _list_set_bits(bitmask: int) -> list[int]:
    """Return the positions of the bits that are 1."""
    return [i for i in range(bitmask.bit_length()) if bitmask >> i & 1]


def _split_graphs(
    graphs: list[Expr], bitmasks: list[int], names: Sequence[str]
) -> list[list[Expr]]:
    """Return, for each factor, the elements of each graph that depend on its variables.

    Bit i of a factor's bitmask stands for ``names[i]``. The last factor gets the elements that
    depend on no variable.
    """
    factor_by_bit = {
        1 << position: factor_index
        for factor_index, bitmask in enumerate(bitmasks)
        for position in _list_set_bits(bitmask)
    }
    factor_graphs: list[list[Expr]] = [[] for _ in bitmasks]
    for graph in graphs:
        elements_by_factor: list[list[int]] = [[] for _ in bitmasks]
        for element, bitmask in enumerate(structure.compute_dependence_masks(graph, names)):
            # All of an element's variables are in one factor, so any one bit identifies it.
            lowest_bit = bitmask & -bitmask
            elements_by_factor[factor_by_bit.get(lowest_bit, -1)].append(element)
        for parts, elements in zip(factor_graphs, elements_by_factor, strict=True):
            parts.append(
                structure.restrict_to_elements(graph, np.array(elements))
                if elements
                else ex.zeros(1)
            )
    return factor_graphs


@lru_cache(maxsize=64)
def _compile_template(template: GraphTemplate) -> tuple[Program, Program | None]:
    """Return the value program and the Hessian program of a `FactorGroup`."""
    outputs, names = template.build_graphs(), template.names
    value_program = Program(ex.concat(outputs), names, template.columns)
    variable_names = names[VARIABLE_COLUMNS]
    if not variable_names:
        return value_program, None
    return value_program, build_hessian_program(outputs[0], names, template.columns, variable_names)

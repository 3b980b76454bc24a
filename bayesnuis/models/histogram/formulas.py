"""Conversion of the formulas of a specification to graphs.

A formula is a syntax tree (`spec.FormulaSpec`), such as that of a datacard's rateParam line. A
graph is an `Expr`, which the likelihood can evaluate and differentiate.
"""

from collections.abc import Mapping, Sequence

from bayesnuis.graph import expression as ex
from bayesnuis.graph.expression import Expr
from bayesnuis.models.histogram.spec import (
    FormulaArgument,
    FormulaOperation,
    FormulaSpec,
    FormulaTerm,
)


def build_formula_graphs(formulas: Mapping[str, FormulaSpec]) -> dict[str, Expr]:
    """Return the graph, of size 1, of each formula.

    Parameters
    ----------
    formulas : mapping of str to FormulaSpec
        The formulas by name. An argument that is not an earlier formula is a parameter.

    Returns
    -------
    dict of str to Expr
        The graphs, with the keys of ``formulas``.
    """
    graphs: dict[str, Expr] = {}
    for name, formula in formulas.items():
        arguments = [
            graphs[argument] if argument in graphs else ex.parameters(argument)
            for argument in formula.argument_names
        ]
        graphs[name] = build_term_graph(formula.body, arguments)
    return graphs


def build_term_graph(term: FormulaTerm, arguments: Sequence[Expr]) -> Expr:
    """Return the graph of a syntax tree, given the graph of each of its formula's arguments."""
    match term:
        case FormulaArgument(index):
            return arguments[index]
        case FormulaOperation(function, operands):
            return ex.apply_elementwise(
                function, *(build_term_graph(item, arguments) for item in operands)
            )
    return ex.constant(term)

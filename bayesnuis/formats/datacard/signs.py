"""Analysis of the parameters of a datacard whose sign is that of a process's yield.

A datacard often leaves a normalization without a range. Each yield is written as a monomial in
the parameters, and the parity of the exponents shows which parameters cannot be negative.

For example, if the only yields of a bin are 3 a b² and 2 a, the bin's total has the sign of a, so
a ≥ 0 is implied. The sign of b does not matter.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from bayesnuis.graph import expression as ex
from bayesnuis.graph.expression import Expr
from bayesnuis.models.histogram.spec import FormulaFactor, NormFactor, ParameterSpec, SampleSpec


class _Monomial(NamedTuple):
    """A process's yield as coefficient × Π parameter^exponent, with the exponents by name."""

    exponents: dict[str, float]
    has_positive_coefficient: bool
    is_exact: bool  # false if a factor is not a product of powers, so that its sign is unknown

    @property
    def odd_names(self) -> set[str]:
        """The parameters whose exponent is odd, and whose sign therefore matters."""
        return {name for name, exponent in self.exponents.items() if exponent % 2 == 1}

    @property
    def even_names(self) -> set[str]:
        """The other parameters whose exponent is not 0."""
        return {name for name, exponent in self.exponents.items() if exponent} - self.odd_names


class SignAnalysis:
    """The powers with which parameters enter the yields of a datacard.

    Parameters
    ----------
    samples : sequence of SampleSpec
        The columns of the card, each with one bin. Log-normal factors are always positive, and
        are ignored.
    formula_graphs : mapping of str to Expr
        The graph of each formula.
    """

    def __init__(self, samples: Sequence[SampleSpec], formula_graphs: Mapping[str, Expr]) -> None:
        formula_exponents = {
            name: _compute_exponents(graph) for name, graph in formula_graphs.items()
        }
        self._monomials_by_bin: dict[str, list[_Monomial]] = defaultdict(list)
        for sample in samples:
            [rate] = sample.nominal_yields
            if rate == 0:
                continue
            exponents: Counter[str] = Counter()
            is_exact = True
            for modifier in sample.modifiers:
                if isinstance(modifier, NormFactor):
                    exponents[modifier.name] += 1
                elif isinstance(modifier, FormulaFactor):
                    # `Counter.update` adds the exponents, and ignores None.
                    exponents.update(formula_exponents[modifier.name])
                    is_exact &= formula_exponents[modifier.name] is not None
            monomial = _Monomial(dict(exponents), rate > 0, is_exact)
            self._monomials_by_bin[sample.channel].append(monomial)

    def find_normalizations(self) -> set[str]:
        """Return the parameters whose sign is that of a process with a positive rate.

        One that enters a single bin with both an odd and an even power is a coupling, and is
        omitted: its odd term is interference, which may be negative.
        """
        normalizations: set[str] = set()
        couplings: set[str] = set()
        for monomials in self._monomials_by_bin.values():
            odd_names: set[str] = set()
            even_names: set[str] = set()
            for monomial in monomials:
                odd_names |= monomial.odd_names
                even_names |= monomial.even_names
                if monomial.has_positive_coefficient:
                    normalizations |= monomial.odd_names
            couplings |= odd_names & even_names
        return normalizations - couplings

    def find_implied_non_negative(self, parameters: Mapping[str, ParameterSpec]) -> set[str]:
        """Return the parameters that cannot be negative without a negative total in some bin.

        Such a parameter is the only factor of unknown sign in every process of a bin. The search
        is repeated, since each result can determine the sign of further parameters. Those that
        ``parameters`` already declares non-negative are not returned.
        """
        non_negative_names = {
            name
            for name, parameter in parameters.items()
            if (parameter.initial_value if parameter.is_fixed else parameter.lower) >= 0
        }
        # Only bins whose yields are all monomials with positive coefficients allow a conclusion.
        odd_names_by_bin = [
            [monomial.odd_names for monomial in monomials]
            for monomials in self._monomials_by_bin.values()
            if all(term.is_exact and term.has_positive_coefficient for term in monomials)
        ]
        implied_names: set[str] = set()
        while True:
            new_names: set[str] = set()
            for odd_names_by_process in odd_names_by_bin:
                signed_names = odd_names_by_process[0] - non_negative_names
                if len(signed_names) == 1 and all(
                    names - non_negative_names == signed_names for names in odd_names_by_process
                ):
                    new_names |= signed_names
            if not new_names:
                return implied_names
            implied_names |= new_names
            non_negative_names |= new_names


def _compute_exponents(formula: Expr) -> dict[str, float] | None:
    """Return each parameter's exponent if ``formula`` is a positive multiple of a monomial."""
    # Propagate the exponents from the leaves of the graph to its root. `node.detail` holds the
    # names of a "parameters" node, and the values of a "constant" node.
    exponents: dict[Expr, dict[str, float]] = {}
    for node in ex.sort_topologically([formula]):
        if node.op == "parameters":
            exponents[node] = dict.fromkeys(node.detail, 1.0)
        elif node.op == "constant" and (node.detail > 0).all():
            exponents[node] = {}
        elif node.op in ("multiply", "divide"):
            left, right = (exponents[argument] for argument in node.args)
            sign = 1 if node.op == "multiply" else -1
            exponents[node] = {
                name: left.get(name, 0) + sign * right.get(name, 0) for name in left | right
            }
        elif node.op == "power":
            base, power = node.args[0], node.args[1].uniform_value
            if not power or power % 1 != 0:
                return None
            exponents[node] = {name: value * power for name, value in exponents[base].items()}
        else:
            return None
    return exponents[formula]

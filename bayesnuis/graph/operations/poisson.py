"""The term of a Poisson log-likelihood, ln P(count | rate) − ln P(count | count).

It equals count · ln(rate / count) − (rate − count). `definition.ElementwiseOperation` describes the
fields, and the arguments of ``partials``.
"""

from bayesnuis.graph.operations.definition import ElementwiseOperation
from bayesnuis.numerics.poisson import compute_poisson_log_ratio

OPERATIONS = (
    ElementwiseOperation(
        "poisson",
        arity=2,
        evaluate=compute_poisson_log_ratio,
        partials=(
            lambda build, y, count, rate: build("log", rate / count),
            lambda build, y, count, rate: build("quotient", count, rate) - 1.0,
        ),
    ),
)

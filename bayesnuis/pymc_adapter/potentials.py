"""Detection of the Potentials of a PyMC model that are log-likelihoods of data.

A Potential is an arbitrary term of the log-posterior, so PyMC does not record whether it is a
likelihood or a prior. `reader` uses the heuristics here to choose its default role.
"""

from typing import Any

from pymc.logprob.utils import CheckParameterValue
from pytensor.compile import SharedVariable
from pytensor.graph.traversal import ancestors

from bayesnuis.graph import expression as ex
from bayesnuis.graph import structure
from bayesnuis.pymc_adapter.variables import ModelVariables


def has_embedded_data(variables: ModelVariables, potential: Any) -> bool:
    """Return whether a Potential is recognizably the log-likelihood of some data.

    Parameters
    ----------
    variables : ModelVariables
        The variables of the model.
    potential : TensorVariable
        One of the model's Potentials.

    Returns
    -------
    bool
        True if the Potential reads ``pm.Data``, has more distinct constants in one array than it
        has parameters, or calls ``pm.logp`` on a distribution with free variables as arguments.
    """
    model = variables.model
    density = variables.translate(potential).flat
    sources = list(ancestors([potential], blockers=model.basic_RVs))
    if any(isinstance(source, SharedVariable) and source in model.data_vars for source in sources):
        return True

    parameter_count = len(structure.collect_parameter_names([density]))
    constants = (node.detail for node in ex.sort_topologically([density]) if node.op == "constant")
    if any(len(set(values.tolist())) > parameter_count for values in constants):
        return True

    # `pm.logp` checks the arguments of its distribution, so the conditions show what they are.
    conditions = []
    for source in sources:
        is_check = source.owner and isinstance(source.owner.op, CheckParameterValue)
        if is_check and source not in model.basic_RVs:
            conditions += [
                variables.translate(condition).flat for condition in source.owner.inputs[1:]
            ]
    return bool(structure.collect_parameter_names(conditions))

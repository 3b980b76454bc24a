"""The dependence of graph elements on parameters."""

import pytest

from bayesnuis.graph import expression as ex
from bayesnuis.graph import structure


@pytest.mark.parametrize(("operation", "operand_count"), [("exp", 1), ("add", 2), ("betainc", 3)])
def test_elementwise_operation_depends_on_every_operand(operation, operand_count):
    names = ("a", "b", "x")[:operand_count]
    graph = ex.apply_elementwise(operation, *map(ex.parameters, names))

    assert structure.compute_dependence_masks(graph, names).tolist() == [2**operand_count - 1]

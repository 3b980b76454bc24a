"""The resolution of the addresses of C functions, within one process and across processes."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
from scipy import special

from bayesnuis.graph import expression as ex
from bayesnuis.graph.backends.program import Program
from bayesnuis.graph.operations.c_functions import SciPyFunction

EVALUATE_PICKLED_PROGRAM = """
import pickle, sys
import numpy as np
from bayesnuis.graph import expression as ex
from bayesnuis.graph.backends.program import Program

Program(ex.exp(ex.parameters("x")), ["x"], {})(np.ones(1))
print("scipy.special" in sys.modules)
print(*pickle.load(sys.stdin.buffer)(np.array([0.3]))[0])
"""


def build_program():
    x = ex.parameters("x")
    outputs = [ex.apply_elementwise("erfinv", x), ex.apply_elementwise("polygamma", 1.0, x)]
    return Program(ex.concat(outputs), ["x"], {})


@pytest.mark.parametrize(("name", "arity"), [("missing", 1), ("erfinv", 2)])
def test_missing_scipy_function_raises(name, arity):
    with pytest.raises(ImportError, match=f"no function '{name}'"):
        SciPyFunction(name).resolve_address(arity)


def test_pickle_contains_no_address():
    program = build_program()
    address_bytes = np.uint64(SciPyFunction("erfinv").resolve_address(1)).tobytes()

    payload = pickle.dumps(program)

    assert address_bytes in program.kernel_arrays[0].tobytes()
    assert address_bytes not in payload


def test_other_process_imports_scipy_on_demand_and_resolves_addresses():
    output = subprocess.check_output(
        [sys.executable, "-c", EVALUATE_PICKLED_PROGRAM], input=pickle.dumps(build_program())
    )

    is_scipy_imported, *values = output.decode().split()
    assert is_scipy_imported == "False"
    expected = [special.erfinv(0.3), float(special.polygamma(1, 0.3))]
    assert list(map(float, values)) == pytest.approx(expected, rel=1e-13)

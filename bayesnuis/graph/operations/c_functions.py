"""The C functions that the interpreter's ``CALL`` instruction calls by address.

Each has the signature of SciPy's ``cython_special``: ``double f(double, ..., int)``, with one
``double`` for each operand. The ``int`` is Cython's dispatch flag, which is 0. An address is valid
only in the process that resolved it.
"""

import ctypes
import re
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple


class SciPyFunction(NamedTuple):
    """The double-precision version of the function ``name`` of ``scipy.special.cython_special``."""

    name: str

    def resolve_address(self, arity: int) -> int:
        """Import SciPy, and return the address of the function of ``arity`` operands.

        Raises
        ------
        ImportError
            If SciPy exports no such function.
        """
        return _find_scipy_address(self.name, arity)


class NumbaFunction(NamedTuple):
    """A Python ``function`` of the operands and the dispatch flag, for Numba to compile."""

    function: Callable[..., float]

    def resolve_address(self, arity: int) -> int:
        """Compile the function of ``arity`` operands, or load it, and return its address."""
        return int(_compile_function(self.function, arity).address)


type CFunction = SciPyFunction | NumbaFunction


@cache
def _find_scipy_address(name: str, arity: int) -> int:
    """Find a function in the table through which Cython modules import ``cython_special``."""
    from scipy.special import cython_special

    # Each function is exported as a PyCapsule, which wraps its address and whose name is its C
    # signature. These two functions of the Python C API read them.
    get_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    get_signature = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
        ("PyCapsule_GetName", ctypes.pythonapi)
    )
    signature = f"double ({'double, ' * arity}int __pyx_skip_dispatch)"
    # Cython numbers the versions of a function for several types, in no documented order.
    symbol_pattern = re.compile(rf"(__pyx_fuse_[\d_]+)?{re.escape(name)}")
    for symbol, capsule in cython_special.__pyx_capi__.items():
        if symbol_pattern.fullmatch(symbol) and get_signature(capsule) == signature.encode():
            return int(get_pointer(capsule, signature.encode()))
    raise ImportError(
        f"scipy.special.cython_special has no function {name!r} with the signature {signature!r}"
    )


@cache  # also keeps the compiled code alive
def _compile_function(function: Callable[..., float], arity: int) -> Any:
    """Compile ``function`` as a C callback of ``arity`` operands and the dispatch flag."""
    from numba import types

    from bayesnuis.numerics.jit import compile_c_function

    operand_types = [types.float64] * arity
    return compile_c_function(function, types.float64(*operand_types, types.intc))

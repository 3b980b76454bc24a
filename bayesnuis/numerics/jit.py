"""The decorators through which all kernels are compiled by Numba, with common options.

A *kernel* is a numerical function on arrays that Numba compiles to machine code.
"""

from collections.abc import Callable
from typing import Any

import numba
from numba.core.ccallback import CFunc
from numba.extending import intrinsic

from bayesnuis.numerics.kernel_cache import create_cache


def _build_options(reorder: bool = True) -> dict[str, Any]:
    """Build Numba's options. NaN and infinity behave as in NumPy, also in division by zero.

    With ``reorder``, the compiler may reassociate sums, which lets it vectorize them.
    """
    return {
        "error_model": "numpy",
        "fastmath": {"reassoc", "contract"} if reorder else {"contract"},
    }


def jit(function: Callable[..., Any]) -> Any:
    """Compile a kernel on first use, and cache it on disk if a cache directory is writable.

    The kernel releases the GIL.
    """
    dispatcher = numba.njit(nogil=True, no_cfunc_wrapper=True, **_build_options())(function)
    dispatcher._cache = create_cache(function)
    return dispatcher


def jit_internal(function: Callable[..., Any], *, reorder: bool = True) -> Any:
    """Compile a function that only other kernels call. Omitting its wrappers saves compile time.

    It must not be called from Python. With ``reorder=False``, sums are evaluated as written.
    """
    options = _build_options(reorder)
    return numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **options)(function)


@intrinsic
def borrow_array(typing_context: Any, array_type: Any) -> Any:
    """Return a view of an array without reference counting. Call it in a kernel, with the array.

    The caller must keep the array alive. Reference counting takes atomic instructions for every
    view, which cost more than the arithmetic on a short row.
    """

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        view = context.make_array(array_type)(context, builder, value=arguments[0])
        view.meminfo = view.meminfo.type(None)
        return view._getvalue()

    return array_type(array_type), generate_code


def compile_c_function(function: Callable[..., Any], signature: Any) -> Any:
    """Compile ``function`` immediately as a C callback, with the disk cache of `jit`.

    Parameters
    ----------
    function : callable
        The Python function.
    signature : numba.core.typing.Signature
        Its argument and return types.

    Returns
    -------
    numba.core.ccallback.CFunc
        The callback. Native code calls it at its ``address``.
    """
    # `numba.cfunc` would compile before the cache could be replaced.
    callback: Any = CFunc(function, (signature.args, signature.return_type), {}, _build_options())
    callback._cache = create_cache(function)
    callback.compile()
    return callback

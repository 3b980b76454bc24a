"""Type aliases for NumPy arrays of floats, of indices and of booleans."""

from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.intp]
Bools = NDArray[np.bool_]


class _NestedListSchema:
    """Tells pydantic to store an array of floats as nested lists."""

    @staticmethod
    def __get_pydantic_core_schema__(source_type: Any, handler: Any) -> Any:
        from pydantic_core import core_schema  # imported only when a result is stored or read

        return core_schema.no_info_plain_validator_function(
            lambda values: np.array(values, dtype=float),
            serialization=core_schema.plain_serializer_function_ser_schema(
                lambda values: np.asarray(values, dtype=float).tolist()
            ),
        )


# The type of an array in a result, which `reporting.storage` converts to and from JSON.
StoredFloats = Annotated[Floats, _NestedListSchema]

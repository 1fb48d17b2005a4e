"""How NumPy's dtypes and arrays narrow to the float32, int32 and bool of a graph."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np

from fedlane._src.specs import BOOL, FLOAT32, INT32, Array
from fedlane.errors import ModelError

DType: TypeAlias = np.dtype[Any]

_BY_KIND: dict[str, DType] = {"b": BOOL, "i": INT32, "u": INT32, "f": FLOAT32}


def narrow(dtype: Any) -> DType:
    """The graph's dtype for anything that names a dtype."""
    try:
        # TensorFlow's dtypes say which of NumPy's they are.
        return _BY_KIND[np.dtype(getattr(dtype, "as_numpy_dtype", dtype)).kind]
    except (KeyError, TypeError):
        raise ModelError(f"dtype {dtype} is not supported; use float32, int32 or bool") from None


def common(*dtypes: DType) -> DType:
    """The dtype in which operands meet: bool gives way to int32, and both to float32."""
    kinds = [dtype.kind for dtype in dtypes]
    if "f" in kinds:
        return FLOAT32
    return INT32 if "i" in kinds or "u" in kinds else BOOL


def as_array(value: Any) -> Array:
    """`value` as an array of real numbers, not yet narrowed or copied."""
    try:
        array = np.asarray(value)
    except ModelError:
        raise
    except (TypeError, ValueError, RuntimeError) as error:
        raise ModelError(f"this {type(value).__name__} is not an array: {error}") from error
    if array.dtype.kind in _BY_KIND:
        return array
    if isinstance(value, int):
        raise _too_wide(value)
    found = f"an array of {array.dtype}" if array.ndim else type(value).__name__
    raise ModelError(f"expected a tensor, an array or a real number, but got {found}")


def convert(array: Array, dtype: DType) -> Array:
    """`array` in one of the graph's dtypes. Integers never wrap around."""
    if array.dtype == dtype:
        return array
    if dtype == INT32 and array.size:
        for extreme in (array.min().item(), array.max().item()):
            if not -(2**31) <= extreme < 2**31:
                raise _too_wide(extreme)
    with np.errstate(over="ignore"):
        return array.astype(dtype)


def _too_wide(value: float) -> ModelError:
    return ModelError(
        f"{value} does not fit in int32, the only integer type of traced code; write it as a float"
    )

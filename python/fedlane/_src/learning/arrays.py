"""The read-only arrays that models and states are made of."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from fedlane._src import structure
from fedlane._src.learning.arguments import a_type
from fedlane._src.specs import FLOAT32, Array, TensorType
from fedlane._src.tracing import dtypes
from fedlane.errors import ModelError


def frozen(array: Array) -> Array:
    """Makes `array`, which nobody else may hold, read-only."""
    array.setflags(write=False)
    return array


def snapshot(value: Any, name: str, dtype: np.dtype[Any] | None = None) -> Array:
    """A read-only copy of `value` in `dtype`, by default the dtype that a graph would give it."""
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ModelError(f"{name} is not an array of numbers: {error}") from error
    if array.dtype.kind not in "fiub":
        raise ModelError(
            f"{name} must hold floats, integers or booleans, but it is {a_type(value)} "
            f"of dtype {array.dtype}."
        )
    if dtype is None:
        dtype = dtypes.common(array.dtype)
    with np.errstate(over="ignore", invalid="ignore"):
        copy = np.array(array, dtype=dtype, order="C")
    if dtype != FLOAT32 and not np.array_equal(copy, array):
        raise ModelError(f"{name} holds {array.dtype} values that do not fit {dtype}.")
    return frozen(copy)


def conform(value: Any, expected: TensorType, name: str) -> Array:
    """`value` as an array of the expected type. It is copied only if it must be converted."""
    array = np.asarray(value) if isinstance(value, np.generic) else value
    if type(array) is not np.ndarray or array.dtype != expected.dtype:
        array = snapshot(value, name, expected.dtype)
    if array.shape != expected.shape:
        raise ModelError(f"{name} has shape {array.shape}, but {expected.shape} is needed.")
    return array


def unaliased(array: Array) -> Array:
    """`array` itself if nothing can write to it, or else a read-only copy."""
    flags = array.flags
    return array if flags.owndata and not flags.writeable else frozen(array.copy())


def stored(array: Array) -> Any:
    """How a state holds an array that is its own: read-only, and a NumPy scalar if it is 0-d."""
    return frozen(array) if array.ndim else array[()]


def row(stacked: Array, position: int) -> Any:
    """One row as a state holds it: a copy, which does not keep the others alive."""
    return stored(stacked[position, ...].copy())


def as_result(value: Any) -> Any:
    """Gives nested metric values TFF's types: float32 or int64, and NumPy scalars where 0-d."""
    if isinstance(value, float):
        return np.float32(value)
    return structure.map_leaves(_leaf_as_result, value)


def _leaf_as_result(value: Any) -> Any:
    array = np.asarray(value)
    dtype = {"f": np.float32, "i": np.int64, "u": np.int64}.get(array.dtype.kind, array.dtype)
    return array.astype(dtype)[()]


def type_of(array: Any) -> TensorType:
    return TensorType(array.dtype, tuple(array.shape))


def describe_path(root: str, path: Iterable[Any]) -> str:
    """Names a leaf as Python would index it: "trainable['dense'][0]"."""
    return root + "".join(f"[{key!r}]" for key in path)


def escape_key(key: Any) -> str:
    """A key as it stands in a name. Users' states have their models' keys, such as "dense/bias"."""
    return str(key).replace("%", "%25").replace("/", "%2F").replace("\n", "%0A")

"""From whatever a user has to NumPy arrays, and from those to the worker's dtypes."""

from __future__ import annotations

import copy
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from fedlane._src.specs import BOOL, FLOAT32, INT32, Array
from fedlane.errors import DataError

UINT8 = np.dtype(np.uint8)


def copy_array(value: Any) -> Array:
    """A C-contiguous copy in the value's own dtype. Ragged lists become arrays of objects."""
    if type(value) is np.ndarray and not value.dtype.hasobject:
        return value.copy()
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        return copy.deepcopy(value)
    if hasattr(value, "detach") and hasattr(value, "cpu"):
        value = value.detach().cpu()
        # NumPy has no bfloat16.
        value = (value.float() if "bfloat" in str(value.dtype) else value).numpy()
    elif hasattr(value, "iloc"):
        value = value.to_numpy()
        if value.dtype.hasobject:
            # Columns of mixed or nullable dtypes, or of arrays, may still hold plain numbers.
            plain = copy_array(value.tolist())
            value = plain if plain.dtype.kind in "biuf" else value
    elif callable(getattr(value, "numpy", None)):
        value = value.numpy()
    try:
        array = np.array(value, order="C")
    except ValueError:
        if not isinstance(value, list | tuple):
            raise
        array = np.empty(len(value), object)
        for i, row in enumerate(value):
            array[i] = copy_array(row)
        return array
    if not array.dtype.hasobject:
        return array
    if array.ndim == 0 and len(getattr(value, "shape", ())) > 0:
        raise DataError(f"NumPy cannot read this {type(value).__name__}; make it a dense array")
    return copy.deepcopy(array)


def join(arrays: Sequence[Array], *, stack: bool) -> Array:
    """Stacks or concatenates along the first axis, and keeps masks."""
    library: Any = np if set(map(type, arrays)) == {np.ndarray} else np.ma
    if stack and library is np and not arrays[0].dtype.hasobject:
        # Several times as fast as `np.stack` on small rows.
        return np.array(arrays)
    joined: Array = library.stack(arrays) if stack else library.concatenate(arrays)
    return joined


def worker_dtype(column: Array, wanted: np.dtype[Any] | None, name: str) -> np.dtype[Any]:
    """The dtype in which the worker stores `column`, once its values are known to fit."""
    _require_numbers(column, name)
    if wanted is None:
        # Integers of any width are limited only by the worker's.
        wanted = INT32 if column.dtype.kind in "iu" else column.dtype
    if wanted.kind not in "biu":
        return FLOAT32
    if wanted.kind == "b":
        _require_whole(column, BOOL, name)
        return BOOL
    _require_whole(column, wanted if np.can_cast(wanted, INT32) else INT32, name)
    return UINT8 if UINT8 in (column.dtype, wanted) else INT32


def graph_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The dtype in which a graph sees numbers of `dtype`."""
    return BOOL if dtype.kind == "b" else INT32 if dtype.kind in "iu" else FLOAT32


def is_numeric(dtype: np.dtype[Any]) -> bool:
    # bfloat16 and its like are of kind "V".
    return dtype.kind in "biuf" or (dtype.kind == "V" and np.can_cast(dtype, FLOAT32))


def _require_numbers(column: Array, name: str) -> None:
    if isinstance(column, np.ma.MaskedArray) and np.ma.is_masked(column):
        raise DataError(f"{name} has masked values; fill them, or drop their rows")
    if is_numeric(column.dtype):
        return
    found = f"{column.dtype} values"
    if column.dtype.kind in "SUT":
        found = "text"
    elif column.dtype.kind == "O":
        odd = next((v for v in column.flat if not isinstance(v, int | float | np.number)), 0)
        if isinstance(odd, np.ndarray | list | tuple):
            raise DataError(
                f"{name} is ragged, or holds an array as an object in each row; "
                "pad its rows to one shape and stack them, for instance with map"
            )
        found = "text" if isinstance(odd, str | bytes) else f"objects ({type(odd).__name__})"
    raise DataError(
        f"{name} holds {found}, and a model takes real numbers or bools; "
        "convert it, for instance with map"
    )


def _require_whole(column: Array, dtype: np.dtype[Any], name: str) -> None:
    if column.size == 0 or np.can_cast(column.dtype, dtype):
        return
    if column.dtype.kind not in "iu":
        broken = ~np.isfinite(column) | (column != np.floor(column))
        if broken.any():
            raise DataError(
                f"{name} has the value {column[broken][0]}, which is not a whole number, "
                f"but input_spec asks for {'bools' if dtype == BOOL else 'integers'}"
            )
    low, high = _range_of(dtype)
    for value in int(column.min()), int(column.max()):
        if not low <= value <= high:
            raise DataError(
                f"{name} has the value {value}, which does not fit {dtype}; "
                "renumber it, or make it a float"
            )


@functools.cache
def _range_of(dtype: np.dtype[Any]) -> tuple[int, int]:
    return (0, 1) if dtype == BOOL else (np.iinfo(dtype).min, np.iinfo(dtype).max)

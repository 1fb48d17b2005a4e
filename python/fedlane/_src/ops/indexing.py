"""NumPy's indexing, `take` and `take_along_axis`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fedlane._src.ops.arguments import broadcast_shapes, listed, splice
from fedlane._src.ops.checks import check_index
from fedlane._src.ops.logic import clip, where
from fedlane._src.ops.primitives import (
    TensorLike,
    broadcast,
    gathered,
    known,
    reshaped,
    sliced,
    tensor,
)
from fedlane._src.ops.shapes import along_axis, moveaxis
from fedlane._src.specs import INT32, Array
from fedlane._src.tracing.evaluate import operation
from fedlane._src.tracing.tensor import Tensor
from fedlane._src.tracing.trace import current_trace
from fedlane.errors import ModelError

_NEVER_NEGATIVE = ("argmax", "argsort", "check_index")


@operation
def take(
    a: TensorLike, indices: TensorLike, axis: int | None = None, *, mode: str = "raise"
) -> Tensor:
    """Picks elements along an axis, or from the flattened tensor.

    An index out of range is an error in mode "raise"; "wrap" and "clip" bring it into range.
    """
    x, axis = along_axis(tensor(a), axis)
    picks, size = _integers(known(indices)), x.shape[axis]
    if mode == "raise":
        return gathered(x, _from_start(picks, x, axis), axis)
    if mode not in ("wrap", "clip"):
        raise ModelError(f"mode {mode!r} is not one of 'raise', 'wrap' and 'clip'")
    return gathered(x, tensor(picks) % size if mode == "wrap" else clip(picks, 0, size - 1), axis)


@operation
def take_along_axis(arr: TensorLike, indices: TensorLike, axis: int | None = -1) -> Tensor:
    """Picks from each line along `axis` by the matching line of `indices`."""
    x, axis = along_axis(tensor(arr), axis)
    picks = _from_start(_integers(known(indices)), x, axis)
    lines, pick_lines = splice(x.shape, axis), splice(picks.shape, axis)
    if picks.ndim != x.ndim or any(
        m != n and 1 not in (m, n) for m, n in zip(lines, pick_lines, strict=True)
    ):
        raise ModelError(
            f"shapes {listed([x.shape, picks.shape])} must have the same number of axes, and "
            f"broadcast apart from axis {axis}"
        )
    lines = broadcast_shapes(lines, pick_lines)
    x, picks = (broadcast(moveaxis(y, axis, -1), (*lines, y.shape[axis])) for y in (x, picks))
    return moveaxis(gathered(x, picks, len(lines), batch_dims=len(lines)), -1, axis)


@operation
def index(x: Tensor, key: Any) -> Tensor:
    """`x[key]`: at most one slice, then at most one gather for all the index arrays."""
    x = tensor(x)
    items = [_item(item) for item in (key if isinstance(key, tuple) else (key,))]
    ranges: dict[int, range] = {}
    shape: list[int] = []  # after the slice, with integers' axes dropped and None's added
    arrays: dict[int, Tensor] = {}  # by axis of `shape`
    axis = 0
    for item in _one_per_axis(items, x):
        if item is None:
            shape.append(1)
            continue
        if isinstance(item, slice):
            ranges[axis] = _slice_positions(item, x.shape[axis])
            shape.append(len(ranges[axis]))
        elif isinstance(item, int):
            _check_range(item, x, axis)
            ranges[axis] = range(x.shape[axis])[item:][:1]
        else:
            arrays[len(shape)] = _from_start(item, x, axis)
            shape.append(x.shape[axis])
        axis += 1
    x = reshaped(sliced(x, ranges), tuple(shape))
    if not arrays:
        return x
    # In NumPy, integers count as arrays here, and arrays that stand apart put their axes first.
    places = [i for i, item in enumerate(items) if isinstance(item, int | Tensor | np.ndarray)]
    if places[-1] - places[0] < len(places):
        return _gather_adjacent(x, list(arrays.values()), min(arrays))
    return _gather_adjacent(moveaxis(x, list(arrays), range(len(arrays))), list(arrays.values()), 0)


def _item(item: Any) -> Any:
    """None, Ellipsis, a slice, an int, integers (an array or a tensor), or a NumPy mask."""
    if item is None or item is Ellipsis or type(item) in (slice, int):
        return item
    values = known(item)
    if isinstance(values, Tensor):
        return _integers(values)
    if values.ndim == 0:
        return int(_integers(values))
    return values if values.dtype == bool else _integers(values)


def _integers(values: Tensor | Array) -> Tensor | Array:
    if values.dtype.kind in "iu":
        return values
    if isinstance(values, Tensor) and values.dtype == bool:
        raise ModelError(
            "a traced boolean mask would give a shape that depends on the data. Keep the shape "
            "with fl.ops.where(mask, x, 0), and divide a sum by mask.sum() for a mean."
        )
    if values.size:
        raise ModelError(
            f"indices must be integers, not {values.dtype}; convert them with astype(np.int32)"
        )
    return values.astype(INT32)


def _one_per_axis(items: Sequence[Any], x: Tensor) -> list[Any]:
    """Spells out the Ellipsis, the axes left unsaid, and masks. None stays."""

    def is_mask(item: Any) -> bool:
        return isinstance(item, np.ndarray) and item.dtype == bool

    ellipses = sum(item is Ellipsis for item in items)
    named = [item for item in items if item is not None and item is not Ellipsis]
    unsaid = x.ndim - sum(item.ndim if is_mask(item) else 1 for item in named)
    if ellipses > 1:
        raise ModelError("only one ... is allowed")
    if unsaid < 0:
        raise ModelError(f"{x.ndim - unsaid} indices are too many for shape {x.shape}")
    result: list[Any] = []
    for item in items if ellipses else [*items, Ellipsis]:
        if item is Ellipsis:
            result += [slice(None)] * unsaid
        elif is_mask(item):
            axis = sum(earlier is not None for earlier in result)
            if item.shape != x.shape[axis : axis + item.ndim]:
                raise ModelError(f"a mask of shape {item.shape} does not fit shape {x.shape}")
            result += np.nonzero(item)
        else:
            result.append(item)
    return result


def _slice_positions(item: slice, size: int) -> range:
    try:
        return range(size)[item]
    except ModelError:
        raise
    except (TypeError, ValueError) as error:
        raise ModelError(f"cannot use {item}: {error}") from None


def _check_range(position: int, x: Tensor, axis: int) -> None:
    if not -x.shape[axis] <= position < x.shape[axis]:
        raise ModelError(f"{position} is out of range for axis {axis} of shape {x.shape}")


def _from_start(indices: Tensor | Array, x: Tensor, axis: int) -> Tensor:
    """The indices, with those that count from the end of the axis turned around."""
    size = x.shape[axis]
    if not isinstance(indices, Tensor):
        if indices.size:
            _check_range(int(indices.min()), x, axis)
            _check_range(int(indices.max()), x, axis)
        return tensor(indices.astype(np.int64) % max(size, 1))
    producer = current_trace().producer(indices)
    if producer is not None and producer[0] in _NEVER_NEGATIVE:
        return indices
    # One that is too negative stays as it is, so that the worker's error shows the user's value.
    return where((indices < 0) & (indices >= -size), indices + size, indices)


def _gather_adjacent(x: Tensor, arrays: Sequence[Tensor], axis: int) -> Tensor:
    """Indexes one axis with each array, from `axis` on, by merging those axes."""
    if len(arrays) == 1:
        return gathered(x, arrays[0], axis)
    end = axis + len(arrays)
    sizes = x.shape[axis:end]
    broadcast_shapes(*[array.shape for array in arrays])
    # Checked one by one: out of range on one axis can be in range once merged.
    flat = check_index(arrays[0], sizes[0], "index")
    for array, size in zip(arrays[1:], sizes[1:], strict=True):
        flat = flat * size + check_index(array, size, "index")
    return gathered(reshaped(x, (*x.shape[:axis], math.prod(sizes), *x.shape[end:])), flat, axis)

"""Joins, splits, repeats and pads tensors."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from fedlane._src.ops import layout
from fedlane._src.ops.arguments import Ints, as_axis, as_int, as_ints, as_sizes, splice, with_rank
from fedlane._src.ops.primitives import (
    TensorLike,
    broadcast,
    concatenated,
    gathered,
    known,
    promote,
    reshaped,
    sliced,
    stacked,
    tensor,
    transposed,
    zero_padded,
)
from fedlane._src.ops.shapes import along_axis, ravel
from fedlane._src.tracing.evaluate import operation
from fedlane._src.tracing.tensor import Tensor
from fedlane.errors import ModelError

_COPYING_MODES = ("edge", "reflect", "symmetric", "wrap")


@operation
def concatenate(arrays: Iterable[TensorLike], axis: int | None = 0) -> Tensor:
    """Joins tensors along an axis that they have."""
    parts = _parts(arrays)
    if axis is None:
        return concatenated([ravel(part) for part in parts], 0)
    return concatenated(parts, as_axis(axis, parts[0].shape))


@operation
def stack(arrays: Iterable[TensorLike], axis: int = 0) -> Tensor:
    """Joins tensors of one shape along a new axis."""
    parts = _parts(arrays)
    return stacked(parts, as_axis(axis, parts[0].shape, added=1))


@operation
def split(ary: TensorLike, indices_or_sections: Ints, axis: int = 0) -> list[Tensor]:
    """Cuts a tensor into a number of equal parts, or before each of the given positions."""
    x = tensor(ary)
    axis = as_axis(axis, x.shape)
    size = x.shape[axis]
    if isinstance(indices_or_sections, Sequence) or np.ndim(indices_or_sections):
        cuts = [0, *as_ints(indices_or_sections, "indices_or_sections"), size]
    else:
        count = as_int(indices_or_sections, "indices_or_sections")
        if count < 1 or size % count:
            raise ModelError(f"axis {axis} of shape {x.shape} has no {count} equal parts")
        cuts = [i * size // count for i in range(count + 1)]
    return [sliced(x, {axis: range(size)[start:end]}) for start, end in itertools.pairwise(cuts)]


@operation
def tile(a: TensorLike, reps: Ints) -> Tensor:
    """Repeats the whole tensor, `reps` times along each axis."""
    a, counts = tensor(a), as_sizes(reps, "reps")
    rank = max(a.ndim, len(counts))
    pairs = list(zip(with_rank(counts, rank), with_rank(a.shape, rank), strict=True))
    # Only the axes that repeat are doubled, to stay within the limit on rank.
    before = [n for count, size in pairs for n in ((size,) if count == 1 else (1, size))]
    after = [n for count, size in pairs for n in ((size,) if count == 1 else (count, size))]
    copies = broadcast(reshaped(a, tuple(before)), tuple(after))
    return reshaped(copies, tuple([count * size for count, size in pairs]))


@operation
def repeat(a: TensorLike, repeats: Ints, axis: int | None = None) -> Tensor:
    """Repeats each element along an axis: all equally often, or each by its own count."""
    x, axis = along_axis(tensor(a), axis)
    counts, size = as_sizes(repeats, "repeats"), x.shape[axis]
    if len(counts) == 1:
        if (found := layout.stored(x)) and found.is_channels_first:
            copies = repeat(found.source, counts, found.permutation[axis])
            return transposed(copies, found.permutation)
        column = reshaped(x, splice(x.shape, axis, size, 1))
        copies = broadcast(column, splice(x.shape, axis, size, counts[0]))
        return reshaped(copies, splice(x.shape, axis, size * counts[0]))
    if len(counts) != size:
        raise ModelError(f"{len(counts)} repeats do not fit axis {axis} of shape {x.shape}")
    return gathered(x, tensor(np.repeat(np.arange(size), counts)), axis)


@operation
def pad(
    array: TensorLike,
    pad_width: int | Sequence[Any],
    mode: str = "constant",
    *,
    constant_values: TensorLike | None = None,
) -> Tensor:
    """Widens each axis by `(before, after)` elements.

    The mode is "constant" (zeros unless `constant_values` is given), "edge", "reflect",
    "symmetric" or "wrap", as in NumPy.
    """
    x = tensor(array)
    widths = [as_sizes(pair, "pad_width") for pair in _per_side(pad_width, x, "pad_width")]
    if mode == "constant":
        return _pad_with_constant(x, widths, 0 if constant_values is None else constant_values)
    if mode not in _COPYING_MODES:
        raise ModelError(f"mode {mode!r} is not one of {('constant', *_COPYING_MODES)}")
    if constant_values is not None:
        raise ModelError(f"constant_values has no meaning in mode {mode!r}")
    for axis, width in enumerate(widths):
        if any(width):
            if not x.shape[axis]:
                raise ModelError(f"mode {mode!r} cannot widen the empty axis {axis} of {x.shape}")
            sources = np.pad(np.arange(x.shape[axis]), width, mode)  # type: ignore[call-overload]
            x = gathered(x, tensor(sources), axis)
    return x


def _pad_with_constant(x: Tensor, widths: list[tuple[int, ...]], values: TensorLike) -> Tensor:
    values = known(values)
    fills = _per_side(values, x, "constant_values")
    if not any(map(any, widths)):
        return x
    if not isinstance(values, Tensor) and not values.any():
        return zero_padded(x, widths)
    for axis, width in enumerate(widths):
        before, after = (
            broadcast(tensor(fill, x.dtype), splice(x.shape, axis, size))
            for fill, size in zip(fills[axis], width, strict=True)
        )
        x = concatenated([before, x, after], axis)
    return x


def _per_side(value: Any, x: Tensor, name: str) -> Any:
    """A value for each end of each axis."""
    try:
        return np.broadcast_to(value, (x.ndim, 2))
    except ValueError:
        raise ModelError(
            f"{name} must be a number, a pair, or a pair for each axis of {x.shape}, not {value}"
        ) from None


def _parts(arrays: Iterable[TensorLike]) -> list[Tensor]:
    parts = promote(*arrays)
    if not parts:
        raise ModelError("needs at least one tensor")
    return parts

"""Checks and normalises the arguments that are known at trace time: shapes and axes."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from fedlane.errors import ModelError

Shape: TypeAlias = tuple[int, ...]
Ints: TypeAlias = int | Sequence[int]


def as_int(value: Any, name: str) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise ModelError(f"{name} takes integers, but got {value!r}") from None


def as_ints(value: Any, name: str) -> tuple[int, ...]:
    """One integer or a sequence of them, as a tuple."""
    if isinstance(value, np.ndarray):
        value = value.tolist()
    items = value if isinstance(value, tuple | list | range) else (value,)
    return tuple([as_int(item, name) for item in items])


def as_sizes(value: Any, name: str = "shape") -> Shape:
    sizes = as_ints(value, name)
    if any(size < 0 for size in sizes):
        raise ModelError(f"{name} must not be negative, but is {value}")
    return sizes


def as_axis(axis: Any, shape: Shape, added: int = 0) -> int:
    """A non-negative axis of `shape`, or of a result that has `added` more axes."""
    position, rank = as_int(axis, "axis"), len(shape) + added
    if not -rank <= position < rank:
        raise ModelError(f"axis {position} is out of range for shape {shape}")
    return position % rank


def as_axes(axis: Ints | None, shape: Shape, added: int = 0) -> tuple[int, ...]:
    """Distinct, non-negative axes in the order given. None means all."""
    if axis is None:
        return tuple(range(len(shape)))
    axes = tuple([as_axis(item, shape, added) for item in as_ints(axis, "axis")])
    if len(set(axes)) < len(axes):
        raise ModelError(f"{axis} names an axis of shape {shape} twice")
    return axes


def broadcast_shapes(*shapes: Shape) -> Shape:
    result = shapes[0]
    for shape in shapes[1:]:
        if shape == result or not shape:
            continue
        rank = max(len(shape), len(result))
        pairs = list(zip(with_rank(result, rank), with_rank(shape, rank), strict=True))
        if any(m != n and m != 1 and n != 1 for m, n in pairs):
            raise ModelError(f"shapes {listed(shapes)} do not broadcast together")
        result = tuple([n if m == 1 else m for m, n in pairs])
    return result


def broadcasts_to(shape: Shape, target: Shape) -> bool:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(m in (1, n) for m, n in pairs)


def with_rank(shape: Shape, rank: int) -> Shape:
    """`shape`, with ones in front if it has fewer than `rank` axes."""
    return (1,) * (rank - len(shape)) + shape


def splice(shape: Shape, axis: int, *sizes: int) -> Shape:
    """`shape`, with `sizes` in the place of one axis."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def listed(shapes: Sequence[Shape]) -> str:
    return " and ".join(map(str, shapes))

"""Turns arguments into tensors, and records the worker's ops. A trace must be open."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from fedlane._src.ops.arguments import Shape, broadcast_shapes, broadcasts_to, listed, splice
from fedlane._src.specs import BOOL, FLOAT32, INT32, Array
from fedlane._src.tracing import dtypes
from fedlane._src.tracing.dtypes import DType
from fedlane._src.tracing.tensor import Tensor
from fedlane._src.tracing.trace import current_trace
from fedlane.errors import ModelError

TensorLike: TypeAlias = Tensor | Array | np.generic | float | Sequence[Any]


def emit(
    op: str, inputs: Sequence[Tensor], dtype: DType, shape: Shape, /, **attributes: Any
) -> Tensor:
    """Records an op that has one output."""
    return current_trace().add(op, inputs, ((dtype, shape),), attributes)[0]


def operand(value: TensorLike) -> Tensor | Array:
    """A tensor, or an array that is still free to take the dtype of the other operands."""
    if isinstance(value, Tensor):
        return current_trace().lift(value)
    if isinstance(value, list | tuple) and _holds_tensor(value):
        return stacked(promote(*value), 0)
    return dtypes.as_array(value)


def known(value: TensorLike) -> Tensor | Array:
    """The values, if they are known at trace time; else the tensor."""
    x = operand(value)
    constant = current_trace().constant_value(x) if isinstance(x, Tensor) else None
    return x if constant is None else constant


def tensor(value: TensorLike, dtype: DType | None = None) -> Tensor:
    """`value` as a tensor, in its own dtype unless one is given."""
    x = operand(value)
    return _in_dtype(x, dtypes.common(x.dtype) if dtype is None else dtype)


def floating(value: TensorLike) -> Tensor:
    return tensor(value, FLOAT32)


def numeric(value: TensorLike) -> Tensor:
    """`value` as a tensor, with bools counted as integers."""
    return promote(value, at_least=INT32)[0]


def promote(*values: TensorLike, at_least: DType = BOOL) -> list[Tensor]:
    """The values as tensors of one dtype."""
    operands = [operand(value) for value in values]
    dtype = dtypes.common(at_least, *[x.dtype for x in operands])
    return [_in_dtype(x, dtype) for x in operands]


def elementwise(op: str, *operands: Tensor, dtype: DType | None = None) -> Tensor:
    """Records a broadcasting op. Its dtype is the last operand's unless one is given."""
    shape = broadcast_shapes(*[x.shape for x in operands])
    return emit(op, operands, operands[-1].dtype if dtype is None else dtype, shape)


def reshaped(x: Tensor, shape: Shape) -> Tensor:
    producer = current_trace().producer(x)
    if shape != x.shape and producer is not None and producer[0] == "reshape":
        (x,) = producer[1]
    return x if shape == x.shape else emit("reshape", [x], x.dtype, shape, shape=shape)


def transposed(x: Tensor, permutation: Sequence[int]) -> Tensor:
    shape = tuple([x.shape[axis] for axis in permutation])
    moved = [axis for axis in permutation if x.shape[axis] != 1]
    if moved == sorted(moved):
        return reshaped(x, shape)
    return emit("transpose", [x], x.dtype, shape, permutation=tuple(permutation))


def broadcast(x: Tensor, shape: Shape) -> Tensor:
    if not broadcasts_to(x.shape, shape):
        raise ModelError(f"shape {x.shape} does not broadcast to {shape}")
    return x if shape == x.shape else emit("broadcast_to", [x], x.dtype, shape, shape=shape)


def sliced(x: Tensor, ranges: dict[int, range]) -> Tensor:
    """Keeps the positions in `ranges[axis]`, and all of every other axis."""
    kept = [ranges.get(axis, range(size)) for axis, size in enumerate(x.shape)]
    if all(positions == range(size) for positions, size in zip(kept, x.shape, strict=True)):
        return x
    starts = [positions.start if positions else 0 for positions in kept]
    steps = [positions.step if len(positions) > 1 else 1 for positions in kept]
    sizes = tuple([len(positions) for positions in kept])
    return emit("slice", [x], x.dtype, sizes, starts=starts, steps=steps, sizes=sizes)


def gathered(x: Tensor, indices: Tensor, axis: int, batch_dims: int = 0) -> Tensor:
    shape = splice(x.shape, axis, *indices.shape[batch_dims:])
    return emit("gather", [x, indices], x.dtype, shape, axis=axis, batch_dims=batch_dims)


def concatenated(parts: Sequence[Tensor], axis: int) -> Tensor:
    first = parts[0]
    for part in parts[1:]:
        if part.ndim != first.ndim or splice(part.shape, axis) != splice(first.shape, axis):
            raise ModelError(
                f"shapes {listed([first.shape, part.shape])} may differ only in axis {axis}"
            )
    parts = [part for part in parts if part.shape[axis]] or [first]
    if len(parts) == 1:
        return parts[0]
    shape = splice(first.shape, axis, sum(part.shape[axis] for part in parts))
    return emit("concatenate", parts, first.dtype, shape, axis=axis)


def stacked(parts: Sequence[Tensor], axis: int) -> Tensor:
    shape = parts[0].shape
    for part in parts[1:]:
        if part.shape != shape:
            raise ModelError(f"shapes {listed([shape, part.shape])} must be equal")
    return concatenated([reshaped(part, (*shape[:axis], 1, *shape[axis:])) for part in parts], axis)


def _in_dtype(x: Tensor | Array, dtype: DType) -> Tensor:
    if not isinstance(x, Tensor):
        return current_trace().constant(x, dtype)
    if x.dtype == dtype:
        return x
    if dtype == BOOL:
        is_zero = elementwise("equal", x, tensor(0, x.dtype), dtype=BOOL)
        return elementwise("xor", is_zero, tensor(True))
    return emit("cast", [x], dtype, x.shape, dtype=dtype.name)


def _holds_tensor(items: Sequence[Any]) -> bool:
    return any(
        isinstance(item, Tensor) or (isinstance(item, list | tuple) and _holds_tensor(item))
        for item in items
    )

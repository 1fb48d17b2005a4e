"""Sorting. It is always stable, and NaN counts as the largest value."""

from __future__ import annotations

from fedlane._src.ops.arguments import as_int
from fedlane._src.ops.primitives import TensorLike, emit, gathered, numeric, sliced, tensor
from fedlane._src.ops.shapes import along_axis, flip, swapaxes
from fedlane._src.specs import INT32
from fedlane._src.tracing.evaluate import operation
from fedlane._src.tracing.tensor import Tensor
from fedlane.errors import ModelError


@operation
def argsort(a: TensorLike, axis: int | None = -1) -> Tensor:
    """The positions that put `a` in ascending order. Equal elements keep theirs."""
    x, axis = along_axis(tensor(a), axis)
    return swapaxes(_ascending(swapaxes(x, axis, -1)), axis, -1)


@operation
def sort(a: TensorLike, axis: int | None = -1) -> Tensor:
    """The elements in ascending order, NaN last."""
    x, axis = along_axis(tensor(a), axis)
    lines = swapaxes(x, axis, -1)
    return swapaxes(_pick(lines, _ascending(lines)), axis, -1)


@operation
def top_k(a: TensorLike, k: int, axis: int = -1) -> tuple[Tensor, Tensor]:
    """The `k` largest elements, largest first, and their positions. The earlier wins a tie."""
    a, k = tensor(a), as_int(k, "k")
    lines = swapaxes(a, axis, -1)
    size = lines.shape[-1]
    if not 0 <= k <= size:
        raise ModelError(f"cannot take k={k} elements along axis {axis} of shape {a.shape}")
    # Sorting the reversed lines, and reading from the end, puts the earlier of equals first.
    from_end = sliced(_ascending(flip(lines, -1)), {a.ndim - 1: range(size)[::-1][:k]})
    positions = size - 1 - from_end
    return swapaxes(_pick(lines, positions), axis, -1), swapaxes(positions, axis, -1)


def _ascending(lines: Tensor) -> Tensor:
    return emit("argsort", [numeric(lines)], INT32, lines.shape)


def _pick(lines: Tensor, positions: Tensor) -> Tensor:
    return gathered(lines, positions, lines.ndim - 1, batch_dims=lines.ndim - 1)

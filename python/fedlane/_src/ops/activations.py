"""The activations that are single ops of the worker."""

from __future__ import annotations

from fedlane._src.ops.arithmetic import maximum
from fedlane._src.ops.primitives import TensorLike, elementwise, emit, floating, numeric
from fedlane._src.ops.shapes import moveaxis
from fedlane._src.specs import FLOAT32
from fedlane._src.tracing.evaluate import operation
from fedlane._src.tracing.tensor import Tensor


@operation
def relu(x: TensorLike) -> Tensor:
    """`max(x, 0)`. Its gradient at 0 is 0."""
    x = numeric(x)
    return elementwise("relu", x) if x.dtype == FLOAT32 else maximum(x, 0)


@operation
def sigmoid(x: TensorLike) -> Tensor:
    """`1 / (1 + exp(-x))`."""
    return elementwise("sigmoid", floating(x))


@operation
def softmax(x: TensorLike, axis: int = -1) -> Tensor:
    """`exp(x)`, scaled to sum to 1 along an axis, without overflow."""
    return _along("softmax", x, axis)


@operation
def log_softmax(x: TensorLike, axis: int = -1) -> Tensor:
    """`log(softmax(x))`, finite even where the softmax rounds to 0."""
    return _along("log_softmax", x, axis)


def _along(op: str, x: TensorLike, axis: int) -> Tensor:
    lines = moveaxis(floating(x), axis, -1)
    return moveaxis(emit(op, [lines], FLOAT32, lines.shape), -1, axis)

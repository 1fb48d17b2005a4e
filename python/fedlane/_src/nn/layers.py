"""Layers, as functions of their input and their weights. Weights have Keras's layout."""

from __future__ import annotations

import math
import numbers

from fedlane._src.ops import random
from fedlane._src.ops.arguments import Ints, as_sizes, broadcasts_to
from fedlane._src.ops.checks import check_index
from fedlane._src.ops.logic import where
from fedlane._src.ops.primitives import TensorLike, floating, gathered, reshaped, tensor
from fedlane._src.ops.products import matmul
from fedlane._src.tracing.evaluate import operation
from fedlane._src.tracing.tensor import Tensor
from fedlane.errors import ModelError


@operation
def dense(x: TensorLike, kernel: TensorLike, bias: TensorLike | None = None) -> Tensor:
    """`x @ kernel + bias`, for a kernel of shape (inputs, units) and a bias of shape (units,)."""
    kernel = floating(kernel)
    if kernel.ndim != 2:
        raise ModelError(f"the kernel must have shape (inputs, units), not {kernel.shape}")
    return add_bias(matmul(x, kernel), bias, kernel)


@operation
def embedding(ids: TensorLike, table: TensorLike) -> Tensor:
    """The rows of `table` that `ids` name.

    An id that is not a whole number in [0, len(table)) is a DataError.
    """
    table = tensor(table)
    if table.ndim != 2:
        raise ModelError(f"the table must have shape (ids, width), not {table.shape}")
    return gathered(table, check_index(ids, len(table), "embedding id"), 0)


@operation
def flatten(x: TensorLike) -> Tensor:
    """Keeps the batch axis, and merges all others into one."""
    x = tensor(x)
    if not x.ndim:
        raise ModelError("needs a batch axis, but got shape ()")
    return reshaped(x, (len(x), math.prod(x.shape[1:])))


@operation
def dropout(
    x: TensorLike, rate: float, training: bool, *, noise_shape: Ints | None = None
) -> Tensor:
    """In training, zeroes each element with probability `rate`, and scales up the others.

    Along an axis where `noise_shape` is 1, elements are kept or dropped together.
    """
    x = floating(x)
    if not isinstance(rate, numbers.Real) or not 0 <= float(rate) <= 1:
        raise ModelError(f"rate must be a number in [0, 1], not {rate}")
    shape = x.shape if noise_shape is None else as_sizes(noise_shape, "noise_shape")
    if not broadcasts_to(shape, x.shape):
        raise ModelError(f"noise_shape {shape} does not broadcast to shape {x.shape}")
    if not training or float(rate) == 0:
        return x
    keep = 1 - float(rate)
    return where(random.bernoulli(keep, shape), x * (1 / keep if keep else 0.0), 0.0)


def add_bias(y: Tensor, bias: TensorLike | None, kernel: Tensor, axes: int = 1) -> Tensor:
    """Adds a bias that has the last `axes` axes of `y`, which `kernel` gave."""
    if bias is None:
        return y
    bias = floating(bias)
    if bias.shape != y.shape[-axes:]:
        raise ModelError(f"a bias of shape {bias.shape} does not fit a kernel of {kernel.shape}")
    return y + bias


def is_training(training: bool | None, *rates: float) -> bool:
    """For a layer with optional dropout, where a default of False would silently switch it off."""
    if training is None and any(isinstance(rate, numbers.Real) and rate for rate in rates):
        raise ModelError("a dropout rate needs training=True or training=False")
    return bool(training)

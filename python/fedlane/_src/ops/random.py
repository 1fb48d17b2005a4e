"""Random tensors, drawn by the worker from the trace's key."""

from __future__ import annotations

import math

import numpy as np

from fedlane._src.ops.arguments import Ints, Shape, as_sizes, broadcast_shapes, broadcasts_to
from fedlane._src.ops.arithmetic import sqrt
from fedlane._src.ops.primitives import TensorLike, emit, floating, known, operand
from fedlane._src.ops.transcendental import cos, log1p
from fedlane._src.specs import FLOAT32
from fedlane._src.tracing.evaluate import operation
from fedlane._src.tracing.tensor import Tensor
from fedlane._src.tracing.trace import current_trace
from fedlane.errors import ModelError


@operation
def uniform(low: TensorLike = 0.0, high: TensorLike = 1.0, size: Ints | None = None) -> Tensor:
    """Floats spread evenly from `low` up to `high`. The shape is `size`, or the bounds' own."""
    unit = _unit(_shape(size, low=low, high=high))
    if _is(low, 0) and _is(high, 1):
        return unit
    low = floating(low)
    return unit * (floating(high) - low) + low


@operation
def normal(loc: TensorLike = 0.0, scale: TensorLike = 1.0, size: Ints | None = None) -> Tensor:
    """Gaussian floats of mean `loc` and deviation `scale`. The shape is `size`, or theirs."""
    shape = _shape(size, loc=loc, scale=scale)
    _check_between(scale, "scale", 0, math.inf)
    # Box and Muller's transform. 1 - u is never 0.
    draws = sqrt(-2 * log1p(-_unit(shape))) * cos(2 * math.pi * _unit(shape))
    scaled = draws if _is(scale, 1) else draws * scale
    return scaled if _is(loc, 0) else scaled + loc


@operation
def bernoulli(p: TensorLike = 0.5, size: Ints | None = None) -> Tensor:
    """Bools that are true with probability `p`. The shape is `size`, or that of `p`."""
    shape = _shape(size, p=p)
    _check_between(p, "p", 0, 1)
    return _unit(shape) < p


def _unit(shape: Shape) -> Tensor:
    key, ordinal = current_trace().next_random_op()
    return emit("random_uniform", [key], FLOAT32, shape, shape=shape, ordinal=ordinal)


def _shape(size: Ints | None, **parameters: TensorLike) -> Shape:
    name, first = next(iter(parameters.items()))
    # TensorFlow and Keras take the shape first, which here would silently be a parameter.
    if size is None and isinstance(first, tuple | list) and all(type(n) is int for n in first):
        raise ModelError(f"{name}={first} looks like a shape; write size={first}")
    own = broadcast_shapes(*[operand(value).shape for value in parameters.values()])
    shape = own if size is None else as_sizes(size, "size")
    if not broadcasts_to(own, shape):
        raise ModelError(f"parameters of shape {own} do not broadcast to size {shape}")
    return shape


def _is(value: TensorLike, number: float) -> bool:
    return isinstance(value, int | float) and value == number


def _check_between(value: TensorLike, name: str, low: float, high: float) -> None:
    values = known(value)
    if not isinstance(values, Tensor) and not np.all((low <= values) & (values <= high)):
        raise ModelError(f"{name} must lie in [{low}, {high}], but is {values}")

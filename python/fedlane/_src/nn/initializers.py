"""First values for kernels of shape (..., inputs, outputs), as NumPy arrays."""

from __future__ import annotations

import math

import numpy as np

from fedlane._src.ops.arguments import Ints, Shape, as_sizes
from fedlane._src.specs import Array
from fedlane.errors import ModelError

# Of a standard normal distribution that is cut off at -2 and 2.
_TRUNCATED_DEVIATION = math.sqrt(
    1 - 4 * math.exp(-2) / math.sqrt(2 * math.pi) / math.erf(math.sqrt(2))
)


def glorot_uniform(shape: Ints, seed: int | np.random.Generator | None = None) -> Array:
    """Uniform float32 values of variance `2 / (fan_in + fan_out)`.

    Equal seeds give equal values, so pass one Generator to all the layers of a model.
    """
    sizes = as_sizes(shape)
    limit = math.sqrt(6 / max(sum(_fans(sizes)), 1))
    return np.random.default_rng(seed).uniform(-limit, limit, sizes).astype(np.float32)


def he_normal(shape: Ints, seed: int | np.random.Generator | None = None) -> Array:
    """Normal float32 values of variance `2 / fan_in`, cut off at two deviations as in Keras.

    Equal seeds give equal values, so pass one Generator to all the layers of a model.
    """
    sizes, generator = as_sizes(shape), np.random.default_rng(seed)
    values = generator.standard_normal(sizes)
    while (outside := np.abs(values) > 2).any():
        values[outside] = generator.standard_normal(int(outside.sum()))
    values *= math.sqrt(2 / max(_fans(sizes)[0], 1)) / _TRUNCATED_DEVIATION
    return values.astype(np.float32)


def orthogonal(shape: Ints, seed: int | np.random.Generator | None = None) -> Array:
    """A random float32 matrix with orthonormal rows or columns, as recurrent kernels start.

    All axes but the last count as its rows.
    """
    sizes = as_sizes(shape)
    if len(sizes) < 2:
        raise ModelError(f"orthogonal: needs at least two axes, but got shape {sizes}")
    rows, columns = math.prod(sizes[:-1]), sizes[-1]
    draws = np.random.default_rng(seed).standard_normal((max(rows, columns), min(rows, columns)))
    q, r = np.linalg.qr(draws)
    # Without the signs, the result would favour some directions.
    q = q * np.sign(np.diagonal(r))
    return np.ascontiguousarray(q if rows >= columns else q.T, np.float32).reshape(sizes)


def _fans(shape: Shape) -> tuple[int, int]:
    if len(shape) < 2:
        return math.prod(shape), math.prod(shape)
    window = math.prod(shape[:-2])
    return window * shape[-2], window * shape[-1]

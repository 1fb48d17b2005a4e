"""`keras.random`. The numbers come from the trace's key, so a seed generator has no state."""

from __future__ import annotations

import functools
import math
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np

from fedlane import nn, ops
from fedlane._src.keras_models import session
from fedlane._src.keras_models.routing import Rule, Table
from fedlane._src.keras_models.session import Refusal
from fedlane._src.keras_models.values import backend, graph_dtype, to_numpy
from fedlane._src.ops.primitives import floating
from fedlane._src.tracing.tensor import Tensor

RULES = Table()
NOT_TRACED = frozenset(["beta", "binomial", "gamma"])

# The chance that this many normal numbers all lie beyond two deviations is 2e-11.
_REDRAWS = 8


def refuse(*args: Any, **kwargs: Any) -> Any:
    raise Refusal("its random numbers would be the same in every step")


REFUSED = Rule(refuse, always=True)


def _fixed(seed: Any, name: str, *args: Any, **kwargs: Any) -> Tensor | None:
    """With an integer as its seed, Keras draws the same numbers in every step."""
    if not isinstance(seed, numbers.Integral):
        return None
    if any(isinstance(value, Tensor) for value in args):
        raise Refusal("an integer seed together with traced parameters")
    with session.suspended():
        drawn = getattr(backend().keras.random, name)(*args, **kwargs, seed=seed)
    return ops.asarray(to_numpy(drawn))


def _sampler(draw: Callable[..., Tensor]) -> Callable[..., Any]:
    """Adds `dtype` and `seed` to a function of a shape and two parameters."""

    @functools.wraps(draw)
    def rule(shape: Any, *args: Any, dtype: Any = None, seed: Any = None, **kwargs: Any) -> Any:
        shape = tuple(np.ravel(shape).astype(int).tolist())
        drawn = _fixed(seed, draw.__name__, shape, *args, **kwargs)
        drawn = draw(shape, *args, **kwargs) if drawn is None else drawn
        return ops.asarray(drawn, graph_dtype(dtype))

    return RULES.rule(always=True)(rule)


@_sampler
def normal(shape: Any, mean: Any = 0.0, stddev: Any = 1.0) -> Tensor:
    return ops.random.normal(mean, stddev, shape)


@_sampler
def uniform(shape: Any, minval: Any = 0.0, maxval: Any = 1.0) -> Tensor:
    return ops.random.uniform(minval, maxval, shape)


@_sampler
def randint(shape: Any, minval: Any, maxval: Any) -> Tensor:
    span = maxval - minval
    # Rounding can carry the product up to the span.
    offset = ops.minimum(ops.random.uniform(0.0, span, shape).astype(np.int32), span - 1)
    return ops.add(offset, minval)


@_sampler
def truncated_normal(shape: Any, mean: Any = 0.0, stddev: Any = 1.0) -> Tensor:
    drawn = ops.zeros(shape)
    for _ in range(_REDRAWS):
        candidate = ops.random.normal(size=shape)
        drawn = ops.where(abs(candidate) <= 2, candidate, drawn)
    return ops.add(drawn * stddev, mean)


@RULES.rule(always=True)
def categorical(logits: Any, num_samples: int, dtype: Any = "int32", seed: Any = None) -> Tensor:
    if (drawn := _fixed(seed, "categorical", logits, num_samples)) is not None:
        return drawn
    scores = floating(logits)[..., None, :]
    shape = (*scores.shape[:-2], num_samples, scores.shape[-1])
    gumbel = -ops.log(-ops.log(ops.random.uniform(math.ulp(1.0), 1.0, shape)))
    return ops.argmax(scores + gumbel, -1)


@RULES.rule(always=True)
def shuffle(x: Any, axis: int = 0, seed: Any = None) -> Tensor:
    if backend().name == "jax" and np.ndim(x) > 1:
        # There, each line along the axis gets an order of its own.
        shape = np.shape(x)
        orders = _fixed(seed, "shuffle", np.indices(shape)[axis], axis)
        if orders is None:
            orders = ops.argsort(ops.random.uniform(size=shape), axis)
        return ops.take_along_axis(x, orders, axis)
    count = np.shape(x)[axis]
    order = _fixed(seed, "shuffle", np.arange(count))
    return ops.take(
        x, ops.argsort(ops.random.uniform(size=count)) if order is None else order, axis
    )


@RULES.rule(always=True)
def dropout(inputs: Any, rate: Any, noise_shape: Any = None, seed: Any = None) -> Tensor:
    x = floating(inputs)
    shape = x.shape
    if noise_shape is not None:
        shape = tuple(x.shape[i] if size is None else size for i, size in enumerate(noise_shape))
    if isinstance(seed, numbers.Integral):
        ones = backend().keras.ops.ones(shape)
        return x * _fixed(seed, "dropout", ones, rate)
    if isinstance(rate, Tensor):
        return ops.where(ops.random.bernoulli(1 - rate, shape), x / (1 - rate), 0.0)
    return nn.dropout(x, float(rate), True, noise_shape=shape)

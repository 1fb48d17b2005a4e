"""Layer, RMS, group and batch normalisation."""

from __future__ import annotations

import math

from fedlane._src.ops.arguments import Ints, as_axes, as_axis, as_int
from fedlane._src.ops.arithmetic import rsqrt, square
from fedlane._src.ops.primitives import TensorLike, floating, reshaped
from fedlane._src.ops.reductions import mean
from fedlane._src.ops.shapes import moveaxis
from fedlane._src.ops.state import assign, latest_value
from fedlane._src.tracing.evaluate import operation
from fedlane._src.tracing.tensor import Tensor
from fedlane.errors import ModelError


@operation
def layer_norm(
    x: TensorLike,
    scale: TensorLike | None = None,
    offset: TensorLike | None = None,
    *,
    axis: Ints = -1,
    epsilon: float = 1e-5,
) -> Tensor:
    """Brings `x` to mean 0 and variance 1 over `axis`, then scales and shifts it.

    `scale` and `offset` have the sizes of those axes, or are None.
    """
    x = floating(x)
    axes = as_axes(axis, x.shape)
    _, variance, centred = _moments(x, axes)
    return _scale_and_shift(centred * rsqrt(variance + epsilon), scale, offset, axes)


@operation
def rms_norm(
    x: TensorLike, scale: TensorLike | None = None, *, axis: Ints = -1, epsilon: float = 1e-6
) -> Tensor:
    """Divides `x` by its root mean square over `axis`, then scales it."""
    x = floating(x)
    axes = as_axes(axis, x.shape)
    normalised = x * rsqrt(mean(square(x), axes, keepdims=True) + epsilon)
    return _scale_and_shift(normalised, scale, None, axes)


@operation
def group_norm(
    x: TensorLike,
    scale: TensorLike | None = None,
    offset: TensorLike | None = None,
    *,
    groups: int,
    axis: int = -1,
    epsilon: float = 1e-5,
) -> Tensor:
    """Normalises each group of neighbouring channels in each example, then scales and shifts.

    The channels lie along `axis`, and `scale` and `offset` have an entry for each, or are None.
    With as many groups as channels, this is instance normalisation.
    """
    x, groups = floating(x), as_int(groups, "groups")
    axis = as_axis(axis, x.shape)
    if axis == 0:
        raise ModelError(f"the channels of shape {x.shape} cannot lie along the batch's axis")
    if groups < 1 or x.shape[axis] % groups:
        raise ModelError(f"cannot split {x.shape[axis]} channels into {groups} groups")
    x = moveaxis(x, axis, -1)
    pixels = math.prod(x.shape[1:-1])
    grouped = reshaped(x, (len(x), pixels, groups, x.shape[-1] // groups))
    _, variance, centred = _moments(grouped, (1, 3))
    x = reshaped(centred * rsqrt(variance + epsilon), x.shape)
    return moveaxis(_scale_and_shift(x, scale, offset, (x.ndim - 1,)), -1, axis)


@operation
def batch_norm(
    x: TensorLike,
    scale: TensorLike | None,
    offset: TensorLike | None,
    moving_mean: TensorLike,
    moving_variance: TensorLike,
    training: bool,
    *,
    axis: int = -1,
    momentum: float = 0.99,
    epsilon: float = 1e-3,
) -> Tensor:
    """Normalises each channel of `axis`, with Keras's formula and defaults.

    In training it uses the batch's mean and biased variance, and assigns
    `momentum * old + (1 - momentum) * new` to the moving statistics, which must be non-trainable
    weights. Otherwise it uses those.
    """
    x, moving_mean, moving_variance = floating(x), floating(moving_mean), floating(moving_variance)
    if not 0 <= momentum <= 1:
        raise ModelError(f"momentum must lie in [0, 1], but is {momentum}")
    channels = as_axes(axis, x.shape)
    centred = x - _aligned(moving_mean, "moving_mean", x, channels)
    variance = _aligned(moving_variance, "moving_variance", x, channels)
    if training:
        average, variance, centred = _moments(x, [i for i in range(x.ndim) if i not in channels])
        for moving, new in ((moving_mean, average), (moving_variance, variance)):
            # A layer that is applied twice in a step updates its statistics twice.
            old = latest_value(moving)
            assign(moving, momentum * old + (1 - momentum) * reshaped(new, old.shape))
    return _scale_and_shift(centred * rsqrt(variance + epsilon), scale, offset, channels)


def _moments(x: Tensor, axes: Ints) -> tuple[Tensor, Tensor, Tensor]:
    """The mean, the variance, and `x` less its mean."""
    average = mean(x, axes, keepdims=True)
    centred = x - average
    return average, mean(square(centred), axes, keepdims=True), centred


def _scale_and_shift(
    x: Tensor, scale: TensorLike | None, offset: TensorLike | None, axes: tuple[int, ...]
) -> Tensor:
    if scale is not None:
        x = x * _aligned(scale, "scale", x, axes)
    return x if offset is None else x + _aligned(offset, "offset", x, axes)


def _aligned(weight: TensorLike, name: str, x: Tensor, axes: tuple[int, ...]) -> Tensor:
    """`weight`, shaped to broadcast along `axes` of `x`."""
    weight = floating(weight)
    expected = tuple([x.shape[i] for i in sorted(axes)])
    if weight.shape != expected:
        raise ModelError(f"{name} has shape {weight.shape}, but input {x.shape} needs {expected}")
    trailing = range(min(axes, default=x.ndim), x.ndim)
    return reshaped(weight, tuple([x.shape[i] if i in axes else 1 for i in trailing]))

"""The convolutions and poolings of `keras.ops.nn`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from fedlane import nn, ops
from fedlane._src.keras_models.routing import Table
from fedlane._src.keras_models.values import backend
from fedlane._src.tracing.tensor import Tensor

RULES = Table()


def channels_last(x: Any, data_format: str | None, function: Callable[[Tensor], Tensor]) -> Tensor:
    """Applies `function` to `x` with its channels last, wherever `data_format` has them."""
    if (data_format or backend().keras.config.image_data_format()) == "channels_last":
        return function(ops.asarray(x))
    return ops.moveaxis(function(ops.moveaxis(x, 1, -1)), -1, 1)


@RULES.rule()
def conv(
    inputs: Any,
    kernel: Any,
    strides: Any = 1,
    padding: str = "valid",
    data_format: str | None = None,
    dilation_rate: Any = 1,
) -> Tensor:
    def convolve(x: Tensor) -> Tensor:
        groups = max(x.shape[-1] // kernel.shape[-2], 1)
        return nn.conv(
            x, kernel, strides=strides, padding=padding, dilations=dilation_rate, groups=groups
        )

    return channels_last(inputs, data_format, convolve)


@RULES.rule()
def depthwise_conv(
    inputs: Any,
    kernel: Any,
    strides: Any = 1,
    padding: str = "valid",
    data_format: str | None = None,
    dilation_rate: Any = 1,
) -> Tensor:
    options = {"strides": strides, "padding": padding, "dilations": dilation_rate}
    return channels_last(inputs, data_format, lambda x: nn.depthwise_conv(x, kernel, **options))


@RULES.rule()
def separable_conv(
    inputs: Any,
    depthwise_kernel: Any,
    pointwise_kernel: Any,
    strides: Any = 1,
    padding: str = "valid",
    data_format: str | None = None,
    dilation_rate: Any = 1,
) -> Any:
    x = depthwise_conv(inputs, depthwise_kernel, strides, padding, data_format, dilation_rate)
    return conv(x, pointwise_kernel, data_format=data_format)


@RULES.rule()
def conv_transpose(
    inputs: Any,
    kernel: Any,
    strides: Any = 1,
    padding: str = "valid",
    output_padding: Any = None,
    data_format: str | None = None,
    dilation_rate: Any = 1,
) -> Tensor:
    window = kernel.shape[:-2]
    options = [np.broadcast_to(x, len(window)) for x in (strides, dilation_rate, output_padding)]
    crops = [_crop(padding, *axis) for axis in zip(window, *options, strict=True)]
    return channels_last(
        inputs,
        data_format,
        lambda x: nn.conv_transpose(
            x, kernel, strides=strides, padding=crops, dilations=dilation_rate
        ),
    )


def _crop(
    padding: str, size: int, stride: int, dilation: int, extra: int | None
) -> tuple[int, int]:
    """How much of the full transposed convolution Keras drops at each end of an axis."""
    span = (size - 1) * dilation + 1
    if padding == "valid":
        return 0, -(max(stride - span, 0) if extra is None else extra)
    excess = span - (stride if extra is None else span % 2 + extra)
    before = max(excess, 0) // 2
    return before, excess - before


def _pooling(name: str) -> Callable[..., Tensor]:
    def rule(
        inputs: Any,
        pool_size: Any,
        strides: Any = None,
        padding: str = "valid",
        data_format: str | None = None,
    ) -> Tensor:
        pool = getattr(nn, name)
        return channels_last(
            inputs, data_format, lambda x: pool(x, pool_size, strides=strides, padding=padding)
        )

    return rule


def _adaptive(name: str) -> Callable[..., Tensor]:
    def rule(inputs: Any, output_size: Any, data_format: str | None = None) -> Tensor:
        return channels_last(inputs, data_format, lambda x: getattr(nn, name)(x, output_size))

    return rule


RULES.add(
    max_pool=_pooling("max_pool"),
    average_pool=_pooling("avg_pool"),
    adaptive_max_pool=_adaptive("adaptive_max_pool"),
    adaptive_average_pool=_adaptive("adaptive_avg_pool"),
)


@RULES.rule()
def depth_to_space(x: Tensor, block_size: int, data_format: str = "channels_last") -> Tensor:
    def spread(x: Tensor) -> Tensor:
        rows, height, width, _ = x.shape
        if data_format == "channels_last":
            x = x.reshape(rows, height, width, block_size, block_size, -1)
        else:
            x = ops.moveaxis(x.reshape(rows, height, width, -1, block_size, block_size), 3, -1)
        return x.swapaxes(2, 3).reshape(rows, height * block_size, width * block_size, -1)

    return channels_last(x, data_format, spread)

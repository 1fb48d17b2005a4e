"""TensorFlow's functions of images, in the form of `tensorflow_rules`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fedlane import nn, ops
from fedlane._src.keras_models.routing import Table
from fedlane._src.keras_models.rules import image
from fedlane._src.keras_models.session import Refusal
from fedlane._src.tracing.tensor import Tensor

RULES = Table()


def _padding(padding: Any, size: int, span: int, stride: int) -> tuple[int, int]:
    """What a convolution adds before and after an axis of `size`."""
    if padding not in ("SAME", "VALID"):
        raise Refusal("explicit padding")
    total = max((-(-size // stride) - 1) * stride + span - size, 0) if padding == "SAME" else 0
    return total // 2, total - total // 2


@RULES.rule("image.extract_patches")
def extract_patches(
    x: Tensor, sizes: Sequence[int], strides: Sequence[int], rates: Sequence[int], padding: str
) -> Tensor:
    for axis in (2, 1):
        size, stride, rate = sizes[axis], strides[axis], rates[axis]
        span = (size - 1) * rate + 1
        widths = [(0, 0)] * x.ndim
        widths[axis] = _padding(padding, x.shape[axis], span, stride)
        x = ops.pad(x, widths)
        if size == stride == span and x.shape[axis] % size == 0:
            x = x.reshape(*x.shape[:axis], -1, size, *x.shape[axis + 1 :])
        else:
            starts = np.arange(0, x.shape[axis] - span + 1, stride)
            x = ops.take(x, starts[:, None] + rate * np.arange(size), axis)
    x = ops.swapaxes(x, 2, 3)
    return x.reshape(*x.shape[:3], -1)


@RULES.rule("nn.depth_to_space")
def depth_to_space(x: Tensor, block: int) -> Tensor:
    count, height, width, _ = x.shape
    x = ops.swapaxes(x.reshape(count, height, width, block, block, -1), 2, 3)
    return x.reshape(count, height * block, width * block, -1)


@RULES.rule("nn.space_to_depth")
def space_to_depth(x: Tensor, block: int) -> Any:
    window = (1, block, block, 1)
    return extract_patches(x, window, window, (1, 1, 1, 1), "VALID")


@RULES.rule("nn.conv2d_transpose")
def conv2d_transpose(x: Any, kernel: Any, shape: Any, strides: Any, padding: Any) -> Tensor:
    strides = np.ravel(strides).tolist()
    strides = strides[1:3] if len(strides) == 4 else (strides * 2)[:2]
    crops = []
    for axis, stride in enumerate(strides):
        size, span = int(shape[axis + 1]), np.shape(kernel)[axis]
        before = _padding(padding, size, span, stride)[0]
        crops.append((before, (np.shape(x)[axis + 1] - 1) * stride + span - before - size))
    return nn.conv_transpose(x, kernel, strides=strides, padding=crops)


@RULES.rule("nn.local_response_normalization")
def local_response_normalization(
    x: Tensor, radius: int, bias: float, alpha: float, beta: float
) -> Tensor:
    channels = np.arange(x.shape[-1])
    is_near = (abs(channels[:, None] - channels) <= radius).astype(np.float32)
    return x / (bias + alpha * ((x * x) @ is_near)) ** beta


@RULES.rule("image.per_image_standardization")
def per_image_standardization(x: Tensor) -> Tensor:
    x, axes = x.astype(np.float32), (-3, -2, -1)
    least = 1 / math.sqrt(math.prod(x.shape[-3:]))
    return (x - ops.mean(x, axes, keepdims=True)) / ops.maximum(
        ops.std(x, axes, keepdims=True), least
    )


@RULES.rule("image.rgb_to_grayscale")
def rgb_to_grayscale(x: Tensor) -> Any:
    if x.dtype != np.float32:
        raise Refusal("an image of integers")
    return image.rgb_to_grayscale(x, "channels_last")

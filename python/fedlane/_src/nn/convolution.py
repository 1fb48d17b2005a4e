"""Convolutions of inputs (batch, *spatial, channels), over any number of spatial axes."""

from __future__ import annotations

import math

from fedlane._src.nn.layers import add_bias
from fedlane._src.nn.windows import (
    Padding,
    Pairs,
    Windows,
    explicit_pads,
    images,
    per_axis,
    windows_of,
)
from fedlane._src.ops.arguments import Ints, as_int
from fedlane._src.ops.joining import pad, repeat
from fedlane._src.ops.primitives import TensorLike, emit, floating, reshaped, sliced
from fedlane._src.ops.products import matmul
from fedlane._src.specs import FLOAT32
from fedlane._src.tracing.evaluate import operation
from fedlane._src.tracing.tensor import Tensor
from fedlane.errors import ModelError


@operation
def conv(
    x: TensorLike,
    kernel: TensorLike,
    bias: TensorLike | None = None,
    *,
    strides: Ints = 1,
    padding: Padding = "valid",
    dilations: Ints = 1,
    groups: int = 1,
) -> Tensor:
    """Slides a kernel over an input of shape (batch, *spatial, channels), without flipping it.

    Args:
        x: The input, with one or more spatial axes.
        kernel: Of shape (*window, channels / groups, filters).
        bias: Of shape (filters,), or None.
        strides: The distance between windows: one number, or one for each spatial axis.
        padding: "valid" for none; "same" for `ceil(size / stride)` outputs, with an odd zero at the
            end; "causal" for zeros in front only; a number; or a `(before, after)` pair for each
            spatial axis.
        dilations: The distance between the elements of a window.
        groups: Splits channels and filters into this many independent convolutions.
    """
    x, kernel, groups = _operands(x, kernel, groups, "channels / groups, filters")
    channels, filters = x.shape[-1], kernel.shape[-1]
    if kernel.shape[-2] * groups != channels:
        raise _wrong_channels(x, kernel, kernel.shape[-2] * groups)
    windows = windows_of(x, kernel.shape[:-2], strides, dilations).padded(padding, x)
    shape = (len(x), *windows.counts(x), filters)
    if groups == 1 and math.prod(windows.sizes) == 1:
        x = pad(x, [(0, 0), *windows.pads, (0, 0)])
        steps = enumerate(windows.strides, 1)
        x = sliced(x, {axis: range(0, x.shape[axis], stride) for axis, stride in steps})
        return add_bias(matmul(x, reshaped(kernel, (channels, filters))), bias, kernel)
    if 1 < groups == channels < filters:
        # The worker's depthwise kernel takes one filter for each channel.
        x, groups = repeat(x, filters // channels, -1), filters
    y = emit("conv", [x, kernel], FLOAT32, shape, groups=groups, **windows.attributes())
    return add_bias(y, bias, kernel)


@operation
def depthwise_conv(
    x: TensorLike,
    kernel: TensorLike,
    bias: TensorLike | None = None,
    *,
    strides: Ints = 1,
    padding: Padding = "valid",
    dilations: Ints = 1,
) -> Tensor:
    """Convolves each channel on its own, with a kernel of shape (*window, channels, multiplier).

    The result has `multiplier` neighbouring channels for each of the input's. The other arguments
    are those of `conv`.
    """
    x, kernel, _ = _operands(x, kernel, 1, "channels, multiplier")
    *window, channels, multiplier = kernel.shape
    if channels != x.shape[-1]:
        raise _wrong_channels(x, kernel, channels)
    grouped = reshaped(kernel, (*window, 1, channels * multiplier))
    y = conv(x, grouped, strides=strides, padding=padding, dilations=dilations, groups=channels)
    return add_bias(y, bias, kernel)


@operation
def conv_transpose(
    x: TensorLike,
    kernel: TensorLike,
    bias: TensorLike | None = None,
    *,
    strides: Ints = 1,
    padding: Padding = "valid",
    output_padding: Ints = 0,
    dilations: Ints = 1,
    groups: int = 1,
) -> Tensor:
    """The transpose of `conv`: each input adds a window to the result, which strides enlarge.

    The kernel has shape (*window, filters / groups, channels). With "valid" padding an axis has
    `(size - 1) * stride + (window - 1) * dilation + 1` outputs, and with "same", `size * stride`.
    Numbers crop the former, or extend it if negative. `output_padding` moves the end outward.
    """
    x, kernel, groups = _operands(x, kernel, groups, "filters / groups, channels")
    if kernel.shape[-1] != x.shape[-1]:
        raise _wrong_channels(x, kernel, kernel.shape[-1])
    windows = windows_of(x, kernel.shape[:-2], strides, dilations)
    extra = per_axis(output_padding, x, "output_padding", least=0)
    crops = [(a, b - n) for (a, b), n in zip(_crops(padding, windows), extra, strict=True)]
    axes = zip(x.shape[1:-1], windows.strides, windows.spans, strict=True)
    full = [(size - 1) * stride + span for size, stride, span in axes]
    if 0 in x.shape[1:-1] or any(sum(crop) >= n for crop, n in zip(crops, full, strict=True)):
        raise ModelError(f"padding {padding} leaves no result for an input of shape {x.shape}")

    # The worker crops, provided that something is left. What remains to do is an extension.
    inner = [(max(before, 0), max(after, 0)) for before, after in crops]
    pads = tuple([crop if sum(crop) < n else (0, 0) for crop, n in zip(inner, full, strict=True)])
    sizes = [n - sum(crop) for n, crop in zip(full, pads, strict=True)]
    shape = (len(x), *sizes, kernel.shape[-2] * groups)
    attributes = windows._replace(pads=pads).attributes()
    y = emit(
        "conv_transpose", [kernel, x], FLOAT32, shape, groups=groups, shape=shape, **attributes
    )
    remaining = tuple([(a - c, b - d) for (a, b), (c, d) in zip(crops, pads, strict=True)])
    return add_bias(_cropped(y, remaining), bias, kernel)


def _operands(
    x: TensorLike, kernel: TensorLike, groups: int, last_axes: str
) -> tuple[Tensor, Tensor, int]:
    x, kernel, groups = images(x), floating(kernel), as_int(groups, "groups")
    if kernel.ndim != x.ndim or not kernel.size:
        raise ModelError(
            f"an input of shape {x.shape} needs a kernel of shape (*window, {last_axes}) with "
            f"{x.ndim} axes, none empty, not {kernel.shape}"
        )
    if groups < 1 or kernel.shape[-1] % groups:
        raise ModelError(
            f"cannot split the last axis of a kernel of shape {kernel.shape} into {groups} groups"
        )
    return x, kernel, groups


def _wrong_channels(x: Tensor, kernel: Tensor, expected: int) -> ModelError:
    return ModelError(
        f"a kernel of shape {kernel.shape} takes {expected} channels here, but an input of shape "
        f"{x.shape} has {x.shape[-1]}; channels come last"
    )


def _crops(padding: Padding, windows: Windows) -> Pairs:
    """What a transposed convolution's `padding` takes from each end of the full result."""
    if not isinstance(padding, str):
        return explicit_pads(padding, len(windows.sizes))
    if padding == "valid":
        return ((0, 0),) * len(windows.sizes)
    if padding != "same":
        raise ModelError(f"padding {padding!r} is not one of 'valid' and 'same'")
    totals = [span - stride for span, stride in zip(windows.spans, windows.strides, strict=True)]
    return tuple([(max(total, 0) // 2, total - max(total, 0) // 2) for total in totals])


def _cropped(y: Tensor, crops: Pairs) -> Tensor:
    """A negative crop adds zeros."""
    y = pad(y, [(0, 0), *[(max(-a, 0), max(-b, 0)) for a, b in crops], (0, 0)])
    ends = enumerate(crops, 1)
    return sliced(y, {axis: range(max(a, 0), y.shape[axis] - max(b, 0)) for axis, (a, b) in ends})

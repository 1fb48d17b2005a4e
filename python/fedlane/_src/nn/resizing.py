"""Changes the spatial size of inputs (batch, *spatial, channels)."""

from __future__ import annotations

import numpy as np

from fedlane._src.nn.windows import images, per_axis
from fedlane._src.ops.arguments import Ints
from fedlane._src.ops.joining import repeat
from fedlane._src.ops.primitives import TensorLike, gathered, tensor
from fedlane._src.specs import FLOAT32, INT32
from fedlane._src.tracing.evaluate import operation
from fedlane._src.tracing.tensor import Tensor
from fedlane.errors import ModelError

_METHODS = ("nearest", "nearest-exact", "bilinear")


@operation
def resize(
    x: TensorLike, size: Ints, method: str = "nearest", *, align_corners: bool = False
) -> Tensor:
    """Resamples the spatial axes to `size`, without antialiasing.

    "nearest" takes the pixel under each new pixel's corner, as torch does, and "nearest-exact" the
    one under its centre, as Keras does. "bilinear" interpolates linearly along each axis, however
    many there are; with `align_corners`, the first and last pixels keep their centres.
    """
    x = images(x)
    if method not in _METHODS:
        raise ModelError(f"method {method!r} is not one of {_METHODS}")
    if align_corners and method != "bilinear":
        raise ModelError(f"align_corners has no meaning for method {method!r}")
    if 0 in x.shape[1:-1]:
        raise ModelError(f"an input of shape {x.shape} has nothing to resize")
    for axis, count in enumerate(per_axis(size, x, "size"), 1):
        if count == x.shape[axis]:
            continue
        if method == "bilinear":
            x = _interpolated(x, axis, count, align_corners)
        else:
            x = _nearest(x, axis, count, 0.5 if method == "nearest-exact" else 0.0)
    return x


def _nearest(x: Tensor, axis: int, count: int, offset: float) -> Tensor:
    length = x.shape[axis]
    if count % length == 0:
        return repeat(x, count // length, axis)
    # In float32, like the frameworks, so that a position on a border falls to the same side.
    positions = (np.arange(count) + offset).astype(FLOAT32) * np.float32(length / count)
    return gathered(x, tensor(np.minimum(positions.astype(INT32), length - 1)), axis)


def _interpolated(x: Tensor, axis: int, count: int, align_corners: bool) -> Tensor:
    last = x.shape[axis] - 1
    if align_corners:
        positions = np.linspace(0, last, count)
    else:
        positions = np.clip((np.arange(count) + 0.5) * x.shape[axis] / count - 0.5, 0, last)
    below = positions.astype(INT32)
    share = (positions - below).reshape(count, *[1] * (x.ndim - axis - 1))
    low, high = (gathered(x, tensor(i), axis) for i in (below, np.minimum(below + 1, last)))
    return low * (1 - share) + high * share

"""`keras.ops.image`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from fedlane import ops
from fedlane._src.keras_models import session
from fedlane._src.keras_models.routing import Table
from fedlane._src.keras_models.rules.windows import channels_last
from fedlane._src.keras_models.session import Refusal
from fedlane._src.keras_models.values import backend, to_numpy
from fedlane._src.ops.primitives import floating
from fedlane._src.tracing.tensor import Tensor

RULES = Table()

_LUMINANCE = np.array([[0.2989], [0.587], [0.114]], np.float32)


def _on_images(images: Any, data_format: Any, function: Callable[[Tensor], Tensor]) -> Tensor:
    x = floating(images)
    if x.ndim == 3:
        return channels_last(x[None], data_format, function)[0]
    return channels_last(x, data_format, function)


@RULES.rule()
def rgb_to_grayscale(images: Any, data_format: str | None = None) -> Tensor:
    return _on_images(images, data_format, lambda x: x if x.shape[-1] == 1 else x @ _LUMINANCE)


@RULES.rule()
def resize(
    images: Any,
    size: Any,
    interpolation: str = "bilinear",
    antialias: bool = False,
    crop_to_aspect_ratio: bool = False,
    pad_to_aspect_ratio: bool = False,
    fill_mode: str = "constant",
    fill_value: float = 0.0,
    data_format: str | None = None,
) -> Tensor:
    if pad_to_aspect_ratio:
        raise Refusal("pad_to_aspect_ratio=True")
    height, width = map(int, size)

    def scale(x: Tensor) -> Tensor:
        if crop_to_aspect_ratio:
            rows, columns = x.shape[1:3]
            kept_rows = max(min(rows, columns * height // width), 1)
            kept_columns = max(min(columns, rows * width // height), 1)
            top, left = (rows - kept_rows) // 2, (columns - kept_columns) // 2
            x = x[:, top : top + kept_rows, left : left + kept_columns]
        for axis, count in ((1, height), (2, width)):
            mix = _mixing(x.shape[axis], count, interpolation, antialias)
            if np.isin(mix, (0, 1)).all():
                x = ops.take(x, mix.argmax(axis=1), axis)
            else:
                x = ops.moveaxis(ops.tensordot(mix, x, (1, axis)), 0, axis)
        return x

    return _on_images(images, data_format, scale)


def _mixing(old: int, new: int, interpolation: str, antialias: bool) -> Any:
    """The matrix that resizes one axis. The backends differ, so the real one is asked."""
    with session.suspended():
        matrix = backend().keras.ops.image.resize(
            np.eye(old, dtype=np.float32).reshape(1, old, 1, old),
            (new, 1),
            interpolation,
            antialias,
            data_format="channels_last",
        )
    return to_numpy(matrix).reshape(new, old)


@RULES.rule()
def affine_transform(
    images: Any,
    transform: Any,
    interpolation: str = "bilinear",
    fill_mode: str = "constant",
    fill_value: float = 0,
    data_format: str | None = None,
) -> Tensor:
    a0, a1, a2, b0, b1, b2, c0, c1 = floating(transform).reshape(-1, 8, 1, 1).swapaxes(0, 1)

    def warp(x: Tensor) -> Tensor:
        count, height, width, channels = x.shape
        v, u = np.arange(height)[:, None], np.arange(width)
        depth = c0 * u + c1 * v + 1
        pixels = x.reshape(count, height * width, channels)
        rows = _taps((b0 * u + b1 * v + b2) / depth, height, interpolation, fill_mode)
        columns = _taps((a0 * u + a1 * v + a2) / depth, width, interpolation, fill_mode)
        result = ops.zeros(())
        for row, row_weight, row_inside in rows:
            for column, column_weight, column_inside in columns:
                picks = (row * width + column).reshape(-1, height * width, 1)
                found = ops.take_along_axis(pixels, picks, 1).reshape(x.shape)
                if fill_mode == "constant":
                    found = ops.where((row_inside & column_inside)[..., None], found, fill_value)
                result = result + found * (row_weight * column_weight)[..., None]
        return result

    return _on_images(images, data_format, warp)


def _taps(
    position: Tensor, size: int, interpolation: str, fill_mode: str
) -> list[tuple[Tensor, Tensor, Tensor]]:
    """The pixels around `position`, each with its weight and whether it lies in the image."""
    if fill_mode not in ("constant", "nearest", "reflect"):
        raise Refusal(f"fill_mode={fill_mode!r}")
    if interpolation == "nearest":
        near = [(ops.floor(position + 0.5), ops.ones_like(position))]
    else:
        low = ops.floor(position)
        near = [(low, 1 - (position - low)), (low + 1, position - low)]
    taps = []
    for place, weight in near:
        index = place.astype(np.int32)
        inside = (index >= 0) & (index < size)
        if fill_mode == "reflect":
            index = ops.minimum(index % (2 * size), (-1 - index) % (2 * size))
        taps.append((ops.clip(index, 0, size - 1), weight, inside))
    return taps

"""Resampling."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from fedlane import nn, ops
from fedlane._src.specs import FLOAT32, Array
from fedlane._src.torch_models.lowerings.table import along, lowers, per_axis
from fedlane._src.torch_models.refusal import refuse_unless
from fedlane._src.tracing.tensor import Tensor

_LINEAR = ("linear", "bilinear", "trilinear")
_NEAREST = {"nearest": 0.0, "nearest-exact": 0.5}


@lowers("F.interpolate")
def _interpolate(
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    refuse_unless(not antialias, "with antialias=True")
    refuse_unless(mode in (*_LINEAR, *_NEAREST, "bicubic", "area"), f"with {mode=}")
    if (size is None) == (scale_factor is None):
        raise ValueError("give either size or scale_factor")
    lengths = input.shape[2:]
    if size is None:
        factors = np.broadcast_to(scale_factor, len(lengths)).tolist()
        size = [math.floor(n * factor) for n, factor in zip(lengths, factors, strict=True)]
    counts = per_axis(size, len(lengths))
    if scale_factor is None or recompute_scale_factor:
        factors = [count / n for count, n in zip(counts, lengths, strict=True)]

    x = ops.moveaxis(input, 1, -1)
    if mode == "area":
        return ops.moveaxis(nn.adaptive_avg_pool(x, counts), -1, 1)
    for axis, (count, factor) in enumerate(zip(counts, factors, strict=True), 1):
        if mode in _NEAREST:
            x = _nearest(x, axis, count, factor, _NEAREST[mode])
        elif count != x.shape[axis] or (mode == "bicubic" and factor != 1):
            if align_corners:
                centres = np.linspace(0, x.shape[axis] - 1, count)
            else:
                centres = (np.arange(count) + 0.5) / factor - 0.5
            x = _blended(x, axis, centres, mode == "bicubic")
    return ops.moveaxis(x, -1, 1)


def _nearest(x: Tensor, axis: int, count: int, factor: float, offset: float) -> Tensor:
    length = x.shape[axis]
    if count == length * factor and count % length == 0:
        return ops.repeat(x, count // length, axis)
    # In float32, like torch, so that a position on a border falls to the same side.
    positions = (np.arange(count) + offset).astype(FLOAT32) * np.float32(1 / factor)
    return ops.take(x, np.minimum(positions.astype(int), length - 1), axis)


def _blended(x: Tensor, axis: int, centres: Array, is_cubic: bool) -> Tensor:
    terms: list[Tensor] = []
    for step in (-1, 0, 1, 2) if is_cubic else (0, 1):
        sources = np.floor(centres).astype(int) + step
        distances = np.abs(centres - sources)
        shares = _cubic_kernel(distances) if is_cubic else 1 - distances
        neighbours = ops.take(x, np.clip(sources, 0, x.shape[axis] - 1), axis)
        terms.append(neighbours * along(shares, axis, x.ndim))
    return sum(terms[1:], terms[0])


def _cubic_kernel(d: Array, a: float = -0.75) -> Array:
    """Keys's cubic convolution kernel."""
    return np.where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4))


@lowers("F.affine_grid")
def _affine_grid(theta: Tensor, size: Any, align_corners: bool | None = None) -> Tensor:
    lines = [
        np.linspace(-1, 1, n) * (1 if align_corners and n > 1 else (n - 1) / n) for n in size[2:]
    ]
    points = np.stack([*np.meshgrid(*lines, indexing="ij")[::-1], np.ones(size[2:])], -1)
    return ops.moveaxis(ops.tensordot(theta, points, (2, -1)), 1, -1)


@lowers("F.grid_sample")
def _grid_sample(
    input: Tensor,
    grid: Tensor,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> Tensor:
    refuse_unless(mode in ("bilinear", "nearest"), f"with {mode=}")
    refuse_unless(padding_mode in ("zeros", "border"), f"with {padding_mode=}")
    points = grid.reshape(len(grid), -1, grid.shape[-1])
    # The flat position of each point's neighbours, and their shares.
    corners: list[tuple[Any, Any]] = [(0, 1.0)]
    for axis, n in enumerate(input.shape[2:]):
        unit = (points[..., -1 - axis] + 1) / 2
        place = unit * (n - 1) if align_corners else unit * n - 0.5
        place = ops.clip(place, 0, n - 1) if padding_mode == "border" else place
        low = ops.floor(place) if mode == "bilinear" else ops.round(place)
        sides = [(low, low + 1 - place), (low + 1, place - low)]
        corners = [
            (
                position * n + ops.clip(side, 0, n - 1).astype(int),
                ops.where((side >= 0) & (side < n), share * part, 0.0),
            )
            for position, share in corners
            for side, part in (sides if mode == "bilinear" else [(low, ops.ones(()))])
        ]
    pixels = input.reshape(*input.shape[:2], -1)
    terms = [ops.take_along_axis(pixels, at[:, None], 2) * share[:, None] for at, share in corners]
    return ops.reshape(sum(terms[1:], terms[0]), (*input.shape[:2], *grid.shape[1:-1]))

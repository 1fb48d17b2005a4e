"""Where the windows of a convolution or a pooling lie in an image."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from fedlane._src.ops.arguments import Ints, Shape, as_ints
from fedlane._src.ops.primitives import TensorLike, floating
from fedlane._src.tracing.tensor import Tensor
from fedlane.errors import ModelError

Padding: TypeAlias = str | int | Sequence[Ints]
Pairs: TypeAlias = tuple[tuple[int, int], ...]


class Windows(NamedTuple):
    """Each field has an entry for each spatial axis."""

    sizes: Shape
    strides: Shape
    dilations: Shape
    pads: Pairs = ()

    @property
    def spans(self) -> Shape:
        """From a window's first element to its last."""
        return tuple([(n - 1) * d + 1 for n, d in zip(self.sizes, self.dilations, strict=True)])

    def padded(self, padding: Padding, image: Tensor) -> Windows:
        """These windows, with the pads that `padding` means for `image`."""
        if not isinstance(padding, str):
            pads = explicit_pads(padding, len(self.sizes))
            if any(width < 0 for pair in pads for width in pair):
                raise ModelError(f"padding must not be negative, but is {padding}")
        elif padding == "valid":
            pads = ((0, 0),) * len(self.sizes)
        elif padding == "causal":
            pads = tuple([(span - 1, 0) for span in self.spans])
        elif padding == "same":
            axes = zip(image.shape[1:-1], self.spans, self.strides, strict=True)
            totals = [max(span - (size - 1) % stride - 1, 0) for size, span, stride in axes]
            pads = tuple([(total // 2, total - total // 2) for total in totals])
        else:
            raise ModelError(f"padding {padding!r} is not one of 'valid', 'same' and 'causal'")
        return self._replace(pads=pads)

    def counts(self, image: Tensor) -> Shape:
        """How many windows lie along each spatial axis of `image`."""
        padded = tuple([n + sum(pad) for n, pad in zip(image.shape[1:-1], self.pads, strict=True)])
        axes = list(zip(padded, self.spans, self.strides, strict=True))
        if any(span > size for size, span, _ in axes):
            raise ModelError(
                f"a window that spans {self.spans} does not fit in an input of shape "
                f"{image.shape}, whose spatial axes are {padded} with their padding"
            )
        return tuple([(size - span) // stride + 1 for size, span, stride in axes])

    def attributes(self) -> dict[str, Any]:
        """As the worker's ops take them."""
        return {
            "window": self.sizes,
            "strides": self.strides,
            "dilations": self.dilations,
            "pads_before": [before for before, _ in self.pads],
            "pads_after": [after for _, after in self.pads],
        }


def images(x: TensorLike) -> Tensor:
    x = floating(x)
    if x.ndim < 3:
        raise ModelError(f"the input must have shape (batch, *spatial, channels), not {x.shape}")
    return x


def windows_of(image: Tensor, sizes: Ints, strides: Ints, dilations: Ints) -> Windows:
    """Windows that have no pads yet."""
    return Windows(
        per_axis(sizes, image, "the window"),
        per_axis(strides, image, "strides"),
        per_axis(dilations, image, "dilations"),
    )


def per_axis(value: Ints, image: Tensor, name: str, least: int = 1) -> Shape:
    """One integer for each spatial axis. A single one counts for all."""
    rank, values = image.ndim - 2, as_ints(value, name)
    if len(values) not in (1, rank):
        raise ModelError(
            f"{name} {value} does not fit the {rank} spatial axes of an input of shape "
            f"{image.shape}"
        )
    if min(values) < least:
        raise ModelError(f"{name} must be at least {least}, but is {value}")
    return values * rank if len(values) == 1 else values


def explicit_pads(padding: int | Sequence[Ints], rank: int) -> Pairs:
    given = padding.tolist() if isinstance(padding, np.ndarray) else padding
    items = given if isinstance(given, Sequence) else [given] * rank
    widths = [as_ints(item, "padding") for item in items]
    if len(widths) != rank or any(len(width) not in (1, 2) for width in widths):
        raise ModelError(
            f"padding must be a name, a number, or a (before, after) pair for each of the {rank} "
            f"spatial axes, not {padding}"
        )
    return tuple([(width[0], width[-1]) for width in widths])

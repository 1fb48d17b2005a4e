"""Decides when an op can work on a transposed tensor as it is stored.

The primitives then record the op first and the transpose after it, where it may meet its inverse.
So a channels-first model keeps its activations channels-last from one convolution to the next. A
transpose that nothing reads any more is left out of the graph.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from fedlane._src.ops.arguments import Shape, with_rank
from fedlane._src.tracing.tensor import Tensor
from fedlane._src.tracing.trace import current_trace

Permutation: TypeAlias = tuple[int, ...]


class Stored(NamedTuple):
    """Axis `i` of some tensor is axis `permutation[i]` of `source`."""

    source: Tensor
    permutation: Permutation

    @property
    def is_channels_first(self) -> bool:
        """Whether images that are stored channels-last are seen channels-first."""
        rank = self.source.ndim
        channels_last = permuted(self.permutation, (0, *range(2, rank), 1))
        return only_reshapes(self.source.shape, channels_last)


def stored(x: Tensor) -> Stored | None:
    """What `x` is a transpose of, if it is one."""
    node = current_trace().node(x)
    if node is None or node.op != "transpose":
        return None
    return Stored(node.inputs[0], node.attributes["permutation"])


def permuted(values: Sequence[int], permutation: Sequence[int]) -> tuple[int, ...]:
    return tuple([values[axis] for axis in permutation])


def inverse(permutation: Sequence[int]) -> Permutation:
    """The permutation that undoes this one; for any other numbers, the one that sorts them."""
    return tuple(sorted(range(len(permutation)), key=permutation.__getitem__))


def only_reshapes(shape: Shape, permutation: Sequence[int]) -> bool:
    """Whether transposing leaves the elements in their order."""
    moved = [axis for axis in permutation if shape[axis] != 1]
    return 0 in shape or moved == sorted(moved)


def spread_source(x: Tensor, permutation: Sequence[int]) -> Tensor | None:
    """What `x` is a broadcast of, if transposing that instead would only reshape it."""
    node = current_trace().node(x)
    if node is None or node.op != "broadcast_to":
        return None
    (source,) = node.inputs
    return source if only_reshapes(with_rank(source.shape, len(permutation)), permutation) else None


def common_permutation(operands: Sequence[Tensor], leaders: Sequence[Tensor]) -> Permutation | None:
    """The transpose of one of the `leaders` that is worth moving behind an op on `operands`.

    It is if no other operand has to be transposed for it. For images, which most likely go on to
    a convolution, it is also if the others are no larger than the leader.
    """
    for leader in leaders:
        if (found := stored(leader)) is not None:
            back = inverse(found.permutation)
            cost = sum(x.size for x in operands if not _transposes_for_nothing(x, back))
            if cost <= (leader.size if found.is_channels_first else 0):
                return found.permutation
    return None


def reshape_as_stored(found: Stored, shape: Shape) -> tuple[Shape, Permutation] | None:
    """A reshape of the source and a transpose that give `shape`, if there are any.

    There are unless the new shape merges axes that are not neighbours in the source.
    """
    sizes = found.source.shape
    long_axes = [axis for axis, size in enumerate(sizes) if size != 1]
    runs: list[list[int]] = []
    for axis in (axis for axis in found.permutation if sizes[axis] != 1):
        if runs and long_axes.index(axis) == long_axes.index(runs[-1][-1]) + 1:
            runs[-1].append(axis)
        else:
            runs.append([axis])
    # For each new axis, where its run starts in the source. One of size 1 joins the run before.
    starts, start, remaining, later_runs = [], -1, 1, iter(runs)
    for size in shape:
        if remaining == 1 and size != 1:
            run = next(later_runs)
            start, remaining = run[0], math.prod(permuted(sizes, run))
        if remaining % size:
            return None
        remaining //= size
        starts.append(start)
    order = inverse(starts)
    return permuted(shape, order), inverse(order)


def _transposes_for_nothing(x: Tensor, permutation: Permutation) -> bool:
    """Whether transposing `x` leaves the graph with no more transposes than it has."""
    trace = current_trace()
    return (
        only_reshapes(with_rank(x.shape, len(permutation)), permutation)
        or stored(x) is not None
        or spread_source(x, permutation) is not None
        or (trace.lift(x), permutation) in trace.transposes
    )

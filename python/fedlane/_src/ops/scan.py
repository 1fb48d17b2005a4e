"""The loop of traced code."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from fedlane._src import structure
from fedlane._src.ops.arguments import as_sizes
from fedlane._src.ops.primitives import tensor
from fedlane._src.structure import Structure
from fedlane._src.tracing import dtypes
from fedlane._src.tracing.evaluate import eager_outside_trace
from fedlane._src.tracing.loop_body import LoopBody
from fedlane._src.tracing.tensor import Tensor
from fedlane._src.tracing.trace import MAX_ELEMENTS, current_trace
from fedlane.errors import ModelError


@eager_outside_trace
def scan(
    f: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """Runs `carry, y = f(carry, x)` for each `x` in `xs`; returns the last carry and all the `y`.

    As in JAX, `f` is traced, not called in each iteration. It may use tensors from outside, `grad`
    and `scan`. Its random ops draw new numbers in each iteration, and its `assign`s count in the
    order of the iterations.

    Args:
        f: Returns the next carry, with the same structure, shapes and dtypes, and a nested `y`.
        init: The first carry, which may be nested or None. A Python number takes the dtype that
            `f` gives it.
        xs: Nested tensors that are read along their first axis, or None.
        length: The number of iterations, if `xs` does not tell.
        reverse: Whether to go from the end of `xs` to its start. Each `y` stays beside its `x`.
    """
    given, carry_layout = structure.flatten(init)
    leaves, x_layout = structure.flatten(xs)
    firsts, sequences = [tensor(leaf) for leaf in given], [tensor(leaf) for leaf in leaves]
    count = _length(sequences, length)
    while True:
        body = LoopBody(current_trace(), count)
        carry = carry_layout.unflatten([body.carry(first) for first in firsts])
        x = x_layout.unflatten([body.slice_of(sequence) for sequence in sequences])
        with body:
            returned, y = _split(f(carry, x), carry_layout)
            nexts = [_widened(leaf, first) for leaf, first in zip(returned, firsts, strict=True)]
            leaves, y_layout = structure.flatten(y)
            slices = [tensor(leaf) for leaf in leaves]
        widened = [
            tensor(first, dtypes.common(first.dtype, new.dtype)) if _is_number(leaf) else first
            for leaf, first, new in zip(given, firsts, nexts, strict=True)
        ]
        if all(new.dtype == old.dtype for new, old in zip(widened, firsts, strict=True)):
            break
        firsts = widened
    _check_types(firsts, nexts, carry_layout)
    lasts, stacks = body.finish(nexts, slices, bool(reverse))
    return carry_layout.unflatten(lasts), y_layout.unflatten(stacks)


def _length(sequences: Sequence[Tensor], length: int | None) -> int:
    if any(not x.ndim for x in sequences):
        raise ModelError(
            "scan: xs holds a scalar, which has no axis to read along. A list is taken as nested "
            "values, so convert a list of numbers with np.asarray."
        )
    lengths = {len(x) for x in sequences}
    if length is not None:
        lengths.update(as_sizes([length], "scan: length"))
    if not lengths:
        raise ModelError("scan: needs xs or length, to know how often to run")
    if len(lengths) > 1:
        raise ModelError(
            f"scan: the first axes of xs, and length, must agree, but are {sorted(lengths)}"
        )
    if max(lengths) > MAX_ELEMENTS:
        raise ModelError(f"scan: can run at most {MAX_ELEMENTS:,} times, not {length:,}")
    return lengths.pop()


def _split(result: Any, layout: Structure) -> tuple[list[Any], Any]:
    """The leaves of the next carry, and `y`."""
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise ModelError(
            f"scan: f must return a pair (carry, y), not {result}; either of them may be None"
        )
    leaves, found = structure.flatten(result[0])
    # A list may become a tuple, and a dict may be filled in another order.
    if found.paths() != layout.paths():
        raise ModelError(
            f"scan: f changes the structure of the carry from {_outline(layout)} to "
            f"{_outline(found)}"
        )
    return leaves, result[1]


def _widened(leaf: Any, other: Tensor) -> Tensor:
    """`leaf` as a tensor. A Python number takes the dtype of `other`, if that is wider."""
    x = tensor(leaf)
    return tensor(leaf, dtypes.common(x.dtype, other.dtype)) if _is_number(leaf) else x


def _is_number(leaf: Any) -> bool:
    return type(leaf) in (bool, int, float)


def _check_types(firsts: Sequence[Tensor], nexts: Sequence[Tensor], layout: Structure) -> None:
    for path, first, new in zip(layout.paths(), firsts, nexts, strict=True):
        name = "carry" + "".join(f"[{key!r}]" for key in path)
        if new.shape != first.shape:
            raise ModelError(
                f"scan: f changes the shape of {name} from {first.shape} to {new.shape}. Give init "
                "the shape that it has later, or return what grows as y."
            )
        if new.dtype != first.dtype:
            raise ModelError(
                f"scan: f changes the dtype of {name} from {first.dtype} to {new.dtype}. Convert "
                "init or the result with astype."
            )


def _outline(layout: Structure) -> str:
    return repr(layout.unflatten(["tensor"] * len(layout.paths()))).replace("'tensor'", "tensor")

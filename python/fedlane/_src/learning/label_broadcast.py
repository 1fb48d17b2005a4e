"""Keeps a user's loss or metric from broadcasting (n,) against (n, 1) into (n, n).

No fixed reshape can do that: one function computes `output - label` and needs the labels as a
column, another `output[:, 0] - label` and needs them flat. So the function is traced on the labels
as they are, and again on the other shape if the trace shows the accident.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from fedlane._src import structure
from fedlane._src.tracing.tensor import Tensor
from fedlane._src.tracing.trace import current_trace
from fedlane._src.warn import warn
from fedlane.errors import ModelError


def call_with_aligned_labels(
    function: Callable[[Any, Any, Any], Any], label: Any, output: Any, sample_weight: Any
) -> Any:
    """Traces `function(label, output, sample_weight)`."""
    given, nesting = structure.flatten((label, sample_weight))
    originals, outputs = list(given), _tensors(output)
    reshaped: set[int] = set()
    while True:
        label, sample_weight = nesting.unflatten(given)
        result = function(label, output, sample_weight)
        accident = _find_accident(result, given, outputs, reshaped)
        if accident is None:
            _warn_if_spread(result, originals, outputs)
            return result
        position, shape = accident
        if position in reshaped:
            raise ModelError(
                f"A loss or metric combines labels or sample weights of shape "
                f"{given[position].shape} with predictions of shape {shape}, which broadcasts each "
                "example against all the others. Reshape one to the other."
            )
        reshaped.add(position)
        given[position] = given[position].reshape(shape)


def _find_accident(
    result: Any, given: list[Tensor], outputs: list[Tensor], reshaped: set[int]
) -> tuple[int, tuple[int, ...]] | None:
    """The position in `given` of a tensor that is spread, and the shape that it should have."""
    ancestors = list(_ancestors(_tensors(result), outputs))
    # In `output[arange(n), label]`, the labels meet row numbers rather than the predictions.
    indices = {id(operands[1]) for node, operands in ancestors if _op(node) == "gather"}
    for node, operands in ancestors:
        for data, other in itertools.permutations(operands, 2):
            for position, source in enumerate(given):
                shape = _shape_to_match(source, data, other, node)
                if shape is None or _comes_from(data, outputs):
                    continue
                settled = outputs + [given[i] for i in reshaped - {position}]
                is_row_numbers = id(node) in indices and not _comes_from(other, given)
                if is_row_numbers or _comes_from(other, settled):
                    return position, shape
    return None


def _shape_to_match(
    source: Tensor, data: Tensor, other: Tensor, result: Tensor
) -> tuple[int, ...] | None:
    """The shape that `source` needs, if `data` has it as given and is spread over `other`.

    `data` may have gained last axes, as from `one_hot`.
    """
    gained = data.ndim - source.ndim
    if gained < 0 or gained > other.ndim or data.shape[: source.ndim] != source.shape:
        return None
    shape = other.shape[: other.ndim - gained]
    if not _spreads(source.shape, shape, result.shape[: result.ndim - gained]):
        return None
    if not _comes_from(data, [source]):
        return None
    if gained and (
        source.shape != (*shape, 1)
        or any(
            x.shape[: source.ndim] != source.shape and _comes_from(x, [source])
            for x, _ in _ancestors([data], [source])
        )
    ):
        return None
    return shape


def _warn_if_spread(result: Any, given: list[Tensor], outputs: list[Tensor]) -> None:
    """For labels that the function itself reshaped, so that no shape of ours would help."""
    for node, operands in _ancestors(_tensors(result), outputs):
        for data, other in itertools.permutations(operands, 2):
            if (
                _spreads(data.shape, other.shape, node.shape)
                and _comes_from(data, given)
                and not _comes_from(data, outputs)
                and _comes_from(other, outputs)
            ):
                warn(
                    f"A loss or metric reshapes labels or sample weights to {data.shape} and "
                    f"combines them with predictions of shape {other.shape}, which broadcasts each "
                    "example against all the others. Give both one shape; or, if you mean every "
                    "pair, write a[:, None] and b[None, :]."
                )
                return


def _comes_from(x: Tensor, sources: list[Tensor]) -> bool:
    return any(current_trace().depends_on(x, source) for source in sources)


def _op(x: Tensor) -> str | None:
    producer = current_trace().producer(x)
    return None if producer is None else producer[0]


def _spreads(a: tuple[int, ...], b: tuple[int, ...], result: tuple[int, ...]) -> bool:
    """Whether shapes that differ by a last axis of size 1 broadcast to the larger `result`."""
    if ((*a, 1) != b and (*b, 1) != a) or math.prod(result) <= math.prod(a):
        return False
    try:
        return np.broadcast_shapes(a, b) == result
    except ValueError:
        return False


def _ancestors(
    results: list[Tensor], boundary: list[Tensor]
) -> Iterator[tuple[Tensor, tuple[Tensor, ...]]]:
    """Each tensor between `boundary` and `results`, with its operands."""
    seen = {id(x) for x in boundary}
    pending = list(results)
    while pending:
        tensor = pending.pop()
        producer = None if id(tensor) in seen else current_trace().producer(tensor)
        seen.add(id(tensor))
        if producer is not None:
            yield tensor, producer[1]
            pending.extend(producer[1])


def _tensors(value: Any) -> list[Tensor]:
    return [leaf for leaf in structure.flatten(value)[0] if isinstance(leaf, Tensor)]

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
from fedlane.errors import ModelError


def call_with_aligned_labels(
    function: Callable[[Any, Any, Any], Any], label: Any, output: Any, sample_weight: Any
) -> Any:
    """Traces `function(label, output, sample_weight)`."""
    given, nesting = structure.flatten((label, sample_weight))
    outputs = _tensors(output)
    reshaped: set[int] = set()
    while True:
        label, sample_weight = nesting.unflatten(given)
        result = function(label, output, sample_weight)
        accident = _find_accident(result, given, outputs, reshaped)
        if accident is None:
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

    def comes_from(x: Tensor, sources: list[Tensor]) -> bool:
        return any(current_trace().depends_on(x, source) for source in sources)

    for node, operands in _ancestors(_tensors(result), outputs):
        for data, other in itertools.permutations(operands, 2):
            if not _spreads(data.shape, other.shape, node.shape) or comes_from(data, outputs):
                continue
            for position, source in enumerate(given):
                settled = outputs + [given[i] for i in reshaped - {position}]
                # An operand of another shape than its source was reshaped on purpose.
                is_as_given = source.shape == data.shape and comes_from(data, [source])
                if is_as_given and comes_from(other, settled):
                    return position, other.shape
    return None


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

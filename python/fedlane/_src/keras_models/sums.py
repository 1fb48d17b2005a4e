"""Reads from a trace whether a metric's update only adds to its state."""

from __future__ import annotations

from collections.abc import Sequence

from fedlane._src.tracing.tensor import Tensor
from fedlane._src.tracing.trace import current_trace


def only_adds(after: Tensor, before: Tensor, state: Sequence[Tensor]) -> bool:
    """Whether `after` is `before` plus something that depends on nothing in `state`."""
    trace = current_trace()

    def is_free(x: Tensor) -> bool:
        return not any(trace.depends_on(x, part) for part in state)

    def is_sum(x: Tensor) -> bool:
        if x is before:
            return True
        op, operands = trace.producer(x) or ("", ())
        if op == "add":
            a, b = operands
            return (is_free(b) and is_sum(a)) or (is_free(a) and is_sum(b))
        if op == "subtract":
            return is_free(operands[1]) and is_sum(operands[0])
        if op == "select":
            return is_free(operands[0]) and all(map(is_sum, operands[1:]))
        return op in ("identity", "reshape") and is_sum(operands[0])

    return is_sum(after)

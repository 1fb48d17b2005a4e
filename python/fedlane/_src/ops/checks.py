"""Checks of values, which the worker makes as it runs."""

from __future__ import annotations

from fedlane._src.ops.primitives import TensorLike, emit, numeric
from fedlane._src.specs import INT32
from fedlane._src.tracing.evaluate import eager_outside_trace
from fedlane._src.tracing.tensor import Tensor
from fedlane._src.tracing.trace import current_trace


@eager_outside_trace
def check_index(x: TensorLike, limit: int, what: str) -> Tensor:
    """`x` as int32. A value that is not a whole number in [0, limit) fails with a DataError."""
    x = numeric(x)
    node = current_trace().node(x)
    if node is not None and node.op == "check_index" and node.attributes["limit"] <= limit:
        return x
    return emit("check_index", [x], INT32, x.shape, limit=limit, what=what)

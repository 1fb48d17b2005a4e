"""Updates of non-trainable weights."""

from __future__ import annotations

from fedlane._src.ops.primitives import TensorLike, operand, tensor
from fedlane._src.tracing import dtypes
from fedlane._src.tracing.evaluate import operation
from fedlane._src.tracing.tensor import Tensor
from fedlane._src.tracing.trace import current_trace
from fedlane.errors import ModelError


@operation
def assign(weight: TensorLike, value: TensorLike) -> Tensor:
    """Gives a non-trainable weight a new value, from the next batch on, and returns that value.

    For the rest of this batch `weight` reads as before. The last assignment counts.
    """
    weight, new = tensor(weight), operand(value)
    if new.shape != weight.shape:
        raise ModelError(f"the weight has shape {weight.shape}, but the value {new.shape}")
    if dtypes.common(weight.dtype, new.dtype) != weight.dtype:
        raise ModelError(
            f"the weight is {weight.dtype}, but the value {new.dtype}; convert it with astype"
        )
    new = tensor(new, weight.dtype)
    current_trace().assign(weight, new)
    return new


def latest_value(weight: Tensor) -> Tensor:
    """What `weight` will hold at the next batch, as far as the trace has come."""
    value = current_trace().assigned(weight)
    return weight if value is None else value

"""`keras.ops.math` and `keras.ops.linalg`."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from fedlane import ops
from fedlane._src.keras_models.routing import Table
from fedlane._src.keras_models.session import Refusal
from fedlane._src.tracing.tensor import Tensor

RULES, LINALG = Table(), Table()


class TopK(NamedTuple):
    values: Tensor
    indices: Tensor


RULES.add(
    erf=lambda x: ops.erf(x),
    erfc=lambda x: 1 - ops.erf(x),
    logsumexp=lambda x, axis=None, keepdims=False: ops.logsumexp(x, axis, keepdims=keepdims),
    rsqrt=lambda x: ops.rsqrt(x),
    top_k=lambda x, k, sorted=True, is_stable=True: TopK(*ops.top_k(x, k)),
)
LINALG.add(norm=lambda x, ord=None, axis=None, keepdims=False: ops.norm(x, ord, axis, keepdims))


@RULES.rule()
def extract_sequences(x: Tensor, sequence_length: int, sequence_stride: int) -> Tensor:
    starts = np.arange(0, x.shape[-1] - sequence_length + 1, sequence_stride)
    return ops.take(x, starts[:, None] + np.arange(sequence_length), -1)


@RULES.rule()
def segment_max(data: Any, segment_ids: Any, num_segments: Any = None, sorted: bool = False) -> Any:
    if num_segments is None:
        raise Refusal("it needs num_segments")
    members = ops.equal(np.arange(num_segments)[:, None], segment_ids)
    members = members.reshape(members.shape + (1,) * (np.ndim(data) - 1))
    return ops.where(members, data, -np.inf).max(1)

"""Connectionist temporal classification, by the forward algorithm of Graves et al. (2006)."""

from __future__ import annotations

import math
from typing import Any

from fedlane import ops
from fedlane._src.ops.checks import check_index
from fedlane._src.torch_models.lowerings.table import lowers
from fedlane._src.torch_models.memory import vanishing
from fedlane._src.tracing.tensor import Tensor

# The logarithm of 0, but with finite gradients.
_IMPOSSIBLE = -1e30


@lowers("F.ctc_loss")
def _ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    logs = log_probs if log_probs.ndim == 3 else log_probs[:, None]
    frames = check_index(ops.ravel(input_lengths), len(logs) + 1, "input length")
    lengths = check_index(ops.ravel(target_lengths), targets.shape[-1] + 1, "target length")
    places = ops.arange(targets.shape[-1])
    if targets.ndim == 1:
        starts = ops.cumsum(lengths) - lengths
        targets = ops.take(targets, starts[:, None] + places, mode="clip")
    labels = ops.where(places < lengths[:, None], targets, blank)
    labels = check_index(labels, logs.shape[2], "label")
    is_read = (ops.arange(len(logs))[:, None] < frames)[..., None]

    values = -_log_likelihoods(logs, labels, lengths, is_read, blank)
    # torch's gradient has this term too. Behind log_softmax it cancels.
    values = values + ops.sum(ops.where(is_read, vanishing(ops.exp(logs)), 0.0), (0, 2))
    values = ops.where(values > -_IMPOSSIBLE / 2, 0.0 if zero_infinity else math.inf, values)
    if reduction == "mean":
        return ops.mean(values / ops.maximum(lengths, 1))
    return ops.sum(values) if reduction == "sum" else values.reshape(log_probs.shape[1:-1])


def _log_likelihoods(
    logs: Tensor, labels: Tensor, lengths: Tensor, is_read: Tensor, blank: int
) -> Tensor:
    # A path's states are the labels, with a blank before, between and after them.
    states = ops.stack([ops.full_like(labels, blank), labels], -1).reshape(len(labels), -1)
    states = ops.pad(states, [(0, 0), (0, 1)], constant_values=blank)
    may_skip = states != _shifted(states, 2, blank)
    emissions = ops.maximum(ops.take_along_axis(logs, states[None], 2), _IMPOSSIBLE)

    def step(old: Tensor, inputs: tuple[Tensor, Tensor]) -> tuple[Tensor, None]:
        skipping = ops.where(may_skip, _shifted(old, 2, _IMPOSSIBLE), _IMPOSSIBLE)
        new = ops.logaddexp(ops.logaddexp(old, _shifted(old, 1, _IMPOSSIBLE)), skipping)
        return ops.where(inputs[1], ops.maximum(new + inputs[0], _IMPOSSIBLE), old), None

    places = ops.arange(states.shape[1])
    first = ops.broadcast_to(ops.where(places == 0, 0.0, _IMPOSSIBLE), states.shape)
    last, _ = ops.scan(step, first, (emissions, is_read))
    is_final = (places + 1) // 2 == lengths[:, None]
    return ops.logsumexp(ops.where(is_final, last, _IMPOSSIBLE), 1)


def _shifted(x: Tensor, count: int, fill: float) -> Tensor:
    return ops.pad(x, [(0, 0), (count, 0)], constant_values=fill)[:, :-count]

"""Tells logits from probabilities, by the ops that computed them."""

from __future__ import annotations

from fedlane._src.learning import targets
from fedlane._src.tracing.tensor import Tensor
from fedlane._src.tracing.trace import current_trace
from fedlane._src.warn import warn

_REARRANGING = ("reshape", "identity", "transpose", "slice", "broadcast_to")


def warn_if_logits(output: Tensor, consequence: str) -> None:
    """Warns if `output` comes straight from a linear layer, or from log_softmax."""
    op, _ = _origin(output)
    if op == "log_softmax" or is_linear_layer(output):
        source = "log_softmax" if op == "log_softmax" else "a linear layer"
        warn(
            f"The model's output comes straight from {source}, so it holds logits, but with "
            f"from_logits=False {consequence}. Pass from_logits=True, or end the model with "
            "softmax or sigmoid."
        )


def input_of(activation: str, output: Tensor) -> Tensor | None:
    """What `activation` was applied to, if `output` is its result or a reshape of that."""
    source = output
    while (producer := current_trace().producer(source)) is not None:
        op, inputs = producer
        if op == activation and (op == "sigmoid" or source.shape[-1:] == output.shape[-1:]):
            return targets.with_shape(inputs[0], output.shape)
        if op not in ("reshape", "identity"):
            break
        source = inputs[0]
    return None


def is_linear_layer(x: Tensor) -> bool:
    """Whether `x` is a product with a weight, perhaps plus a bias."""
    op, inputs = _origin(x)
    if op == "add":
        a, b = inputs
        return (_is_input(b) and is_linear_layer(a)) or (_is_input(a) and is_linear_layer(b))
    # A product of two computed values may well be a mixture of distributions.
    return op in ("matmul", "conv") and any(map(_is_input, inputs))


def _is_input(x: Tensor) -> bool:
    return _origin(x)[0] is None


def _origin(x: Tensor) -> tuple[str | None, tuple[Tensor, ...]]:
    """The op that computes the values of `x`, and its operands. None for a graph's input."""
    while (producer := current_trace().producer(x)) is not None:
        if producer[0] not in _REARRANGING:
            return producer
        x = producer[1][0]
    return None, ()

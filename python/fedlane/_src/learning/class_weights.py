"""Keras's `class_weight`: in training, each example's loss is weighted by its class."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from fedlane import ops
from fedlane._src import structure
from fedlane._src.learning import arguments, targets
from fedlane._src.learning.unsupported import UnsupportedError
from fedlane._src.ops.arguments import Shape
from fedlane._src.specs import FLOAT32, INT32
from fedlane._src.tracing.tensor import Tensor
from fedlane.errors import ModelError

_MAX_CLASS = 2**24


class ClassWeights:
    """A weight for each class number. A class that is not listed has weight 1."""

    def __init__(self, class_weight: Any) -> None:
        if not isinstance(class_weight, Mapping):
            raise ModelError(
                "class_weight must be a dict from class numbers to weights, such as "
                f"{{0: 1.0, 1: 5.0}}, not {arguments.a_type(class_weight)}. For a list of "
                "weights, write dict(enumerate(weights))."
            )
        given = {
            arguments.integer("Each class in class_weight", label, 0, _MAX_CLASS): arguments.real(
                f"class_weight[{label!r}]", weight, 0.0
            )
            for label, weight in class_weight.items()
        }
        # The last entry serves all other labels, such as -100 for one that is ignored.
        self._table = np.ones(max(given, default=0) + 2, FLOAT32)
        self._table[list(given)] = list(given.values())
        self._is_one_hot: dict[Shape, bool] = {}

    def is_one_hot(self, labels: Shape, output_shapes: Callable[[], list[Shape]]) -> bool:
        """Tells one-hot rows from sequences of class numbers: the former look like the output."""
        if len(labels) == 1 or labels[-1] == 1:
            return False
        if labels[1:] not in self._is_one_hot:
            self._is_one_hot[labels[1:]] = labels in output_shapes()
        if self._is_one_hot[labels[1:]] and len(labels) > 2:
            raise UnsupportedError(
                f"class_weight cannot tell which axis of labels of shape {labels} holds the "
                "classes. Use class numbers as labels, or put sample weights in the batches."
            )
        return self._is_one_hot[labels[1:]]

    def sample_weight(self, labels: Tensor, given: Tensor | None, is_one_hot: bool) -> Tensor:
        """The weights of the labels, times the `given` sample weights."""
        if is_one_hot:
            labels = ops.argmax(labels, axis=-1)
        elif labels.ndim > 1 and labels.shape[-1] == 1:
            labels = labels.reshape(labels.shape[:-1])
        labels = (ops.round(labels) if labels.dtype == FLOAT32 else labels).astype(INT32)
        other = len(self._table) - 1
        weights = ops.take(self._table, ops.where(labels < 0, other, ops.minimum(labels, other)))
        if given is None:
            return weights
        if given.ndim > weights.ndim and given.shape[weights.ndim] != 1:
            given, weights = weights, given
        return weights * targets.weights_for(weights, given)


def single_label(y: Any) -> Tensor:
    leaves: list[Tensor] = structure.flatten(y)[0]
    if len(leaves) != 1:
        raise ModelError(
            f"class_weight needs one array of labels, but a batch has {len(leaves)}. Put sample "
            "weights in the batches instead: (x, y, weight)."
        )
    return leaves[0]

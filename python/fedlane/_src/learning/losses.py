"""Losses, with Keras's names, arguments and formulas."""

from __future__ import annotations

import abc
import math
from typing import Any

from fedlane import ops
from fedlane._src.learning import arguments, crossentropy, targets
from fedlane._src.learning.eager import call_traced
from fedlane._src.specs import FLOAT32
from fedlane._src.tracing.tensor import Tensor
from fedlane.errors import ModelError

_MEAN = "sum_over_batch_size"
_REDUCTIONS = (_MEAN, "mean", "auto", "mean_with_sample_weight", "sum", "none", None)


class Loss(abc.ABC):
    """The base of all losses. A subclass writes `call` with `fl.ops`.

    The values of a batch are multiplied by their sample weights, and then reduced:

    - "sum_over_batch_size" (or "mean", "auto"): their sum over their number;
    - "mean_with_sample_weight": their sum over the sum of the weights;
    - "sum": their sum;
    - "none" or None: not at all.
    """

    def __init__(
        self, name: str | None = None, reduction: str | None = _MEAN, dtype: Any = None
    ) -> None:
        arguments.require_float32(dtype)
        self.reduction: str | None = arguments.choice("reduction", reduction, _REDUCTIONS)
        self.name = arguments.name_or_default(name, type(self))

    @abc.abstractmethod
    def call(self, y_true: Any, y_pred: Any) -> Any:
        """The loss of each example, from traced arrays."""

    def __call__(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        """The weighted, reduced loss, of traced arrays or of NumPy's."""
        return call_traced(self._reduce, y_true, y_pred, sample_weight)

    def _values(self, y_true: Any, y_pred: Any) -> tuple[Any, Tensor | None]:
        """The losses, and which of them count, unless all do."""
        return self.call(y_true, y_pred), None

    def _reduce(self, y_true: Any, y_pred: Any, sample_weight: Any) -> Tensor:
        values, kept = self._values(y_true, y_pred)
        return reduce_losses(as_losses(values), sample_weight, self.reduction, kept)


def as_losses(values: Any) -> Tensor:
    if values is None or isinstance(values, dict | list | tuple):
        raise ModelError(
            "The loss must return a scalar, or an array with a value for each example, not "
            f"{arguments.a_type(values)}."
        )
    return targets.as_floats(values, "the loss")


def reduce_losses(
    values: Tensor,
    sample_weight: Any = None,
    reduction: str | None = _MEAN,
    kept: Tensor | None = None,
) -> Tensor:
    """Weights and reduces `values`, of which only those that are `kept` count."""
    if values.ndim == 0 and sample_weight is not None and sample_weight.ndim:
        raise ModelError(
            "The data has sample weights, but the loss returns one number and does not use them. "
            "Return a value for each example, or take a sample_weight argument and apply it."
        )
    weights = targets.weights_for(values, sample_weight, kept)
    if weights is not None:
        values = values * weights
    if reduction in ("none", None) or values.ndim == 0:
        return values
    total = ops.sum(values)
    if reduction == "sum":
        return total
    if reduction == "mean_with_sample_weight" and weights is not None:
        return _divide_or_zero(total, ops.sum(weights))
    if kept is not None:
        return _divide_or_zero(total, ops.sum(kept.astype(FLOAT32)))
    return total / max(math.prod(values.shape), 1)


def _divide_or_zero(total: Tensor, count: Tensor) -> Tensor:
    is_zero = ops.equal(count, 0.0)
    return ops.where(is_zero, 0.0, total / ops.where(is_zero, 1.0, count))


class SparseCategoricalCrossentropy(Loss):
    """Cross-entropy against class numbers. Labels equal to `ignore_class` do not count."""

    def __init__(
        self,
        from_logits: bool = False,
        ignore_class: int | None = None,
        reduction: str | None = _MEAN,
        *,
        axis: int = -1,
        label_smoothing: float = 0.0,
        name: str | None = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(name, reduction, dtype)
        self._options = crossentropy.Options.checked(
            from_logits, label_smoothing, axis, ignore_class
        )

    def call(self, y_true: Any, y_pred: Any) -> Any:
        return crossentropy.sparse_categorical(y_true, y_pred, self._options)

    def _values(self, y_true: Any, y_pred: Any) -> tuple[Any, Tensor | None]:
        options = self._options
        kept = targets.kept_labels(y_true, y_pred, options.axis, options.ignore_class)
        return self.call(y_true, y_pred), kept


class CategoricalCrossentropy(Loss):
    """Cross-entropy against one-hot labels, or any distribution over the classes."""

    def __init__(
        self,
        from_logits: bool = False,
        label_smoothing: float = 0.0,
        axis: int = -1,
        reduction: str | None = _MEAN,
        name: str | None = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(name, reduction, dtype)
        self._options = crossentropy.Options.checked(from_logits, label_smoothing, axis)

    def call(self, y_true: Any, y_pred: Any) -> Any:
        return crossentropy.categorical(y_true, y_pred, self._options)


class BinaryCrossentropy(Loss):
    """Cross-entropy against labels in [0, 1], averaged over `axis`."""

    def __init__(
        self,
        from_logits: bool = False,
        label_smoothing: float = 0.0,
        axis: int = -1,
        reduction: str | None = _MEAN,
        name: str | None = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(name, reduction, dtype)
        self._options = crossentropy.Options.checked(from_logits, label_smoothing, axis)

    def call(self, y_true: Any, y_pred: Any) -> Any:
        return ops.mean(crossentropy.binary(y_true, y_pred, self._options), axis=self._options.axis)


class MeanSquaredError(Loss):
    """The mean of the squared errors over the last axis."""

    def __init__(
        self, reduction: str | None = _MEAN, name: str | None = None, dtype: Any = None
    ) -> None:
        super().__init__(name, reduction, dtype)

    def call(self, y_true: Any, y_pred: Any) -> Any:
        return ops.mean(ops.square(targets.errors(y_true, y_pred)), axis=-1)


class MeanAbsoluteError(Loss):
    """The mean of the absolute errors over the last axis."""

    def __init__(
        self, reduction: str | None = _MEAN, name: str | None = None, dtype: Any = None
    ) -> None:
        super().__init__(name, reduction, dtype)

    def call(self, y_true: Any, y_pred: Any) -> Any:
        return ops.mean(ops.abs(targets.errors(y_true, y_pred)), axis=-1)


class Huber(Loss):
    """Half the squared error up to `delta`, and linear beyond; averaged over the last axis."""

    def __init__(
        self,
        delta: float = 1.0,
        reduction: str | None = _MEAN,
        name: str | None = "huber_loss",
        dtype: Any = None,
    ) -> None:
        super().__init__(name, reduction, dtype)
        self._delta = arguments.real("delta", delta)
        if self._delta <= 0:
            raise ModelError(f"delta must be positive, not {delta}.")

    def call(self, y_true: Any, y_pred: Any) -> Any:
        size = ops.abs(targets.errors(y_true, y_pred))
        quadratic = ops.minimum(size, self._delta)
        return ops.mean(quadratic * (size - 0.5 * quadratic), axis=-1)

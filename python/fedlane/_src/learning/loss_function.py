"""Whatever is given as a loss, as a function (label, output, sample_weight)."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from fedlane._src.learning import arguments, frameworks
from fedlane._src.learning.losses import Loss, as_losses, reduce_losses
from fedlane._src.tracing.tensor import Tensor
from fedlane._src.tracing.trace import current_trace
from fedlane._src.warn import warn
from fedlane.errors import ModelError


def resolve_loss(loss: Any) -> Callable[[Any, Any, Any], Any]:
    """Takes a `Loss`, a loss of Keras or torch, or a function (output, label)."""
    if isinstance(loss, Loss):
        return loss
    package = frameworks.package_of(loss)
    if package is None:
        return LossFunction(loss)
    convert = getattr(frameworks.converters(package, "losses"), f"from_{package}_loss")
    converted: Loss = convert(loss)
    return converted


class LossFunction:
    """Calls a function (output, label) as a `Loss` is called, and sees that weights count."""

    def __init__(self, function: Any) -> None:
        if isinstance(function, type) and issubclass(function, Loss):
            raise ModelError(f"loss_fn must be an instance: write {function.__name__}(...).")
        takes_three = arguments.accepts(function, 3)
        if not callable(function) or arguments.is_foreign(function):
            raise ModelError(
                "loss_fn must be a loss of fl.learning.losses, Keras or torch, or a function "
                f"(output, label) written with fl.ops, not {arguments.a_type(function)}."
            )
        self._function = function
        parameters = inspect.signature(function).parameters
        if list(parameters)[:2] == ["y_true", "y_pred"]:
            warn(
                "loss_fn names its parameters (y_true, y_pred), but it is called with (output, "
                "label): the predictions come first. Swap them, or subclass Loss."
            )
        parameter = parameters.get("sample_weight")
        self._weight_by_name = parameter is not None and parameter.kind != parameter.POSITIONAL_ONLY
        self._weight_third = (
            not self._weight_by_name
            and takes_three
            and (parameter is not None or not arguments.accepts(function, 2))
        )
        if not (self._weight_by_name or self._weight_third or arguments.accepts(function, 2)):
            raise ModelError("loss_fn must take (output, label) or (output, label, sample_weight).")

    def __call__(self, label: Any, output: Any, sample_weight: Any) -> Tensor:
        if self._weight_by_name:
            values = self._function(output, label, sample_weight=sample_weight)
        elif self._weight_third:
            values = self._function(output, label, sample_weight)
        else:
            values = self._function(output, label)
        values = as_losses(values)
        if sample_weight is not None and current_trace().depends_on(values, sample_weight):
            sample_weight = None
        return reduce_losses(values, sample_weight)

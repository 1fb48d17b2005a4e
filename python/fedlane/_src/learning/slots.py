"""What users hold of a distributor, client work and a finalizer, until they are composed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from fedlane._src.learning import arguments
from fedlane._src.learning.model import Model
from fedlane._src.learning.nested_type import NestedType
from fedlane._src.learning.parts import Part
from fedlane._src.learning.value_types import ValueTypes
from fedlane.errors import ModelError


class _ForAnyModel:
    def __init__(self, make: Callable[[Model], Part], weights_type: Any = None) -> None:
        self._make = make
        self._trainable = None if weights_type is None else _trainable_type(weights_type)

    def _part_for(self, argument: str, model: Model) -> Part:
        if self._trainable is not None:
            require_weights_type(argument, self._trainable, model)
        return self._make(model)


class DistributionProcess(_ForAnyModel):
    """Gives clients their weights. `build_broadcast_process` and `build_distributor` make one."""


class FinalizerProcess(_ForAnyModel):
    """Updates the weights. `build_apply_optimizer_finalizer` and `build_finalizer` make one."""


class ClientWorkProcess:
    """What each client does. `build_model_delta_client_work` and `build_client_work` make one."""

    def __init__(self, model: Model, part: Part, weighted_by: str | None) -> None:
        self._model = model
        self._part = part
        # What asks for weights that differ from client to client, if anything does.
        self._weighted_by = weighted_by

    def _require_weights(self, argument: str, is_weighted: bool) -> None:
        if self._weighted_by and not is_weighted:
            raise ModelError(
                f"{argument} is unweighted, so it would ignore {self._weighted_by}. Give all "
                "clients the same weight, or use a weighted factory such as MeanFactory."
            )


def require_kind(argument: str, value: Any, kind: type, example: str) -> None:
    if not isinstance(value, kind):
        raise ModelError(
            f"{argument} must be a {kind.__name__}, as fl.learning.templates.{example} returns, "
            f"not {arguments.a_type(value)}."
        )


def require_weights_type(argument: str, given: NestedType, model: Model) -> None:
    own = model._layout.trainable.nested_type
    if given.types != own.types:
        raise ModelError(
            f"{argument} was built for {given}, but the model's trainable weights are {own}."
        )


def _trainable_type(weights_type: Any) -> NestedType:
    if hasattr(weights_type, "trainable"):
        trainable = weights_type.trainable
    elif isinstance(weights_type, tuple | list) and len(weights_type) == 2:
        trainable = weights_type[0]
    else:
        raise ModelError(
            "The type of the weights must be a ModelWeights or a pair (trainable, non_trainable), "
            f"not {arguments.a_type(weights_type)}. It may be left out."
        )
    return ValueTypes(trainable, "The type of the trainable weights").nested_type

"""What a learning process needs of a model, whatever it was written in."""

from __future__ import annotations

import abc
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fedlane._src import structure
from fedlane._src.data.input_spec import normalize_input_spec
from fedlane._src.learning import arrays
from fedlane._src.learning.arguments import is_factory, type_name
from fedlane._src.learning.weights_layout import snapshot_weights
from fedlane._src.tracing.tensor import Tensor
from fedlane.errors import ModelError

if TYPE_CHECKING:
    from fedlane._src.learning.metric_set import MetricSet


class ModelWeights(NamedTuple):
    """A model's weights, each part nested as the model's initial weights are."""

    trainable: Any
    non_trainable: Any

    @classmethod
    def from_model(cls, model: Model) -> ModelWeights:
        """A copy of the model's weights."""
        return _require_model(model, "from_model").initial_weights

    def assign_weights_to(self, model: Model) -> None:
        """Copies these weights into `model`. Processes already built from it do not change."""
        _require_model(model, "assign_weights_to")._assign(self)

    def convert_variables_to_arrays(self) -> ModelWeights:
        """A copy in which every weight is a NumPy array."""
        return ModelWeights(*(structure.map_leaves(np.array, group) for group in self))


class BatchOutput(NamedTuple):
    """What a model made of one batch: its loss, its predictions and its number of rows."""

    loss: Any = None
    predictions: Any = None
    num_examples: Any = None


# Pickles name a class by its module, and stored ones must outlive any move under _src.
ModelWeights.__module__ = BatchOutput.__module__ = "fedlane.learning.models"


class Batch(NamedTuple):
    """One traced batch."""

    x: Any
    y: Any
    sample_weight: Any
    size: int


class ForwardPass(NamedTuple):
    """A model's traced results for one batch."""

    # The scalar that training minimizes: the loss plus any regularizers.
    objective: Tensor
    # The scalar that is reported.
    loss: Tensor
    predictions: Any


class Model(abc.ABC):
    """The base of all models. A subclass supplies weights, metrics and a traced forward pass."""

    def __init__(self, initial_weights: Any, metrics: MetricSet, input_spec: Any) -> None:
        self._layout, self._weights = snapshot_weights(initial_weights)
        self._metrics = metrics
        self._input_spec = input_spec
        self._batch_spec = normalize_input_spec(input_spec)

    @property
    def initial_weights(self) -> ModelWeights:
        """A copy of the weights that a process built from this model starts from."""
        return ModelWeights(*self._layout.nest([weight.copy() for weight in self._weights]))

    @property
    def input_spec(self) -> Any:
        """The `input_spec` that the model was given, or None."""
        return self._input_spec

    @abc.abstractmethod
    def _forward(self, weights: ModelWeights, batch: Batch, training: bool) -> ForwardPass:
        """Traces one batch. In training, `ops.assign` updates the non-trainable weights."""

    def _assign(self, weights: ModelWeights) -> None:
        self._weights = tuple(map(arrays.unaliased, self._layout.leaves(weights, "The weights")))


def resolve_model(model_fn: Any) -> Model:
    """The model that a builder's first argument is, or returns."""
    if isinstance(model_fn, Model):
        return model_fn
    if not is_factory(model_fn):
        raise ModelError(
            "model_fn must be a fl.learning.models.FunctionalModel, or a function without "
            f"arguments that returns one, not a {type_name(model_fn)}."
        )
    model = model_fn()
    if not isinstance(model, Model):
        raise ModelError(
            f"model_fn must return a fl.learning.models.FunctionalModel, not a {type_name(model)}."
        )
    return model


def _require_model(model: Any, method: str) -> Model:
    if not isinstance(model, Model):
        raise ModelError(
            f"ModelWeights.{method} takes a fl.learning.models.FunctionalModel, not a "
            f"{type_name(model)}."
        )
    return model

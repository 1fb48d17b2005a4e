"""What a learning process needs of a model, whatever it was written in."""

from __future__ import annotations

import abc
from collections import OrderedDict
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fedlane._src import display, structure
from fedlane._src.data.input_spec import normalize_input_spec
from fedlane._src.learning import arrays, frameworks
from fedlane._src.learning.arguments import a_type, is_factory
from fedlane._src.learning.class_weights import ClassWeights
from fedlane._src.learning.traced_optimizer import OptimizerContext
from fedlane._src.learning.weight_info import WeightInfo, describe_by_keys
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
    def from_model(cls, model: Any) -> ModelWeights:
        """A copy of the weights of a Fedlane model, a Keras model or a torch module."""
        if isinstance(model, Model):
            return model.initial_weights
        return cls(*_weights_module(model, "from_model").read_weights(model))

    def assign_weights_to(self, model: Any) -> None:
        """Copies these weights into a Fedlane model, a Keras model or a torch module.

        Processes that were already built from it do not change.
        """
        if isinstance(model, Model):
            model._assign(self)
        else:
            _weights_module(model, "assign_weights_to").write_weights(model, self)

    def convert_variables_to_arrays(self) -> ModelWeights:
        """A copy in which every weight is a NumPy array."""
        return ModelWeights(*(structure.map_leaves(np.array, group) for group in self))

    def __repr__(self) -> str:
        trainable, others = map(display.outline, self)
        return f"ModelWeights(trainable={trainable}, non_trainable={others})"

    def _repr_html_(self) -> str:
        groups = [list(display.leaf_rows(*item)) for item in self._asdict().items()]
        return display.html_table(("weight", "type", "values"), *groups, caption="ModelWeights")


class BatchOutput(NamedTuple):
    """What a model made of one batch: its loss, its predictions and its number of rows."""

    loss: Any = None
    predictions: Any = None
    num_examples: Any = None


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


class ModelOutput(NamedTuple):
    """What `forward_pass` made of one batch."""

    # What training minimizes: the loss plus any regularizers.
    objective: Any
    loss: Any
    predictions: Any
    num_examples: Any
    # The non-trainable weights, after whatever the model assigned to them.
    non_trainable: Any
    # Nested numbers that add over batches and clients, for `finalize_metrics`.
    metric_sums: Any


class Model(abc.ABC):
    """What every model has, whatever it was written in. Only Fedlane subclasses it."""

    # False for a PythonModel, whose clients work in Python and send every weight.
    _is_traced = True
    # Whether a cohort's datasets only stand for its clients.
    _loads_own_data = False

    def __init__(
        self, initial_weights: Any, metrics: MetricSet, input_spec: Any, class_weight: Any = None
    ) -> None:
        self._layout, self._weights = snapshot_weights(initial_weights)
        self._metrics = metrics
        self._input_spec = input_spec
        self._batch_spec = normalize_input_spec(input_spec)
        # In training, `_forward` gets them as part of `batch.sample_weight`.
        self._class_weights = None if class_weight is None else ClassWeights(class_weight)

    @property
    def initial_weights(self) -> ModelWeights:
        """A copy of the weights that a process built from this model starts from."""
        return ModelWeights(*self._layout.nest([weight.copy() for weight in self._weights]))

    @property
    def input_spec(self) -> Any:
        """The `input_spec` that the model was given, or None."""
        return self._input_spec

    def forward_pass(self, weights: Any, batch: Any, training: bool = True) -> ModelOutput:
        """Runs a batch, inside a computation or on NumPy arrays.

        `weights` is a `ModelWeights` or a pair (trainable, non_trainable).
        """
        from fedlane._src.learning.forward_pass import forward_pass  # It is built on this module.

        return forward_pass(self, weights, batch, training)

    def finalize_metrics(self, sums: Any) -> OrderedDict[str, Any]:
        """The metrics by name, from the total of `forward_pass`'s `metric_sums`, in NumPy."""
        from fedlane._src.learning.forward_pass import finalize_metrics

        return finalize_metrics(self, sums)

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            problem = f"{type(self).__name__!r} object has no attribute {name!r}"
            if name in ("trainable_variables", "non_trainable_variables"):
                problem += (
                    ". Unlike TFF's, a model has no variables. Start from model.initial_weights, "
                    "and pass them to model.forward_pass(weights, batch). See docs/from-tff.md."
                )
            raise AttributeError(problem)

    def __repr__(self) -> str:
        count = len(self._layout.trainable.types)
        trainable = sum(weight.size for weight in self._weights[:count])
        others = sum(weight.size for weight in self._weights[count:])
        sizes = f"{trainable:,} trainable" + f" and {others:,} other" * bool(others)
        return f"<{type(self).__name__} with {sizes} weights>"

    def _repr_html_(self) -> str:
        rows = [
            (info.name, display.type_text(weight), "yes" if info.trainable else "no")
            for info, weight in zip(self._describe_weights(), self._weights, strict=True)
        ]
        return display.html_table(("weight", "type", "trainable"), rows, caption=repr(self)[1:-1])

    @abc.abstractmethod
    def _forward(self, weights: ModelWeights, batch: Batch, training: bool) -> ForwardPass:
        """Traces one batch. In training, `ops.assign` updates the non-trainable weights."""

    def _constrain(self, trainable: list[Tensor]) -> list[Tensor]:
        """Traces what is done to the flat trainable weights after each of a client's steps."""
        return trainable

    def _framework_optimizer_context(self) -> OptimizerContext:
        """What optimizers may know of the trainable weights.

        A framework's model returns `super()`'s with `._replace(names=..., variables=...)`.
        """
        group = self._layout.trainable
        return OptimizerContext(group.types, group.names, nesting=group.nested_type.nesting)

    def _describe_weights(self) -> list[WeightInfo]:
        """An entry for each weight, the trainable ones first."""
        return describe_by_keys(self._layout)

    def _run_in_framework(
        self, x: Any, y: Any, sample_weight: Any, training: bool
    ) -> tuple[Any, Any, Any] | None:
        """Runs a batch in the model's own framework, from `initial_weights`; None without one.

        The arguments are nested NumPy arrays in a graph's dtypes, and class weights are already
        part of `sample_weight`. The results are NumPy too: the outputs, nested as `_forward` nests
        its predictions; the objective, regularizers included; and its gradient for each trainable
        weight, as a flat list with zeros or None where there is none. The user's model must be
        left as it was.
        """
        return None

    def _assign(self, weights: ModelWeights) -> None:
        self._weights = tuple(map(arrays.unaliased, self._layout.leaves(weights, "The weights")))


_KINDS = "a FunctionalModel, or the result of from_keras_model or from_torch_module"
_WRAPPERS = {
    "keras": ("Keras model", "from_keras_model(model, loss=...)"),
    "torch": ("torch module", "from_torch_module(module, loss=...)"),
}


def untraced_error() -> ModelError:
    return ModelError(
        "This has to trace the model, so it takes no PythonModel. Those go to "
        "build_weighted_fed_avg, build_unweighted_fed_avg, build_fed_eval and "
        "build_model_delta_client_work. Write any change to the clients' training in train_fn."
    )


def resolve_model(model_fn: Any, argument: str = "model_fn", *, untraced: bool = False) -> Model:
    """The model that a builder's first argument is, or returns. A PythonModel needs `untraced`."""
    is_called = frameworks.model_package(model_fn) is None and is_factory(model_fn)
    with frameworks.converters("keras", "metric_names").fresh_names():
        model = model_fn() if is_called else model_fn
    if isinstance(model, Model):
        if not (model._is_traced or untraced):
            raise untraced_error()
        return model
    if package := frameworks.model_package(model):
        kind, wrapper = _WRAPPERS[package]
        raise ModelError(
            f"{argument} {'returned' if is_called else 'is'} a bare {kind}, which has to be "
            f"wrapped with its loss: fl.learning.models.{wrapper}."
        )
    if is_called:
        raise ModelError(
            f"{argument} must return a model of fl.learning.models ({_KINDS}), not {a_type(model)}."
        )
    raise ModelError(
        f"{argument} must be a model of fl.learning.models ({_KINDS}), or a function without "
        f"arguments that returns one, not {a_type(model)}."
    )


def _weights_module(model: Any, method: str) -> Any:
    package = frameworks.model_package(model)
    if package is None:
        raise ModelError(
            f"ModelWeights.{method} takes a model of fl.learning.models, a Keras model or a torch "
            f"module, not {a_type(model)}."
        )
    return frameworks.converters(package, "weights")

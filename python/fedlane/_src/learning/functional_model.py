"""A model written as a function of its weights, with `fl.ops`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fedlane._src import structure
from fedlane._src.learning import arguments
from fedlane._src.learning.eager import call_traced
from fedlane._src.learning.label_broadcast import call_with_aligned_labels
from fedlane._src.learning.loss_function import resolve_loss
from fedlane._src.learning.losses import Loss, reduce_losses
from fedlane._src.learning.metric_set import MetricFunctions, MetricList
from fedlane._src.learning.metrics import Metric
from fedlane._src.learning.model import Batch, ForwardPass, Model, ModelWeights
from fedlane._src.tracing.tensor import Tensor
from fedlane._src.tracing.trace import current_trace
from fedlane.errors import ModelError


class FunctionalModel(Model):
    """A model given by its initial weights, a prediction function and a loss.

    Args:
        initial_weights: A pair (trainable, non_trainable) of lists or nested dicts of arrays. They
            are copied, and floats become float32.
        predict_on_batch_fn: `(weights, x, training) -> output`, written with `fl.ops` and `fl.nn`.
            It is traced once for each shape of batch, not called for each batch.
        loss_fn: A loss of `fl.learning.losses`, Keras or torch, or a function `(output, label)`
            that returns a scalar or a value for each example. It gets `sample_weight` if it has
            such a parameter.
        metrics: Metrics of `fl.learning.metrics` or Keras, or constructors of them.
        metrics_fns: Instead of `metrics`, TFF's three functions: `initialize()`,
            `update(state, labels, batch_output, sample_weight)` and `finalize(state)`.
        input_spec: The `TensorSpec`s of a batch, such as a dataset's `element_spec`. With it, the
            model is checked when a process is built, and the data before it is traced.
        class_weight: A dict from class numbers to weights of the training loss, as in Keras.
    """

    def __init__(
        self,
        initial_weights: Any,
        predict_on_batch_fn: Callable[[Any, Any, bool], Any],
        loss_fn: Loss | Callable[..., Any],
        *,
        metrics: Sequence[Metric | Callable[[], Metric]] | None = None,
        metrics_fns: Sequence[Callable[..., Any]] | None = None,
        input_spec: Any = None,
        class_weight: Mapping[int, float] | None = None,
    ) -> None:
        if not arguments.accepts(predict_on_batch_fn, 3):
            raise ModelError("predict_on_batch_fn must be a function (weights, x, training).")
        if metrics is not None and metrics_fns is not None:
            raise ModelError("Pass metrics or metrics_fns, not both.")
        self._predict = predict_on_batch_fn
        self._loss = resolve_loss(loss_fn)
        super().__init__(
            initial_weights,
            MetricList(() if metrics is None else metrics)
            if metrics_fns is None
            else MetricFunctions(metrics_fns),
            input_spec,
            class_weight,
        )

    def predict_on_batch(self, model_weights: Any, x: Any, training: bool = True) -> Any:
        """The output for `x`, from NumPy arrays or traced ones.

        As in TFF, `training` is True unless you say otherwise. On NumPy arrays, assignments to
        weights have no effect, and random ops draw new numbers at every call.
        """
        if any(isinstance(leaf, Tensor) for leaf in structure.flatten(model_weights)[0]):
            return self._predict(model_weights, x, training)

        def predict(leaves: list[Tensor], x: Any) -> Any:
            current_trace().allow_assign(leaves[len(self._layout.trainable.types) :])
            return self._predict(ModelWeights(*self._layout.nest(leaves)), x, training)

        return call_traced(predict, self._layout.leaves(model_weights, "The weights"), x)

    def loss(self, output: Any, label: Any, sample_weight: Any = None) -> Any:
        """The scalar loss of a batch's `output`, from NumPy arrays or traced ones."""
        return call_traced(self._scalar_loss, output, label, sample_weight)

    def _forward(self, weights: ModelWeights, batch: Batch, training: bool) -> ForwardPass:
        output = self._predict(weights, batch.x, training)
        if output is None:
            raise ModelError("predict_on_batch_fn returned None. It must return the predictions.")
        loss = self._scalar_loss(output, batch.y, batch.sample_weight)
        return ForwardPass(objective=loss, loss=loss, predictions=output)

    def _scalar_loss(self, output: Any, label: Any, sample_weight: Any) -> Tensor:
        return reduce_losses(call_with_aligned_labels(self._loss, label, output, sample_weight))

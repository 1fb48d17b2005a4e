"""A Keras model's metrics: which output each belongs to, and what its result is called."""

from __future__ import annotations

import contextlib
import functools
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from fedlane._src.keras_models import bridge
from fedlane._src.keras_models.metric_adapter import KerasMetric
from fedlane._src.keras_models.metric_names import fresh_names
from fedlane._src.keras_models.outputs import (
    Outputs,
    by_kind_of_label,
    is_nested,
    leaves,
    look_up,
    mask_of,
)
from fedlane._src.learning import arguments, arrays, frameworks, targets
from fedlane._src.learning.label_broadcast import call_with_aligned_labels
from fedlane._src.learning.metric_set import MetricSet
from fedlane._src.learning.metrics import Metric
from fedlane._src.learning.model import Batch, BatchOutput
from fedlane._src.specs import Array
from fedlane._src.tracing.tensor import Tensor
from fedlane.errors import ModelError


def from_keras_metric(metric: Any) -> Metric:
    """A metric for any model, from one of Keras's, its constructor or name, or a function."""
    if isinstance(metric, str):
        return KerasMetric(_named(metric))
    if _is_constructor(metric):
        with fresh_names():
            metric = metric()
    if isinstance(metric, Metric):
        return metric
    if isinstance(metric, keras.metrics.Metric):
        return KerasMetric(metric)
    is_old = frameworks.package_of(type(metric)) and not isinstance(metric, keras.losses.Loss)
    if is_old or not arguments.accepts(metric, 2):
        raise ModelError(
            "A metric must be one of keras.metrics (Keras 3) or fl.learning.metrics, a constructor "
            "or the name of one, or a function (y_true, y_pred), not "
            f"{arguments.a_type(metric)}."
        )
    name = getattr(metric, "name", None) or getattr(metric, "__name__", None)
    name = arguments.name_or_default(name and name.strip("<>"), type(metric))
    return KerasMetric(keras.metrics.MeanMetricWrapper(metric, name=name))


def model_metrics(metrics: Any, output_names: Sequence[str] | None) -> MetricSet:
    """The metrics of a model, given as to Keras's `compile`. Sample weights and masks count."""
    return _ModelMetrics(metrics, output_names)


def _is_constructor(value: Any) -> bool:
    is_instance = isinstance(value, keras.metrics.Metric | Metric)
    return not is_instance and arguments.accepts(value, 0)


def _named(name: str) -> Any:
    if name.lower() in ("accuracy", "acc"):
        found = by_kind_of_label(
            keras.metrics.binary_accuracy,
            keras.metrics.sparse_categorical_accuracy,
            keras.metrics.categorical_accuracy,
        )
    else:
        found = look_up(keras.metrics, name, "metric")
    if not isinstance(found, keras.metrics.Metric):
        found = keras.metrics.MeanMetricWrapper(found, name=name)
    found.name = name
    return found


class _Placed(NamedTuple):
    metric: Metric
    # The position of its output. None if it gets them all, nested as they are.
    output: int | None


class _ModelMetrics(MetricSet):
    def __init__(self, metrics: Any, output_names: Sequence[str] | None) -> None:
        self._given = keras.tree.map_structure(
            lambda metric: None if metric is None else from_keras_metric(metric), metrics
        )
        self._output_names = output_names
        # By the name of the result. A trace shows what a subclassed model's outputs are.
        self._placed: dict[str, _Placed] = {}
        with contextlib.suppress(ModelError):
            self._placed = self._place(Outputs(list(output_names or [""]), output_names))

    def trace(
        self, state: Sequence[Any], batch: Batch, output: BatchOutput
    ) -> tuple[list[Any], Any]:
        outputs = Outputs(output.predictions, self._output_names)
        self._placed = placed = self._place(outputs)
        used = {position for _, position in placed.values()}
        if used - {None}:
            labels = outputs.labels(batch.y, [i in used for i in range(len(outputs.values))])
            weights = outputs.sample_weights(batch.sample_weight)
        sums = OrderedDict()
        for name, (metric, i) in placed.items():
            if i is None:
                given = (batch.y, output.predictions, batch.sample_weight)
            else:
                given = (labels[i], outputs.values[i], weights[i])
            sum_batch = functools.partial(_sum_batch, metric, mask_of(given[1]))
            with bridge.tracing():
                sums[name] = call_with_aligned_labels(sum_batch, *bridge.unwrap(given))
        return [], sums

    def unfinalized(self, state: Sequence[Array], sums: Any) -> Any:
        return sums

    def finalize(self, unfinalized: Any) -> OrderedDict[str, Any]:
        if unfinalized is None:
            return OrderedDict.fromkeys(self._placed, np.float32(0))
        return OrderedDict(
            (name, arrays.as_result(metric.finalize(unfinalized[name])))
            for name, (metric, _) in self._placed.items()
        )

    def settings(self) -> list[Any]:
        return [metric._settings() for metric, _ in self._placed.values()]

    def _place(self, outputs: Outputs) -> dict[str, _Placed]:
        placed: dict[str, _Placed] = {}
        for position, group in self._groups(outputs):
            has_prefix = position is not None and len(outputs.values) > 1 and outputs.are_named
            prefix = f"{outputs.names[position or 0]}_" if has_prefix else ""
            for metric in filter(None, leaves(group)):
                name, repeats = prefix + metric.name, 0
                while name in placed:
                    repeats += 1
                    name = f"{prefix}{metric.name}_{repeats}"
                placed[name] = _Placed(metric, position)
        return placed

    def _groups(self, outputs: Outputs) -> Sequence[tuple[int | None, Any]]:
        given, count = self._given, len(outputs.values)
        if count == 1:
            return [(0, given)]
        is_flat = not isinstance(given, Mapping) and not any(map(is_nested, _entries(given)))
        if not is_flat or len(_entries(given)) == count:
            return list(enumerate(outputs.assign(given, "metrics")))
        # As in TFF, the metrics of a plain list get all the outputs.
        for metric in leaves(given):
            if isinstance(metric, KerasMetric) and metric.needs_one_output:
                raise ModelError(
                    f"The metric {metric.name} takes one output, but the model has "
                    f"{outputs.names}. Give metrics as a dict by those names, or as a list with an "
                    "entry for each output."
                )
        return [(None, given)]


def _entries(value: Any) -> Sequence[Any]:
    return value if isinstance(value, list | tuple) else [value]


def _sum_batch(metric: Metric, mask: Tensor | None, y_true: Any, y_pred: Any, weights: Any) -> Any:
    if isinstance(metric, KerasMetric):
        return metric.sum_batch(y_true, y_pred, weights, mask)
    if mask is not None:
        weights = targets.weights_for(mask, weights, mask)
    return metric.sum_batch(y_true, y_pred, weights)

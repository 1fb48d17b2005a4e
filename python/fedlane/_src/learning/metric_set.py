"""How a model's metrics are traced into a step, summed, and turned into results."""

from __future__ import annotations

import abc
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fedlane._src import structure
from fedlane._src.learning import arguments, arrays, frameworks
from fedlane._src.learning.label_broadcast import call_with_aligned_labels
from fedlane._src.learning.metrics import Metric
from fedlane._src.learning.model import Batch, BatchOutput
from fedlane._src.specs import Array
from fedlane.errors import ModelError


class MetricSet(abc.ABC):
    """All of one model's metrics.

    They may carry a state from batch to batch within a client, which is then summed over clients,
    and they may give sums for each batch, which are summed over batches too.
    """

    # The state that each client starts from.
    first_state: tuple[Array, ...] = ()

    @abc.abstractmethod
    def trace(
        self, state: Sequence[Any], batch: Batch, output: BatchOutput
    ) -> tuple[list[Any], Any]:
        """The next state, flat, and the batch's nested sums."""

    @abc.abstractmethod
    def unfinalized(self, state: Sequence[Array], sums: Any) -> Any:
        """Joins a round's summed state and sums in one nested value that adds over rounds."""

    @abc.abstractmethod
    def finalize(self, unfinalized: Any) -> OrderedDict[str, Any]:
        """The results by name. `unfinalized` is None if there were no examples."""

    def settings(self) -> list[Any]:
        """Plain values that shape the results, and that no trace shows."""
        return []


class MetricList(MetricSet):
    """Instances of `Metric`."""

    def __init__(self, metrics: Any) -> None:
        if isinstance(metrics, Metric):
            metrics = [metrics]
        if not isinstance(metrics, list | tuple):
            raise ModelError(f"metrics must be a list, not {arguments.a_type(metrics)}.")
        self._metrics: dict[str, Metric] = {}
        for item in metrics:
            metric = item() if arguments.is_factory(item) else item
            if frameworks.package_of(metric) == "keras":
                metric = frameworks.converters("keras", "metrics").from_keras_metric(metric)
            if not isinstance(metric, Metric):
                raise ModelError(
                    "Each of metrics must be a metric of fl.learning.metrics or of Keras, or a "
                    f"constructor of one, not {arguments.a_type(metric)}. MeanMetricWrapper "
                    "makes a metric of a function (y_true, y_pred)."
                )
            if metric.name in self._metrics:
                raise ModelError(f"Two metrics are named {metric.name!r}. Give one another name=.")
            self._metrics[metric.name] = metric

    def trace(
        self, state: Sequence[Any], batch: Batch, output: BatchOutput
    ) -> tuple[list[Any], Any]:
        sums = OrderedDict()
        for name, metric in self._metrics.items():
            pair = self._labels_and_predictions(metric, batch, output.predictions)
            sums[name] = call_with_aligned_labels(metric.sum_batch, *pair, batch.sample_weight)
        return [], sums

    def settings(self) -> list[Any]:
        return [metric._settings() for metric in self._metrics.values()]

    def _labels_and_predictions(
        self, metric: Metric, batch: Batch, predictions: Any
    ) -> tuple[Any, Any]:
        return batch.y, predictions

    def unfinalized(self, state: Sequence[Array], sums: Any) -> Any:
        return sums

    def finalize(self, unfinalized: Any) -> OrderedDict[str, Any]:
        if unfinalized is None:
            return OrderedDict.fromkeys(self._metrics, np.float32(0))
        return OrderedDict(
            (name, arrays.as_result(metric.finalize(unfinalized[name])))
            for name, metric in self._metrics.items()
        )


class MetricFunctions(MetricSet):
    """TFF's triple of functions: initialize, update and finalize."""

    def __init__(self, functions: Any) -> None:
        if not (
            isinstance(functions, list | tuple)
            and len(functions) == 3
            and all(map(arguments.accepts, functions, (0, 4, 1)))
        ):
            raise ModelError(
                "metrics_fns must be three functions: initialize(), update(state, labels, "
                "batch_output, sample_weight) and finalize(state)."
            )
        initialize, self._update, self._finalize = functions
        values, self._nesting = structure.flatten(initialize())
        self._names = _leaf_names(self._nesting)
        self.first_state = tuple(map(arrays.snapshot, values, self._names))
        for name, value in zip(self._names, self.first_state, strict=True):
            if value.dtype.kind == "b":
                raise ModelError(f"{name} is summed over clients, so it cannot be a boolean.")

    def trace(
        self, state: Sequence[Any], batch: Batch, output: BatchOutput
    ) -> tuple[list[Any], Any]:
        def update(labels: Any, _: Any, sample_weight: Any) -> Any:
            return self._update(self._nesting.unflatten(state), labels, output, sample_weight)

        updated, nesting = structure.flatten(
            call_with_aligned_labels(update, batch.y, output.predictions, batch.sample_weight)
        )
        if _leaf_names(nesting) != self._names:
            raise ModelError(
                f"The update function of metrics_fns returned {_leaf_names(nesting)}, but it must "
                f"keep the structure of its state, {self._names}."
            )
        for name, before, after in zip(self._names, self.first_state, updated, strict=True):
            after = after if hasattr(after, "dtype") else np.asarray(after)
            if after.shape != before.shape:
                raise ModelError(
                    f"The update function of metrics_fns changed the shape of {name} from "
                    f"{before.shape} to {after.shape}. Sum over the batch."
                )
            if after.dtype.kind == "f" and before.dtype.kind != "f":
                raise ModelError(
                    f"The update function of metrics_fns turned {name} from an integer into a "
                    "float. Initialize it with 0.0."
                )
        return updated, None

    def unfinalized(self, state: Sequence[Array], sums: Any) -> Any:
        return self._nesting.unflatten(
            (total if first.dtype.kind == "f" else total.astype(np.int64))[()]
            for first, total in zip(self.first_state, state, strict=True)
        )

    def finalize(self, unfinalized: Any) -> OrderedDict[str, Any]:
        if unfinalized is None:
            zeros = [np.zeros(first.shape) for first in self.first_state]
            with np.errstate(divide="ignore", invalid="ignore"):
                results = self._finalize(self.unfinalized(zeros, None))
        else:
            results = self._finalize(unfinalized)
        if not isinstance(results, Mapping):
            raise ModelError(
                "The finalize function of metrics_fns must return a dict of results by name, not "
                f"{arguments.a_type(results)}."
            )
        return OrderedDict((name, arrays.as_result(value)) for name, value in results.items())


def _leaf_names(nesting: structure.Structure) -> list[str]:
    return [arrays.describe_path("state", path) for path in nesting.paths()]


def sum_then_finalize(*args: Any, **kwargs: Any) -> None:
    """The default `metrics_aggregator`: sums the clients' accumulators, then finalizes them once.

    Pass it to a builder; the round does the work.
    """
    raise TypeError(
        "sum_then_finalize is not called directly. Pass it as "
        "metrics_aggregator=fl.learning.metrics.sum_then_finalize."
    )

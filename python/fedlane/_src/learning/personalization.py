"""TFF's evaluation of personalization strategies, on Federated Core."""

from __future__ import annotations

import functools
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from fedlane._src import structure
from fedlane._src.core import intrinsics, leaves
from fedlane._src.core.computation import Computation, computation, federated_computation
from fedlane._src.core.mistakes import mismatch
from fedlane._src.core.streams import read_dataset
from fedlane._src.core.types import CLIENTS, SERVER, FederatedType, SequenceType, StructType, Type
from fedlane._src.data.cohort import cohort_without_data, list_clients
from fedlane._src.data.dataset import Dataset
from fedlane._src.data.keys import fold_key
from fedlane._src.learning import arguments, clock
from fedlane._src.learning.client_model import ClientModel, MetricSums
from fedlane._src.learning.forward_pass import weights_type_from_model
from fedlane._src.learning.left_out import describe_left_out
from fedlane._src.learning.model import Model, ModelWeights, resolve_model
from fedlane._src.learning.personal_eval import group_size
from fedlane._src.learning.recipe import ModelFn
from fedlane._src.warn import warn
from fedlane.errors import DataError, ModelError

_BASELINE = "baseline_metrics"
_KEYS = ("train_data", "test_data")
_MAX_COMPUTATIONS = 16

# (model, train_data, test_data) -> metrics.
Strategy = Callable[[ClientModel, Any, Any], Any]


def build_personalization_eval_computation(
    model_fn: ModelFn,
    personalize_fn_dict: Mapping[str, Callable[[], Strategy]],
    baseline_evaluate_fn: Callable[[ClientModel, Any], Any],
    max_num_clients: int = 100,
    *,
    seed: int | None = None,
) -> PersonalizationEvaluation:
    """Compares ways to personalize a model, client by client.

    The result is called as `evaluate(model_weights, clients)`. `clients` is a list, or a mapping
    from ids, of dicts with the unbatched datasets `"train_data"` and `"test_data"`. It returns
    `"baseline_metrics"` and each strategy's, with an array over the clients for each metric. The
    attribute `client_ids` tells who they are. A client without test data, or with a result that is
    not finite, is left out with a warning.

    The functions are traced. They get a `ClientModel` and datasets as in an `fl.computation`, and
    return the result of `model.evaluate`, or tensors, or nested dicts of those.

    Args:
        model_fn: A model, or a function without arguments that returns one.
        personalize_fn_dict: By name, functions without arguments that return a strategy:
            `(model, train_data, test_data) -> metrics`.
        baseline_evaluate_fn: `(model, test_data) -> metrics`, for the given weights.
        max_num_clients: If there are more clients, this many are drawn without replacement.
        seed: Keys that draw and all other randomness. With None, each call draws one.
    """
    if not isinstance(personalize_fn_dict, Mapping):
        kind = arguments.a_type(personalize_fn_dict)
        raise ModelError(f"personalize_fn_dict must be a dict of functions by name, not {kind}.")
    if not arguments.accepts(baseline_evaluate_fn, 2):
        raise ModelError("baseline_evaluate_fn must be a function (model, test_data).")
    strategies: dict[str, Strategy] = {
        _BASELINE: lambda model, _, test: baseline_evaluate_fn(model, test)
    }
    for name, builder in personalize_fn_dict.items():
        if not isinstance(name, str) or name == _BASELINE:
            raise ModelError(f"A strategy's name must be text other than {_BASELINE!r}: {name!r}.")
        strategy = builder() if arguments.accepts(builder, 0) else None
        if strategy is None or not arguments.accepts(strategy, 3):
            raise ModelError(
                f"personalize_fn_dict[{name!r}] must be a function without arguments that returns "
                "a function (model, train_data, test_data)."
            )
        strategies[name] = strategy
    most = arguments.integer("max_num_clients", max_num_clients, 1)
    model = resolve_model(model_fn)
    return PersonalizationEvaluation(model, strategies, most, clock.check_seed(seed))


class PersonalizationMetrics(OrderedDict[str, Any]):
    """TFF's result, which also has the ids, or else the positions, of its clients."""

    client_ids: list[Any]


class PersonalizationEvaluation:
    """What `build_personalization_eval_computation` returns."""

    def __init__(
        self, model: Model, strategies: Mapping[str, Strategy], most: int, seed: int | None
    ) -> None:
        self._model = model
        self._strategies = strategies
        self._most = most
        self._seed = seed
        self._computation = functools.lru_cache(_MAX_COMPUTATIONS)(self._define)

    def __call__(
        self, model_weights: ModelWeights | tuple[Any, Any], clients: Any
    ) -> PersonalizationMetrics:
        layout = self._model._layout
        weights = ModelWeights(*layout.nest(layout.leaves(model_weights, "The weights")))
        _, seed = clock.read(clock.first(self._seed))
        ids, sources = list_clients(clients)
        drawn = sorted(range(len(sources)), key=lambda i: fold_key(seed, i))[: self._most]
        pairs = dict(_read_pair(i if ids is None else ids[i], sources[i]) for i in sorted(drawn))
        results = self._run(weights, pairs, seed)

        empty = [i for i, client in enumerate(pairs) if client not in results]
        broken = [i for i, client in enumerate(pairs) if not _is_finite(results.get(client, ()))]
        groups = {"No test data": empty, "Results not finite": broken}
        if trouble := describe_left_out(groups, cohort_without_data(list(pairs))):
            warn(" ".join(trouble), every_time=True)
        kept = [client for client, result in results.items() if _is_finite(result)]
        metrics = PersonalizationMetrics((name, OrderedDict()) for name in self._strategies)
        if kept:
            rows = [structure.flatten(self._finalized(results[client])) for client in kept]
            columns = zip(*(values for values, _ in rows), strict=True)
            metrics.update(rows[0][1].unflatten(map(np.array, columns)))
        metrics.client_ids = kept
        return metrics

    def _run(self, weights: ModelWeights, pairs: Mapping[Any, Any], seed: int) -> dict[Any, Any]:
        """The results of the clients that have test data."""
        first = next((test for _, test in pairs.values() if not _is_empty(test)), None)
        if first is None:
            return {}
        element = leaves.type_of(first).element  # type: ignore[attr-defined]
        read = {
            client: [read_dataset(data, element, f"client {client!r}") for data in pair]
            for client, pair in pairs.items()
        }
        tested = [(client, pair) for client, pair in read.items() if pair[1]]
        evaluate, size = self._computation(element).with_seed(seed), group_size(self._model)
        results = {}
        for start in range(0, len(tested), size):
            results.update(evaluate(weights, dict(tested[start : start + size])))
        return results

    def _define(self, element: Type) -> Computation:
        weights_type = weights_type_from_model(self._model)
        data_type = StructType([(key, SequenceType(element)) for key in _KEYS])

        def at_client(weights: Any, data: Any) -> Any:
            model, results = ClientModel(self._model, weights), OrderedDict()
            for name, strategy in self._strategies.items():
                results[name] = strategy(model, *(data[key] for key in _KEYS))
                if not isinstance(results[name], Mapping | MetricSums):
                    expected = "what model.evaluate gives, or a dict of metrics"
                    found = arguments.type_name(results[name])
                    raise mismatch(f"the result for {name!r}", expected, found)
            return results

        def personalize(weights: Any, data: Any) -> Any:
            work = computation(at_client, weights_type, data_type)
            return intrinsics.federated_map(work, (intrinsics.federated_broadcast(weights), data))

        defined: Computation = federated_computation(
            personalize, FederatedType(weights_type, SERVER), FederatedType(data_type, CLIENTS)
        )
        return defined

    def _finalized(self, result: Any) -> Any:
        values, nesting = structure.flatten(result, lambda value: isinstance(value, MetricSums))
        return nesting.unflatten(
            self._model.finalize_metrics(value.sums) if isinstance(value, MetricSums) else value
            for value in values
        )


def _read_pair(client: Any, entry: Any) -> tuple[Any, Sequence[Any]]:
    if not isinstance(entry, Mapping) or set(entry) != set(_KEYS):
        found = list(entry) if isinstance(entry, Mapping) else arguments.a_type(entry)
        raise DataError(f"client {client!r}: expected a dict of {list(_KEYS)}, but got {found}")
    for key, data in entry.items():
        if not hasattr(type(data), "element_spec"):
            kind = arguments.a_type(data)
            raise DataError(f"client {client!r}: {key} must be a dataset, not {kind}")
        if isinstance(data, Dataset) and data and data._node.batched:
            raise DataError(
                f"client {client!r}: {key} is batched, but each strategy batches for itself. "
                "Pass its rows, or call unbatch() on it"
            )
    return client, [entry[key] for key in _KEYS]


def _is_empty(data: Any) -> bool:
    return isinstance(data, Dataset) and not data


def _is_finite(result: Any) -> bool:
    return all(np.isfinite(value).all() for value in structure.flatten(result)[0])

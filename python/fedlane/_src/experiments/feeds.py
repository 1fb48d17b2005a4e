"""From the data that `run` is given, to the cohorts that it trains and evaluates on."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from fedlane._src.data.cohort import read_cohort
from fedlane._src.data.dataset import UNKNOWN_CARDINALITY, Dataset
from fedlane._src.data.input_spec import batch_size_limit
from fedlane._src.experiments.records import Record, client_rows, evaluation_row
from fedlane._src.learning import arguments
from fedlane._src.learning.personal import personal_positions
from fedlane._src.learning.personal_eval import PersonalEvaluation
from fedlane._src.learning.process import LearningProcess
from fedlane._src.learning.settings import digest
from fedlane._src.population import rows, samplers
from fedlane._src.population.client_data import ClientData
from fedlane._src.warn import warn
from fedlane.errors import DataError

_TEST_BATCH_SIZE = 128
# Pooled test rows are evaluated in parts, so that threads share them.
_ROWS_IN_A_PART = 1024
# No more test clients than this are in memory at once.
_CLIENTS_AT_ONCE = 1000
_MAX_PROBED_CLIENTS = 16
_ENOUGH_CLIENTS = 4


class PooledRows:
    """Test rows that belong to no client. Runs that share one send its rows once."""

    def __init__(self, value: Any) -> None:
        whole = rows.as_dataset(value)
        if not whole:
            raise DataError("test_data has no rows.")
        parts = {"test_data": whole}
        node = whole._node
        if not node.batched and node.depth == 0 and node.count > _ROWS_IN_A_PART:
            parts = {
                f"test_data[{start}:{stop}]": whole.take(stop).skip(start)
                for start, stop in itertools.pairwise(
                    [*range(0, node.count, _ROWS_IN_A_PART), node.count]
                )
            }
        self.parts = ClientData.from_arrays(parts)


def as_train_data(value: Any) -> ClientData:
    if isinstance(value, list):
        value = dict(enumerate(value))
    if not isinstance(value, Mapping):
        advice = "To divide (x, y) among clients, use fl.simulation.partitioners."
        if isinstance(value, tuple) and value and isinstance(value[0], ClientData):
            advice = "Of (train, test), pass the second as test_data."
        raise DataError(
            "train_data must be a ClientData, a dict from client ids to their data, or a list of "
            f"datasets, not {arguments.a_type(value)}. {advice}"
        )
    data = value if isinstance(value, ClientData) else ClientData.from_arrays(value)
    if not data:
        raise DataError("train_data has no clients.")
    return data


def as_test_data(value: Any) -> ClientData | PooledRows | None:
    if value is None or isinstance(value, PooledRows):
        return value
    if isinstance(value, list):
        if not all(isinstance(item, Dataset) for item in value):
            raise DataError(
                "test_data is a list, so it must hold datasets. Rows are a tuple (x, y)."
            )
        value = dict(enumerate(value))
    if not isinstance(value, Mapping):
        return PooledRows(value)
    if not value:
        raise DataError("test_data has no clients.")
    if isinstance(value, ClientData):
        return value
    return PooledRows(value) if {"x", "y"} <= value.keys() else ClientData.from_arrays(value)


def require_same_preprocessing(train: ClientData, test: ClientData | PooledRows | None) -> None:
    own = test.preprocessing if isinstance(test, ClientData) else None
    if own is None or train.preprocessing is None:
        return
    if (own._features, own._label) != (train.preprocessing._features, train.preprocessing._label):
        raise DataError(
            "test_data was scaled and encoded on its own, so its numbers do not mean what those of "
            "train_data do. Read it with preprocessing=train_data.preprocessing."
        )


class TrainingFeed:
    def __init__(
        self, process: LearningProcess, data: Any, sampler: Any, batch_size: int | None, epochs: int
    ) -> None:
        self.data = as_train_data(data)
        self._process = process
        self._sampler = samplers.resolve(sampler)
        self._batch_size = (
            None if batch_size is None else arguments.integer("batch_size", batch_size, 1)
        )
        self._epochs = arguments.integer("epochs", epochs, 1)
        self._batched = self.data.preprocess(_Batcher(process, self._batch_size, self._epochs))

    def cohort(self, round_number: int, seed: int) -> tuple[list[str], Sequence[Dataset]]:
        ids = self._sampler.sample(self.data, round_number, seed)
        return ids, samplers.SampledCohort(self._batched, ids, self._sampler, round_number)

    def settings(self) -> dict[str, Any]:
        return {
            "train_data": _describe(self.data) | dict(self.data._origin),
            "sampler": repr(self._sampler),
            "batch_size": self._batch_size,
            "epochs": self._epochs,
        }

    def describe_model(self) -> dict[str, Any]:
        """Names the model's layers, loss and metrics, by tracing the largest batch at hand.

        The computation is "BATCH:MODEL". Two say nothing of the models unless BATCH is the same.
        """
        model = self._process._model
        if not model._is_traced:
            return {}
        first_ids = itertools.islice(self.data, _MAX_PROBED_CLIENTS)
        filled = filter(None, map(self._batched.__getitem__, first_ids))
        cohort = read_cohort(list(itertools.islice(filled, _ENOUGH_CLIENTS)), model._batch_spec)
        if not cohort.batch_types:
            return {}
        shapes = {batch: [kind.shape for kind in batch.types] for batch in cohort.batch_types}
        largest = max(shapes, key=shapes.__getitem__)
        cohort = dataclasses.replace(cohort, batch_types={largest: cohort.batch_types[largest]})
        traced = self._process._steps.for_cohort(cohort)
        graph = traced.steps[0].content.SerializeToString(deterministic=True)
        batch = digest([ascii(shapes[largest]).encode()])
        code = digest([graph, ascii(model._metrics.settings()).encode()])
        names = dict.fromkeys(str(path[0]) for path in traced.sums.paths() if path)
        return {"computation": f"{batch}:{code}", "metrics": list(names)}


class _Batcher:
    def __init__(self, process: LearningProcess, batch_size: int | None, epochs: int) -> None:
        self._takes_rows = process._model._batch_spec is not None or not process._needs_batches
        self._batch_size = batch_size
        self._epochs = epochs

    def __call__(self, dataset: Dataset) -> Dataset:
        if not dataset:
            return dataset
        if not dataset._node.batched and self._batch_size is not None:
            shuffled = dataset.shuffle(UNKNOWN_CARDINALITY)
            return shuffled.repeat(self._epochs).batch(self._batch_size)
        if not dataset._node.batched and not self._takes_rows:
            raise DataError("its rows are not batched. Pass batch_size, such as batch_size=32.")
        if self._batch_size is not None or self._epochs != 1:
            warn(
                "The clients are batched already, and go as they are: batch_size and epochs do "
                "not apply to them. Leave those out, or pass unbatched rows and a batch_size."
            )
        return dataset


class Evaluator:
    """Evaluates the process's own model, with any personal weights. It keeps nothing of a call."""

    def __init__(
        self,
        process: LearningProcess,
        data: ClientData | PooledRows,
        sampler: Any,
        batch_size: int | None,
        per_client: bool,
    ) -> None:
        self._is_pooled = isinstance(data, PooledRows)
        if self._is_pooled and sampler is not None:
            raise DataError("test_sampler chooses clients, but test_data has none, only rows.")
        self._data = data.parts if isinstance(data, PooledRows) else data
        self._sampler = samplers.resolve(sampler)
        self._is_personal = bool(personal_positions(process._parts))
        if self._is_pooled and (self._is_personal or process._reconstructs):
            raise DataError(
                "Each client has personal weights, but the rows of test_data belong to no client. "
                "Give test_data by client id, as `train, test = clients.split(0.2)` does."
            )
        self._per_client = per_client and not self._is_pooled
        spec = process._model._batch_spec
        if batch_size is None:
            batch_size = (spec and batch_size_limit(spec)) or _TEST_BATCH_SIZE
        self._batch_size = size = arguments.integer("test_batch_size", batch_size, 1)
        self._batched = self._data.preprocess(
            lambda dataset: dataset if dataset._node.batched else dataset.batch(size)
        )
        self._evaluation = PersonalEvaluation(process)

    def __call__(self, state: Any, round_number: int, seed: int) -> Record:
        totals = self._evaluation._start(state)
        ids = self._sampler.sample(self._data, round_number, seed)
        clients, num_clients = {}, 0
        for start in range(0, max(len(ids), 1), _CLIENTS_AT_ONCE):
            # A small client may have had no rows to hold out, which is no cause for a warning.
            chosen = ids[start : start + _CLIENTS_AT_ONCE]
            cohort = list(filter(None, map(self._batched.__getitem__, chosen)))
            totals, metrics = self._evaluation._add(totals, state, cohort, self._per_client)
            clients.update(client_rows(metrics, "test"))
            num_clients += len(cohort)
        results = metrics["client_work"]["eval"]["total_rounds_metrics"]
        row = evaluation_row(results, num_clients)
        if self._is_personal:
            row["untrained_test_clients"] = len(self._evaluation._untrained(state, ids))
        return Record(row, clients)

    def settings(self) -> dict[str, Any]:
        if self._is_pooled:
            data, sampler = {"fingerprint": self._data._fingerprint()}, None
        else:
            data, sampler = _describe(self._data), repr(self._sampler)
        return {"test_data": data, "test_sampler": sampler, "test_batch_size": self._batch_size}


def _describe(data: ClientData) -> dict[str, Any]:
    return {"num_clients": len(data), "fingerprint": data._fingerprint()}

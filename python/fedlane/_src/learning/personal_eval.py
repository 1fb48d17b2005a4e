"""Evaluation of each client with weights of its own: personal ones, or after fine-tuning."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable, Mapping
from typing import Any

from fedlane._src.data.cohort import Cohort, list_clients, read_cohort
from fedlane._src.learning import arguments, recipe
from fedlane._src.learning.algorithms import evaluation_process
from fedlane._src.learning.client_states import ClientStates
from fedlane._src.learning.declarations import CLIENT_STATES
from fedlane._src.learning.model import Model, ModelWeights, resolve_model
from fedlane._src.learning.optimizers import Optimizer, resolve_optimizer
from fedlane._src.learning.parts import Part
from fedlane._src.learning.personal import keeping, personal_positions
from fedlane._src.learning.process import LearningProcess, TrainingProcess
from fedlane._src.learning.python_work import STATES
from fedlane._src.learning.recipe import ModelFn, OptimizerFn
from fedlane._src.learning.state import LearningAlgorithmState, LearningProcessOutput
from fedlane.errors import DataError, ModelError

# Clients are fine-tuned in groups, whose copies of the model take about this much memory.
_GROUP_BYTES = 128 << 20
_MAX_GROUP = 1000


def build_personal_eval(process: LearningProcess) -> PersonalEvaluation:
    """Evaluates a state of `process`, and gives each client its own personal weights.

    The result is called as `evaluate(state, client_data, per_client=False)`. It returns
    `{"eval": metrics}` for all clients together, and on request `"per_client"` as `next` does. A
    client that has not trained yet gets the global weights, and is listed under `"untrained"`.
    A PythonModel's clients get their `context.state`, and are untrained if they have none.
    """
    if not isinstance(process, TrainingProcess) or (
        process._model._is_traced and not personal_positions(process._parts)
    ):
        raise ModelError(
            "build_personal_eval takes a training process with personal weights, as build_fed_bn "
            "or a builder's `personal` gives. Use build_fed_eval for the global model."
        )
    return PersonalEvaluation(process)


def build_fine_tuning_eval(
    model_fn: ModelFn, optimizer_fn: OptimizerFn, *, seed: int | None = None
) -> FineTuningEvaluation:
    """Evaluates a model on each client before and after that client fine-tunes it.

    This is federated personalization evaluation (Wang et al., 2019). The result is called as
    `evaluate(model_weights, train_data, test_data)`, with mappings from ids to batched datasets.
    Each client of `test_data` starts from `model_weights` with a fresh optimizer, and takes a step
    for each batch of its train data. Nothing is kept.

    It returns `"baseline"` and `"fine_tuned"`, the metrics on all test data together, and
    `"per_client"`, which has those two and `"train"` for each id. A client whose train data is
    empty, or whose training is not finite, has no `"train"` and keeps `model_weights`.

    Args:
        model_fn: A model, or a function without arguments that returns one.
        optimizer_fn: As `client_optimizer_fn` of `build_weighted_fed_avg`.
        seed: Keys all randomness. With None, each call draws one.
    """
    model = resolve_model(model_fn)
    context = model._framework_optimizer_context()
    optimizer = Optimizer(resolve_optimizer("optimizer_fn", optimizer_fn, context))
    work = keeping(Part("model_delta"), range(len(model._weights)))
    parts = recipe.training_parts(model, work, optimizer, None, recipe.unweighted_averaging(None))
    tuning = TrainingProcess(model, parts._replace(finalizer=Part("keep_weights")), seed)
    return FineTuningEvaluation(tuning)


class PersonalEvaluation:
    """What `build_personal_eval` returns. Without personal weights it evaluates the global ones."""

    def __init__(self, training: LearningProcess) -> None:
        self._training = training
        self._positions = personal_positions(training._parts)
        work = Part("evaluation")
        self._own = training._own_evaluation()
        self._process = self._own or evaluation_process(
            training._model, keeping(work, self._positions) if self._positions else work, seed=0
        )
        self._first_state: LearningAlgorithmState | None = None

    def __call__(
        self, state: LearningAlgorithmState, client_data: Any, *, per_client: bool = False
    ) -> OrderedDict[str, Any]:
        ids, sources = list_clients(client_data)
        is_mapping = isinstance(client_data, Mapping)
        clients = dict(zip(client_data, sources, strict=True)) if is_mapping else sources
        metrics = self._add(self._start(state), state, clients, per_client).metrics
        untrained = self._untrained(state, ids or ())
        result = OrderedDict(eval=_totals(metrics), untrained=untrained)
        if "per_client" in metrics:
            result["per_client"] = metrics["per_client"]
        return result

    def _start(self, trained: LearningAlgorithmState) -> LearningAlgorithmState:
        """Totals of nothing, for the global weights of a state of the training process."""
        if self._first_state is None:
            self._first_state = self._process.initialize()
        weights = self._training.get_model_weights(trained)
        return self._process.set_model_weights(self._first_state, weights)

    def _untrained(self, trained: LearningAlgorithmState, ids: Iterable[Any]) -> list[Any]:
        states = trained.client_work["clients" if self._training._model._is_traced else STATES]
        return [client for client in ids if client not in states]

    def _read(self, client_data: Any) -> Cohort:
        return read_cohort(client_data, self._training._model._batch_spec)

    def _add(
        self,
        totals: LearningAlgorithmState,
        trained: LearningAlgorithmState,
        clients: Any,
        per_client: bool,
    ) -> LearningProcessOutput:
        """Evaluates one more cohort: a Cohort, or what `next` takes."""
        if not self._training._model._is_traced:
            work = OrderedDict(totals.client_work, **{STATES: trained.client_work[STATES]})
            clock = OrderedDict((key, trained.distributor[key]) for key in totals.distributor)
            totals = totals._replace(distributor=clock, client_work=work)
            return self._process.next(totals, clients, per_client=per_client)
        if self._own is not None:
            return self._own.next(totals, clients, per_client=per_client)
        cohort = clients if isinstance(clients, Cohort) else self._read(clients)
        if self._positions:
            # The clients may keep more than their weights, such as an aggregator's residuals.
            states = self._training._read(trained)[2][CLIENT_STATES]
            own = {
                client: {"client_work": {"personal": states[client]["client_work"]["personal"]}}
                for client in cohort.ids or ()
                if client in states
            }
            totals = totals._replace(
                client_work=OrderedDict(totals.client_work, clients=ClientStates(own))
            )
        return self._process._round(totals, cohort, per_client)[0]


class FineTuningEvaluation:
    """What `build_fine_tuning_eval` returns."""

    def __init__(self, tuning: LearningProcess) -> None:
        self._tuning = tuning
        self._tuned = PersonalEvaluation(tuning)
        self._baseline = evaluation_process(tuning._model, Part("evaluation"), seed=0)
        self._group = group_size(tuning._model)

    def __call__(
        self,
        model_weights: ModelWeights | tuple[Any, Any],
        train_data: Mapping[Any, Any],
        test_data: Mapping[Any, Any],
    ) -> OrderedDict[str, Any]:
        ids = _paired_ids(train_data, test_data)
        start = self._tuning.set_model_weights(self._tuning.initialize(), model_weights)
        before = self._baseline.set_model_weights(self._baseline.initialize(), model_weights)
        after = self._tuned._start(start)
        clients: dict[Any, Any] = {}
        for first in range(0, len(ids), self._group):
            group = ids[first : first + self._group]
            tuned, training = self._tuning.next(start, _only(train_data, group), per_client=True)
            test = self._tuned._read(_only(test_data, group))
            before, baseline = self._baseline._round(before, test, True)[0]
            after, fine_tuned = self._tuned._add(after, tuned, test, True)
            stages = {"baseline": baseline, "fine_tuned": fine_tuned, "train": training}
            for client in group:
                clients[client] = OrderedDict(
                    (stage, metrics["per_client"][client]["metrics"])
                    for stage, metrics in stages.items()
                    if client in metrics["per_client"]
                )
        return OrderedDict(
            baseline=_totals(baseline), fine_tuned=_totals(fine_tuned), per_client=clients
        )


def group_size(model: Model) -> int:
    """How many clients may have a copy of the model at once."""
    model_bytes = sum(weight.nbytes for weight in model._weights)
    return min(max(_GROUP_BYTES // max(model_bytes, 1), 1), _MAX_GROUP)


def _totals(metrics: Mapping[str, Any]) -> Any:
    return metrics["client_work"]["eval"]["total_rounds_metrics"]


def _only(data: Mapping[Any, Any], ids: Iterable[Any]) -> dict[Any, Any]:
    return {client: data[client] for client in ids}


def _paired_ids(train_data: Any, test_data: Any) -> list[Any]:
    for name, data in (("train_data", train_data), ("test_data", test_data)):
        if not isinstance(data, Mapping):
            raise DataError(
                f"{name} must be a ClientData or a dict from client ids to their data, not "
                f"{arguments.a_type(data)}."
            )
    if not test_data:
        raise DataError("test_data has no clients.")
    for client in test_data:
        if client not in train_data:
            raise DataError(f"Client {client!r} has test data, but is not in train_data.")
    return list(test_data)

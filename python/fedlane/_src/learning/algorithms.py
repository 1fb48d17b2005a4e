"""The builders of learning processes."""

from __future__ import annotations

import enum
from collections.abc import Callable
from typing import Any, TypeAlias

from fedlane._src.learning.metric_set import sum_then_finalize
from fedlane._src.learning.model import Model, resolve_model
from fedlane._src.learning.optimizers import build_sgdm, resolve_optimizer
from fedlane._src.learning.parts import Part, Parts
from fedlane._src.learning.process import EvaluationProcess, LearningProcess, TrainingProcess
from fedlane._src.learning.step import trace_constraints
from fedlane.errors import ModelError

ModelFn: TypeAlias = Model | Callable[[], Model]
# One of Fedlane's, Keras's or torch's optimizers, or a function that returns one.
OptimizerFn: TypeAlias = Any


class ClientWeighting(enum.Enum):
    """How much a client's update counts in the mean."""

    UNIFORM = 1
    NUM_EXAMPLES = 2


class LoopImplementation(enum.Enum):
    """TFF's two ways to loop over a dataset. Fedlane has one loop, which serves for both."""

    DATASET_ITERATOR = enum.auto()
    DATASET_REDUCE = enum.auto()


ClientWeighting.__module__ = LoopImplementation.__module__ = "fedlane.learning"

_SUMMED = "the metrics are summed over clients, then finalized"
_BROADCAST = Part("broadcast")
_MEAN = Part("mean", empty_metrics=("mean_value", "mean_weight"))
_UNWEIGHTED_MEAN = Part("unweighted_mean", empty_metrics=("mean_value", "mean_count"))


def build_weighted_fed_avg(
    model_fn: ModelFn,
    client_optimizer_fn: OptimizerFn,
    server_optimizer_fn: OptimizerFn | None = None,
    *,
    client_weighting: ClientWeighting | None = ClientWeighting.NUM_EXAMPLES,
    model_distributor: None = None,
    model_aggregator: None = None,
    metrics_aggregator: Callable[..., Any] | None = None,
    loop_implementation: LoopImplementation = LoopImplementation.DATASET_REDUCE,
    seed: int | None = None,
) -> LearningProcess:
    """Federated averaging (McMahan et al., 2017) with a server optimizer (Reddi et al., 2021).

    Each client starts from the global weights with a fresh optimizer, and takes one step for each
    batch. The server optimizer takes the weighted mean of `global - client` weights as its
    gradient. Non-trainable weights that the model assigns are averaged directly.

    Args:
        model_fn: A model, or a function without arguments that returns one.
        client_optimizer_fn: An optimizer of `fl.learning.optimizers` or of Keras, a function
            without arguments that returns one, or `lambda params: torch.optim.SGD(params, ...)`.
        server_optimizer_fn: Likewise. The default, SGD at rate 1, adopts the clients' mean weights.
        client_weighting: By the number of examples processed, or uniform.
        model_distributor: Only None, a broadcast, is supported.
        model_aggregator: Only None, the mean, is supported.
        metrics_aggregator: Only None or `fl.learning.metrics.sum_then_finalize` is supported.
        loop_implementation: Both values give the same process.
        seed: Keys all randomness in the rounds. With None, `initialize` draws one.
    """
    _check_options(loop_implementation, model_distributor, model_aggregator, metrics_aggregator)
    if client_weighting is None:
        client_weighting = ClientWeighting.NUM_EXAMPLES
    _require_member("client_weighting", client_weighting, ClientWeighting)
    model = resolve_model(model_fn)
    parts = _fed_avg_parts(model, client_optimizer_fn, server_optimizer_fn, client_weighting, _MEAN)
    return TrainingProcess(model, parts, seed)


def build_unweighted_fed_avg(
    model_fn: ModelFn,
    client_optimizer_fn: OptimizerFn,
    server_optimizer_fn: OptimizerFn | None = None,
    model_distributor: None = None,
    model_aggregator: None = None,
    metrics_aggregator: Callable[..., Any] | None = sum_then_finalize,
    loop_implementation: LoopImplementation = LoopImplementation.DATASET_REDUCE,
    *,
    seed: int | None = None,
) -> LearningProcess:
    """Federated averaging in which every client counts the same.

    The arguments are those of `build_weighted_fed_avg`. A client that is left out does not count
    in the mean's divisor.
    """
    _check_options(loop_implementation, model_distributor, model_aggregator, metrics_aggregator)
    model = resolve_model(model_fn)
    parts = _fed_avg_parts(
        model, client_optimizer_fn, server_optimizer_fn, ClientWeighting.UNIFORM, _UNWEIGHTED_MEAN
    )
    return TrainingProcess(model, parts, seed)


def build_fed_eval(
    model_fn: ModelFn,
    model_distributor: None = None,
    metrics_aggregation_process: None = None,
    loop_implementation: LoopImplementation = LoopImplementation.DATASET_REDUCE,
    *,
    seed: int | None = None,
) -> LearningProcess:
    """Evaluates a model on the clients' data, in inference mode.

    The process starts from the model's initial weights; `set_model_weights` gives it others. Each
    round reports its own metrics, and those of all rounds since `initialize`. Only None is
    supported for `model_distributor` and `metrics_aggregation_process`.
    """
    _check_options(loop_implementation, model_distributor)
    _require_default("metrics_aggregation_process", metrics_aggregation_process, _SUMMED)
    parts = Parts(_BROADCAST, Part("evaluation"), _MEAN, Part("keep_weights"))
    return EvaluationProcess(resolve_model(model_fn), parts, seed)


def _fed_avg_parts(
    model: Model,
    client_optimizer_fn: OptimizerFn,
    server_optimizer_fn: OptimizerFn | None,
    weighting: ClientWeighting,
    aggregator: Part,
) -> Parts:
    if not any(weight.size for weight in model._weights[: len(model._layout.trainable.types)]):
        raise ModelError(
            "The model has no trainable weights, so there is nothing to train. Unfreeze some with "
            "Keras's `trainable` or torch's `requires_grad`. A FunctionalModel's initial_weights "
            "is (trainable, non_trainable), in that order."
        )
    if server_optimizer_fn is None:
        server_optimizer_fn = build_sgdm(1.0)
    context = model._framework_optimizer_context()
    client = resolve_optimizer("client_optimizer_fn", client_optimizer_fn, context)
    server = resolve_optimizer("server_optimizer_fn", server_optimizer_fn, context)
    options: dict[str, Any] = {"weighting": weighting.name.lower()}
    if (constraints := trace_constraints(model)) is not None:
        options["constraints"] = constraints
    return Parts(
        _BROADCAST,
        Part("model_delta", options, (client,)),
        aggregator,
        Part("apply_optimizer", children=(server,)),
    )


def _check_options(
    loop_implementation: Any,
    model_distributor: Any,
    model_aggregator: Any = None,
    metrics_aggregator: Any = None,
) -> None:
    _require_member("loop_implementation", loop_implementation, LoopImplementation)
    _require_default("model_distributor", model_distributor, "the weights are broadcast")
    _require_default("model_aggregator", model_aggregator, "the updates are averaged")
    if metrics_aggregator is not sum_then_finalize:
        _require_default("metrics_aggregator", metrics_aggregator, _SUMMED)


def _require_default(name: str, value: Any, default_behaviour: str) -> None:
    if value is not None:
        raise ModelError(f"A custom {name} is not supported. Leave it out: {default_behaviour}.")


def _require_member(name: str, value: Any, choices: type[enum.Enum]) -> None:
    if not isinstance(value, choices):
        names = " or ".join(f"fl.learning.{choice}" for choice in choices)
        raise ModelError(f"{name} must be {names}, not {value!r}.")

"""Joins four parts into a learning process, and the built-in parts under TFF's names."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from fedlane._src.aggregators.core_part import created_part
from fedlane._src.aggregators.factory import (
    AggregationFactory,
    WeightedAggregationFactory,
    part_of,
)
from fedlane._src.aggregators.process import FactoryProcess
from fedlane._src.core.templates import AggregationProcess
from fedlane._src.learning import arguments, arrays, recipe
from fedlane._src.learning.model import Model, resolve_model
from fedlane._src.learning.parts import Part, Parts
from fedlane._src.learning.personal import Personal, with_personal
from fedlane._src.learning.process import LearningProcess, TrainingProcess
from fedlane._src.learning.recipe import ClientWeighting, LoopImplementation, ModelFn, OptimizerFn
from fedlane._src.learning.slots import (
    ClientWorkProcess,
    DistributionProcess,
    FinalizerProcess,
    require_kind,
    require_weights_type,
)
from fedlane.errors import ModelError


def compose_learning_process(
    initial_model_weights_fn: Callable[[], Any] | None = None,
    model_weights_distributor: DistributionProcess | None = None,
    client_work: ClientWorkProcess | None = None,
    model_update_aggregator: AggregationFactory | AggregationProcess | None = None,
    model_finalizer: FinalizerProcess | None = None,
    *,
    seed: int | None = None,
) -> LearningProcess:
    """A learning process from four parts, each built in or your own.

    Only `client_work` is required. The others default to those of federated averaging.

    Args:
        initial_model_weights_fn: Returns the first `ModelWeights`, and is called once, now. The
            default is the weights of the client work's model.
        model_weights_distributor: The default is a broadcast.
        client_work: From `build_client_work` or `build_model_delta_client_work`.
        model_update_aggregator: A factory of `fl.aggregators`, or what its `create` returns for the
            trainable weights. The default is the weighted mean.
        model_finalizer: The default subtracts the aggregate from the weights.
        seed: Keys all randomness in the rounds. With None, `initialize` draws one.
    """
    if isinstance(initial_model_weights_fn, ClientWorkProcess):
        raise ModelError("Client work is the third argument. Pass it by name: client_work=...")
    require_kind("client_work", client_work, ClientWorkProcess, "build_client_work")
    assert client_work is not None
    model = client_work._model
    aggregator, is_weighted = _aggregator(model_update_aggregator, model)
    client_work._require_weights("model_update_aggregator", is_weighted)
    if model_finalizer is None:
        model_finalizer = FinalizerProcess(lambda model: recipe.server_step(model, None))
    require_kind("model_finalizer", model_finalizer, FinalizerProcess, "build_finalizer")
    parts = Parts(
        recipe.resolve_distributor(model_weights_distributor, model, "model_weights_distributor"),
        client_work._part,
        aggregator,
        model_finalizer._part_for("model_finalizer", model),
    )
    process = TrainingProcess(model, parts, seed)
    if initial_model_weights_fn is not None:
        if not arguments.accepts(initial_model_weights_fn, 0):
            raise ModelError(
                "initial_model_weights_fn must be a function without arguments, not "
                f"{arguments.a_type(initial_model_weights_fn)}."
            )
        first = model._layout.leaves(initial_model_weights_fn(), "The initial weights")
        process._first_weights = tuple(map(arrays.unaliased, first))
    return process


def build_broadcast_process(value_type: Any = None) -> DistributionProcess:
    """Gives every client the server's weights. A `value_type` is checked against the model."""
    return DistributionProcess(lambda _: recipe.BROADCAST, value_type)


def build_model_delta_client_work(
    model_fn: ModelFn,
    optimizer: OptimizerFn = None,
    client_weighting: ClientWeighting = ClientWeighting.NUM_EXAMPLES,
    metrics_aggregator: Callable[..., Any] | None = None,
    *,
    loop_implementation: LoopImplementation = LoopImplementation.DATASET_REDUCE,
    personal: Personal = None,
) -> ClientWorkProcess:
    """The clients of `build_weighted_fed_avg`, whose arguments these are."""
    recipe.check_options(loop_implementation, metrics_aggregator)
    weighting = recipe.resolve_weighting(client_weighting)
    model = resolve_model(model_fn, untraced=True)
    work = with_personal(Part("model_delta"), model, personal)
    part = recipe.local_training(model, work, optimizer, weighting, "optimizer")
    is_uniform = weighting is ClientWeighting.UNIFORM
    return ClientWorkProcess(model, part, None if is_uniform else "client_weighting")


def build_functional_model_delta_client_work(
    *,
    model: Model,
    optimizer: OptimizerFn,
    client_weighting: ClientWeighting = ClientWeighting.NUM_EXAMPLES,
    metrics_aggregator: Callable[..., Any] | None = None,
    loop_implementation: LoopImplementation = LoopImplementation.DATASET_REDUCE,
) -> ClientWorkProcess:
    """TFF's other name for `build_model_delta_client_work`."""
    return build_model_delta_client_work(
        model,
        optimizer,
        client_weighting,
        metrics_aggregator,
        loop_implementation=loop_implementation,
    )


def _aggregator(given: Any, model: Model) -> tuple[Part, bool]:
    """The part, and whether it takes the clients' weights."""
    argument = "model_update_aggregator"
    if given is None:
        return recipe.resolve_aggregator(None, weighted=True), True
    if isinstance(given, AggregationProcess) and not isinstance(given, FactoryProcess):
        return created_part(argument, given), given.is_weighted
    if not isinstance(given, FactoryProcess):
        return part_of(argument, given), isinstance(given, WeightedAggregationFactory)
    require_weights_type(argument, given._values.nested_type, model)
    if given._seed is not None:
        raise ModelError(
            f"{argument} was created with a seed, but a learning process has one for all its "
            "parts. Pass it to compose_learning_process instead."
        )
    return given._part, given.is_weighted

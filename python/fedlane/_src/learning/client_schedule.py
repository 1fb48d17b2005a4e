"""TFF's ways to make the clients' learning rate a function of the round."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from fedlane._src.aggregators.factory import WeightedAggregationFactory
from fedlane._src.learning import arguments, recipe
from fedlane._src.learning.hooks import Hooks, Outcome, Report, Round
from fedlane._src.learning.model import resolve_model
from fedlane._src.learning.optimizers import Optimizer, resolve_optimizer
from fedlane._src.learning.parts import OptimizerPart, P, Part
from fedlane._src.learning.personal import Personal, with_personal
from fedlane._src.learning.process import LearningProcess, TrainingProcess
from fedlane._src.learning.recipe import ClientWeighting, LoopImplementation, ModelFn, OptimizerFn
from fedlane._src.learning.settings import describe_part
from fedlane._src.learning.slots import DistributionProcess
from fedlane.errors import ModelError

RateFn: TypeAlias = Callable[[int], float]
# A hyperparameter: the position of its part in `walk`'s order, and its name.
_Key: TypeAlias = tuple[int, str]

# Powers of two, so that a multiple of the rate is found exactly.
_LOW_RATE, _HIGH_RATE = 2.0**-20, 1.0


def build_weighted_fed_avg_with_optimizer_schedule(
    model_fn: ModelFn,
    client_learning_rate_fn: RateFn,
    client_optimizer_fn: Callable[[float], OptimizerFn],
    server_optimizer_fn: OptimizerFn | None = None,
    model_distributor: DistributionProcess | None = None,
    model_aggregator: WeightedAggregationFactory | None = None,
    metrics_aggregator: Callable[..., Any] | None = None,
    loop_implementation: LoopImplementation = LoopImplementation.DATASET_REDUCE,
    *,
    personal: Personal = None,
    seed: int | None = None,
) -> LearningProcess:
    """Federated averaging with a client learning rate that is a function of the round.

    In round `r`, from 0, the clients use `client_optimizer_fn(client_learning_rate_fn(r))`, and
    `metrics["client_work"]["client_learning_rate"]` is that rate. `client_optimizer_fn` is called
    only now, so each hyperparameter that it sets must be a constant, or a multiple of the rate.
    The other arguments are those of `build_weighted_fed_avg`.
    """
    recipe.check_options(loop_implementation, metrics_aggregator)
    averaging = recipe.weighted_averaging(ClientWeighting.NUM_EXAMPLES, model_aggregator)
    rate = _checked("client_learning_rate_fn", client_learning_rate_fn)
    if not arguments.accepts(client_optimizer_fn, 1):
        raise ModelError(
            "client_optimizer_fn must be a function from a learning rate to an optimizer, such as "
            f"fl.learning.optimizers.build_sgdm, not {arguments.a_type(client_optimizer_fn)}."
        )
    model = resolve_model(model_fn)
    context = model._framework_optimizer_context()
    first, low, high = (
        resolve_optimizer("client_optimizer_fn(rate)", client_optimizer_fn(value), context)
        for value in (rate(0) or _HIGH_RATE, _LOW_RATE, _HIGH_RATE)
    )
    optimizer = Optimizer(_scheduled(first, _multiples_of_rate(first, low, high), rate))
    work = with_personal(Part("model_delta", hooks=(_ReportsRate(rate),)), model, personal)
    parts = recipe.training_parts(
        model, work, optimizer, server_optimizer_fn, averaging, model_distributor
    )
    return TrainingProcess(model, parts, seed)


def with_rate_by_round(optimizer: Optimizer, learning_rate_fn: RateFn) -> Optimizer:
    rate = _checked("learning_rate_fn", learning_rate_fn)
    keys = [key for key in _values(optimizer._part) if key[1] == "learning_rate"]
    if len(keys) != 1:
        raise ModelError(
            "learning_rate_fn replaces the learning rate of base_optimizer, which must therefore "
            "be one number, with no schedule or parameter groups of its own."
        )
    return Optimizer(_scheduled(optimizer._part, {keys[0]: 1.0}, rate))


def _checked(argument: str, rate_fn: Any) -> RateFn:
    if not arguments.accepts(rate_fn, 1):
        raise ModelError(f"{argument} must be a function of the round number, not {rate_fn!r}.")

    def rate(number: int) -> float:
        value = rate_fn(number)
        # A Keras schedule returns a tensor.
        value = value if np.isscalar(value) or value is None else np.asarray(value)
        return arguments.real(f"{argument}({number})", value, 0.0)

    rate(0)
    return rate


def _values(optimizer: Part) -> dict[_Key, Any]:
    """Each hyperparameter's first value."""
    return {
        (position, name): describe_part(part)[name]
        for position, (_, part) in enumerate(optimizer.walk(""))
        for name in part.hyperparameters
    }


def _multiples_of_rate(
    first: OptimizerPart, low: OptimizerPart, high: OptimizerPart
) -> dict[_Key, float]:
    """The factors of the hyperparameters that follow the rate. Nothing else may."""
    lows = _values(low)
    factors = {
        key: value / _HIGH_RATE
        for key, value in _values(high).items()
        if value and np.float32(value / _HIGH_RATE) == np.float32(lows.get(key, 0) / _LOW_RATE)
    }
    rests = [describe_part(_scheduled(part, factors, lambda _: 1.0)) for part in (first, low, high)]
    if not factors or not rests[0] == rests[1] == rests[2]:
        raise ModelError(
            "client_optimizer_fn must use its argument as the learning rate, or a multiple of it, "
            "and nothing else may depend on it. Any hyperparameter of fl.learning.optimizers can "
            "be a function of the round by itself, with build_weighted_fed_avg."
        )
    return factors


def _scheduled(
    optimizer: OptimizerPart, factors: Mapping[_Key, float], rate: RateFn
) -> OptimizerPart:
    """`optimizer`, with these hyperparameters set each round to their factor times the rate."""
    positions = iter(range(len(list(optimizer.walk("")))))

    def visit(part: P) -> P:
        position = next(positions)
        schedules = {
            name: functools.partial(_times, factors[position, name], rate)
            for name in part.hyperparameters
            if (position, name) in factors
        }
        return replace(
            _starting_from(part, {name: schedule(0) for name, schedule in schedules.items()}),
            hyperparameters=tuple(name for name in part.hyperparameters if name not in schedules),
            schedules={**part.schedules, **schedules},
            children=tuple(map(visit, part.children)),
        )

    return visit(optimizer)


def _times(factor: float, rate: RateFn, number: int) -> float:
    return factor * rate(number)


def _starting_from(part: P, values: Mapping[str, float]) -> P:
    if part.name != "traced_optimizer":
        return replace(part, options={**part.options, **values})
    names, initial = part.options["names"].split("\n"), part.options["initial"].copy()
    initial[[names.index(name) for name in values]] = list(values.values())
    return replace(part, options={**part.options, "initial": initial})


class _ReportsRate(Hooks):
    def __init__(self, rate: RateFn) -> None:
        self._rate = rate

    def report(self, this_round: Round, outcome: Outcome) -> Report:
        return Report({"client_learning_rate": np.float32(self._rate(this_round.number))})

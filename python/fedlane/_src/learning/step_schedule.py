"""A learning rate that is a function of the step, which the worker must compute on its own."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from fedlane._src.learning import arguments
from fedlane._src.learning.optimizers import Optimizer, check_hparam, own_part
from fedlane._src.learning.parts import OptimizerPart, Part
from fedlane._src.ops.checks import check_index
from fedlane._src.ops.primitives import elementwise, floating, gathered, reshaped, tensor
from fedlane._src.specs import FLOAT32, INT32, TensorType
from fedlane._src.tracing.tensor import Tensor
from fedlane._src.tracing.trace import Trace
from fedlane.errors import ModelError

MAX_TABULATED_STEPS = 100_000

_RATE = "learning_rate"
_USE_KERAS = "A Keras optimizer takes a Keras schedule as its learning_rate."


def schedule_learning_rate(optimizer: Optimizer, schedule_fn: Callable[[Any], Any]) -> Optimizer:
    """`optimizer`, with the rate `schedule_fn(n)` in its step `n`, counted from 0.

    The server takes a step a round. A client takes one a batch, and starts again each round.

    The function is used now, and never again. One in plain Python or NumPy is called for each of
    the first 100,000 steps; a run that passes them, or a step for which the function gave no valid
    rate, fails there. One that uses `fl.ops` is traced on an int32 scalar, and has no last step.
    """
    inner = own_part(optimizer, _USE_KERAS)
    if not any(path == "" and _RATE in part.hyperparameters for path, part in inner.walk("")):
        raise ModelError(f"The learning rate of {optimizer} is already a function.")
    if arguments.is_foreign(schedule_fn) or not arguments.accepts(schedule_fn, 1):
        raise ModelError(
            "schedule_fn must be a function of the step's number, in Python, NumPy or fl.ops, not "
            f"{arguments.a_type(schedule_fn)}. {_USE_KERAS}"
        )
    with Trace() as trace:
        graph = trace.graph([_rate_at(trace.input(TensorType(INT32, ())), schedule_fn)])
    child = _without_own_rate(inner).under("optimizer")
    return Optimizer(OptimizerPart("schedule_learning_rate", {"schedule": graph}, (child,)))


def _rate_at(step: Tensor, schedule_fn: Callable[[Any], Any]) -> Tensor:
    rates: list[float] = []
    end = f"A schedule_fn without fl.ops serves for {MAX_TABULATED_STEPS:,} steps"
    # NumPy would warn of steps that no run may ever reach.
    with np.errstate(all="ignore"):
        for number in range(MAX_TABULATED_STEPS):
            try:
                rate = schedule_fn(number)
                if isinstance(rate, Tensor):
                    break
                is_usual = isinstance(rate, float) and 0 <= rate < 1e38
                rates.append(rate if is_usual else check_hparam(_RATE, rate))
            except Exception as error:
                end = f"schedule_fn({number}) gave no rate ({type(error).__name__}: {error})"
                if number == 0:
                    raise ModelError(f"{end}. Steps count from 0.") from error
                rate = None
                break
    if isinstance(rate, Tensor):
        return _traced(step, schedule_fn)
    return _looked_up(check_index(step, len(rates), f"{end}, and step"), np.array(rates, FLOAT32))


def _traced(step: Tensor, schedule_fn: Callable[[Any], Any]) -> Tensor:
    try:
        rate = floating(schedule_fn(step))
    except ModelError as error:
        raise ModelError(f"schedule_fn uses fl.ops, so all of it is traced, but {error}") from error
    if rate.size != 1:
        raise ModelError(f"schedule_fn must return one number, not the shape {rate.shape}.")
    return reshaped(rate, ())


def _looked_up(step: Tensor, rates: Any) -> Tensor:
    """Most schedules end on one rate, which is stored once."""
    last = int(np.flatnonzero(rates != rates[-1]).max(initial=-1)) + 1
    position = elementwise("minimum", step, tensor(last, INT32))
    return gathered(tensor(rates[: last + 1]), position, 0)


def _without_own_rate(part: Part) -> Part:
    kept = tuple(name for name in part.hyperparameters if name != _RATE)
    return replace(
        part, hyperparameters=kept, children=tuple(map(_without_own_rate, part.children))
    )

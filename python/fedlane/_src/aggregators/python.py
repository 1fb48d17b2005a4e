"""An aggregator that is a plain Python function."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedlane._src.aggregators.factory import OneVoteFactory
from fedlane._src.aggregators.gathering import Gathering
from fedlane._src.learning import arguments, arrays, halves, user_code
from fedlane._src.learning.hooks import Report, Round
from fedlane._src.learning.parts import Part
from fedlane._src.specs import Array, TensorType
from fedlane.errors import ModelError


@dataclass(slots=True)
class AggregationContext:
    """What a `PythonFactory`'s function gets if it has a parameter named `context`.

    Attributes:
        round_number: How many rounds came before.
        rng: A generator that follows from the process's seed and the round.
        state: A copy of what the last round left here, or of `initial_state`. Edit or replace it.
        measurements: An empty dict. The numbers put into it become the aggregator's metrics.
    """

    round_number: int
    rng: np.random.Generator
    state: Any
    measurements: dict[str, Any]


class PythonFactory(OneVoteFactory):
    """Aggregates with a Python function. Weighted and unweighted builders take it.

    The function is called once in each round that keeps a client, even if a worker is lost. All of
    the round's updates are then in memory.

    Args:
        aggregate_fn: Takes `(updates, weights)`, and an `AggregationContext` if it has a parameter
            named `context`. Both are dicts by client id, else by position. An update is a flat list
            of NumPy arrays, the function's own to edit: in training, the global weights less the
            client's. A weight is a float, and 1.0 where there are none. It returns one such list.
        initial_state: The first `context.state`: numbers and arrays, in lists, tuples and dicts.
    """

    def __init__(self, aggregate_fn: Callable[..., Any], *, initial_state: Any = None) -> None:
        hooks = _Aggregation(
            user_code.UserFunction("aggregate_fn", aggregate_fn, ("updates", "weights")),
            user_code.stored_copy(initial_state, "initial_state"),
        )
        seen = "each client's own values, which a PythonFactory's function looks at,"
        self._part = Part(halves.PART, halves.OPTIONS, hooks=(hooks,), bypasses=seen)


@dataclass(frozen=True)
class _Aggregation(Gathering):
    function: user_code.UserFunction
    initial_state: Any

    def settings(self) -> Mapping[str, Any]:
        first = user_code.digest_of(self.initial_state)
        return {"half": None, "function": self.function.name, "initial_state": first}

    def first_state(self) -> Mapping[str, Any]:
        return {"state": self.initial_state}

    def aggregate(
        self, this_round: Round, updates: Any, weights: Any, types: Sequence[TensorType]
    ) -> tuple[list[Array], Report]:
        number = this_round.number
        rng = user_code.generator(this_round.seed, number, this_round.path)
        state = user_code.writable_copy(this_round.state["state"])
        context = AggregationContext(number, rng, state, {})
        place = user_code.place_of("the aggregator", number)
        returned = self.function(place, context, updates, weights)
        try:
            return _read_result(returned, types), Report(
                user_code.read_metrics(context.measurements, "context.measurements"),
                {"state": user_code.stored_copy(context.state, "context.state")},
            )
        except ModelError as error:
            raise ModelError(f"For {place}: {error}") from None


def _read_result(returned: Any, types: Sequence[TensorType]) -> list[Array]:
    is_list = isinstance(returned, list | tuple)
    if not is_list or len(returned) != len(types):
        found = f"{len(returned)}" if is_list else arguments.a_type(returned)
        raise ModelError(
            f"aggregate_fn must return an update, a list of {len(types)} arrays, not {found}."
        )
    results = []
    for i, (value, kind) in enumerate(zip(returned, types, strict=True)):
        name = f"array {i} of aggregate_fn's result"
        # A copy, since a retry must send the same.
        results.append(arrays.conform(arrays.snapshot(value, name, kind.dtype), kind, name))
        if not np.isfinite(results[-1]).all():
            raise ModelError(f"{name} is not finite in float32, though every update was.")
    return results

"""An aggregation process that is written in Federated Core, as a part of a learning algorithm."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from fedlane._src import structure
from fedlane._src.aggregators.gathering import Gathering
from fedlane._src.core import leaves, structs, types
from fedlane._src.core.definitions import accepts
from fedlane._src.core.mistakes import mismatch
from fedlane._src.core.templates import AggregationProcess
from fedlane._src.learning import arguments, halves, user_code
from fedlane._src.learning.hooks import Report, Round
from fedlane._src.learning.nested_type import NestedType
from fedlane._src.learning.parts import Part
from fedlane._src.learning.settings import digest
from fedlane._src.specs import Array, TensorType
from fedlane.errors import ModelError

Create = Callable[..., Any]
_Make = Callable[[NestedType], "_Process"]


def factory_part(name: str, create: Create, is_weighted: bool) -> Part:
    """`create` takes the type of a client's value, and that of its weight if `is_weighted`."""
    make = functools.partial(_Process, name, create, is_weighted)
    return _part(name, make, make)


def created_part(argument: str, process: AggregationProcess) -> Part:
    """For a process without its factory."""

    def refuse(values: NestedType) -> NoReturn:
        raise ModelError(
            f"{argument} was created for the trainable weights, but the model also assigns "
            f"statistics of type {values}. Pass the factory in the place of its process."
        )

    make = functools.partial(_Process, argument, lambda *_: process, process.is_weighted)
    return _part(argument, make, refuse)


def _part(name: str, make: _Make, make_for_statistics: _Make) -> Part:
    def trace(own: Part, values: NestedType) -> tuple[Part, NestedType]:
        return own.with_hooks(_Aggregation(make(values), make_for_statistics)), values

    seen = f"each client's own values, which {name} gets,"
    return Part(halves.PART, halves.OPTIONS, bypasses=seen, trace=trace)


class _Process:
    """What `create` returns for some values, as a function of flat lists."""

    def __init__(self, name: str, create: Create, is_weighted: bool, values: NestedType) -> None:
        self.values, self._is_weighted = values, is_weighted
        self._type = values.as_core_type()
        taken = [self._type, types.TensorType(np.float32)][: 1 + is_weighted]
        process = create(*taken)
        if not isinstance(process, AggregationProcess):
            raise ModelError(
                f"{name}.create must return an fl.templates.AggregationProcess, not "
                f"{arguments.a_type(process)}."
            )
        self._next = process.next._compiled()
        found = types.StructType(list(self._next.type_signature.parameter)[1:])
        expected = types.StructType([types.FederatedType(kind, types.CLIENTS) for kind in taken])
        if not accepts(found, expected):
            raise mismatch(f"what {name} takes after its state", expected, found)
        self.first = _stored(process.initialize._compiled().with_seed(0)())

    def formula(self) -> str:
        """Identifies it by what it computes."""
        zeros = [np.zeros(kind.shape, kind.dtype) for kind in self.values.types]
        argument = self._arguments(self.first, {0: zeros}, {0: 1.0})
        first = [leaf.tobytes() for leaf in structure.flatten(self.first)[0]]
        return digest([*self._next._programs(argument), *first])

    def step(
        self, this_round: Round, key: str, updates: Any, weights: Any
    ) -> tuple[list[Array], Any, Any]:
        """The result, the next value of the state's entry `key`, and the measurements."""
        state = self.first if this_round.state[key] is None else this_round.state[key]
        seed = user_code.key_of(this_round.seed, this_round.path, key)
        seeded = self._next.with_seed(seed, this_round.number)
        output = seeded(*self._arguments(state, updates, weights))
        result = leaves.nest(self._type, leaves.flatten(self._type, output.result))
        flat = list(map(np.asarray, structure.flatten(result)[0]))
        return flat, _stored(output.state), output.measurements

    def _arguments(self, state: Any, updates: Any, weights: Any) -> tuple[Any, ...]:
        values = {client: self.values.nest(update) for client, update in updates.items()}
        return (state, values, weights) if self._is_weighted else (state, values)


class _Aggregation(Gathering):
    """Statistics such as batch norm's show only when the model is traced.

    So they go through a second process, whose state is None until it first runs.
    """

    def __init__(self, main: _Process, make: _Make) -> None:
        self._main = main
        self._make = functools.cache(make)

    def settings(self) -> Mapping[str, Any]:
        return {"name": "federated_core", "half": None, "formula": self._main.formula()}

    def first_state(self) -> Mapping[str, Any]:
        return {"state": self._main.first, "statistics": None}

    def aggregate(
        self, this_round: Round, updates: Any, weights: Any, types: Sequence[TensorType]
    ) -> tuple[list[Array], Report]:
        count = len(self._main.values.types)
        own = {client: update[:count] for client, update in updates.items()}
        results, after, measured = self._main.step(this_round, "state", own, weights)
        state = {"state": after}
        if rest := tuple(types[count:]):
            process = self._make(NestedType(structure.flatten([0] * len(rest))[1], rest))
            own = {client: update[count:] for client, update in updates.items()}
            more, state["statistics"], _ = process.step(this_round, "statistics", own, weights)
            results += more
        return results, Report(structs.as_dict(measured, "measurements"), state)


def _stored(state: Any) -> Any:
    return user_code.stored_copy(state, "The aggregator's state")

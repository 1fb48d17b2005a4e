"""Runs an aggregator on given client values, in the worker."""

from __future__ import annotations

import functools
from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from fedlane._native import fedlane_pb2 as pb
from fedlane._src.aggregators.embedding import Twofold, embedded
from fedlane._src.core import templates
from fedlane._src.core.mistakes import mistake
from fedlane._src.core.templates import MeasuredProcessOutput
from fedlane._src.core.types import Type
from fedlane._src.data.cohort import Cohort, cohort_without_data
from fedlane._src.learning import arguments, arrays, clock
from fedlane._src.learning.binding import bind, first_arrays
from fedlane._src.learning.declarations import Declarations
from fedlane._src.learning.hooks import refuse_bypass
from fedlane._src.learning.left_out import name_clients
from fedlane._src.learning.parts import Part
from fedlane._src.learning.python_side import PythonSide, Turn
from fedlane._src.learning.state import foreign_state_error
from fedlane._src.learning.value_types import ValueTypes
from fedlane._src.runtime.current import run_job
from fedlane._src.runtime.job import Cached, Job
from fedlane._src.specs import FLOAT32, Array, TensorSpec, TensorType
from fedlane._src.warn import warn
from fedlane.errors import DataError, ModelError

# As in a learning process's state: the clock, the clients' states, and the aggregator's own.
_SLOTS = ("distributor", "client_work", "aggregator")


class FactoryProcess(templates.AggregationProcess):
    """An aggregator on its own, as a factory's `create` returns it. Its state is a value."""

    def __init__(
        self,
        part: Part,
        value_type: Any,
        weighted: bool,
        seed: int | None,
        weight_dtype: Any = FLOAT32,
    ) -> None:
        vars(self).update(
            initialize=Twofold(self.initialize, lambda: self._embedded.initialize),
            next=Twofold(self.next, lambda: self._embedded.next),
        )
        self._weight_dtype = weight_dtype if weighted else None
        self._values = ValueTypes(value_type, "value_type")
        self._part = part
        part = bind(part, self._values.nested_type)
        for _, each in part.walk(""):
            refuse_bypass(each, part)
        self._weighted = weighted
        self._seed = clock.check_seed(seed)
        self._side = PythonSide(part.walk("aggregator"))
        self._program, self._initializer = (
            Cached(
                pb.Program(
                    part=pb.PartProgram(
                        aggregator=part.encode(),
                        values=self._values.encode(),
                        weighted=weighted,
                        initialize=initialize,
                    )
                )
            )
            for initialize in (False, True)
        )
        first = run_job(Job(self._initializer)).outputs
        self._declared = Declarations(_SLOTS, first, clock.first(0) | self._side.first_state())

    @property
    def is_weighted(self) -> bool:
        """Whether `next` takes the clients' weights."""
        return self._weighted

    @property
    def state_type(self) -> Type:
        """The type of its state inside a federated computation."""
        return self._embedded.state_type

    @functools.cached_property
    def _embedded(self) -> templates.AggregationProcess:
        # The computation around it sees the clients' values, so no account of privacy would hold.
        specs = self._values.nest([TensorSpec(t.shape, t.dtype) for t in self._values.types])
        own = FactoryProcess(self._part.without_books(), specs, self._weighted, 0)
        if own._side.hooks or own._declared.clients:
            raise mistake(
                "this aggregator keeps part of its state in Python, so it cannot run inside a "
                "federated computation. That goes for PythonFactory, tree aggregation, a state at "
                "each client, and a built-in wrapper around a factory in Federated Core."
            )
        values = self._values.nested_type
        identity = own._program.content.SerializeToString(deterministic=True)
        first = FactoryProcess.initialize(own)
        return embedded(first, own._step, identity, values, self._weight_dtype, self._seed)

    def initialize(self) -> OrderedDict[str, Any]:
        """The state before the first round."""
        first = run_job(Job(self._initializer)).outputs | first_arrays(self._side.parts, ())
        own = self._declared.first_own | clock.first(self._seed)
        return OrderedDict(self._declared.build(first, own))

    def next(self, state: Any, value: Any, weight: Any = None) -> MeasuredProcessOutput:
        """Aggregates a list of the clients' values, or a mapping from their ids to them.

        `weight` is a list or a mapping likewise. A client that is not finite is left out, with a
        warning.
        """
        values = _listed("value", value)
        cohort = cohort_without_data(list(value) if isinstance(value, Mapping) else len(values))
        stacks = self._stack(values, cohort)
        return self._step(state, stacks, self._stack_weights(weight, cohort), cohort)

    def _step(
        self, state: Any, stacks: Sequence[Array], weights: Array | None, cohort: Cohort
    ) -> MeasuredProcessOutput:
        if not isinstance(state, Mapping) or set(state) != set(_SLOTS):
            raise foreign_state_error("it is not the state of an aggregator.")
        inputs: dict[str, Array] = {}
        own = self._declared.read(state, inputs)
        number, seed = clock.read(own)
        inputs |= {f"clients/value/{i}": stack for i, stack in enumerate(stacks)}
        inputs |= {} if weights is None else {"clients/weight": weights}
        turn = Turn(self._side, number, seed, inputs, own)
        turn.supply(self._declared, cohort)
        result = turn.run(Job(self._program, inputs, (), cohort.packed, seed, number), cohort)

        if result.non_finite_clients:
            names = name_clients(result.non_finite_clients, cohort)
            warn(f"Left out, since not finite: {names}.", every_time=True)
        clock.advance(own)
        metrics: dict[str, Any] = {"aggregator": ()}
        after = OrderedDict(turn.finish(self._declared, cohort, result, metrics))
        leaves = [result.outputs[f"result/{i}"][()] for i in range(len(self._values.types))]
        return MeasuredProcessOutput(after, self._values.nest(leaves), metrics["aggregator"])

    def _stack(self, values: list[Any], cohort: Cohort) -> list[Array]:
        stacks = [np.empty((cohort.size, *kind.shape), kind.dtype) for kind in self._values.types]
        for position, value in enumerate(values):
            leaves = self._values.leaves(value, f"{cohort.packed.describe_client(position)}: value")
            for stack, leaf in zip(stacks, leaves, strict=True):
                stack[position] = leaf
        return stacks

    def _stack_weights(self, weight: Any, cohort: Cohort) -> Array | None:
        if self._weighted == (weight is None):
            needs = "needs a weight for each client" if self._weighted else "takes no weights"
            raise ModelError(f"This aggregator {needs}.")
        if weight is None:
            return None
        if isinstance(weight, Mapping):
            if cohort.ids is None or set(weight) != set(cohort.ids):
                raise DataError("The weights must have the same client ids as the values.")
            weight = [weight[client] for client in cohort.ids]
        kind = TensorType(FLOAT32, (cohort.size,))
        return arrays.conform(_listed("weight", weight), kind, "weight")


def _listed(name: str, values: Any) -> list[Any]:
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise DataError(
            f"{name} must be a list with an entry for each client, or a mapping from their ids, "
            f"not {arguments.a_type(values)}."
        )
    return list(values.values() if isinstance(values, Mapping) else values)

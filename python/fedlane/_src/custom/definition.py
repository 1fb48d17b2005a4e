"""Traces a user's functions into the options that algorithms/traced/part.h describes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from fedlane._src import tree
from fedlane._src.custom.function import Function, PartTrace, first_value
from fedlane._src.custom.places import SCALAR, Sender, Server, Shared
from fedlane._src.learning import arguments
from fedlane._src.learning.hooks import Hooks
from fedlane._src.learning.model import Model
from fedlane._src.learning.nested_type import NestedType
from fedlane._src.learning.parts import FirstState, P, Part, Parts
from fedlane._src.learning.traced_optimizer import variable_options
from fedlane._src.specs import INT32, TensorType
from fedlane._src.tracing.tensor import Tensor
from fedlane.errors import ModelError

# By name: numbers, or functions of the round number.
Hparams: TypeAlias = Mapping[str, float | Callable[[int], float]]

# The other keys of the state that a part's hyperparameters lie in.
_RESERVED = ("state", "started", "inner", "clients", "round_number", "seed", "assigned_weights")


def with_hparams(part: P, hparams: Hparams | None) -> P:
    """`part`, whose options are then the first values of `hparams`."""
    if not isinstance(hparams, Mapping | None):
        raise ModelError(
            f"hparams must be a dict from names to numbers, not {arguments.a_type(hparams)}."
        )
    options, schedules = {}, {}
    for name, value in (hparams or {}).items():
        if not isinstance(name, str) or not name.isidentifier() or name in _RESERVED:
            raise ModelError(
                f"A hyperparameter cannot be named {name!r}. Use a Python identifier other than "
                f"{', '.join(_RESERVED)}."
            )
        if callable(value):
            schedules[name] = Function(f"hparams[{name!r}]", value, "round_number").call
        options[name] = arguments.real(name, value(0) if callable(value) else value)
    constants = tuple(name for name in options if name not in schedules)
    return replace(part, options=options, hyperparameters=constants, schedules=schedules)


class Tracer:
    """Traces the functions of one part: the clients' first, if there is one, then the server's."""

    def __init__(
        self,
        part: Part,
        server_state: Any,
        values: NestedType,
        *,
        are_weights: bool = True,
        borrowed: Sequence[str] = (),
    ) -> None:
        """`part` is from `with_hparams`. `borrowed` names its optimizer's hyperparameters."""
        self._part, self._borrowed = part, borrowed
        with PartTrace() as trace:
            self._state, first = first_value("server_state", server_state, values.inputs(trace))
            names = self._state.names("state")
            self._first = FirstState(names, trace.graph(first), are_weights) if names else None
        self._options = variable_options(part.options, dict.fromkeys(names, 0.0))
        self._sent: dict[str, NestedType] = {}
        self._sender: Function | None = None
        self.counts_clients = False

    def start_client(self, trace: PartTrace) -> Shared:
        return self._borrowing(trace, self._start(trace))

    def client_state(self, trace: PartTrace, given: Any, values: Any) -> Any:
        kind, first = first_value("client_state", given, tree.map(lambda leaf: leaf, values))
        trace.requests += first
        self._options["client_state"] = "\n".join(kind.names("state"))
        return kind.inputs(trace)

    def finish_client(self, client: Sender, function: Function, results: list[Tensor]) -> None:
        trace = client._trace
        sent = [leaf for _, leaves in client._sent.values() for leaf in leaves]
        outputs = [*trace.requests, *client._next_state(function), *sent, client.weight, *results]
        self._options |= {"client": trace.graph(outputs), "sent": len(sent)}
        self._sent = {name: kind for name, (kind, _) in client._sent.items()}
        self._sender = function

    def trace_server(
        self,
        function: Function,
        takes: Iterable[NestedType],
        gives: NestedType,
        source: str,
        *,
        after_clients: bool = True,
    ) -> None:
        """`source` says what has the type that the function `gives`."""
        with PartTrace() as trace:
            shared = self._start(trace)
            count = SCALAR.inputs(trace)
            sums = {name: kind.inputs(trace) for name, kind in self._sent.items()}
            summed = {name: tree.leaves(value) for name, value in sums.items()}
            shared = self._borrowing(trace, shared)
            server = Server(trace, shared, count if after_clients else None, sums)
            value = function.call(server, *(kind.inputs(trace) for kind in takes))
            results = function.result(value, gives, source)
            measured = server._measurements
            outputs = server._next_state(function)
            outputs += [*(leaf for _, leaves in measured.values() for leaf in leaves), *results]
        for name, leaves in summed.items():
            if not trace.reads(outputs, leaves):
                raise ModelError(
                    f"{self._sender} sends {name!r}, but no server_fn uses server.sums[{name!r}]."
                )
        self.counts_clients = trace.reads(outputs, [count])
        names = [name for root, (kind, _) in measured.items() for name in kind.names(root)]
        self._options |= {"server": trace.graph(outputs), "measurements": "\n".join(names)}

    def part(self, **options: Any) -> Part:
        sent = " and ".join(map(repr, self._sent))
        part = replace(
            self._part,
            options=self._options | options,
            first_state=self._first,
            bypasses=f"what {self._sender} sends as {sent}" if sent else None,
        )
        return part.with_hooks(_CountsClients()) if self.counts_clients else part

    def _start(self, trace: PartTrace) -> Shared:
        hparams = {name: SCALAR.inputs(trace) for name in self._part.options}
        shared = Shared(hparams, self._state.inputs(trace), trace.input(TensorType(INT32, ())))
        trace.input_random_key()
        return shared

    def _borrowing(self, trace: PartTrace, shared: Shared) -> Shared:
        borrowed = {name: SCALAR.inputs(trace) for name in self._borrowed}
        return shared._replace(hparams={**shared.hparams, **borrowed})


def unchanged(argument: str) -> Function:
    """Stands in for a function that was left out."""

    def left_out(place: Any, value: Any) -> Any:
        return value

    function = Function(argument, left_out, "place", "value")
    function._label = f"the default {argument}, which returns its argument,"
    return function


def refuse_counting(aggregator: Part) -> None:
    if any(part.protects == "private" for _, part in aggregator.walk("")):
        raise ModelError(
            "The aggregator is private, but server.num_clients would tell how many clients took "
            "part, without noise. Use a fixed number, such as the aggregator's clients_per_round."
        )


class _CountsClients(Hooks):
    def check(self, parts: Parts, model: Model) -> None:
        refuse_counting(parts.aggregator)

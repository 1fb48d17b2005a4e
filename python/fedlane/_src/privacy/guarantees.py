"""The guarantee that a state's ledgers give."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from fedlane._src.data.keys import name_of
from fedlane._src.learning import arguments
from fedlane._src.learning.state import LearningAlgorithmState
from fedlane._src.privacy import accounting, client_ledger, example_ledger
from fedlane._src.privacy.accounting import ACCOUNTANT, DEFAULT_DELTA, Releases
from fedlane.errors import DataError, ModelError


@dataclass(frozen=True)
class Guarantee:
    """(ε, δ)-differential privacy of all the global models so far, with what it assumes.

    Attributes:
        epsilon: Infinite if no bound holds.
        delta: As it was asked for.
        relation: How two neighbouring datasets differ.
        sampling: What it takes the sampling to have been, which the rounds have shown to be so.
        accountant: The method and the library.
        reason: Why no bound holds, or None.
    """

    epsilon: float
    delta: float
    relation: str
    sampling: str
    accountant: str = ACCOUNTANT
    reason: str | None = None

    def __str__(self) -> str:
        if self.reason is not None:
            return f"no epsilon holds: {self.reason}"
        # Rounding must not make it look better than it is.
        shown = math.ceil(self.epsilon * 1e4) / 1e4 if self.epsilon < 1e9 else self.epsilon
        return (
            f"epsilon {shown} at delta {self.delta:g}; neighbours: {self.relation}; "
            f"sampling: {self.sampling}; accountant: {self.accountant}"
        )


def client_guarantee(state: Any, delta: float = DEFAULT_DELTA) -> Guarantee:
    """What the rounds behind `state` have spent of the most exposed client's privacy.

    `state` is that of a process with a `DifferentiallyPrivateFactory`, or of the factory's own.
    Sampling amplifies only in rounds that ran on the `cohort` of `fl.simulation.samplers.poisson`,
    as those of `fl.simulation.run` do. Other rounds count in full for those who were in them.
    """
    delta = accounting.check_delta(delta)
    ledger = _ledger(
        state, client_ledger.KEY, "a DifferentiallyPrivateFactory outside Federated Core"
    )
    releases = accounting.releases_in(ledger["poisson"])
    times = int(ledger["times"].max())
    kinds = [
        f"Poisson at rate {rate:g} in {_counted(rounds, 'round')}" for rate, _, rounds in releases
    ]
    relation = "add or remove one client"
    if times or not releases:
        relation = "empty one client's data"
        kinds.append(f"not amplified, a client listed at most {_counted(times, 'time')}")
        if ledger["times"][0]:
            kinds.append("entries without an id and draws out of turn counted for every client")
    guarantee = Guarantee(math.inf, delta, relation, ", and ".join(kinds))
    if ledger["reason"]:
        return replace(guarantee, sampling="not accounted", reason=ledger["reason"])
    releases.append(Releases(1.0, 1.0, float(ledger["loads"].max())))
    return replace(guarantee, epsilon=accounting.epsilon_of(releases, delta))


def example_guarantee(
    state: Any, delta: float = DEFAULT_DELTA, *, client_id: Hashable | None = None
) -> Guarantee:
    """What the steps of DP-SGD behind `state` have spent of an example's privacy.

    That is for the examples of `client_id`, or by default of the client who has spent the most.
    """
    delta = accounting.check_delta(delta)
    ledger = _ledger(state, example_ledger.KEY, "DP-SGD")
    guarantee = Guarantee(math.inf, delta, "add or remove one example", "not accounted")
    if ledger["reason"]:
        return replace(guarantee, reason=ledger["reason"])
    if client_id is not None and name_of(client_id) not in ledger["clients"]:
        # An ε of 0 would hide a misspelt id.
        raise DataError(f"client {client_id!r} has taken no step, and so has spent nothing")
    tables = ledger["worst"] if client_id is None else [ledger["clients"][name_of(client_id)]]
    histories = [accounting.releases_in(table) for table in tables] or [[]]
    epsilon, releases = max((accounting.epsilon_of(each, delta), each) for each in histories)
    kinds = [
        f"Poisson at rate {rate:g} in {_counted(steps, 'step')}" for rate, _, steps in releases
    ]
    return replace(guarantee, epsilon=epsilon, sampling=", and ".join(kinds) or "no steps")


def _ledger(state: Any, key: str, mechanism: str) -> Mapping[str, Any]:
    if not isinstance(state, LearningAlgorithmState | Mapping):
        raise ModelError(
            "state must be what initialize() returned, or the state from next(), not "
            f"{arguments.a_type(state)}."
        )
    ledgers = list(_ledgers(state, key))
    if not ledgers:
        raise ModelError(f"This state has no such guarantee: its process does not use {mechanism}.")
    # Of several aggregators, one keeps the books.
    return max(ledgers, key=lambda ledger: ledger.get("rounds", 0))


def _ledgers(state: Any, key: str) -> Iterator[Mapping[str, Any]]:
    if isinstance(state, LearningAlgorithmState):
        state = {"client_work": state.client_work, "aggregator": state.aggregator}
    if isinstance(state, dict):
        for name, value in state.items():
            if name == key:
                yield value
            elif isinstance(value, dict):
                yield from _ledgers(value, key)


def _counted(count: float, noun: str) -> str:
    return f"{count:.0f} {noun}{'s' * (count != 1)}"

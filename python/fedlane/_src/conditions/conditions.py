"""`fl.simulation.Conditions`."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any, Literal

from fedlane._src.conditions import traits
from fedlane._src.conditions.draws import Purpose
from fedlane._src.conditions.faults import Fault
from fedlane._src.conditions.field import Field, Rules
from fedlane._src.conditions.process import ConditionedProcess, SynchronousProcess
from fedlane._src.conditions.traits import PerClient, Trait
from fedlane._src.learning import arguments, clock
from fedlane._src.learning.process import LearningProcess, TrainingProcess
from fedlane.errors import ModelError


class Conditions:
    """How fast, reliable and honest the clients are, for any training process.

    Pass it to `fl.simulation.run` as `conditions`, or `apply` it to a process. Time is simulated,
    so nothing waits. Each of the first five arguments is a number, one of
    `fl.simulation.distributions`, a dict from client ids to numbers, or a function of the id.

    Args:
        speed: Examples that a client trains on in a second. By default, time counts examples.
        download: Bytes that it receives in a second.
        upload: Bytes that it sends in a second.
        latency: Seconds that each of its rounds takes besides.
        dropout: The chance that it leaves in the middle of a round, and sends nothing.
        deadline: Seconds that the server waits for a client.
        stragglers: The share of each cohort that manages only some of its epochs.
        partial_work: "drop" or "keep" what stragglers and late clients have done by the end.
        faults: One of `fl.simulation.faults`, or a list of them.
        seed: Keys who is slow, absent or faulty. By default it is the process's seed.
    """

    def __init__(
        self,
        *,
        speed: PerClient = 1.0,
        download: PerClient = math.inf,
        upload: PerClient = math.inf,
        latency: PerClient = 0.0,
        dropout: PerClient = 0.0,
        deadline: float | None = None,
        stragglers: float = 0.0,
        partial_work: Literal["drop", "keep"] = "drop",
        faults: Fault | Iterable[Fault] = (),
        seed: int | None = None,
    ) -> None:
        if deadline is not None and arguments.real("deadline", deadline) <= 0:
            raise ModelError(f"deadline must be above 0, or None, not {deadline}.")
        self._rules = Rules(
            traits={
                "speed": Trait("speed", speed, traits.RATE, Purpose.SPEED),
                "download": Trait("download", download, traits.RATE, Purpose.DOWNLOAD),
                "upload": Trait("upload", upload, traits.RATE, Purpose.UPLOAD),
                "latency": Trait("latency", latency, traits.SECONDS, Purpose.LATENCY),
                "dropout": Trait("dropout", dropout, traits.PROBABILITY, Purpose.DROPOUT),
            },
            deadline=None if deadline is None else float(deadline),
            stragglers=arguments.real("stragglers", stragglers, 0.0, 1.0),
            partial_work=arguments.choice("partial_work", partial_work, ("drop", "keep")),
            faults=_read_faults(faults),
            seed=clock.check_seed(seed),
        )

    def apply(
        self, process: LearningProcess, client_ids: Iterable[Any] | None = None
    ) -> LearningProcess:
        """The same algorithm under these conditions. It takes the same states as `process`.

        With `client_ids`, all of the population's, a fault's share is exact. Without them, each
        client is faulty with that chance.
        """
        if isinstance(process, LearningProcess) and (
            process._reconstructs or not process._needs_batches
        ):
            raise ModelError(
                "Conditions time and cut one pass over a client's batches, so they do not apply to "
                "federated reconstruction or k-means."
            )
        if not isinstance(process, TrainingProcess):
            raise ModelError(
                "Conditions apply to a training process, such as build_weighted_fed_avg returns, "
                f"not to {arguments.a_type(process)}."
            )
        flips_labels = any(fault._flip for fault in self._rules.faults)
        if process._model._loads_own_data and (flips_labels or self._rules.partial_work == "keep"):
            raise ModelError(
                "These clients load their own data, so Fedlane can neither flip their labels nor "
                'cut their work short. Leave out flipped_labels and partial_work="keep".'
            )
        field = Field(self._rules, client_ids)
        if isinstance(process, ConditionedProcess):
            return process._under(field)
        return SynchronousProcess(process, field)

    def describe(self, client_ids: Iterable[Any], seed: int | None = None) -> dict[Any, Any]:
        """By id, each client's speed, bandwidths, latency, dropout and the names of its faults.

        `client_ids` are the whole population's. `seed` is the run's, unless these have their own.
        """
        clients = client_ids if isinstance(client_ids, str) else list(client_ids)
        field = Field(self._rules, clients)
        if seed is None and self._rules.seed is None:
            raise ModelError("These conditions have no seed, so pass the run's: history.seed.")
        seed = field.seed_for(clock.check_seed(seed) or 0)
        return {
            client: {name: trait.of(client, seed) for name, trait in self._rules.traits.items()}
            | {"faults": [fault._name for fault in field.faults_of(client, seed)]}
            for client in clients
        }

    def __repr__(self) -> str:
        usual = Conditions()._rules.describe()
        changed = [item for item in self._rules.describe().items() if item not in usual.items()]
        return f"Conditions({', '.join(f'{name}={text}' for name, text in changed)})"


def _read_faults(faults: Any) -> tuple[Fault, ...]:
    listed = tuple(faults) if isinstance(faults, Iterable) else () if faults is None else (faults,)
    for fault in listed:
        if not isinstance(fault, Fault):
            raise ModelError(
                "faults must come from fl.simulation.faults, as flipped_signs(0.2) does, but one "
                f"is {arguments.a_type(fault)}."
            )
    total = math.fsum(fault._clients for fault in listed if isinstance(fault._clients, float))
    if total > 1 + 1e-9:
        raise ModelError(f"The faults' shares do not overlap, but they add up to {total:g}.")
    return listed

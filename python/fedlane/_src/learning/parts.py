"""The pieces of an algorithm, by the names under which the worker has them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fedlane._native import fedlane_pb2 as pb
from fedlane._src import wire


@dataclass(frozen=True)
class Part:
    name: str
    options: Mapping[str, Any] = field(default_factory=dict)
    children: tuple[Part, ...] = ()
    # Keys that TFF's metrics have for this part although they hold nothing.
    empty_metrics: tuple[str, ...] = ()

    def encode(self) -> pb.Part:
        return pb.Part(
            name=self.name,
            options={key: wire.encode_attribute(value) for key, value in self.options.items()},
            children=[child.encode() for child in self.children],
        )


class Parts(NamedTuple):
    distributor: Part
    client_work: Part
    aggregator: Part
    finalizer: Part

    def program(self, model: pb.ModelSignature, *, initialize: bool = False) -> pb.Program:
        parts = {slot: part.encode() for slot, part in self._asdict().items()}
        return pb.Program(learning=pb.LearningProgram(model=model, initialize=initialize, **parts))

"""The pieces of an algorithm, by the names under which the worker has them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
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


@dataclass(frozen=True, kw_only=True)
class OptimizerPart(Part):
    hyperparameters: tuple[str, ...]
    # Validates a hyperparameter's name and value.
    check: Callable[[str, Any], float]
    # Makes the part that leaves these weights alone. None if a zero gradient serves for them.
    skipping: Callable[[frozenset[int]], Part] | None = None


class Parts(NamedTuple):
    distributor: Part
    client_work: Part
    aggregator: Part
    finalizer: Part

    def optimizer(self, slot: str) -> OptimizerPart | None:
        children = getattr(self, slot).children
        return next((child for child in children if isinstance(child, OptimizerPart)), None)

    def skipping(self, without_gradient: frozenset[int]) -> Parts:
        """For clients whose loss does not depend on the trainable weights at these positions."""
        optimizer = self.optimizer("client_work")
        if optimizer is None or optimizer.skipping is None or not without_gradient:
            return self
        children = (optimizer.skipping(without_gradient),)
        return self._replace(client_work=replace(self.client_work, children=children))

    def program(self, model: pb.ModelSignature, *, initialize: bool = False) -> pb.Program:
        parts = {slot: part.encode() for slot, part in self._asdict().items()}
        return pb.Program(learning=pb.LearningProgram(model=model, initialize=initialize, **parts))

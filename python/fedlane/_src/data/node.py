"""What every stage of a dataset has in common."""

from __future__ import annotations

import abc
import enum
import functools
from collections.abc import Iterator, Sequence

from fedlane._src.data.elements import Element, ElementSpec
from fedlane._src.data.table import Table

INFINITE = -1
UNKNOWN = -2
MAX_WORD = 2**63 - 1


class StageKind(enum.IntEnum):
    """As in executor/data/cohort.h."""

    ROWS = 0
    BATCHES = 1
    SHUFFLE = 2
    REPEAT = 3
    TAKE = 4
    SKIP = 5
    BATCH = 6
    UNBATCH = 7
    CONCATENATE = 8


class Node(abc.ABC):
    """An immutable stage. Python can run any; the worker runs those that only move indices."""

    inputs: Sequence[Node] = ()
    # How many elements it yields: a number, INFINITE or UNKNOWN.
    count: int
    # Whether they are batches and not rows.
    batched: bool
    # Whether the worker can run it. If so, `count` is not UNKNOWN.
    in_worker: bool
    # Whether two passes over it may differ.
    varies = False
    # Whether a pass may go over its stored elements more than once.
    repeats = False
    depth = 0
    stages = 1

    @abc.abstractmethod
    def elements(self, key: int | None) -> Iterator[Element]:
        """One pass. Without a key, each shuffle goes on to its own next order."""

    @abc.abstractmethod
    def spec(self) -> ElementSpec | None:
        """None if it would take an element to know, and there is none."""

    def tables(self) -> list[Table]:
        return [table for source in self.inputs for table in source.tables()]

    # The rest is asked only of nodes that the worker can run.

    def own_words(self, tables: dict[Table, int]) -> Sequence[int]:
        """This stage on the wire. It adds what it reads to `tables`."""
        raise TypeError(f"the worker cannot run {type(self).__name__}")

    def batch_shapes(self) -> set[tuple[Table, int]]:
        """Every table and batch size that can occur together, and perhaps more."""
        return set().union(*(source.batch_shapes() for source in self.inputs))

    def rows_in_first(self, batches: int) -> int | None:
        """The rows in that many batches, at most `count`. None if it is up to a shuffle."""
        return self.inputs[0].rows_in_first(batches)

    @functools.cached_property
    def rows(self) -> int | None:
        """The rows in all batches."""
        return self.rows_in_first(self.count) if self.count > 0 else 0


class Transform(Node):
    """A stage with one input, from which it inherits whatever it does not change."""

    def __init__(self, source: Node) -> None:
        self.source = source
        self.inputs = (source,)
        self.count = source.count
        self.batched = source.batched
        self.in_worker = source.in_worker
        self.varies = source.varies
        self.repeats = source.repeats
        self.depth = source.depth + 1
        self.stages = source.stages + 1

    def spec(self) -> ElementSpec | None:
        return self.source.spec()

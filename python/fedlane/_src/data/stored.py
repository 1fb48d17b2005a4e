"""Elements that are held in tables: the leaves of every dataset."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from fedlane._src.data.arrays import join
from fedlane._src.data.elements import (
    Element,
    ElementSpec,
    common_length,
    merge_specs,
    require_same_fields,
)
from fedlane._src.data.node import Node, StageKind
from fedlane._src.data.table import Table
from fedlane._src.specs import Array, TensorSpec


class Run(NamedTuple):
    table: Table
    begin: int
    size: int


class Stored(Node):
    """Runs of rows. Each run is one batch or, unless `batched`, each row is an element."""

    def __init__(
        self, runs: Sequence[Run], *, batched: bool, spec: ElementSpec | None = None
    ) -> None:
        self.runs = runs
        self.batched = batched
        self.known_spec = spec
        sizes = [run.size for run in runs]
        self.count = len(runs) if batched else sum(sizes)
        self.in_worker = 0 not in sizes

    def elements(self, key: int | None) -> Iterator[Element]:
        for table, begin, size in self.runs:
            if self.batched:
                yield table.structure, [column[begin : begin + size] for column in table.columns]
            else:
                for row in range(begin, begin + size):
                    yield table.structure, [column[row, ...] for column in table.columns]

    def spec(self) -> ElementSpec | None:
        if self.known_spec is not None or not self.runs:
            return self.known_spec
        spec = merge_specs([_row_spec(table) for table in self.tables()])
        return spec.with_leading(None) if self.batched else spec

    def tables(self) -> list[Table]:
        return list(dict.fromkeys([run.table for run in self.runs]))

    def own_words(self, tables: dict[Table, int]) -> Sequence[int]:
        words = [StageKind.BATCHES if self.batched else StageKind.ROWS, len(self.runs)]
        for table, begin, size in self.runs:
            words += tables.setdefault(table, len(tables)), begin, size
        return words

    def batch_shapes(self) -> set[tuple[Table, int]]:
        return {(run.table, run.size) for run in self.runs}

    def rows_in_first(self, batches: int) -> int:
        return sum(run.size for run in self.runs[:batches])

    def slice(self, start: int, stop: int) -> Stored:
        """The elements from `start` to before `stop`, on the same tables."""
        runs: list[Run] = []
        if self.batched:
            runs += self.runs[start:stop]
        else:
            for table, begin, size in self.runs:
                low, high = max(start, 0), min(stop, size)
                if low < high:
                    runs.append(Run(table, begin + low, high - low))
                start, stop = start - size, stop - size
        spec = self.known_spec if runs else self.spec()
        return Stored(runs, batched=self.batched, spec=spec)


def store(elements: Iterable[Element], *, batched: bool, spec: ElementSpec | None = None) -> Stored:
    """Copies elements into a table for each shape.

    They are stored as batches if `batched` and each has a first dimension that its leaves share.
    """
    held = list(elements)
    sizes = [common_length(element) for element in held] if batched else []
    batched = batched and None not in sizes
    groups: dict[tuple[tuple[int, ...], ...], _Group] = {}
    places = []
    for structure, leaves in held:
        require_same_fields(held[0][0], structure)
        shapes = tuple([leaf.shape[batched:] for leaf in leaves])
        group = groups.get(shapes) or groups.setdefault(shapes, _Group())
        size = len(leaves[0]) if batched else 1
        places.append((group, group.rows, size))
        group.members.append(leaves)
        group.rows += size
    tables = {
        group: Table(
            held[0][0], [join(c, stack=not batched) for c in zip(*group.members, strict=True)]
        )
        for group in groups.values()
    }
    if batched:
        runs = [Run(tables[group], begin, size) for group, begin, size in places]
    else:
        stretches = (list(rows) for _, rows in itertools.groupby(places, lambda place: place[0]))
        runs = [Run(tables[rows[0][0]], rows[0][1], len(rows)) for rows in stretches]
    return Stored(runs, batched=batched, spec=spec)


def store_table(table: Table) -> Stored:
    """Each of the table's rows as an element."""
    size = len(table.columns[0])
    if size == 0:
        return Stored([], batched=False, spec=_row_spec(table))
    return Stored([Run(table, 0, size)], batched=False)


class _Group:
    def __init__(self) -> None:
        self.members: list[Sequence[Array]] = []
        self.rows = 0


def _row_spec(table: Table) -> ElementSpec:
    leaves = tuple(TensorSpec(shape, dtype) for dtype, shape in table.row_signature)
    return ElementSpec(table.structure, leaves)

"""The transforms that only move indices. executor/data/pipeline.cc is their twin in the worker."""

from __future__ import annotations

import abc
import dataclasses
import functools
import itertools
import secrets
from collections.abc import Iterator, Sequence

from fedlane._src.data.arrays import join
from fedlane._src.data.elements import (
    Element,
    ElementSpec,
    common_length,
    describe_shapes,
    leaf_name,
    merge_specs,
    require_same_fields,
)
from fedlane._src.data.keys import fold_key
from fedlane._src.data.node import INFINITE, MAX_WORD, UNKNOWN, Node, StageKind, Transform
from fedlane._src.data.stored import Stored
from fedlane._src.data.table import Table
from fedlane.errors import DataError

# A source that a filter empties by chance may yield again; after this many passes it is given up.
_MAX_EMPTY_PASSES = 1000


def _subkey(key: int | None, index: int) -> int | None:
    return None if key is None else fold_key(key, index)


class Selection(Transform):
    """A transform that chooses and orders its source's elements, and changes none."""

    @abc.abstractmethod
    def over(self, source: Node) -> Node:
        """The same transform on another source."""


@dataclasses.dataclass
class ShuffleOrder:
    """Where a shuffle's orders come from."""

    seed: int | None
    # Among its dataset's shuffles, so that two with one seed differ.
    position: int
    reshuffle: bool
    passes: int = 0

    def key(self, outer: int | None) -> int:
        if not self.reshuffle:
            outer = 0
        elif outer is None:
            self.passes += 1
            outer = secrets.randbits(64) if self.seed is None else self.passes
        return fold_key(fold_key(outer, self.seed or 0), self.position)


class Shuffle(Selection):
    def __init__(self, source: Node, buffer_size: int, order: ShuffleOrder) -> None:
        super().__init__(source)
        self.buffer_size = min(buffer_size, source.count) if source.count > 0 else buffer_size
        self.order = order
        self.varies = source.varies or order.reshuffle

    def over(self, source: Node) -> Node:
        return Shuffle(source, self.buffer_size, self.order)

    def elements(self, key: int | None) -> Iterator[Element]:
        own_key = self.order.key(key)
        source = self.source.elements(key)
        buffer: list[Element] = []
        for draw in itertools.count():
            buffer += itertools.islice(source, self.buffer_size - len(buffer))
            if not buffer:
                return
            chosen = fold_key(own_key, draw) * len(buffer) >> 64
            buffer[chosen], buffer[-1] = buffer[-1], buffer[chosen]
            yield buffer.pop()

    def own_words(self, tables: dict[Table, int]) -> Sequence[int]:
        order = self.order
        return StageKind.SHUFFLE, self.buffer_size, order.seed or 0, order.position, order.reshuffle

    def rows_in_first(self, batches: int) -> int | None:
        if batches == self.count:
            return self.source.rows
        sizes = {size for _, size in self.batch_shapes()}
        return batches * sizes.pop() if len(sizes) == 1 else None


class Repeat(Selection):
    def __init__(self, source: Node, times: int) -> None:
        super().__init__(source)
        self.times = times
        self.repeats = True
        if times == 0 or source.count == 0:
            self.count = 0
        elif times == INFINITE:
            self.count = INFINITE
        elif source.count > 0:
            self.count = times * source.count

    def over(self, source: Node) -> Node:
        return Repeat(source, self.times)

    def elements(self, key: int | None) -> Iterator[Element]:
        patience = _MAX_EMPTY_PASSES if self.varies and self.count != 0 else 1
        epoch = empty_passes = 0
        while epoch != self.times and empty_passes < patience:
            empty_passes += 1
            for element in self.source.elements(_subkey(key, epoch)):
                empty_passes = 0
                yield element
            epoch += 1

    def own_words(self, tables: dict[Table, int]) -> Sequence[int]:
        return StageKind.REPEAT, self.times

    def rows_in_first(self, batches: int) -> int | None:
        source = self.source
        if source.count == INFINITE or batches < source.count:
            return source.rows_in_first(batches)
        passes, rest = divmod(batches, source.count)
        partial = source.rows_in_first(rest) if rest else 0
        return None if source.rows is None or partial is None else passes * source.rows + partial


class Take(Selection):
    def __init__(self, source: Node, limit: int) -> None:
        super().__init__(source)
        self.limit = limit
        if source.count == INFINITE or limit == 0:
            self.count = limit
        elif source.count != UNKNOWN:
            self.count = min(limit, source.count)

    def over(self, source: Node) -> Node:
        return take(source, self.limit)

    def elements(self, key: int | None) -> Iterator[Element]:
        return itertools.islice(self.source.elements(key), self.limit)

    def own_words(self, tables: dict[Table, int]) -> Sequence[int]:
        return StageKind.TAKE, self.limit


class Skip(Selection):
    def __init__(self, source: Node, skipped: int) -> None:
        super().__init__(source)
        self.skipped = skipped
        if source.count > 0:
            self.count = max(source.count - skipped, 0)

    def over(self, source: Node) -> Node:
        return skip(source, self.skipped)

    def elements(self, key: int | None) -> Iterator[Element]:
        return itertools.islice(self.source.elements(key), self.skipped, None)

    def own_words(self, tables: dict[Table, int]) -> Sequence[int]:
        return StageKind.SKIP, self.skipped

    @functools.cached_property
    def _skipped_rows(self) -> int | None:
        return self.source.rows_in_first(self.skipped)

    def rows_in_first(self, batches: int) -> int | None:
        rows = self.source.rows_in_first(self.skipped + batches)
        return None if rows is None or self._skipped_rows is None else rows - self._skipped_rows


class Batch(Transform):
    def __init__(self, source: Node, size: int, drop_remainder: bool) -> None:
        super().__init__(source)
        self.size = size
        self.drop_remainder = drop_remainder
        self.batched = True
        if source.count > 0:
            self.count = source.count // size if drop_remainder else -(-source.count // size)
        self.in_worker = source.in_worker and not source.batched and self._rows_are_alike()

    def _rows_are_alike(self) -> bool:
        tables = self.tables()
        return self.size == 1 or len(tables) == 1 or len({t.row_signature for t in tables}) < 2

    def over(self, source: Node) -> Node:
        return Batch(source, self.size, self.drop_remainder)

    def sizes(self) -> set[int]:
        """The sizes of its batches. Only the full size, if the source's length is unknown."""
        if self.source.count < 0:
            return {self.size}
        last = 0 if self.drop_remainder else self.source.count % self.size
        return {self.size if self.source.count >= self.size else 0, last} - {0}

    def elements(self, key: int | None) -> Iterator[Element]:
        source = self.source.elements(key)
        while rows := list(itertools.islice(source, self.size)):
            if len(rows) == self.size or not self.drop_remainder:
                yield stack(rows)

    def spec(self) -> ElementSpec | None:
        spec = self.source.spec()
        return spec and spec.with_leading(self.size if self.drop_remainder else None)

    def own_words(self, tables: dict[Table, int]) -> Sequence[int]:
        return StageKind.BATCH, max(self.sizes()), self.drop_remainder

    def batch_shapes(self) -> set[tuple[Table, int]]:
        return set(itertools.product(self.tables(), self.sizes()))

    def rows_in_first(self, batches: int) -> int:
        rows = batches * self.size
        return rows if self.source.count == INFINITE else min(rows, self.source.count)


class Unbatch(Transform):
    def __init__(self, source: Node) -> None:
        super().__init__(source)
        self.batched = False
        self.in_worker = source.in_worker and source.batched
        if source.count > 0:
            rows = source.rows if self.in_worker else None
            self.count = UNKNOWN if rows is None else rows
            self.in_worker = rows is not None

    def elements(self, key: int | None) -> Iterator[Element]:
        for element in self.source.elements(key):
            for row in range(length_to_split(element)):
                yield element[0], [leaf[row, ...] for leaf in element[1]]

    def spec(self) -> ElementSpec | None:
        spec = self.source.spec()
        return spec and spec.with_leading(replacing=1)

    def own_words(self, tables: dict[Table, int]) -> Sequence[int]:
        return (StageKind.UNBATCH,)


class Concatenate(Node):
    def __init__(self, sources: Sequence[Node]) -> None:
        parts = [source for source in sources if source.count != 0] or sources[:1]
        counts = [part.count for part in parts]
        if INFINITE in counts:
            parts, self.count = parts[: counts.index(INFINITE) + 1], INFINITE
        else:
            self.count = UNKNOWN if UNKNOWN in counts else sum(counts)
        self.inputs = parts
        self.batched = any(part.batched for part in parts)
        self.in_worker = all(part.in_worker and part.batched == self.batched for part in parts)
        self.varies = any(part.varies for part in parts)
        self.repeats = any(part.repeats for part in parts)
        self.depth = max(part.depth for part in parts) + 1
        self.stages = sum(part.stages for part in parts) + 1
        self.known_spec: ElementSpec | None = None

    def elements(self, key: int | None) -> Iterator[Element]:
        for index, part in enumerate(self.inputs):
            yield from part.elements(_subkey(key, index))

    def spec(self) -> ElementSpec | None:
        if self.known_spec is None:
            specs = [spec for part in self.inputs if (spec := part.spec())]
            self.known_spec = merge_specs(specs) if specs else None
        return self.known_spec

    def own_words(self, tables: dict[Table, int]) -> Sequence[int]:
        return StageKind.CONCATENATE, len(self.inputs)

    def rows_in_first(self, batches: int) -> int | None:
        total = 0
        for part in self.inputs:
            whole = 0 < part.count < batches
            rows = part.rows if whole else part.rows_in_first(batches)
            if rows is None:
                return None
            total += rows
            if not whole:
                break
            batches -= part.count
        return total


def take(source: Node, limit: int) -> Node:
    if isinstance(source, Stored):
        return source.slice(0, limit)
    if isinstance(source, Batch):
        # Taking rows instead tells exactly whether the short batch is among them.
        return source.over(take(source.source, min(limit * source.size, MAX_WORD)))
    return Take(source, limit)


def skip(source: Node, skipped: int) -> Node:
    if isinstance(source, Stored):
        return source.slice(skipped, source.count)
    if isinstance(source, Batch):
        return source.over(skip(source.source, min(skipped * source.size, MAX_WORD)))
    return Skip(source, skipped)


def concatenate(first: Node, second: Node) -> Node:
    """One flat stage, so that joining many datasets one by one does not make a deep pipeline."""
    specs = [spec for spec in (first.spec(), second.spec()) if spec]
    merged = merge_specs(specs) if specs else None
    if len(specs) == 2:
        for index, (a, b) in enumerate(zip(specs[0].leaves, specs[1].leaves, strict=True)):
            if a.dtype != b.dtype and not (a.dtype.kind == b.dtype.kind and a.dtype.kind in "SU"):
                raise DataError(
                    f"cannot concatenate: {leaf_name(specs[0].structure, index)} is {a.dtype} "
                    f"in one dataset and {b.dtype} in the other"
                )
    parts: list[Node] = []
    for node in first, second:
        parts += node.inputs if isinstance(node, Concatenate) else [node]
    joined = Concatenate(parts)
    joined.known_spec = merged
    return joined


def length_to_split(element: Element) -> int:
    length = common_length(element)
    if length is None:
        raise DataError(
            f"unbatch needs a first dimension that all fields share, but {describe_shapes(element)}"
        )
    return length


def stack(rows: Sequence[Element]) -> Element:
    structure = rows[0][0]
    for row in rows:
        require_same_fields(structure, row[0])
    columns = list(zip(*(row[1] for row in rows), strict=True))
    for index, column in enumerate(columns):
        shapes = list(dict.fromkeys([leaf.shape for leaf in column]))
        if len(shapes) > 1:
            raise DataError(
                f"cannot batch elements in which {leaf_name(structure, index)} has shapes "
                f"{shapes[0]} and {shapes[1]}; pad them to one shape, or see whether the data "
                "is batched twice"
            )
    return structure, [join(column, stack=True) for column in columns]

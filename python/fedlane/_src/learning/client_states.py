"""What each client keeps from round to round."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from fedlane._src import structure
from fedlane._src.learning import arrays
from fedlane._src.learning.arguments import a_type
from fedlane.errors import ModelError

# A trie over the ids' hashes. An update copies one node of each level, and a bucket that holds
# about 30 ids when there are a million.
_LEVELS = 3
_BITS = 5


class Record(NamedTuple):
    """One client's state, flat, so that no container of it can be edited."""

    nesting: structure.Structure
    leaves: tuple[Any, ...]


class ClientStates(Mapping[Any, Any]):
    """An immutable mapping from client ids to their nested, read-only arrays.

    A round's result shares all but its own clients' entries with the state that it started from.
    Ids are listed in the order in which they first got a state.
    """

    __slots__ = ("_root", "_size")

    def __init__(self, states: Mapping[Any, Any] | None = None) -> None:
        if states is not None and not isinstance(states, Mapping):
            raise ModelError(
                f"ClientStates takes a mapping from ids to arrays, not {a_type(states)}."
            )
        self._root: dict[Any, Any] = {}
        self._size = 0
        nestings: dict[structure.Structure, structure.Structure] = {}

        def record(state: Any) -> Record:
            leaves, nesting = structure.flatten(state)
            return Record(nestings.setdefault(nesting, nesting), tuple(map(_own_leaf, leaves)))

        self._insert((client, record(state)) for client, state in (states or {}).items())

    def __getitem__(self, client: Hashable) -> Any:
        record = self._record(client)
        if record is None:
            raise KeyError(client)
        return record.nesting.unflatten(record.leaves)

    def __contains__(self, client: object) -> bool:
        return self._record(client) is not None

    def __len__(self) -> int:
        return self._size

    def __iter__(self) -> Iterator[Any]:
        buckets = [self._root]
        for _ in range(_LEVELS):
            buckets = [child for node in buckets for child in node.values()]
        clients: list[Any] = [None] * self._size
        for bucket in buckets:
            for client, (position, _) in bucket.items():
                clients[position] = client
        return iter(clients)

    def __repr__(self) -> str:
        return f"<ClientStates of {self._size:,} clients>"

    def __reduce__(self) -> tuple[Any, ...]:
        # Hashes differ between interpreters, so the trie is built again.
        return type(self), (dict(self),)

    def __copy__(self) -> ClientStates:
        return self

    def _record(self, client: object) -> Record | None:
        node = self._root
        for branch in _branches(client):
            node = node.get(branch, {})
        record: Record | None = node.get(client, (0, None))[1]
        return record

    def _updated(self, records: Iterable[tuple[Hashable, Record]]) -> ClientStates:
        """A new mapping, which takes over the records' read-only arrays."""
        updated = ClientStates()
        updated._root, updated._size = dict(self._root), self._size
        updated._insert(records)
        return updated

    def _insert(self, records: Iterable[tuple[Hashable, Record]]) -> None:
        """Only while it is being made. Nodes below the root may be shared, so they are copied."""
        own: set[int] = set()
        for client, record in records:
            node = self._root
            for branch in _branches(client):
                child = node.get(branch)
                if child is None or id(child) not in own:
                    child = node[branch] = dict(child or ())
                    own.add(id(child))
                node = child
            position = node[client][0] if client in node else self._size
            self._size = max(self._size, position + 1)
            node[client.item() if isinstance(client, np.generic) else client] = position, record


def _branches(client: object) -> list[int]:
    # An int is its own hash, and a tuple's mixes it.
    bits = hash((client,))
    return [(bits >> (_BITS * level)) % (1 << _BITS) for level in range(_LEVELS)]


def _own_leaf(leaf: Any) -> Any:
    array = np.asarray(leaf)
    if array.dtype.kind not in "fiub":
        raise ModelError(f"A client's state must hold arrays of numbers, not {a_type(leaf)}.")
    return arrays.unaliased(array) if array.ndim else array[()]

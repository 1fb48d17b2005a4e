"""Tells a worker when the things that it caches have died in Python."""

from __future__ import annotations

import collections
import contextlib
import functools
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from fedlane._src.runtime import background
from fedlane._src.runtime.job import Cached

# Objects tend to die together, and one call can release them all.
_GATHER_SECONDS = 0.05
_MAX_NEWLY_DEAD = 10_000


class Releaser:
    def __init__(self, release: Callable[[Sequence[int]], None]) -> None:
        self._release = release
        self._watched: dict[int, weakref.ref[Cached[Any]]] = {}
        self._dead: collections.deque[int] = collections.deque()
        self._newly_dead: collections.deque[int] = collections.deque(maxlen=_MAX_NEWLY_DEAD)
        self._flush_is_due = False

    def watch(self, item: Cached[Any]) -> None:
        if item.id not in self._watched:
            self._watched[item.id] = weakref.ref(item, functools.partial(self._on_death, item.id))

    def __contains__(self, item_id: object) -> bool:
        """Whether the worker was sent it. It may have evicted it since."""
        return item_id in self._watched

    def forget_all(self) -> list[int]:
        """Stops watching, and returns the ids that have not been released."""
        watched, self._watched = self._watched, {}
        return list(watched)

    def take_newly_dead(self) -> list[int]:
        """Ids for a round to release early. They are released again, in case it never starts."""
        ids = []
        with contextlib.suppress(IndexError):  # Another thread may take the last one.
            for _ in range(len(self._newly_dead)):
                ids.append(self._newly_dead.popleft())
        return ids

    def _on_death(self, item_id: int, _: object) -> None:
        self._dead.append(item_id)
        self._newly_dead.append(item_id)
        if not self._flush_is_due:
            self._flush_is_due = True
            background.defer(self._flush)

    def _flush(self) -> None:
        time.sleep(_GATHER_SECONDS)
        self._flush_is_due = False
        dead = [self._dead.popleft() for _ in range(len(self._dead))]
        if ids := [item_id for item_id in dead if self._watched.pop(item_id, None) is not None]:
            self._release(ids)

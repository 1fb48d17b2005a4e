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


class Releaser:
    def __init__(self, release: Callable[[Sequence[int]], None]) -> None:
        self._release = release
        self._watched: dict[int, weakref.ref[Cached[Any]]] = {}
        self._dead: collections.deque[int] = collections.deque()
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

    def take_dead(self, most: int) -> list[int]:
        """Ids that the caller must now release."""
        ids: list[int] = []
        with contextlib.suppress(IndexError):  # Another thread may take the last one.
            while self._dead and len(ids) < most:
                if self._watched.pop(item_id := self._dead.popleft(), None) is not None:
                    ids.append(item_id)
        return ids

    def _on_death(self, item_id: int, _: object) -> None:
        self._dead.append(item_id)
        if not self._flush_is_due:
            self._flush_is_due = True
            background.defer(self._flush)

    def _flush(self) -> None:
        time.sleep(_GATHER_SECONDS)
        self._flush_is_due = False
        if ids := self.take_dead(len(self._dead)):
            self._release(ids)

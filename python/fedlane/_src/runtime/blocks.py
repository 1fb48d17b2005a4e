"""The open `with backend:` blocks, and which of them a thread is in.

A context variable would not do: a thread started inside a block does not inherit it, and would
silently compute somewhere else.
"""

from __future__ import annotations

import threading
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fedlane._src.runtime.backend import Backend


@dataclass(frozen=True, eq=False)
class _Block:
    backend: Backend
    owner: threading.Thread
    # The threads that do not follow this block.
    outsiders: frozenset[threading.Thread]


# Oldest first. Each change is one list operation, so there is no lock for a fork to copy.
_open: list[_Block] = []


def enter(backend: Backend) -> None:
    owner = threading.current_thread()
    # The main thread speaks for the program, pools that it made earlier included.
    outsiders = () if owner is threading.main_thread() else threading.enumerate()
    _open.append(_Block(backend, owner, frozenset(outsiders)))


def leave(backend: Backend) -> bool:
    """Returns whether that was the last open block of `backend`."""
    thread = threading.current_thread()
    blocks = [block for block in _open[:] if block.backend is backend]
    own = [block for block in blocks if block.owner is thread]
    _open.remove((own or blocks)[-1])
    return not any(block.backend is backend for block in _open[:])


def innermost() -> Backend | None:
    """The backend of this thread's own newest block, or else of the newest that it follows."""
    thread = threading.current_thread()
    followed = None
    for block in _open[::-1]:
        if block.owner is thread:
            return block.backend
        if followed is None and thread not in block.outsiders:
            followed = block.backend
    return followed

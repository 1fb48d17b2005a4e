"""Keeps a forked child away from its parent's workers and connections."""

from __future__ import annotations

import os
import threading
from typing import IO

from fedlane.errors import WorkerError

# Held while a pipe is made or closed, so that no fork copies one that is not listed.
pipes_lock = threading.RLock()
# A worker exits when its pipe closes, which a copy in a forked child would prevent.
parent_only_pipes: set[IO[bytes]] = set()

_owner: int | None = None


def claim_process() -> None:
    """Call before anything that may use gRPC, whose threads and locks do not survive a fork."""
    global _owner
    if is_forked_child():
        raise WorkerError(
            f"This process was forked from one that had already used a Fedlane worker (pid "
            f"{_owner}), and gRPC is not safe after a fork. Start processes with "
            f"multiprocessing.get_context('spawn'), or fork before Fedlane's first computation."
        )
    _owner = os.getpid()


def is_forked_child() -> bool:
    """Whether the workers and connections that this process can see belong to an ancestor."""
    return _owner not in (None, os.getpid())


def _after_fork_in_child() -> None:
    while parent_only_pipes:
        parent_only_pipes.pop().close()
    pipes_lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=pipes_lock.acquire,
        after_in_parent=pipes_lock.release,
        after_in_child=_after_fork_in_child,
    )

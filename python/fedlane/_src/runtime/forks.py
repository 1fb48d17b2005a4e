"""Keeps a forked child away from its parent's workers and connections."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator
from typing import IO

from fedlane.errors import WorkerError

# Held during changes that a fork must not copy half done, such as a pipe not yet listed below.
no_fork = threading.RLock()
# A worker exits when its pipe closes, which a copy in a forked child would prevent.
parent_only_pipes: set[IO[bytes]] = set()

_GRPC_FORK_SUPPORT = "GRPC_ENABLE_FORK_SUPPORT"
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


@contextlib.contextmanager
def without_grpc_fork_handlers() -> Iterator[None]:
    """Wraps the making of a channel, the first of which is when gRPC reads this setting.

    Its handlers cannot work while a stream is open, and say so on stderr at every fork.
    """
    with no_fork:
        is_ours = _GRPC_FORK_SUPPORT not in os.environ
        if is_ours:
            os.environ[_GRPC_FORK_SUPPORT] = "0"
        try:
            yield
        finally:
            if is_ours:
                del os.environ[_GRPC_FORK_SUPPORT]


def _after_fork_in_child() -> None:
    while parent_only_pipes:
        parent_only_pipes.pop().close()
    no_fork.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=no_fork.acquire,
        after_in_parent=no_fork.release,
        after_in_child=_after_fork_in_child,
    )

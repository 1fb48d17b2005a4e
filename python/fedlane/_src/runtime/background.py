"""A thread for work that finalizers ask for.

A finalizer runs wherever the garbage collector does, perhaps inside gRPC with its locks held, so it
must neither block nor make a call.
"""

from __future__ import annotations

import queue
import threading
import traceback
from collections.abc import Callable

_tasks: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
_start_lock = threading.Lock()
_thread: threading.Thread | None = None


def start() -> None:
    """Starts the thread unless it runs. Not for finalizers."""
    global _thread
    with _start_lock:
        if _thread is None:
            _thread = threading.Thread(target=_serve, name="fedlane-background", daemon=True)
            _thread.start()


def defer(task: Callable[[], None]) -> None:
    """Safe in a finalizer, in any thread."""
    _tasks.put(task)


def _serve() -> None:
    while True:
        try:
            _tasks.get()()
        except Exception:
            traceback.print_exc()

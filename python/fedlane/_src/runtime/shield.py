"""Keeps Ctrl-C out of gRPC, whose locks stay held if it strikes at the wrong instruction."""

from __future__ import annotations

import _thread
import queue
import sys
import threading
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")


def shielded(function: Callable[P, R], *args: P.args, **kwargs: P.kwargs) -> R:
    """Calls it where no signal handler runs. Ctrl-C ends the wait, and the call goes on."""
    # Once Python is finalizing, a new thread would never get to run.
    if threading.current_thread() is not threading.main_thread() or sys.is_finalizing():
        return function(*args, **kwargs)
    outcome: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()

    def call() -> None:
        try:
            outcome.put((function(*args, **kwargs), None))
        except BaseException as error:
            outcome.put((None, error))

    try:
        # Thread.start waits on a lock of the same kind.
        _thread.start_new_thread(call, ())
    except RuntimeError:
        return function(*args, **kwargs)  # There is no thread to be had, as in `atexit`.
    result: R
    result, error = outcome.get()
    if error is None:
        return result
    try:
        raise error
    finally:
        del error  # Its traceback holds this frame, and a cycle would keep the callers' alive.

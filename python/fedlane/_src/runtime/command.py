"""The command line that starts a worker on this machine."""

from __future__ import annotations

import os
import shlex
import sys
from pathlib import Path

from fedlane.errors import WorkerError


def packaged_worker() -> str:
    """The path of the worker that came with this package."""
    if sys.platform != "linux":
        raise WorkerError(
            f"Fedlane's worker runs on Linux only, and this is {sys.platform}. Use WSL or a "
            f"container, or run fedlane-worker on a Linux machine and use fl.backends.remote."
        )
    return str(Path(__file__).parents[2] / "_native" / "fedlane-worker")


def worker_command() -> list[str]:
    """FEDLANE_WORKER, split as a shell would, or else the packaged worker."""
    packaged = packaged_worker()
    text = os.environ.get("FEDLANE_WORKER", "")
    try:
        return shlex.split(text) or [packaged]
    except ValueError as error:
        raise WorkerError(f"FEDLANE_WORKER is not a command line ({error}): {text}") from None

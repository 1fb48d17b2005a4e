"""Where the worker's time goes, kernel by kernel."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Iterator
from typing import NamedTuple

from fedlane._src.runtime.job import Job, JobResult

_PRINTED_KERNELS = 25


class KernelTime(NamedTuple):
    """A kernel, named by its fused ops and their shapes, and its time on all threads."""

    name: str
    calls: int
    seconds: float


class Profile:
    """What `fl.backends.profile` has recorded. Printing it shows the slowest kernels."""

    def __init__(self) -> None:
        self._kernels: dict[str, KernelTime] = {}

    @property
    def kernels(self) -> list[KernelTime]:
        """Every kernel that ran, the slowest first."""
        return sorted(self._kernels.values(), key=lambda kernel: -kernel.seconds)

    def __repr__(self) -> str:
        kernels = self.kernels
        total = sum(kernel.seconds for kernel in kernels)
        if rest := kernels[_PRINTED_KERNELS:]:
            calls, seconds = sum(k.calls for k in rest), sum(k.seconds for k in rest)
            kernels[_PRINTED_KERNELS:] = [KernelTime(f"{len(rest)} others", calls, seconds)]
        lines = [f"{'ms':>10}{'share':>8}{'calls':>9}  kernel"]
        lines += [
            f"{1000 * seconds:10.2f}{seconds / (total or 1):8.1%}{calls:9}  {name}"
            for name, calls, seconds in kernels
        ]
        return "\n".join([*lines, f"{1000 * total:10.2f}  in all"])

    def _add(self, result: JobResult) -> None:
        for kernel in result.profile:
            name, calls, seconds = self._kernels.get(kernel.name, (kernel.name, 0, 0.0))
            self._kernels[name] = KernelTime(name, calls + kernel.calls, seconds + kernel.seconds)


_recording: contextvars.ContextVar[tuple[Profile, ...]] = contextvars.ContextVar(
    "fedlane_profiles", default=()
)


@contextlib.contextmanager
def profile() -> Iterator[Profile]:
    """Times every kernel of the rounds that this thread runs inside the `with` block.

    It changes no result, and adds about 0.1 microseconds to each call of a kernel.
    """
    recorded = Profile()
    token = _recording.set((*_recording.get(), recorded))
    try:
        yield recorded
    finally:
        _recording.reset(token)


def run(run_job: Callable[[Job], JobResult], job: Job) -> JobResult:
    """Runs `job`, and adds its times to the profiles that are open."""
    profiles = _recording.get()
    result = run_job(dataclasses.replace(job, profile=True) if profiles else job)
    for recorded in profiles:
        recorded._add(result)
    return result

"""Clocks, and paired timings that a busy spell on the machine slows alike."""

import contextlib
import os
import random
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np

import fedlane as fl

Key = TypeVar("Key")
Task = Callable[[], Any]
Clock = Callable[[], float]


def cpu_clock(worker_pid: int) -> Clock:
    """The seconds for which this process and the worker have run."""
    # Linux's encoding of what clock_getcpuclockid returns.
    worker = ~worker_pid << 3 | 2
    return lambda: time.process_time() + time.clock_gettime(worker)


@contextlib.contextmanager
def one_core(cpu_time: bool) -> Iterator[Clock]:
    """Starts a worker on the same core as this process, prints a heading, and yields the clock."""
    # Before JAX and the worker start their threads, which inherit the core.
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-1:])
    with fl.backends.local(threads=1) as backend:
        worker = backend.workers[0]
        print(f"One core, {worker.isa}, {'CPU' if cpu_time else 'elapsed'} time\n")
        yield cpu_clock(worker.pid) if cpu_time else time.perf_counter


def interleave(tasks: Mapping[Key, Task], repeats: int, clock: Clock) -> dict[Key, np.ndarray]:
    """Milliseconds for each repeat, after one to warm up. The order is shuffled each time."""
    times: dict[Key, list[float]] = {key: [] for key in tasks}
    order = random.Random(0)
    for _ in range(1 + repeats):
        for key in order.sample(list(tasks), len(tasks)):
            start = clock()
            tasks[key]()
            times[key].append(1000 * (clock() - start))
    return {key: np.array(values[1:]) for key, values in times.items()}


def median_with_interval(values: Iterable[float]) -> str:
    """With the order statistics that hold the true median with a chance of about 95%."""
    ordered = sorted(values)
    outside = max(int(len(ordered) / 2 - 0.98 * len(ordered) ** 0.5) - 1, 0)
    return f"{statistics.median(ordered):.2f} ({ordered[outside]:.2f} to {ordered[~outside]:.2f})"

"""Keeps each system in a process of its own, so that its threads and memory are its own."""

import contextlib
import importlib
import multiprocessing
import os
import re
import time
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np


def peak_bytes(pid: int) -> int:
    """Of a process and its children."""
    status = Path(f"/proc/{pid}/status").read_text()
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    children = [int(child) for path in lists for child in path.read_text().split()]
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) + sum(map(peak_bytes, children))


def serve(
    pipe: Connection, system: str, name: str, dense_inputs: bool, environment: dict[str, str]
) -> None:
    os.environ.update(environment)
    contender = importlib.import_module(f"contenders.with_{system}")
    workload = importlib.import_module("workloads").WORKLOADS[name]
    shards = workload.shards(dense_inputs)
    start = time.perf_counter()
    run, parameters = contender.prepare(workload, shards)
    result = run()
    pipe.send((time.perf_counter() - start, [np.array(p) for p in parameters(result)]))
    with contextlib.suppress(EOFError):
        while pipe.recv():
            start = time.perf_counter()
            run()
            pipe.send(time.perf_counter() - start)


class Isolated:
    """One system on one workload. Making it runs the first round."""

    def __init__(
        self, system: str, workload: str, dense_inputs: bool, environment: dict[str, str]
    ) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, other_end = context.Pipe()
        self._process = context.Process(
            target=serve, args=(other_end, system, workload, dense_inputs, environment), daemon=True
        )
        self._process.start()
        other_end.close()
        self.first_round_seconds, self.parameters = self._pipe.recv()
        self.seconds: list[float] = []

    def time_round(self) -> None:
        self._pipe.send(True)
        self.seconds.append(self._pipe.recv())

    def finish(self) -> int:
        """Ends the process, and returns the most memory that it held."""
        peak = peak_bytes(self._process.pid)
        self._pipe.send(False)
        self._process.join()
        return peak

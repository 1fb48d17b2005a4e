"""What `compare.py` hands to a framework's process, and how that process answers."""

import json
import os
import socket
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

FOLDER_VARIABLE, SOCKET_VARIABLE = "BENCHMARK_FOLDER", "BENCHMARK_SOCKET"
JOB_FILE, RESULT_FILE = "job.npz", "first_round.npz"


class Job(NamedTuple):
    """One round of weighted FedAvg. Weights and images are laid out as in PyTorch."""

    # The name of a class of torch.nn, then its arguments.
    layers: list[list[Any]]
    batch_size: int
    learning_rate: float
    weights: list[np.ndarray]
    shards: list[tuple[np.ndarray, np.ndarray]]

    def save(self, folder: Path) -> None:
        settings = [self.layers, self.batch_size, self.learning_rate, len(self.weights)]
        rows = [array for shard in self.shards for array in shard]
        np.savez(folder / JOB_FILE, json.dumps(settings), *self.weights, *rows)

    @classmethod
    def load(cls) -> "Job":
        settings, *arrays = read_arrays(Path(os.environ[FOLDER_VARIABLE], JOB_FILE))
        *described, count = json.loads(settings.item())
        shards = zip(arrays[count::2], arrays[count + 1 :: 2], strict=True)
        return cls(*described, arrays[:count], list(shards))


def read_arrays(path: Path) -> list[np.ndarray]:
    with np.load(path) as file:
        return list(file.values())


def serve(run: Callable[[], Any], parameters: Callable[[Any], Sequence[np.ndarray]]) -> None:
    """Saves the first round's weights, then times a round for each byte that arrives."""
    with socket.socket(fileno=int(os.environ[SOCKET_VARIABLE])) as channel:
        np.savez(Path(os.environ[FOLDER_VARIABLE], RESULT_FILE), *parameters(run()))
        channel.sendall(b"ready\n")
        while channel.recv(1):
            start = time.perf_counter()
            run()
            channel.sendall(f"{time.perf_counter() - start}\n".encode())

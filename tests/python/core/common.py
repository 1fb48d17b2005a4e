"""Short names for federated types, and the example's FedAvg."""

import runpy
from pathlib import Path

import numpy as np

import fedlane as fl

ROOT = Path(__file__).parents[3]
F32, I32 = np.float32, np.int32
build_fed_avg = runpy.run_path(str(ROOT / "examples/core_fed_avg.py"))["build_fed_avg"]


def at_clients(member):
    return fl.FederatedType(member, fl.CLIENTS)


def at_server(member):
    return fl.FederatedType(member, fl.SERVER)


def floats(*shape):
    return fl.TensorType(F32, shape)


def rows_of(array):
    return fl.data.Dataset.from_tensor_slices(array)

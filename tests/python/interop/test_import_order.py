"""Fedlane shares a process with TensorFlow and PyTorch, and loads neither by itself."""

import importlib.util
import itertools
import subprocess
import sys

import pytest

FRAMEWORKS = ("tensorflow", "torch", "keras", "jax")

TRAIN = """
import numpy as np
from fedlane.learning import algorithms, losses, models, optimizers

x = np.linspace(-1, 1, 8, dtype=np.float32)[:, None]

def slope(client, optimizer):
    model = models.FunctionalModel(
        ([np.zeros((1, 1))], []), lambda w, x, training: x @ w[0][0], losses.MeanSquaredError()
    )
    process = algorithms.build_weighted_fed_avg(model, optimizer)
    state = process.initialize()
    for _ in range(10):
        state = process.next(state, [client]).state
    return round(state.global_model_weights.trainable[0].item(), 2)

print(slope([(x, 3 * x)], optimizers.build_sgdm(1.0)))
"""

BESIDE = """
w = tensorflow.Variable(2.0)
with tensorflow.GradientTape() as tape:
    square = w * w
v = torch.tensor(2.0, requires_grad=True)
(v * v).backward()
print(float(tape.gradient(square, w)), float(v.grad))

data = tensorflow.data.Dataset.from_tensor_slices((x, 3 * x)).batch(4)
print(slope(data, lambda params: torch.optim.SGD(params, lr=1.0)))
loader = torch.utils.data.DataLoader(list(zip(x, 3 * x)), batch_size=4)
print(slope(loader, lambda: tensorflow.keras.optimizers.SGD(1.0)))
"""

ALWAYS_RUN = [("fedlane", "tensorflow", "torch"), ("torch", "tensorflow", "fedlane")]


def run(code):
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout.split()


@pytest.mark.parametrize(
    "order",
    [
        pytest.param(
            order, id="-".join(order), marks=() if order in ALWAYS_RUN else pytest.mark.large
        )
        for order in itertools.permutations(ALWAYS_RUN[0])
    ],
)
def test_all_three_work_in_any_import_order(order):
    if not all(map(importlib.util.find_spec, order)):
        pytest.skip("needs TensorFlow and PyTorch")
    # Fedlane trains as soon as it is imported, so its worker and gRPC are up before the rest load.
    imports = [TRAIN if name == "fedlane" else f"import {name}" for name in order]
    assert run("\n".join([*imports, BESIDE])) == ["3.0", "4.0", "4.0", "3.0", "3.0"]


def test_importing_and_training_load_no_framework():
    code = f"""{TRAIN}
import sys
models.from_keras_model, models.from_torch_module
print([name for name in {FRAMEWORKS} if name in sys.modules])
"""
    assert run(code) == ["3.0", "[]"]

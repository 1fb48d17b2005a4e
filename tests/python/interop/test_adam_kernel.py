"""Each library's Adam reaches the worker in the form that its own kernel takes."""

import functools

import numpy as np
import pytest

import fedlane as fl

torch = pytest.importorskip("torch")
keras = pytest.importorskip("keras")

OPTIMIZERS = {
    "fedlane": lambda: fl.learning.optimizers.build_adam(0.01),
    "fedlane-adamw": lambda: fl.learning.optimizers.build_adamw(0.01),
    "fedlane-scheduled": lambda: fl.learning.optimizers.schedule_learning_rate(
        fl.learning.optimizers.build_adamw(0.01), lambda step: 0.01 / (1 + step)
    ),
    "torch": lambda: functools.partial(torch.optim.Adam, lr=0.01),
    "torch-adamw": lambda: functools.partial(torch.optim.AdamW, lr=0.01),
    "keras": lambda: keras.optimizers.Adam(0.01),
}


def calls_in_three_steps(optimizer, word):
    """How often a dense layer's round runs each kernel with `word` in its name."""
    model = fl.learning.models.from_torch_module(torch.nn.Linear(30, 70), torch.nn.MSELoss())
    process = fl.learning.algorithms.build_weighted_fed_avg(model, optimizer)
    rows = np.ones((12, 30), np.float32), np.ones((12, 70), np.float32)
    with fl.backends.profile() as profile:
        process.next(process.initialize(), [fl.data.Dataset.from_tensor_slices(rows).batch(4)])
    return {kernel.name: kernel.calls for kernel in profile.kernels if word in kernel.name}


@pytest.mark.parametrize("library", OPTIMIZERS)
def test_a_dense_layers_step_is_one_kernel(library):
    steps = calls_in_three_steps(OPTIMIZERS[library](), "adam")
    assert steps == {"matmul, adam [4,30] [4,70] -> [30,70]": 3, "adam -> [70]": 3}


def test_slots_that_start_at_zero_and_end_unread_are_not_transposed():
    moves = calls_in_three_steps(OPTIMIZERS["fedlane"](), "transpose")
    assert moves == {"transpose [70,30] -> [30,70]": 1, "transpose [30,70] -> [70,30]": 1}

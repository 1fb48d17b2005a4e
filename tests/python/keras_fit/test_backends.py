"""A part of this folder's tests, on the backends that this process does not use."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

FOLDER = Path(__file__).parent
SAMPLE = [
    *(
        f"test_optimizers.py::test_a_clients_round_equals_keras_steps[{name}]"
        for name in (
            "adamw",
            "nadam",
            "clipnorm",
            "accumulation",
            "ema",
            "subclass",
            "schedule free",
        )
    ),
    *(
        f"test_losses.py::test_a_clients_round_equals_keras_steps[{name}]"
        for name in ("huber", "sparse ignore", "subclass")
    ),
    *(
        f"test_metrics.py::test_equals_its_value_on_the_pooled_data[{name}-weighted]"
        for name in ("auc thresholds", "f1", "mean iou")
    ),
    "test_losses.py::test_the_logits_behind_probabilities_are_used",
    "test_metrics.py::test_masked_steps_do_not_count",
]
WHOLE = ["test_optimizers.py", "test_losses.py", "test_metrics.py", "test_namesakes.py"]


@pytest.mark.parametrize("backend", ["jax", "torch"])
@pytest.mark.parametrize(
    "tests",
    [SAMPLE, pytest.param(WHOLE, marks=[pytest.mark.large, pytest.mark.timeout(1200)])],
    ids=["sample", "whole"],
)
def test_other_backend(backend, tests):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *tests]
    environment = {**os.environ, "KERAS_BACKEND": backend}
    result = subprocess.run(command, cwd=FOLDER, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-6000:] + result.stderr[-2000:]

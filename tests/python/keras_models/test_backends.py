"""The rest of this folder runs on one backend. These run it on the others."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from keras_models.harness import BACKEND

FOLDER = Path(__file__).parent
OTHERS = [name for name in ("tensorflow", "jax", "torch") if name != BACKEND]
REPRESENTATIVE = (
    "masks_reach or statistics_are_averaged or regularizers_are or left_alone or one_error "
    "or compute_with_weights or (calls_of_the_backend and constants) or each_step_draws"
)


def run(backend, *options):
    command = [sys.executable, "-m", "pytest", "-q", str(FOLDER), f"--ignore={__file__}", *options]
    environment = os.environ | {"KERAS_BACKEND": backend}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-8000:] + result.stderr[-2000:]


@pytest.mark.parametrize("backend", OTHERS)
def test_a_representative_part_on_another_backend(backend):
    run(backend, "-k", REPRESENTATIVE)


@pytest.mark.large
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("backend", OTHERS)
def test_everything_on_another_backend(backend):
    run(backend)

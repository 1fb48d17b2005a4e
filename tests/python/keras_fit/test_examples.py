"""The forecasting example, also on a CPU without AVX-512, and the manual's page on training."""

import re
import runpy
import shlex
import sys
from pathlib import Path

import numpy as np

import fedlane as fl
import manual
from runtime.marks import needs_emulator
from runtime.processes import WORKER

SCRIPT = Path(__file__).parents[3] / "examples" / "keras_forecast.py"


def errors_printed(monkeypatch, capsys, options):
    monkeypatch.setattr(sys, "argv", [str(SCRIPT), *options.split()])
    runpy.run_path(str(SCRIPT), run_name="__main__")
    return [float(x) for x in re.findall(r"absolute error (\S+)", capsys.readouterr().out)]


def test_the_forecasts_error_falls(monkeypatch, capsys):
    errors = errors_printed(monkeypatch, capsys, "--rounds 60 --clients 2 --days 3")
    assert len(errors) == 7 and errors[-1] < 0.7 * errors[0]


@needs_emulator
def test_the_forecasts_error_falls_on_broadwell(monkeypatch, capsys):
    monkeypatch.setenv("FEDLANE_WORKER", shlex.join(["qemu-x86_64", "-cpu", "Broadwell", WORKER]))
    monkeypatch.delenv("FEDLANE_ISA", raising=False)
    with fl.backends.local() as backend:
        errors = errors_printed(monkeypatch, capsys, "--rounds 20 --clients 2 --days 2 --units 8")
        assert backend.workers[0].isa == "avx2"
    assert len(errors) == 3 and errors[2] < errors[1] < errors[0]


def test_the_manuals_example_learns():
    training = manual.run("keras-training")["training"]
    x = np.random.default_rng(0).normal(size=(200, 4))
    clients = [fl.data.Dataset.from_tensor_slices((x, x[:, :1])).batch(4)]
    state, first = training.next(training.initialize(), clients)
    for _ in range(5):
        state, last = training.next(state, clients)
    assert last["client_work"]["train"]["loss"] < 0.7 * first["client_work"]["train"]["loss"]

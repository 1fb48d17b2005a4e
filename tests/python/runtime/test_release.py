"""What has died in Python leaves the worker before anything new arrives."""

import gc

import pytest

from fedlane._src.runtime import background
from runtime import experiment


def test_fresh_rows_take_the_place_of_dead_ones(backend, monkeypatch):
    # However late the background thread is.
    monkeypatch.setattr(background, "defer", lambda task: None)
    process, sizes = experiment.build_process(), []
    state = process.initialize()
    for _ in range(4):
        process.next(state, experiment.make_clients([20_000], batch=1000))
        gc.collect()
        sizes.append(backend._supervisor.connection().describe(10).cached_bytes)
    assert sizes[0] > 2**20
    assert sizes == pytest.approx([sizes[0]] * 4, rel=0.1)

"""The worker's cache stays within its limit and follows Python's objects; size is no obstacle."""

import contextlib
import gc
import os
from pathlib import Path

import numpy as np
import pytest

import fedlane as fl
from fedlane._src.tracing.evaluate import evaluate
from runtime import experiment
from runtime.marks import needs_plain_memory
from runtime.processes import page_faults, standalone, wait_until

MIB = 2**20


def cached_bytes(backend):
    return backend._supervisor.connection().describe(10).cached_bytes


@contextlib.contextmanager
def limited(size):
    with (
        standalone("--memory-limit", size) as worker,
        fl.backends.remote(worker.address) as backend,
    ):
        yield backend


def test_cohort_beyond_the_limit_goes_in_waves_with_the_same_bits():
    clients = experiment.make_clients(range(3000, 6000, 100), batch=100)  # 10 MiB
    unlimited = experiment.train(clients)
    with limited("2M") as backend:
        assert experiment.train(clients) == unlimited
        assert 0 < cached_bytes(backend) <= MIB


def test_evicted_programs_and_steps_are_sent_again():
    process, clients = experiment.build_process(), experiment.make_clients()
    with limited("2M") as backend:
        state = process.initialize()
        first = experiment.digest(process.next(state, clients).state)
        others = []
        for size in (2000, 6000, 9000, 12_000):
            others.append((experiment.build_process(), experiment.make_clients([size], 100)))
            others[-1][0].next(state, others[-1][1])
            assert cached_bytes(backend) <= MIB
            assert experiment.digest(process.next(state, clients).state) == first


def test_client_larger_than_the_cache_runs_alone():
    clients = experiment.make_clients([100, 65_000, 100], batch=100)  # 5 MiB
    unlimited = experiment.train(clients)
    with limited("8M"):
        assert experiment.train(clients) == unlimited


def test_round_larger_than_its_half_takes_the_place_of_the_cache():
    process, clients = experiment.build_process(), experiment.make_clients([40_000], batch=100)
    x = np.arange(1200, dtype=np.float32)
    with limited("8M") as backend:
        process.next(process.initialize(), clients)
        assert cached_bytes(backend) > 3 * MIB
        np.testing.assert_array_equal(evaluate(lambda x: x[:, None] * x, x), np.outer(x, x))
        assert cached_bytes(backend) < MIB


def test_what_cannot_fit_is_refused_and_the_worker_goes_on(expected):
    with limited("2M"):
        with pytest.raises(fl.errors.WorkerError, match=r"client 1: .*3.8 MiB.*--memory-limit"):
            experiment.train(experiment.make_clients([10, 50_000]))
        with pytest.raises(fl.errors.WorkerError, match=r"inputs take 32 MiB.*--memory-limit"):
            evaluate(fl.ops.tanh, np.zeros(8 * MIB, np.float32))
        with pytest.raises(fl.errors.WorkerError, match="--memory-limit"):
            evaluate(lambda x: x[:, None] * x, np.zeros(20_000, np.float32))
        assert experiment.train() == expected


def test_dropped_objects_are_released(backend):
    process, clients = experiment.build_process(), experiment.make_clients([50_000], batch=1000)
    process.next(process.initialize(), clients)
    assert cached_bytes(backend) > 3 * MIB
    del clients
    gc.collect()
    wait_until(lambda: 0 < cached_bytes(backend) < MIB)
    del process
    gc.collect()
    wait_until(lambda: cached_bytes(backend) == 0)


def test_closing_a_remote_backend_releases_what_it_sent():
    process, clients = experiment.build_process(), experiment.make_clients()
    with standalone() as worker, fl.backends.remote(worker.address) as observer:
        with fl.backends.remote(worker.address):
            process.next(process.initialize(), clients)
            assert cached_bytes(observer) > 0
        assert cached_bytes(observer) == 0


@pytest.mark.parametrize("size", [0, 1, MIB // 4 - 2, MIB // 4, MIB - 8, 3 * MIB + 1])
def test_tensors_of_any_size_travel_unchanged(size):
    rng = np.random.default_rng(size)
    arrays = (
        rng.normal(size=size).astype(np.float32),
        rng.random(size) < 0.5,
        rng.integers(-(2**31), 2**31, (size, 2), np.int32).T,
    )
    for sent, returned in zip(arrays, evaluate(lambda *x: x, *arrays), strict=True):
        assert returned.dtype == sent.dtype
        np.testing.assert_array_equal(returned, sent)


def test_graph_beyond_the_default_message_cap():
    constant = np.arange(3 * MIB, dtype=np.float32)
    np.testing.assert_array_equal(evaluate(lambda x: x + constant, np.float32(1)), constant + 1)


def test_thousands_of_tables_in_one_round():
    clients = [experiment.rows(2, seed).batch(2) for seed in range(2500)]
    process = experiment.build_process()
    metrics = process.next(process.initialize(), clients).metrics
    assert metrics["client_work"]["train"]["num_examples"] == 5000


def resident_bytes(pid):
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")


@needs_plain_memory
def test_rounds_reuse_the_pages_of_earlier_ones(backend):
    pid, x = backend.workers[0].pid, np.ones(5 * MIB, np.float32)
    counts = []
    for _ in range(10):
        before = page_faults(pid)
        evaluate(lambda x: (x + 1, x * 2), x)
        counts.append(page_faults(pid) - before)
    assert np.median(counts) < counts[0] / 10


@needs_plain_memory
def test_an_idle_worker_gives_freed_memory_back(backend):
    process, clients = experiment.build_process(), experiment.make_clients([100_000] * 30, 10_000)
    state, pid = process.initialize(), backend.workers[0].pid
    before = resident_bytes(pid)
    process.next(state, clients)
    assert resident_bytes(pid) > before + 220 * MIB
    del clients
    wait_until(lambda: resident_bytes(pid) < before + 100 * MIB)


@needs_plain_memory
def test_an_idle_worker_gives_back_the_memory_of_a_small_round_too(backend):
    evaluate(lambda x: x + 1, np.float32(0))
    pid = backend.workers[0].pid
    before = resident_bytes(pid)
    evaluate(lambda x: fl.ops.sum(x[:, None] * x), np.ones(3000, np.float32))
    assert resident_bytes(pid) > before + 30 * MIB
    wait_until(lambda: resident_bytes(pid) < before + 10 * MIB)

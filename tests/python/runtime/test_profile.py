"""`fl.backends.profile` counts and times the kernels of the rounds inside its block."""

import time

import pytest

import fedlane as fl
from runtime import experiment
from runtime.processes import PATIENCE, in_thread, standalone


@pytest.fixture
def run_round():
    process = experiment.build_process()
    state = process.initialize()
    return lambda batches: process.next(state, [experiment.rows(8 * batches).batch(8)])


def calls(profile):
    return {kernel.name: kernel.calls for kernel in profile.kernels}


def product_calls(profile):
    return sum(count for name, count in calls(profile).items() if "matmul" in name)


def test_profiling_changes_no_result(expected):
    with fl.backends.profile():
        assert experiment.train() == expected


def test_calls_follow_the_number_of_steps(run_round):
    with fl.backends.profile() as few:
        run_round(3)
    with fl.backends.profile() as many:
        run_round(12)
    assert product_calls(many) == 4 * product_calls(few) > 0


def test_times_are_sorted_and_lie_within_the_round():
    with standalone("--threads", "1") as worker, fl.backends.remote(worker.address):
        start = time.perf_counter()
        with fl.backends.profile() as profile:
            experiment.train()
        elapsed = time.perf_counter() - start
    seconds = [kernel.seconds for kernel in profile.kernels]
    assert seconds == sorted(seconds, reverse=True)
    assert 0 < sum(seconds) < elapsed
    header, slowest, *_, total = str(profile).splitlines()
    assert header.split() == ["ms", "share", "calls", "kernel"]
    assert slowest.endswith(profile.kernels[0].name)
    assert float(total.split()[0]) == pytest.approx(1000 * sum(seconds), abs=0.01)


def test_blocks_nest_and_record_only_their_own_thread_and_time(run_round):
    with fl.backends.profile() as outer:
        in_thread(run_round, 2).result(PATIENCE)
        assert outer.kernels == []
        run_round(2)
        with fl.backends.profile() as inner:
            run_round(2)
    run_round(2)
    assert calls(inner)
    assert calls(outer) == {name: 2 * count for name, count in calls(inner).items()}

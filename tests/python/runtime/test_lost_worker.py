"""A worker that dies or freezes is replaced, and the result is the same."""

import os
import signal
import time
import warnings

import pytest

import fedlane as fl
from runtime import experiment
from runtime.processes import (
    PATIENCE,
    SANITIZER,
    cpu_seconds,
    in_thread,
    is_running,
    kill_and_wait,
    probe,
    standalone,
    wait_until,
    wait_until_busy,
    within,
)


@pytest.fixture(scope="module")
def slow_round():
    """A round that costs the worker at least 0.6 s of CPU time, and its result."""
    process = experiment.build_process()

    def run_round():
        return experiment.digest(process.next(state, clients).state)

    with fl.backends.local() as backend:
        state, pid = process.initialize(), backend.workers[0].pid
        passes, seconds = 1000, 0
        while seconds < 0.6:
            passes *= 2
            clients = experiment.long_clients(passes)
            before = cpu_seconds(pid)
            result = run_round()
            seconds = cpu_seconds(pid) - before
    return run_round, result


def start_endless_round(pid):
    process = experiment.build_process()
    future = in_thread(process.next, process.initialize(), experiment.long_clients())
    wait_until_busy(pid)
    return future


def test_death_between_rounds(backend, expected):
    with pytest.warns(fl.errors.FedlaneWarning, match="killed by SIGKILL") as caught:
        result = experiment.train(between=lambda: kill_and_wait(backend.workers[0].pid))
    assert result == expected
    assert [warning.filename for warning in caught] == [experiment.__file__] * 2


SIGSEGV = pytest.param(
    "SIGSEGV", marks=pytest.mark.skipif(bool(SANITIZER), reason="a sanitizer reports it as a crash")
)


@pytest.mark.parametrize("name", ["SIGKILL", SIGSEGV, "SIGTERM", "SIGSTOP"])
def test_loss_during_a_round(backend, slow_round, wrap_worker, monkeypatch, name):
    monkeypatch.setenv("FEDLANE_TIMEOUT", "1.5")
    wrap_worker('exec "$WORKER" "$@"')
    run_round, result = slow_round
    (worker,) = backend.workers
    cause = "did not answer for 1.5 s, and was killed" if name == "SIGSTOP" else name
    with pytest.warns(fl.errors.FedlaneWarning, match=cause):
        future = in_thread(run_round)
        wait_until_busy(worker.pid)
        os.kill(worker.pid, signal.Signals[name])
        assert future.result(PATIENCE) == result
    assert not is_running(worker.pid)
    assert backend.workers[0].pid != worker.pid


def test_freezing_between_rounds(backend, monkeypatch):
    monkeypatch.setenv("FEDLANE_TIMEOUT", "1")
    process = experiment.build_process()
    state = process.initialize()
    clients = experiment.make_clients()
    os.kill(backend.workers[0].pid, signal.SIGSTOP)
    with pytest.warns(fl.errors.FedlaneWarning, match="did not answer"):
        interrupted = process.next(state, clients).state
    assert experiment.digest(interrupted) == experiment.digest(process.next(state, clients).state)


def test_crash_that_repeats_raises(backend, wrap_worker, expected):
    wrap_worker('exec "$WORKER" "$@"')
    first = backend.workers[0].pid
    with pytest.warns(fl.errors.FedlaneWarning, match="SIGILL") as caught:
        future = start_endless_round(first)
        os.kill(first, signal.SIGILL)
        wait_until(lambda: len(caught) == 1)
    second = backend.workers[0].pid
    wait_until_busy(second)
    os.kill(second, signal.SIGILL)
    with within(2), pytest.raises(fl.errors.WorkerError, match="lost twice") as error:
        future.result(PATIENCE)
    machine = probe()
    for fact in ("killed by SIGILL", f"CPU: {machine['cpu']}", f"tier: {machine['isa']}"):
        assert fact in str(error.value)
    assert "fedlane-worker: version" in str(error.value)
    assert experiment.train() == expected


def test_replacement_that_cannot_start_gives_both_causes(backend, wrap_worker):
    kill_and_wait(backend.workers[0].pid)
    wrap_worker("echo disk on fire; exit 1")
    with pytest.raises(fl.errors.WorkerError, match=r"(?s)SIGKILL.*disk on fire"):
        experiment.train()


def test_busy_worker_outlasts_the_deadline_many_times(backend, monkeypatch):
    monkeypatch.setenv("FEDLANE_TIMEOUT", "1")
    monkeypatch.setenv("FEDLANE_THREADS", "7")
    (worker,) = backend.workers
    future = start_endless_round(worker.pid)
    time.sleep(4)
    assert not future.done()
    assert is_running(worker.pid)
    backend.close()
    with within(2), pytest.raises(fl.errors.WorkerError, match="closed during the round"):
        future.result(PATIENCE)
    assert backend.workers == []


def test_threads_that_lose_a_worker_share_one_replacement(
    backend, slow_round, wrap_worker, tmp_path
):
    wrap_worker(f'echo started >> {tmp_path}/starts; exec "$WORKER" "$@"')
    run_round, result = slow_round
    pid = backend.workers[0].pid
    with pytest.warns(fl.errors.FedlaneWarning, match=f"pid {pid}"):
        futures = [in_thread(run_round) for _ in range(3)]
        wait_until_busy(pid)
        os.kill(pid, signal.SIGKILL)
        assert [future.result(PATIENCE) for future in futures] == [result] * 3
    assert (tmp_path / "starts").read_text() == "started\n" * 2


def test_warning_as_an_error_leaves_the_backend_usable(backend, expected):
    kill_and_wait(backend.workers[0].pid)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with pytest.raises(fl.errors.FedlaneWarning):
            experiment.train()
        assert experiment.train() == expected


def test_standalone_worker_restarted_between_rounds():
    process, clients = experiment.build_process(), experiment.make_clients()
    with standalone() as first, fl.backends.remote(first.address) as backend:
        state = process.initialize()
        before = process.next(state, clients).state
        kill_and_wait(first.pid)
        with standalone(port=first.address.rpartition(":")[2]) as second:
            with pytest.warns(fl.errors.FedlaneWarning, match=first.address):
                after = process.next(state, clients).state
            assert experiment.digest(after) == experiment.digest(before)
            assert backend.workers[0].pid == second.pid


def test_standalone_worker_restarted_during_a_round(slow_round):
    run_round, result = slow_round
    with standalone() as first, fl.backends.remote(first.address):
        future = in_thread(run_round)
        wait_until_busy(first.pid)
        with pytest.warns(fl.errors.FedlaneWarning, match=first.address):
            kill_and_wait(first.pid)
            with standalone(port=first.address.rpartition(":")[2]):
                assert future.result(PATIENCE) == result


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
def test_standalone_worker_that_stays_away(monkeypatch, how):
    monkeypatch.setenv("FEDLANE_TIMEOUT", "1")
    with standalone() as worker, fl.backends.remote(worker.address):
        future = start_endless_round(worker.pid)
        worker.send_signal(how)
        with within(5), pytest.raises(fl.errors.WorkerError, match=worker.address):
            future.result(PATIENCE)

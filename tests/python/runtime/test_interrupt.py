"""Ctrl-C ends the computation, and nothing else."""

import os
import signal
import subprocess

import pytest

from runtime.processes import (
    PATIENCE,
    Child,
    is_idle,
    is_running,
    python,
    standalone,
    wait_until,
    wait_until_busy,
    within,
)

INTERRUPTED_ROUND = """
fl.backends.set_default(backend)
process, clients = build_process(), make_clients()
state = process.initialize()
before = digest(process.next(state, clients).state)
try:
    print(backend.workers[0].pid)
    process.next(state, long_clients())
except KeyboardInterrupt:
    print("interrupted")
input()
print(digest(process.next(state, clients).state) == before, backend.workers[0].pid)
"""


def check_interrupt(backend, send):
    code = f"backend = {backend}\n" + INTERRUPTED_ROUND
    with Child(python(code), stdin=subprocess.PIPE) as script:
        worker = int(script.read_line())
        wait_until_busy(worker)
        send(script.pid, signal.SIGINT)
        with within(1):
            assert script.read_line() == "interrupted"
        with within(1):
            wait_until(lambda: is_idle(worker))
        script.stdin.write(b"\n")
        assert script.read_line() == f"True {worker}"


@pytest.mark.parametrize("send", [os.kill, os.killpg], ids=["process", "group"])
def test_interrupt_stops_the_local_round(send):
    check_interrupt("fl.backends.local()", send)


def test_interrupt_stops_a_standalone_round():
    with standalone() as worker:
        check_interrupt(f"fl.backends.remote({worker.address!r})", os.kill)


def test_interrupt_while_waiting_for_a_frozen_worker():
    code = """
    with fl.backends.local() as backend:
        process = build_process()
        os.kill(backend.workers[0].pid, signal.SIGSTOP)
        try:
            print("waiting")
            process.initialize()
        except KeyboardInterrupt:
            print("interrupted")
    """
    with Child(python(code)) as script:
        assert script.read_line() == "waiting"
        wait_until(lambda: is_idle(script.pid))
        script.send_signal(signal.SIGINT)
        with within(1):
            assert script.read_line() == "interrupted"
        with within(5):
            assert script.wait(PATIENCE) == 0


def test_interrupt_during_start_up_kills_the_child(wrap_worker, tmp_path):
    pid_file = tmp_path / "pid"
    wrap_worker(f"echo $$ > {pid_file}.new; mv {pid_file}.new {pid_file}; exec sleep 600")
    code = """
    try:
        build_process().initialize()
    except KeyboardInterrupt:
        print("interrupted")
        time.sleep(600)
    """
    with Child(python(code)) as script:
        wait_until(lambda: pid_file.exists() and is_idle(script.pid))
        script.send_signal(signal.SIGINT)
        with within(1):
            assert script.read_line() == "interrupted"
        assert not is_running(int(pid_file.read_text()))


def test_interrupts_at_random_moments_never_corrupt_a_result():
    code = """
    import random, warnings
    warnings.simplefilter('error', fl.errors.FedlaneWarning)
    random.seed(0)
    process, clients = build_process(), make_clients()
    state = process.initialize()
    before = digest(process.next(state, clients).state)
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    for _ in range(200):
        try:
            signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 3e-3))
            for _ in range(50):
                assert digest(process.next(state, clients).state) == before
            signal.setitimer(signal.ITIMER_REAL, 0)
        except KeyboardInterrupt:
            pass
    print(digest(process.next(state, clients).state) == before)
    """
    with Child(python(code)) as script:
        assert script.read_line() == "True"
        with within(5):
            assert script.wait(PATIENCE) == 0


def test_the_main_thread_makes_no_grpc_call_while_the_channel_is_in_use():
    """An interrupt in there can leave the channel locked. This covers pings, and a new stream."""
    code = """
    import sys, grpc
    from fedlane._src.runtime.connection import Connection
    entered = set()
    def watch(frame, event, _):
        if event == 'call' and frame.f_code.co_filename.startswith(grpc.__path__[0]):
            entered.add(frame.f_code.co_name)
    def ping_and_interrupt(self, ping=Connection._ping):
        ping(self)
        raise KeyboardInterrupt
    with fl.backends.local():
        process = build_process()
        state = process.initialize()
        Connection._ping = ping_and_interrupt
        sys.setprofile(watch)
        try:
            process.next(state, long_clients())
        except KeyboardInterrupt:
            print(sorted(entered - {'__del__'}))
        sys.setprofile(None)
    """
    with Child(python(code)) as script:
        assert script.read_line() == "[]"

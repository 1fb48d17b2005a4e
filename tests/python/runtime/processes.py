"""Starts and observes real processes."""

import concurrent.futures
import contextlib
import json
import os
import select
import signal
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

from fedlane._src.runtime.command import packaged_worker, worker_command

# `./dev sanitize` sets it, and names its own build in FEDLANE_WORKER.
SANITIZER = os.environ.get("WORKER_SANITIZER")
WORKER = worker_command()[0] if SANITIZER else packaged_worker()
# How long to wait for what the product sets no deadline on. Generous, for a loaded machine.
PATIENCE = 60


def _stat(pid):
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()


def is_running(pid):
    try:
        return _stat(pid)[0] != "Z"
    except OSError:
        return False


def parent_of(pid):
    return int(_stat(pid)[1])


def page_faults(pid):
    return int(_stat(pid)[7])


def cpu_seconds(pid):
    return sum(map(int, _stat(pid)[11:13])) / os.sysconf("SC_CLK_TCK")


def wait_until(condition, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.01)


def wait_until_busy(pid):
    before = cpu_seconds(pid)
    wait_until(lambda: cpu_seconds(pid) > before + 0.1)


def is_idle(pid):
    before = cpu_seconds(pid)
    time.sleep(0.4)
    return cpu_seconds(pid) - before < 0.03


def kill_and_wait(pid):
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not is_running(pid))


def _stalled_seconds():
    """For how long some thread on this machine has waited for a CPU, if the kernel says."""
    with contextlib.suppress(OSError):
        return int(Path("/proc/pressure/cpu").read_text().split("total=")[1].split()[0]) / 1e6
    return 0


@contextlib.contextmanager
def within(seconds):
    """A deadline that the product promises. Time in which CPUs were short does not count."""
    start = time.monotonic() - _stalled_seconds()
    yield
    assert time.monotonic() - _stalled_seconds() - start < seconds


def in_thread(function, *arguments):
    """A future. The thread is a daemon, so that a failed test cannot block the exit."""
    future = concurrent.futures.Future()

    def run():
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def run(*command):
    return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)


def probe(*flags):
    return json.loads(run(WORKER, "--probe", *flags).stdout)


class Child(subprocess.Popen):
    """A process whose lines can be awaited. Leaving its `with` block kills it."""

    def __init__(self, command, **options):
        super().__init__(
            command, bufsize=0, stdout=subprocess.PIPE, start_new_session=True, **options
        )

    def read_line(self):
        assert select.select([self.stdout], [], [], PATIENCE)[0], f"silent for {PATIENCE} s"
        return self.stdout.readline().decode().strip()

    def __exit__(self, *exception):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        return super().__exit__(*exception)


@contextlib.contextmanager
def standalone(*flags, port=0):
    """A worker started as a user would, with the address that it printed."""
    with Child([WORKER, "--port", str(port), *flags]) as worker:
        worker.address = worker.read_line()
        assert worker.address
        yield worker


PRELUDE = f"""
import os, signal, sys, time
sys.path.insert(0, {str(Path(__file__).parents[1])!r})
import fedlane as fl
from runtime.experiment import *
signal.signal(signal.SIGINT, signal.default_int_handler)
"""


def python(code):
    """The command that runs `code` with Fedlane and the experiment imported."""
    return [sys.executable, "-u", "-c", PRELUDE + textwrap.dedent(code)]

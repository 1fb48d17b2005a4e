"""A local worker lives exactly as long as it is wanted, through threads, forks and exits."""

import gc
import os
import signal
import stat
import subprocess
import threading
from pathlib import Path

import pytest

import fedlane as fl
from runtime import experiment
from runtime.processes import (
    PATIENCE,
    Child,
    in_thread,
    is_running,
    python,
    run,
    standalone,
    wait_until,
    wait_until_busy,
    within,
)

START = """
backend = fl.backends.local()
fl.backends.set_default(backend)
process = build_process()
state = process.initialize()
(worker,) = backend.workers
"""
REPORT = "print(worker.pid, worker.address)\n"


def socket_directory(address):
    return Path(address.removeprefix("unix:")).parent


def assert_gone(pid, address):
    with within(2):
        wait_until(lambda: not is_running(int(pid)) and not socket_directory(address).exists())


@pytest.mark.parametrize("forked", [False, True], ids=["alone", "with_forked_child"])
@pytest.mark.parametrize("busy", [False, True], ids=["idle", "busy"])
def test_worker_ends_with_a_killed_parent(busy, forked):
    fork = "if os.fork() == 0: time.sleep(600)\n" if forked else ""
    wait = "process.next(state, long_clients())" if busy else "time.sleep(600)"
    with Child(python(START + fork + REPORT + wait)) as script:
        pid, address = script.read_line().split()
        if busy:
            wait_until_busy(pid)
        assert socket_directory(address).exists()
        script.kill()
        assert_gone(pid, address)


def test_stopped_worker_ends_with_a_killed_parent():
    stop = "os.kill(worker.pid, signal.SIGSTOP)\n"
    with Child(python(START + stop + REPORT + "time.sleep(600)")) as script:
        pid, address = script.read_line().split()
        script.kill()
        assert_gone(pid, address)


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("", 0),
        ("sys.exit(3)", 3),
        ("os._exit(4)", 4),
        ("os.kill(worker.pid, signal.SIGSTOP)", 0),
        (
            "from runtime.processes import *\n"
            "in_thread(process.next, state, long_clients()); wait_until_busy(worker.pid)",
            0,
        ),
    ],
    ids=["return", "exit", "hard_exit", "frozen_worker", "busy_daemon_thread"],
)
def test_interpreter_exit_is_prompt_and_quiet(ending, status):
    with Child(python(START + REPORT + ending), stderr=subprocess.PIPE) as script:
        pid, address = script.read_line().split()
        with within(10):
            assert script.wait(PATIENCE) == status
        assert_gone(pid, address)
        assert script.stderr.read() == b""


def test_worker_outlives_the_thread_that_started_it(backend, expected):
    started = []
    thread = threading.Thread(target=lambda: started.extend(backend.workers))
    thread.start()
    thread.join()
    # A parent-death signal would come when the kernel ends the thread, which is after `join`.
    wait_until(lambda: not os.path.exists(f"/proc/self/task/{thread.native_id}"))
    assert experiment.train() == expected
    assert backend.workers == started


def test_threads_share_one_worker(wrap_worker, tmp_path, expected):
    wrap_worker(f'echo started >> {tmp_path}/starts; exec "$WORKER" "$@"')
    futures = [in_thread(experiment.train) for _ in range(12)]
    assert [future.result(PATIENCE) for future in futures] == [expected] * 12
    assert (tmp_path / "starts").read_text() == "started\n"


@pytest.mark.parametrize("threads", [1, 2, 7])
def test_short_rounds_do_not_wait_for_a_long_one(expected, threads):
    with standalone("--threads", str(threads)) as worker:
        busy = f"fl.backends.set_default(fl.backends.remote({worker.address!r}))\n"
        busy += "process = build_process(); process.next(process.initialize(), long_clients() * 8)"
        with Child(python(busy)), fl.backends.remote(worker.address):
            wait_until_busy(worker.pid)
            assert in_thread(experiment.train).result(PATIENCE) == expected


def test_dropped_backend_stops_its_worker():
    backend = fl.backends.local()
    (worker,) = backend.workers
    del backend
    gc.collect()
    assert_gone(worker.pid, worker.address)


def test_many_backends_leak_no_threads_or_descriptors(request):
    # A process with a large heap collects rarely.
    gc.disable()
    request.addfinalizer(gc.enable)

    def usage():
        return threading.active_count(), len(os.listdir("/proc/self/fd"))

    def cycle():
        with fl.backends.local():
            experiment.build_process().initialize()

    cycle()
    threads, descriptors = usage()
    for _ in range(12):
        cycle()
    wait_until(lambda: usage()[0] <= threads and usage()[1] <= descriptors + 4, 10)


@pytest.mark.parametrize("ending", ["sys.exit(0)", "os._exit(0)", "backend.close(); sys.exit(0)"])
def test_forked_child_raises_at_once_and_spares_the_worker(expected, ending):
    code = f"""
import warnings
warnings.simplefilter("ignore", DeprecationWarning)  # Python 3.12 warns of forks beside threads.
child = os.fork()
if child == 0:
    for each in (backend, fl.backends.local()):
        fl.backends.set_default(each)
        try:
            process.initialize()
        except fl.errors.WorkerError as error:
            print("spawn" in str(error))
    {ending}
print(os.waitpid(child, 0)[1])
print(train(), backend.workers == [worker])
"""
    result = run(*python(START + code))
    assert result.stdout.split() == ["True", "True", "0", expected, "True"]
    assert result.stderr == ""


def test_forks_during_rounds_disturb_nothing(expected):
    code = """
from runtime.processes import in_thread
runs = in_thread(lambda: {train() for _ in range(15)})
while not runs.done():
    child = os.fork()
    if child == 0:
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
print(*runs.result(), backend.workers == [worker])
"""
    result = run(*python(START + code))
    assert result.stdout.split() == [expected, "True"], result.stderr


def test_multiprocessing(expected):
    code = """
    import multiprocessing

    def in_pool(method):
        with multiprocessing.get_context(method).Pool(1) as pool:
            return pool.apply(train)

    print(in_pool("fork"), train(), in_pool("spawn"), in_pool("forkserver"))
    try:
        in_pool("fork")
    except fl.errors.WorkerError:
        print(train())
    """
    result = run(*python(code))
    assert result.stdout.split() == [expected] * 5, result.stderr


@pytest.mark.parametrize("name", ["d" * 150, "odd ?#%41 name", "absent"])
def test_awkward_tmpdir(tmp_path, monkeypatch, backend, expected, name):
    if name != "absent":
        (tmp_path / name).mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / name))
    assert experiment.train() == expected
    directory = socket_directory(backend.workers[0].address)
    assert stat.S_IMODE(directory.stat().st_mode) == 0o700


def test_noisy_worker_is_not_blocked(wrap_worker, expected):
    noise = "head -c 3000000 /dev/urandom"
    wrap_worker(f'{noise}; {noise} >&2; GRPC_TRACE=all GRPC_VERBOSITY=debug exec "$WORKER" "$@"')
    assert experiment.train() == expected


def test_wrapper_that_does_not_exec_is_stopped_with_its_worker(wrap_worker):
    wrap_worker('"$WORKER" "$@"; sleep 600')
    with fl.backends.local() as backend:
        (worker,) = backend.workers
        os.kill(worker.pid, signal.SIGSTOP)
    assert_gone(worker.pid, worker.address)


def test_parent_that_ignores_sigchld_or_closed_its_descriptors(expected):
    code = """
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    os.close(0)
    print(train())
    """
    assert run(*python(code)).stdout.strip() == expected

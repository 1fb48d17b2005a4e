"""A cluster that `ray start` made: a head with two CPUs, and another host with three."""

import functools
import os
import re
import signal
import sys
import warnings
from pathlib import Path

import pytest

import fedlane as fl
import manual
from runtime import experiment
from runtime.as_local import MAIN_CASES, assert_as_local, compute_with_federated_core, train
from runtime.marks import CAN_EMULATE
from runtime.on_ray import nodes
from runtime.processes import (
    PATIENCE,
    Child,
    cpu_seconds,
    in_thread,
    is_running,
    kill_and_wait,
    parent_of,
    probe,
    python,
    wait_until,
    within,
)

BOTH = [("head", 2), ("node1", 3)]
FAR = r"node1 \(10\.0\.1\.2\)"


@pytest.fixture(scope="module")
def head():
    head = nodes.Head()
    head.start()
    yield head
    head.remove()


@pytest.fixture(scope="module", autouse=True)
def far(head, tmp_path_factory):
    node = nodes.Node(1, tmp_path_factory.mktemp("node"), cpus=3)
    node.start()
    yield node
    node.remove()


def layout(backend):
    """Each worker's host and threads."""
    connections = backend._supervisor.connections()
    return sorted((each.description.host, each.description.threads) for each in connections)


def far_worker(backend):
    return next(worker for worker in backend.workers if worker.address.startswith("10.0.1.2:"))


def await_layout(backend, expected):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", fl.errors.FedlaneWarning)
        wait_until(lambda: layout(backend) == expected)


def train_through(fault):
    """The digest of a run with `fault` after its first round, which must be reported."""
    faults = [fault]
    with pytest.warns(fl.errors.FedlaneWarning, match=r"lost a worker.* on host node1"):
        return experiment.train(between=lambda: faults and faults.pop()())


@pytest.fixture(scope="class")
def pool():
    backend = fl.backends.ray()
    yield backend
    backend.close()
    wait_until(lambda: not nodes.fedlane_processes())


class TestOneWorkerANode:
    @pytest.fixture(autouse=True)
    def patient(self, backend, pool, monkeypatch):
        monkeypatch.setenv("FEDLANE_TIMEOUT", str(PATIENCE))
        fl.backends.set_default(pool)
        await_layout(pool, BOTH)

    def test_only_the_other_host_is_off_loopback(self, pool):
        hosts = sorted(worker.address.rpartition(":")[0] for worker in pool.workers)
        assert hosts == ["10.0.1.2", "127.0.0.1"]
        assert "ray" not in sys.modules

    def test_the_tiers_are_mixed(self, pool):
        if probe()["isa"] != "avx512":
            pytest.skip("without AVX-512, the nodes differ only in their threads")
        assert sorted(worker.isa for worker in pool.workers) == ["avx2", "avx512"]

    @pytest.mark.parametrize("name", MAIN_CASES)
    def test_same_bits(self, local, pool, name):
        assert_as_local(local, pool, functools.partial(train, name))

    def test_federated_core(self, local, pool):
        assert_as_local(local, pool, compute_with_federated_core)

    def test_each_worker_needs_a_token_that_is_written_nowhere(self, pool):
        tokens = set()
        for worker in pool.workers:
            with pytest.raises(fl.errors.AuthenticationError, match="requires a token"):
                fl.backends.remote(worker.address).workers  # noqa: B018
            environment = Path(f"/proc/{worker.pid}/environ").read_bytes()
            tokens.add(re.search(rb"FEDLANE_TOKEN=([^\0]{32,})", environment)[1])
        assert len(tokens) == 2
        logs = [path for path in Path(os.environ["RAY_TMPDIR"]).rglob("*") if path.is_file()]
        texts = [*map(Path.read_bytes, logs), *map(str.encode, nodes.all_processes().values())]
        assert any(b"FedlaneWorker" in text for text in texts[: len(logs)])
        assert not any(token in text for token in tokens for text in texts)

    def test_a_killed_worker_rejoins_in_its_actor(self, pool, expected):
        pid = far_worker(pool).pid
        actor = parent_of(pid)
        assert train_through(lambda: kill_and_wait(pid)) == expected
        await_layout(pool, BOTH)
        assert parent_of(far_worker(pool).pid) == actor
        assert experiment.train() == expected

    def test_a_killed_actor_takes_its_worker_along_and_is_restarted(self, pool, expected):
        pid = far_worker(pool).pid

        def fault():
            kill_and_wait(parent_of(pid))
            wait_until(lambda: not is_running(pid))

        assert train_through(fault) == expected
        await_layout(pool, BOTH)
        assert experiment.train() == expected

    def test_a_node_removed_mid_round_is_replaced(self, local, pool, far):
        process, clients = experiment.build_process(), experiment.long_clients(passes=20_000)
        state = process.initialize()
        pid = far_worker(pool).pid
        (near,) = {worker.pid for worker in pool.workers} - {pid}
        # Stopped, it cannot finish its share before the node goes.
        os.kill(pid, signal.SIGSTOP)
        before = cpu_seconds(near)

        def remove():
            wait_until(lambda: cpu_seconds(near) > before + 0.03)
            far.remove()

        removal = in_thread(remove)
        with pytest.warns(fl.errors.FedlaneWarning, match=r"lost a worker.* on host node1"):
            survived = experiment.digest(process.next(state, clients).state)
        removal.result()
        assert layout(pool) == [("head", 2)]
        far.start()
        await_layout(pool, BOTH)
        fl.backends.set_default(local)
        assert experiment.digest(process.next(state, clients).state) == survived


@pytest.mark.large
@pytest.mark.parametrize(
    "placed",
    [
        [("node1", 3)],
        [("head", 2), ("node1", 1), ("node1", 2)],
        [("head", 1)] * 2 + [("node1", 1)] * 3,
    ],
    ids=len,
)
def test_workers_divide_the_cpus(placed, expected):
    with fl.backends.ray(len(placed)) as backend:
        assert layout(backend) == placed
        assert experiment.train() == expected


def test_the_manual(expected, capsys):
    state = experiment.run_example(manual.block("scaling", "fl.backends.ray()"))["state"]
    assert expected.startswith(experiment.digest(state))
    assert capsys.readouterr().out.count("WorkerInfo(") == 2


def test_too_many_workers(monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", nodes.ADDRESS)
    monkeypatch.setattr(
        "fedlane._src.runtime.deadlines.Deadlines.from_environment",
        classmethod(lambda cls: cls(answer=0.5, start=60)),
    )
    with pytest.raises(fl.errors.WorkerError, match=rf"no room for 6 .*{FAR} has \d of 3 free"):
        fl.backends.ray(6).__enter__()


@pytest.fixture
def spoil(far):
    """Returns the function that gives the other host a fault, and the error that is then due."""

    def spoil(fault):
        if fault == "cpu":
            if not CAN_EMULATE:
                pytest.skip("needs x86-64 and qemu-x86_64")
            far.set_worker("qemu-x86_64", "-cpu", "Nehalem")
            return pytest.raises(fl.errors.UnsupportedCpuError, match=rf"(?is){FAR}.*avx2")
        if fault == "package":
            (far.folder / "fedlane.py").write_text("raise ModuleNotFoundError('No fedlane')")
            message = rf"{FAR} cannot import Fedlane in .*No fedlane"
        else:
            (far.folder / "fedlane-0.0.7.egg-info").write_text("Name: fedlane\nVersion: 0.0.7\n")
            message = rf"{FAR} has Fedlane 0\.0\.7\. Install Fedlane {probe()['version']}"
        return pytest.raises(fl.errors.VersionMismatchError, match=message)

    yield spoil
    far.set_worker()
    for path in far.folder.glob("fedlane*"):
        path.unlink()


@pytest.mark.parametrize("fault", ["cpu", "package", "version"])
def test_an_unfit_node_is_named(spoil, fault):
    # Only the other host has three CPUs. No deadline is as short as the time allowed.
    with spoil(fault), within(55):
        fl.backends.ray(threads=3).__enter__()


@pytest.mark.large
def test_the_actors_die_with_the_program():
    script = "with fl.backends.ray(): print(train()); time.sleep(600)"
    with Child(python(script)) as program:
        assert program.read_line()
        assert len(nodes.fedlane_processes()) == 5
        program.kill()
        wait_until(lambda: not nodes.fedlane_processes())


def test_a_program_that_has_connected_keeps_its_connection(expected):
    script = """
        import ray, warnings
        from runtime.on_ray.nodes import fedlane_processes
        from runtime.processes import wait_until
        warnings.simplefilter("ignore")
        ray.init(logging_level="ERROR")
        with fl.backends.ray(1, threads=2) as backend:
            wait_until(lambda: ray.available_resources().get("CPU") == 3)
            print(train(), len(fedlane_processes()))
        wait_until(lambda: ray.available_resources().get("CPU") == 5 and not fedlane_processes())
        print(ray.is_initialized())
        """
    with Child(python(script)) as program:
        assert program.read_line() == f"{expected} 2"
        assert program.read_line() == "True"
        assert program.wait() == 0


@pytest.mark.large
def test_backends_that_limit_their_threads_share_the_cluster(expected, monkeypatch):
    monkeypatch.setenv("FEDLANE_THREADS", "1")
    with fl.backends.ray() as first:
        assert layout(first) == [("head", 1), ("node1", 1)]
        with fl.backends.ray(threads=2) as second:
            assert layout(second) == [("node1", 2)]
            assert experiment.train() == expected


@pytest.mark.large
def test_a_frozen_worker_is_replaced(expected, monkeypatch):
    monkeypatch.delenv("FEDLANE_TIMEOUT")
    with fl.backends.ray() as backend:
        pid = far_worker(backend).pid
        assert train_through(lambda: os.kill(pid, signal.SIGSTOP)) == expected
        await_layout(backend, BOTH)
        assert not is_running(pid)


@pytest.mark.large
def test_the_only_worker_moves_to_a_smaller_node(far, expected, monkeypatch):
    monkeypatch.delenv("FEDLANE_TIMEOUT")
    with fl.backends.ray(1) as backend:
        assert train_through(lambda: far.remove(silently=True)) == expected
        assert layout(backend) == [("head", 2)]
    far.start()


@pytest.mark.large
def test_the_program_outlives_the_cluster_and_joins_it_again(head, far, expected, monkeypatch):
    monkeypatch.delenv("FEDLANE_TIMEOUT")
    with fl.backends.ray(1) as backend, warnings.catch_warnings():
        warnings.simplefilter("ignore", fl.errors.FedlaneWarning)
        far.remove()
        head.remove()
        with pytest.raises(fl.errors.WorkerError, match=r"(?s)No worker is left.*10\.0\.1\.2"):
            experiment.train()
        head.start()
        far.start()
        assert experiment.train() == expected
        assert len(backend.workers) == 1

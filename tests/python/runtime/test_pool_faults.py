"""Workers of a pool die, freeze, restart and are cut off. The bits stay, and nothing hangs."""

import concurrent.futures
import random
import shutil
import signal
import subprocess
import time

import pytest

import fedlane as fl
from fedlane._src.runtime.pools.share import Share
from fedlane.errors import FedlaneWarning, WorkerError
from learning import small
from runtime import experiment, raw
from runtime.as_local import unweighted_fed_avg
from runtime.pools import ONE_THREAD, Workers, recorded_warnings, single_threaded
from runtime.processes import (
    PATIENCE,
    WORKER,
    Child,
    in_thread,
    is_idle,
    python,
    run,
    wait_until,
    wait_until_busy,
    within,
)


def pids(backend):
    return [worker.pid for worker in backend.workers]


def before_each(monkeypatch, step, action):
    """Calls `action(address)` whenever a worker is about to be asked for that step of its share."""
    real = getattr(Share, step)

    def hooked(share, *arguments, **named):
        action(share._blame.address)
        return real(share, *arguments, **named)

    monkeypatch.setattr(Share, step, hooked)


@pytest.mark.parametrize("step", ["begin", "work", "hand_over", "merge", "finish"])
@pytest.mark.parametrize("aggregator", [None, fl.aggregators.MedianFactory()])
def test_death_at_each_step(monkeypatch, step, aggregator):
    process = unweighted_fed_avg(aggregator)
    state, clients = process.initialize(), small.clients(*range(3, 20))
    expected = process.next(state, clients, per_client=True)
    with single_threaded(3) as workers, workers.backend(), recorded_warnings() as caught:
        first = {}

        def kill_the_first(address):
            if first.setdefault("address", address) == address:
                workers.kill(workers.addresses.index(address))

        before_each(monkeypatch, step, kill_the_first)
        small.assert_same_bits(process.next(state, clients, per_client=True), expected)
    assert [first["address"] in str(warning.message) for warning in caught] == [True]
    assert caught[0].filename == __file__


def test_only_the_lost_share_is_run_again(monkeypatch):
    process, clients = small.fed_avg(), small.clients(*[8] * 12)
    with single_threaded(3) as workers, workers.backend(), pytest.warns(FedlaneWarning):
        state, asked, work = process.initialize(), [], Share.work

        def record(share, ranks):
            asked.append((share._blame.address, ranks))
            if ranks.start == 0:
                workers.kill(0)
            return work(share, ranks)

        monkeypatch.setattr(Share, "work", record)
        process.next(state, clients)
    survivors = [ranks for address, ranks in asked if address != workers.addresses[0]]
    assert sorted(rank for ranks in survivors for rank in ranks) == list(range(12))


def test_a_restarted_worker_rejoins_and_delays_nothing_while_away(monkeypatch, expected):
    monkeypatch.setenv("FEDLANE_TIMEOUT", "3600")
    with single_threaded(2) as workers, workers.backend() as backend:
        workers.kill(0)
        with recorded_warnings() as caught:
            assert in_thread(experiment.train).result(PATIENCE) == expected
        assert [workers.addresses[0] in str(warning.message) for warning in caught] == [True]
        assert pids(backend) == [workers[1].pid]

        workers.restart(0)
        wait_until(lambda: pids(backend) == [worker.pid for worker in workers])
        workers.kill(1)
        with pytest.warns(FedlaneWarning, match=workers.addresses[1]):
            assert experiment.train() == expected


def test_a_worker_that_rejoins_takes_work_in_the_same_round():
    process = experiment.build_process()
    clients = [experiment.rows(64).repeat(2000).batch(16)] * 10_000
    with single_threaded(2) as workers, workers.backend() as backend, recorded_warnings():
        state = process.initialize()
        workers.kill(0)
        wait_until(lambda: len(backend.workers) == 1)
        fl.backends.set_default(backend)
        future = in_thread(process.next, state, clients)
        wait_until_busy(workers[1].pid)
        workers.restart(0)
        wait_until_busy(workers[0].pid)
        backend.close()
        with pytest.raises(WorkerError, match="closed during the round"):
            future.result(PATIENCE)


def test_a_worker_that_was_told_to_stop_is_done_without(expected):
    with single_threaded(2) as workers, workers.backend():

        def stop_one():
            workers[1].terminate()
            workers[1].wait(PATIENCE)

        with pytest.warns(FedlaneWarning, match=workers.addresses[1]):
            assert experiment.train(between=stop_one) == expected


@pytest.mark.parametrize("step", ["hand_over", "merge", "finish"])
def test_a_worker_that_is_told_to_stop_in_a_round_completes_its_part(monkeypatch, step):
    process, clients = experiment.build_process(), experiment.make_clients()
    state = process.initialize()
    expected = process.next(state, clients)
    with single_threaded(2) as workers, workers.backend(), recorded_warnings() as caught:
        told = {}

        def drain_once(address):
            if address not in told:
                told[address] = workers[workers.addresses.index(address)]
                with raw.Caller(address) as caller:
                    caller.drain(told[address])

        before_each(monkeypatch, step, drain_once)
        small.assert_same_bits(process.next(state, clients), expected)
        assert [worker.wait(PATIENCE) for worker in told.values()] == [0]
    assert not caught


def test_a_worker_that_idles_in_a_round_outlasts_its_caller_timeout(monkeypatch):
    process, clients = experiment.build_process(), experiment.make_clients()
    state = process.initialize()
    expected = process.next(state, clients)
    with Workers(ONE_THREAD, [*ONE_THREAD, "--caller-timeout", "3"]) as workers:
        # The second is the lead, and waits for the first's share.
        pauses = {workers.addresses[0]: 4}
        before_each(monkeypatch, "work", lambda address: time.sleep(pauses.pop(address, 0)))
        with workers.backend(), recorded_warnings() as caught:
            small.assert_same_bits(process.next(state, clients), expected)
    assert not caught


def test_a_paused_driver_goes_on_with_the_same_bits(expected):
    impatient = [*ONE_THREAD, "--caller-timeout", "2"]
    with Workers(impatient, impatient) as workers:
        code = f"""
        from fedlane._src.runtime.pools.share import Share

        def pause_and_finish(share, finish=Share.finish):
            Share.finish = finish
            print("pausing")
            os.kill(os.getpid(), signal.SIGSTOP)
            return finish(share)

        Share.finish = pause_and_finish
        with fl.backends.remote({workers.addresses}):
            print(train())
        """
        with Child(python(code), stderr=subprocess.PIPE) as driver:
            assert driver.read_line() == "pausing"
            for address in workers.addresses:
                with raw.Caller(address) as observer:
                    wait_until(lambda observer=observer: observer.holdings() == (0, 0))
            driver.send_signal(signal.SIGCONT)
            assert driver.read_line() == expected
            assert b"lost a worker" in driver.stderr.read()


def test_a_frozen_worker_is_given_up_within_15_seconds(expected):
    with single_threaded(2) as workers, workers.backend() as backend:
        with within(15), pytest.warns(FedlaneWarning, match="did not answer for 10 s"):
            assert (
                experiment.train(between=lambda: workers[0].send_signal(signal.SIGSTOP)) == expected
            )
        assert pids(backend) == [workers[1].pid]
        workers[0].send_signal(signal.SIGCONT)
        wait_until(lambda: len(backend.workers) == 2)
        assert experiment.train() == expected


def test_a_busy_worker_is_kept_and_an_idle_one_waits(monkeypatch):
    monkeypatch.setenv("FEDLANE_TIMEOUT", "2")
    process, clients = experiment.build_process(), experiment.long_clients()[:1]
    with single_threaded(2) as workers, workers.backend() as backend, recorded_warnings() as caught:
        fl.backends.set_default(backend)
        future = in_thread(process.next, process.initialize(), clients + experiment.make_clients())
        assert not concurrent.futures.wait([future], timeout=3).done
        assert len(backend.workers) == 2
        backend.close()
        with pytest.raises(WorkerError, match="closed during the round"):
            future.result(PATIENCE)
        wait_until(lambda: all(is_idle(worker.pid) for worker in workers))
    assert not caught


def test_with_none_left_each_is_named_and_the_state_is_intact(monkeypatch):
    monkeypatch.setenv("FEDLANE_TIMEOUT", "1.5")
    process, clients = experiment.build_process(), experiment.make_clients()
    state = process.initialize()
    expected = process.next(state, clients)
    with single_threaded(2) as workers, workers.backend(), recorded_warnings():
        workers.kill(0)
        workers[1].send_signal(signal.SIGSTOP)
        with pytest.raises(WorkerError, match="No worker is left") as caught:
            process.next(state, clients)
        _, dead, frozen = str(caught.value).splitlines()
        assert workers.addresses[0] in dead and "dropped the connection" in dead
        assert workers.addresses[1] in frozen and "did not answer" in frozen

        workers.restart(0)
        small.assert_same_bits(process.next(state, clients), expected)


def test_a_round_that_kills_every_worker_ends_although_they_restart(monkeypatch):
    process = experiment.build_process()
    with single_threaded(2) as workers, workers.backend(), recorded_warnings() as caught:
        state = process.initialize()
        before_each(monkeypatch, "finish", lambda at: workers.restart(workers.addresses.index(at)))
        with pytest.raises(WorkerError, match=r"(?s)(lost 3 times running.*){2}"):
            process.next(state, experiment.make_clients())
    assert len(caught) == 5


def test_a_worker_with_too_little_memory_sits_the_round_out():
    process = small.fed_avg(small.network(initial_weights=(small.network_weights(100_000), [])))
    state, clients = process.initialize(), small.clients(2, 3, 4, 5)
    expected = process.next(state, clients)
    commands = [[WORKER, "--threads", "1", "--memory-limit", limit] for limit in ("16M", "1G")]
    with Workers(*commands) as workers, workers.backend() as backend:
        with pytest.warns(FedlaneWarning, match=f"{workers.addresses[0]} more memory"):
            small.assert_same_bits(process.next(state, clients), expected)
        assert len(backend.workers) == 2


def test_a_hundred_random_faults(monkeypatch):
    process = experiment.build_process()
    clients = [client.repeat(150) for client in experiment.make_clients()]
    states, start = [process.initialize()], time.monotonic()
    for _ in range(50):
        states.append(process.next(states[-1], clients).state)
    round_seconds = (time.monotonic() - start) / 50

    monkeypatch.setenv("FEDLANE_TIMEOUT", "1.5")
    rng, state = random.Random(8), states[0]
    counts = {"kill": 42, "restart": 36, "pause": 16, "freeze": 6}
    kinds = rng.sample(list(counts), 100, counts=list(counts.values()))
    with single_threaded(4) as workers, workers.backend() as backend, recorded_warnings() as caught:
        for expected in states[1:]:
            future = in_thread(process.next, state, clients)
            faults = {index: kinds.pop() for index in rng.sample(range(4), 2)}
            for index, kind in faults.items():
                time.sleep(rng.random() * round_seconds / 2)
                if kind in ("kill", "restart"):
                    getattr(workers, kind)(index)
                else:
                    workers[index].send_signal(signal.SIGSTOP)
                if kind == "pause":
                    time.sleep(rng.random() * 0.1)
                    workers[index].send_signal(signal.SIGCONT)
            state = future.result(PATIENCE).state
            small.assert_same_bits(state, expected)
            for index, kind in faults.items():
                if kind == "kill":
                    workers.restart(index)
                workers[index].send_signal(signal.SIGCONT)
            wait_until(lambda: pids(backend) == [worker.pid for worker in workers])
    assert not kinds
    assert len(caught) >= counts["kill"] + counts["restart"]


CUT_LINK = """
import subprocess, warnings
from runtime.processes import WORKER, Child, wait_until
from fedlane._src.runtime.pools.share import Share

os.environ.update(FEDLANE_TOKEN="for-this-test", FEDLANE_TIMEOUT="2")

def ip(arguments, inside=None):
    enter = ["nsenter", "--net", "--target", str(inside.pid)] if inside else []
    subprocess.run([*enter, "ip", *arguments.split()], check=True)

ip("link set lo up")
worker = [WORKER, "--threads", "1", "--port", "10000"]
with Child(worker) as near, Child(["unshare", "--net", *worker, "--host", "0.0.0.0"]) as far:
    near.read_line(), far.read_line()
    ip(f"link add name near type veth peer name far netns {far.pid}")
    for name, host, inside in (("near", 1, None), ("far", 2, far)):
        ip(f"address add 192.0.2.{host}/24 dev {name}", inside)
        ip(f"link set dev {name} up", inside)

    def cut_and_work(share, ranks, work=Share.work):
        if share._blame.address == "192.0.2.2:10000":
            ip("link set dev far down", far)
            Share.work = work
        return work(share, ranks)

    with fl.backends.remote(["127.0.0.1:10000", "192.0.2.2:10000"]) as backend:
        Share.work = cut_and_work
        with warnings.catch_warnings(record=True) as caught:
            print(train())
        print(*(warning.message for warning in caught))
        ip("link set dev far up", far)
        wait_until(lambda: len(backend.workers) == 2)
        near.kill()
        print(train())
"""


def test_a_cut_link_between_network_namespaces(expected):
    isolated = ["unshare", "--map-root-user", "--net"]
    if not all(map(shutil.which, ("unshare", "nsenter", "ip"))):
        pytest.skip("needs unshare, nsenter and ip")
    trial = run(*isolated, "ip", "link", "add", "name", "near", "type", "veth")
    if trial.returncode:
        pytest.skip(f"cannot make network namespaces here: {trial.stderr.strip()}")
    result = run(*isolated, *python(CUT_LINK))
    assert result.returncode == 0, result.stderr
    during, warning, after = result.stdout.splitlines()
    assert during == after == expected
    assert "192.0.2.2:10000" in warning and "did not answer" in warning


def test_ctrl_c_stops_every_worker():
    with single_threaded(2) as workers:
        code = f"""
        fl.backends.set_default(backend := fl.backends.remote({workers.addresses}))
        process, clients = build_process(), make_clients()
        state = process.initialize()
        before = digest(process.next(state, clients).state)
        try:
            print("started")
            build_process().next(state, long_clients())
        except KeyboardInterrupt:
            print("interrupted")
        input()
        print(digest(process.next(state, clients).state) == before, len(backend.workers))
        """
        with Child(python(code), stdin=subprocess.PIPE, stderr=subprocess.STDOUT) as script:
            assert script.read_line() == "started"
            for worker in workers:
                wait_until_busy(worker.pid)
            script.send_signal(signal.SIGINT)
            with within(1):
                assert script.read_line() == "interrupted"
            for worker in workers:
                with within(1):
                    wait_until(lambda pid=worker.pid: is_idle(pid))
            script.stdin.write(b"\n")
            assert script.read_line() == "True 2"
            assert script.wait(PATIENCE) == 0


def test_workers_fall_idle_when_their_driver_is_killed(expected):
    with single_threaded(2) as workers:
        code = f"with fl.backends.remote({workers.addresses}): train(long_clients())"
        with Child(python(code)):
            for worker in workers:
                wait_until_busy(worker.pid)
        wait_until(lambda: all(is_idle(worker.pid) for worker in workers))
        with workers.backend():
            assert experiment.train() == expected


def test_a_forked_child_raises_and_spares_the_pool(expected):
    with single_threaded(2) as workers:
        code = f"""
        import asyncio, warnings
        warnings.simplefilter("ignore", DeprecationWarning)  # Of forks beside threads.
        async def in_a_loop():
            return train()
        with fl.backends.remote({workers.addresses}):
            if (child := os.fork()) == 0:
                try:
                    train()
                except fl.errors.WorkerError as error:
                    print("spawn" in str(error))
                sys.exit()
            print(os.waitpid(child, 0)[1], asyncio.run(in_a_loop()))
        """
        result = run(*python(code))
    assert (result.stdout.split(), result.stderr) == (["True", "0", expected], "")

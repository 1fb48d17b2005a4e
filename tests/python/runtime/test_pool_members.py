"""Who may be in a pool, and what each member is sent."""

import concurrent.futures
import contextlib
import gc
import re
import weakref

import numpy as np
import pytest

import fedlane as fl
from fedlane._src.runtime import remote
from fedlane._src.runtime.backend import Backend
from fedlane._src.runtime.credentials import Credentials
from fedlane._src.runtime.pools.pool import Pool
from fedlane._src.runtime.pools.roster import Member
from fedlane._src.runtime.pools.share import Share
from fedlane.errors import AuthenticationError, FedlaneWarning, VersionMismatchError, WorkerError
from learning import small
from runtime import experiment
from runtime.pools import (
    ONE_THREAD,
    Relay,
    Workers,
    loopback_socket,
    recorded_warnings,
    single_threaded,
)
from runtime.processes import PATIENCE, in_thread, standalone, wait_until, within


@pytest.fixture(scope="module")
def workers():
    with single_threaded(2) as started:
        yield started


def claiming(address, **facts):
    """A member whose worker describes itself with other facts."""

    def connect():
        connection = remote._connect(address, Credentials())
        for name, value in facts.items():
            connection.description.ClearField(name)
            connection.description.MergeFrom(type(connection.description)(**{name: value}))
        return connection

    return Member(address, connect)


def test_workers_are_listed_in_order_and_closing_starts_afresh(workers, expected):
    port = workers.addresses[1].rpartition(":")[2]
    backend = fl.backends.remote([workers.addresses[0], f"grpc://localhost:{port}"])
    for _ in range(2):
        with backend:
            assert [worker.pid for worker in backend.workers] == [worker.pid for worker in workers]
            assert experiment.train() == expected
        assert backend.workers == []


def test_unreachable_addresses_are_all_named_within_one_deadline(monkeypatch):
    monkeypatch.setenv("FEDLANE_TIMEOUT", "1")
    with contextlib.ExitStack() as stack:
        absent = [stack.enter_context(loopback_socket())[1] for _ in range(8)]
        with within(6), pytest.raises(WorkerError) as caught:
            fl.backends.remote(absent).__enter__()
    assert re.findall(r"reach a worker at (\S+)", str(caught.value)) == absent


def test_a_machine_that_is_down_is_done_without_and_joins_later(monkeypatch, expected):
    monkeypatch.setenv("FEDLANE_TIMEOUT", "2")
    with single_threaded(2) as pair:
        pair.kill(0)
        fl.backends.set_default(backend := pair.backend())
        with pytest.warns(FedlaneWarning, match=f"without 1 of its 2.*\n.*{pair.addresses[0]}"):
            futures = [in_thread(experiment.train) for _ in range(2)]
            assert [future.result(PATIENCE) for future in futures] == [expected] * 2
        pair.restart(0)
        wait_until(lambda: len(backend.workers) == 2)
        pair.kill(1)
        with pytest.warns(FedlaneWarning, match=pair.addresses[1]), backend:
            assert experiment.train() == expected


def test_a_worker_that_is_still_starting_is_awaited(workers):
    with loopback_socket() as (_, address):
        future = in_thread(lambda: fl.backends.remote([workers.addresses[0], address]).workers)
        assert not concurrent.futures.wait([future], timeout=0.5).done
    with standalone(port=address.rpartition(":")[2]) as late:
        assert [worker.pid for worker in future.result(PATIENCE)] == [workers[0].pid, late.pid]


def test_a_wrong_token_does_not_wait_for_an_absent_worker(tmp_path, monkeypatch):
    monkeypatch.setenv("FEDLANE_TIMEOUT", "30")
    (tmp_path / "token").touch(0o600)
    (tmp_path / "token").write_text("the-right-one-for-this-test")
    with standalone("--token-file", tmp_path / "token") as worker, loopback_socket() as (_, absent):
        backend = fl.backends.remote([absent, worker.address], token="another")
        with within(5), pytest.raises(AuthenticationError, match=worker.address):
            backend.__enter__()


def test_one_worker_under_two_names(workers):
    alias = workers.addresses[0].replace("127.0.0.1", "localhost")
    with pytest.raises(WorkerError, match=f"are the same worker .pid {workers[0].pid} "):
        fl.backends.remote([*workers.addresses, alias]).__enter__()


def test_mixed_versions_are_refused(workers):
    members = [claiming(workers.addresses[0]), claiming(workers.addresses[1], version="9.8.7")]
    with pytest.raises(VersionMismatchError, match=r"version 9\.8\.7") as caught:
        Backend(Pool(members), "test").__enter__()
    assert all(address in str(caught.value) for address in workers.addresses)


def test_a_worker_that_comes_back_as_another_version_stays_out(workers, expected):
    with single_threaded(1) as other:
        versions = iter([{}])
        member = Member(
            "the other",
            lambda: claiming(other.addresses[0], **next(versions, {"version": "9.8.7"})).connect(),
        )
        with Backend(Pool([claiming(workers.addresses[0]), member]), "test") as backend:
            other.restart(0)
            with pytest.warns(FedlaneWarning) as caught:
                wait_until(lambda: backend.workers and len(caught) == 2)
            assert any(re.search(r"cannot join.*9\.8\.7", str(w.message)) for w in caught)
            assert len(backend.workers) == 1
            assert experiment.train() == expected


def test_a_missing_op_on_one_worker_is_named(workers):
    lacking = claiming(workers.addresses[1], ops=[], host="elsewhere")
    with (
        Backend(Pool([claiming(workers.addresses[0]), lacking]), "test"),
        pytest.raises(VersionMismatchError, match=r"elsewhere.*the op 'tanh'"),
    ):
        experiment.train()


def test_tiers_with_other_bits_warn_once(workers):
    with Workers([*ONE_THREAD, "--isa", "portable"]) as other:
        backend = fl.backends.remote([workers.addresses[0], *other.addresses])
        with pytest.warns(FedlaneWarning, match="portable.*bits") as caught, backend:
            experiment.train()
    assert len(caught) == 1


def test_closing_calls_the_hook_once(workers, expected):
    closed = []
    with Backend(Pool([claiming(workers.addresses[0])], lambda: closed.append(1)), "test") as pool:
        assert experiment.train() == expected
        assert not closed
    pool.close()
    assert closed == [1]


def test_each_gets_the_model_once_a_round_and_no_rows_twice(workers, monkeypatch):
    merge, merged = Share.merge, []

    def count(share, parcel):
        if share._blame.address != workers.addresses[1]:
            merged.append(parcel.data.nbytes)
        merge(share, parcel)

    monkeypatch.setattr(Share, "merge", count)

    def sent_in_rounds(hidden, rows):
        process = small.fed_avg(small.network(initial_weights=(small.network_weights(hidden), [])))
        clients = [small.dataset(*small.rows(rows, seed)).take(1) for seed in range(8)]
        with (
            Relay(workers.addresses[0]) as relay,
            fl.backends.remote([relay.address, workers.addresses[1]]),
        ):
            state, sent = process.initialize(), []
            for _ in range(5):
                before = relay.bytes_sent - sum(merged)
                state = process.next(state, clients).state
                sent.append(relay.bytes_sent - sum(merged) - before)
        return sent, sum(weight.nbytes for weight in state.global_model_weights.trainable)

    sent, model_bytes = sent_in_rounds(20_000, 4)
    assert model_bytes < sent[0]
    assert all(size < 1.1 * model_bytes for size in sent)
    sent, _ = sent_in_rounds(3, 20_000)
    client_bytes = 20_000 * 4 * (small.FEATURES + 1)
    assert sent[0] > client_bytes
    assert sum(sent) < 8.2 * client_bytes


def test_a_share_needs_no_more_memory_than_the_whole_round():
    process = small.fed_avg(small.network(initial_weights=(small.network_weights(25_000), [])))
    state, clients = process.initialize(), small.clients(1, 1, 1, 1)
    with Workers(*[[*ONE_THREAD, "--memory-limit", "13M"]] * 2) as tight:
        with fl.backends.remote(tight.addresses[0]):
            alone = process.next(state, clients)
        with tight.backend(), recorded_warnings() as caught:
            small.assert_same_bits(process.next(state, clients), alone)
    assert not caught


def test_a_finished_round_keeps_nothing_alive(workers):
    process = small.fed_avg()
    with workers.backend():
        state = process.next(process.initialize(), small.clients(5, 6, 7)).state
        weight = weakref.ref(state.global_model_weights.trainable[0])
        gc.disable()
        try:
            state = process.next(state, small.clients(5, 6, 7)).state
            wait_until(lambda: weight() is None)
        finally:
            gc.enable()
    assert np.isfinite(state.global_model_weights.trainable[0]).all()

"""Reaching a standalone worker, and refusing one that will not do."""

import concurrent.futures
import contextlib
import re
import socket
from importlib import metadata

import grpc
import pytest

import fedlane as fl
from fedlane._native import fedlane_pb2 as pb
from runtime import experiment
from runtime.pools import loopback_socket
from runtime.processes import PATIENCE, in_thread, probe, python, run, standalone, within


def test_address_forms(expected):
    with standalone() as worker:
        port = worker.address.rpartition(":")[2]
        for address in (worker.address, f"grpc://localhost:{port}", [f"localhost:{port}"]):
            with fl.backends.remote(address) as backend:
                assert experiment.train() == expected
                assert backend.workers[0].pid == worker.pid


def test_ipv6(expected):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this host has no IPv6 loopback")
    with standalone("--host", "::1") as worker, fl.backends.remote(worker.address):
        assert re.fullmatch(r"\[::1\]:\d+", worker.address)
        assert experiment.train() == expected


@pytest.mark.parametrize(
    "address", ["", "localhost", "::1:80", "localhost:0", "localhost:70000", "http://localhost:1"]
)
def test_malformed_address(address):
    with pytest.raises(ValueError, match="host:port"):
        fl.backends.remote(address)


@pytest.mark.parametrize("kind", ["refused", "silent", "black_hole"])
def test_unreachable_worker_is_named_within_the_deadline(monkeypatch, kind):
    monkeypatch.setenv("FEDLANE_TIMEOUT", "0.5")
    with loopback_socket() as (own, address), contextlib.ExitStack() as stack:
        if kind != "refused":
            own.listen(0)
        if kind == "black_hole":
            # With its backlog full, the socket drops further packets without an answer.
            stack.enter_context(socket.create_connection(own.getsockname()))
        fl.backends.set_default(fl.backends.remote(address))
        with (
            within(2.5),
            pytest.raises(fl.errors.WorkerError, match=f"reach a worker at {address}"),
        ):
            experiment.build_process().initialize()


def test_worker_that_is_still_starting_is_awaited():
    with loopback_socket() as (_, address):
        future = in_thread(lambda: fl.backends.remote(address).workers)
        assert not concurrent.futures.wait([future], timeout=0.5).done
    with standalone(port=address.rpartition(":")[2]) as worker:
        assert future.result(PATIENCE)[0].pid == worker.pid


def test_proxy_variables_are_not_followed(monkeypatch, expected):
    with loopback_socket() as (proxy, address), standalone() as worker:
        proxy.listen()
        for name in ("http_proxy", "https_proxy", "grpc_proxy", "HTTP_PROXY", "HTTPS_PROXY"):
            monkeypatch.setenv(name, f"http://{address}")
        for name in ("no_proxy", "no_grpc_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        code = f"print(train())\nwith fl.backends.remote({worker.address!r}): print(train())"
        assert run(*python(code)).stdout.split() == [expected] * 2
        proxy.setblocking(False)
        with pytest.raises(BlockingIOError):
            proxy.accept()


@contextlib.contextmanager
def fake_worker(replies, service="fedlane.v1.Worker", **changes):
    """Makes the default a server that answers each round with `replies`, and lists what it got."""
    real = probe()
    facts = {key: real[key] for key in ("protocol", "ops", "parts")} | changes
    description = pb.Description(version="9.8.7", host="elsewhere", **facts)
    received = []

    def serve_run(requests, _):
        for request in requests:
            received.append(request.WhichOneof("kind"))
            if request.HasField("start"):
                yield from replies
                if not replies:
                    return

    handlers = {
        "Describe": grpc.unary_unary_rpc_method_handler(lambda *_: description.SerializeToString()),
        "Run": grpc.stream_stream_rpc_method_handler(serve_run, pb.Request.FromString),
    }
    server = grpc.server(
        concurrent.futures.ThreadPoolExecutor(8),
        [grpc.method_handlers_generic_handler(service, handlers)],
        options=[("grpc.so_reuseport", 0)],
    )
    address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    fl.backends.set_default(fl.backends.remote(address))
    try:
        yield received
    finally:
        server.stop(None).wait()


NEED_PROGRAM = [pb.Reply(need=pb.Need(program=True)).SerializeToString()]


def mismatch(call):
    with pytest.raises(fl.errors.VersionMismatchError) as caught:
        call()
    for fact in ("9.8.7", "elsewhere", metadata.version("fedlane")):
        assert fact in str(caught.value)
    return str(caught.value)


def test_other_protocol():
    with fake_worker(NEED_PROGRAM, protocol=99) as received:
        assert "protocol 99, not 2" in mismatch(experiment.train)
    assert not received


def test_missing_op_is_named_before_the_graph_is_sent():
    with fake_worker(NEED_PROGRAM, ops=set(probe()["ops"]) - {"tanh"}) as received:
        assert "lacks the op 'tanh'." in mismatch(lambda: fl.ops.tanh([1.0]))
    assert received == ["start"]


def test_missing_parts_are_all_named():
    with fake_worker(NEED_PROGRAM, parts=set(probe()["parts"]) - {"adam", "mean"}):
        assert "lacks the part 'adam', the part 'mean'." in mismatch(experiment.train)


def test_server_of_another_service():
    with (
        fake_worker([], service="other.Service"),
        pytest.raises(fl.errors.VersionMismatchError, match="not a worker for Fedlane"),
    ):
        experiment.train()


@pytest.mark.parametrize(
    ("replies", "symptom"),
    [
        ([], "ended the stream"),
        ([b"\xff\xff\xff"], "not a reply"),
        ([pb.Reply(chunk=b"1234").SerializeToString()], "out of turn"),
        ([pb.Reply(need=pb.Need(rows=[5])).SerializeToString()], "not in the round"),
    ],
)
def test_worker_that_talks_nonsense_gets_two_tries(replies, symptom):
    with (
        fake_worker(replies) as received,
        pytest.warns(fl.errors.FedlaneWarning),
        pytest.raises(fl.errors.WorkerError, match=symptom),
    ):
        experiment.train()
    assert received == ["start"] * 2

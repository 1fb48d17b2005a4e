"""Requests beyond the stated limits, on a shared worker under a real memory cap."""

import contextlib
import functools
import threading
from pathlib import Path

import grpc
import numpy as np
import pytest

import fedlane as fl
from fedlane._native import fedlane_pb2 as pb
from fedlane._src.runtime import framing
from runtime import damage, experiment, raw
from runtime.marks import needs_plain_memory
from runtime.processes import (
    PATIENCE,
    WORKER,
    Child,
    cpu_seconds,
    in_thread,
    standalone,
    wait_until,
    wait_until_busy,
)
from runtime.raw import floats, function, node, of_a_scalar, start

pytestmark = needs_plain_memory

MIB = 2**20
TOKEN = "a-shared-secret"


@pytest.fixture(scope="module")
def worker():
    """With the memory limit that it works out for itself."""
    command = ["prlimit", f"--data={1024 * MIB}", WORKER, "--port", "0", "--threads", "2"]
    with Child(command, env={"FEDLANE_TOKEN": TOKEN}) as worker:
        worker.address = worker.read_line()
        yield worker


@pytest.fixture
def caller(worker, expected):
    """While it is in use, someone else trains, and must get the usual bits with no rerun."""
    done = threading.Event()

    def train():
        results = set()
        with fl.backends.remote(worker.address, token=TOKEN) as backend:
            connection = backend._supervisor.connection()
            while not (done.wait(0.05) and results):
                results.add(experiment.train())
            assert backend._supervisor.connection() is connection
        return results

    other = in_thread(train)
    with raw.Caller(worker.address, TOKEN) as caller:
        yield caller
        done.set()
        assert other.result(PATIENCE) == {expected}
        wait_until(lambda: caller.describe().claimed_bytes == 0)


def peak_bytes(pid):
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) * 1024


def nested_gradients():
    nodes = [node("tanh", 0), *(node("gradient", value, 0) for value in range(1, 40))]
    return of_a_scalar(*nodes)


def many_window_tables():
    """Each pool is a few bytes, and has a table of a million offsets."""
    ones, zeros = [1, 1], [0, 0]
    fixed = {"strides": ones, "dilations": ones, "pads_before": zeros, "pads_after": zeros}
    pools = [node("sum_pool", 1, window=[1024, 1024 - i], **fixed) for i in range(100)]
    nodes = [node("broadcast_to", 0, shape=[1, 4096, 4096, 1]), *pools]
    return [(start(floats()), bytes(4)), function([floats()], nodes, range(2, 102))]


def empty_nodes(count):
    """As bytes: two for each node."""

    def field(tag, content):
        return bytes([tag]) + framing._varint(len(content)) + content

    return field(0x1A, field(0x12, b"\x12\x00" * count))


def in_pieces(message):
    return pb.Request(long_bytes=len(message)), message


def with_damaged_cohort(change):
    """A real round, after `change` has had its cohort's words and its table's message."""
    process = experiment.build_process()
    state = process.initialize()
    with damage.recording() as streams:
        process.next(state, [experiment.rows(8).repeat(2).shuffle(7).batch(8)])
    requests = next(iter(streams))
    requests = [each for each in requests if not each[0].HasField("share")]
    first, payload = requests[0]
    words = np.frombuffer(payload, np.int64, first.start.cohort_words).copy()
    change(words, requests[-1][0].rows.tables[0])
    return [(first, words.tobytes() + payload[words.nbytes :]), *requests[1:]]


def huge_shuffle_buffer(words, _):
    words[np.flatnonzero(words == 7)[-1]] = 2**27 - 8


def table_larger_than_announced(_, table):
    for field in table.fields:
        field.shape[0] = 2**23


OVERSIZED = {
    "inputs take 4 GiB": lambda: [start(floats(2**30))],
    "needs 4 GiB": lambda: of_a_scalar(node("broadcast_to", 0, shape=[2**30])),
    "cohort's clients take": lambda: [start(split_clients=2**28)],
    "steps, and the limit is 16384": lambda: [start(steps=range(1, 20_000))],
    "inputs, and the limit is 32768": lambda: of_a_scalar(node("global_norm", *[0] * 40_000)),
    "nodes, and the limit is 262144": lambda: [start(), in_pieces(empty_nodes(300_000))],
    "the limit of 262144 nodes": nested_gradients,
    "compiling this takes more than the limit": many_window_tables,
    "once it is parsed": lambda: [start(), empty_nodes(1_000_000)],
    "more than the memory limit": lambda: [start(), in_pieces(empty_nodes(6_000_000))],
    "a request may have": lambda: [pb.Request(long_bytes=2**31)],
    "more bytes than were announced": lambda: [(pb.Request(long_bytes=1), b"\x08\x01")],
    "needs 1 GiB": lambda: with_damaged_cohort(huge_shuffle_buffer),
    "and the cohort says": lambda: with_damaged_cohort(table_larger_than_announced),
}


@pytest.mark.parametrize("complaint", OVERSIZED)
def test_oversized_request(worker, complaint, request):
    requests = OVERSIZED[complaint]()
    assert complaint in request.getfixturevalue("caller").complaint(*requests)
    assert peak_bytes(worker.pid) < 768 * MIB


def test_a_long_failure_is_cut_short(caller):
    complaint = caller.complaint(*of_a_scalar(node("é" * MIB, 0)))
    assert complaint.startswith("unknown op 'éé")
    assert len(complaint) < 10_000


def test_message_above_the_limit(caller):
    with pytest.raises(grpc.RpcError, match="larger than max"):
        caller.call(f"{raw.SERVICE}/Release", bytes(3 * MIB))
    with pytest.raises(grpc.RpcError, match="larger than max"):
        caller.converse([bytes(3 * MIB)])


def test_compressed_message(caller):
    with pytest.raises(grpc.RpcError, match="disabled"):
        caller.converse([bytes(MIB)], compression=grpc.Compression.Gzip)


@pytest.mark.large
def test_message_larger_than_the_memory_cap(caller):
    with pytest.raises(grpc.RpcError, match="CANCELLED"):
        caller.converse([bytes(1200 * MIB)])


@pytest.mark.parametrize(
    "method",
    [f"{raw.SERVICE}/{name}" for name in ("Describe", "Run", "Release")] + [raw.HEALTH],
)
def test_without_the_token_a_large_message_is_not_even_read(monkeypatch, method):
    monkeypatch.setenv("FEDLANE_TOKEN", TOKEN)
    with standalone("--threads", "1") as worker, raw.Caller(worker.address) as stranger:
        before = peak_bytes(worker.pid)
        with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
            stranger.call(method, bytes(64 * MIB))
        assert peak_bytes(worker.pid) < before + 32 * MIB


def test_streams_are_limited_for_each_caller_and_for_all(worker):
    with contextlib.ExitStack() as stack:
        callers = [stack.enter_context(raw.Caller(worker.address, TOKEN)) for _ in range(3)]

        def open_stream(caller):
            return next(stack.enter_context(caller.begin(start()))).need.program

        for caller in callers[:2]:
            for _ in range(16):
                # The streams of earlier tests may take a moment to end.
                wait_until(functools.partial(open_stream, caller))
            assert "16 streams for one caller" in caller.complaint(start())
        assert "32 streams for all callers" in callers[2].complaint(start())
        assert callers[2].describe().pid == worker.pid
        callers[0].channel.close()
        wait_until(lambda: open_stream(callers[2]))


def test_compiling_stops_when_the_round_is_cancelled():
    # Planning the memory of values that are all alive at once takes many seconds.
    count = 100_000
    nodes = [node("softmax", value) for value in range(count)]
    nodes += [node("global_norm", *range(at, at + 1000)) for at in range(0, count, 1000)]
    program = function([floats(1)], nodes, range(count + 1, count + 101))
    with standalone("--threads", "1") as worker, raw.Caller(worker.address) as caller:
        with caller.begin((start(floats(1)), bytes(4)), program):
            wait_until_busy(worker.pid)
            before = cpu_seconds(worker.pid)
        wait_until(lambda: caller.describe().claimed_bytes == 0)
        assert cpu_seconds(worker.pid) < before + 3
        assert caller.describe().cached_bytes == 0

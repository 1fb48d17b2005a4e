"""A split round as any gRPC client sees it. What does not fit is a Failure, never a crash."""

import struct

import numpy as np
import pytest

from fedlane._native import fedlane_pb2 as pb
from runtime import raw
from runtime.processes import standalone
from runtime.raw import floats

CLIENTS = 6
SUM = pb.Request(
    program=pb.Program(part=pb.PartProgram(aggregator=pb.Part(name="sum"), values=[floats()]))
)
INPUTS = pb.Request(inputs=pb.Inputs())
HAND_OVER = pb.Request(hand_over=pb.HandOver(max_bytes=1 << 20))
FINISH = pb.Request(finish=pb.Finish())
LEAVE = pb.Request(leave=pb.Leave())
# Their sum in float32 depends on the order.
VALUES = np.float32([1e8, 3, -1e8, 5, 1e-3, 7])


@pytest.fixture(scope="module")
def caller():
    with standalone("--memory-limit", "64M") as worker, raw.Caller(worker.address) as caller:
        yield caller
        assert worker.poll() is None


def start(clients=CLIENTS, **fields):
    return raw.start(split_clients=clients, **fields)


def begun(*requests):
    return [start(), SUM, INPUTS, *requests]


def work(first, count, examples=None, rows=None):
    words = [count, *range(count), *(n for e in examples or [0] * count for n in (e, 0, 0))]
    values = np.resize(VALUES[max(first, 0) % CLIENTS :], count if rows is None else rows)
    inputs = [pb.NamedTensor(name="clients/value/0", type=floats(len(values)))]
    message = pb.Work(first_rank=first, cohort_words=len(words), inputs=inputs)
    return pb.Request(work=message, chunk=struct.pack(f"<{len(words)}q", *words) + values.tobytes())


def subtree(first, ranks, size=64, sent=64):
    announced = pb.Subtrees.Subtree(first_rank=first, ranks=ranks, bytes=size)
    return pb.Request(subtrees=pb.Subtrees(subtrees=[announced]), chunk=bytes(sent))


MALFORMED = {
    "cannot have -1 clients": lambda: [start(-1)],
    "cannot have 4611686018427387904 clients": lambda: [start(1 << 62)],
    "memory limit": lambda: [start(1 << 28)],
    "neither a cohort nor inputs": lambda: [start(cohort_words=1)],
    "expected a 'start'": lambda: [work(0, 1)],
    "expected a 'inputs'": lambda: [start(), SUM, work(0, 1)],
    "goes on with work": lambda: begun(start()),
    "no 1 clients from rank -1": lambda: begun(work(-1, 1)),
    "no 2 clients from rank 5": lambda: begun(work(5, 2)),
    "no 0 clients": lambda: begun(work(0, 0)),
    "from rank 9223372036854775807": lambda: begun(work((1 << 63) - 1, 1)),
    "rank 2 is given twice": lambda: begun(work(0, 3), work(2, 2)),
    "rank 1 is given twice": lambda: begun(work(1, 1), subtree(0, 2)),
    "in rank order": lambda: begun(work(0, 2, examples=[1, 2])),
    "is float32[1] but must be float32[2]": lambda: begun(work(0, 2, rows=1)),
    "from 1 to 2 are not a subtree": lambda: begun(subtree(1, 2)),
    "from 0 to 2 are not a subtree": lambda: begun(subtree(0, 3)),
    "has 1099511627776 bytes but must have 64": lambda: begun(subtree(0, 2, size=1 << 40)),
    "more bytes than": lambda: begun(subtree(0, 2, sent=65)),
    "have not run": lambda: begun(work(0, 5), FINISH),
    "clients have not run": lambda: begun(work(0, 6), HAND_OVER, FINISH),
}


@pytest.mark.parametrize("complaint", MALFORMED)
def test_malformed_request(caller, complaint):
    assert complaint in caller.complaint(*MALFORMED[complaint]())


@pytest.mark.parametrize(
    ("first", "stop", "nodes"),
    [(1, 6, [(1, 1), (2, 2), (4, 2)]), (0, 3, [(0, 2), (2, 1)]), (0, 6, [(0, 6)])],
)
def test_subtrees_from_one_stream_finish_in_another(caller, first, stop, nodes):
    handed = caller.converse(begun(work(first, stop - first), HAND_OVER, LEAVE))[-1]
    assert [(node.first_rank, node.ranks) for node in handed.subtrees.subtrees] == nodes
    rest = [work(rank, 1) for rank in range(CLIENTS) if not first <= rank < stop]
    merge = pb.Request(subtrees=handed.subtrees, chunk=handed.chunk)
    total = caller.converse(begun(*rest, merge, FINISH))[-1].chunk
    a, b, c, d, e, f = VALUES
    assert total[:4] == (((a + b) + (c + d)) + (e + f)).tobytes()

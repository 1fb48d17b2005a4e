"""The worker as any gRPC client sees it. A malformed request is a Failure, never a crash."""

import random

import numpy as np
import pytest

from fedlane._native import fedlane_pb2 as pb
from fedlane._src import wire
from fedlane._src.runtime import framing
from runtime import experiment, raw
from runtime.processes import standalone
from runtime.raw import bools, floats, ints

PAIR = floats(2)
Node = pb.Graph.Node


@pytest.fixture(scope="module")
def caller():
    with standalone("--memory-limit", "64M") as worker, raw.Caller(worker.address) as caller:
        yield caller
        assert worker.poll() is None


def start(chunk=bytes(8), type=PAIR, **fields):
    fields = {"program": wire.new_id(), "inputs": [pb.NamedTensor(name="0", type=type)]} | fields
    return pb.Request(start=pb.Start(**fields), chunk=chunk)


def function(*nodes, inputs=(PAIR,), outputs=(1,)):
    graph = pb.Graph(inputs=inputs, nodes=nodes, outputs=outputs)
    return pb.Request(program=pb.Program(function=graph))


NEGATE = function(Node(op="negative", inputs=[0]))


def constant(**attribute):
    return function(Node(op="constant", attributes={"value": pb.Attribute(**attribute)}))


def nested_graphs(depth):
    graph = pb.Graph()
    for _ in range(depth):
        graph = pb.Graph(nodes=[Node(op="constant", attributes={"g": pb.Attribute(graph=graph)})])
    return pb.Request(program=pb.Program(function=graph))


def nested_parts(depth):
    part = pb.Part(name="mean")
    for _ in range(depth):
        part = pb.Part(name="mean", children=[part])
    return pb.Request(program=pb.Program(learning=pb.LearningProgram(aggregator=part)))


MALFORMED = {
    "expected a 'start'": [NEGATE],
    "expected a 'program'": [start(), start()],
    "expected a 'chunk'": [start(bytes(4)), NEGATE],
    "more bytes than": [start(bytes(9))],
    "stream ended": [start(bytes(4))],
    "must be positive, not 0": [start(program=0)],
    "must be positive, not -1": [start(steps=[-1])],
    "-1 words": [start(cohort_words=-1)],
    f"{2**61} words": [start(cohort_words=2**61)],
    "memory limit": [start(type=floats(2**30))],
    "cohort": [start(b"\x7f" * 16, cohort_words=1)],
    "dtype number 5": [start(type=pb.TensorType(dtype=pb.FLOAT64, shape=[1]))],
    "dtype number 77": [start(type=pb.TensorType(dtype=77, shape=[1]))],
    "negative dimension": [start(type=floats(-2))],
    "exceeds the limit": [start(type=floats(2**40, 2**40))],
    "13 dimensions": [start(type=floats(*[1] * 13))],
    "int32[2]": [start(type=ints(2)), NEGATE],
    "program is empty": [start(), pb.Request(program=pb.Program())],
    "frobnicate": [start(), function(Node(op="frobnicate", inputs=[0]))],
    "value 1 where": [start(), function(Node(op="negative", inputs=[1]))],
    "value -1 where": [start(), function(outputs=[-1])],
    "add": [start(), function(Node(op="add", inputs=[0]))],
    "has no value": [start(), constant()],
    "has 3 bytes, not 8": [start(), constant(tensor=pb.Tensor(type=PAIR, data=b"abc"))],
    "graphs are nested": [start(), nested_graphs(18)],
    "parts are nested": [start(), nested_parts(40)],
    "not a Request": [start(), b"\xff" * 9],
}


@pytest.mark.parametrize("complaint", MALFORMED)
def test_malformed_request(caller, complaint):
    assert complaint in caller.complaint(*MALFORMED[complaint])


def test_program_is_asked_for_once_and_again_after_release(caller):
    request = start(np.float32([1, -2]).tobytes())
    need, first, second = caller.converse([request, NEGATE, request])
    assert need.need.program
    assert first == second
    assert np.frombuffer(first.chunk, np.float32).tolist() == [-1, 2]
    caller.release(request.start.program, 12345)
    assert caller.converse([request, NEGATE]) == [need, first]


def test_a_start_releases_ids_before_its_round(caller):
    request = start(np.float32([1, -2]).tobytes())
    replies = caller.converse([request, NEGATE])
    request.start.released.extend([12345, request.start.program])
    assert replies[0].need.program
    assert caller.converse([request, NEGATE]) == replies


def test_any_nonzero_byte_is_true(caller):
    flags = bools(4)
    cast = Node(op="cast", inputs=[0], attributes={"dtype": pb.Attribute(text="int32")})
    requests = [start(bytes([0, 1, 2, 255]), flags), function(cast, inputs=[flags])]
    assert np.frombuffer(caller.converse(requests)[-1].chunk, np.int32).tolist() == [0, 1, 1, 1]


@pytest.mark.parametrize("service", ["", "fedlane.v1.Worker"])
def test_health_service(caller, service):
    request = bytes([0x0A, len(service)]) + service.encode()
    assert caller.call(raw.HEALTH, request) == raw.SERVING


def test_damaged_copies_of_a_real_round(caller, monkeypatch):
    process = experiment.build_process()
    state = process.initialize()
    sent, encode = [], framing.encode_requests

    def record(request, payload):
        sent.extend(messages := list(encode(request, payload)))
        return messages

    with monkeypatch.context() as patch:
        patch.setattr(framing, "encode_requests", record)
        process.next(state, [experiment.rows(3).batch(3)])
    requests = [pb.Request.FromString(message) for message in sent]
    assert caller.converse(sent)[-1].HasField("result")

    first = requests[0].start
    words = np.frombuffer(requests[0].chunk[: first.cohort_words * 8], np.int64)
    rng, failures = random.Random(0), 0
    for _ in range(600):
        caller.release(first.program, *first.steps, *words.tolist())
        damaged = list(sent)
        which = rng.randrange(len(sent))
        message = bytearray(sent[which])
        # Beyond this lie only the values of weights and rows.
        structure = len(message) - len(requests[which].chunk) + words.nbytes
        message[rng.randrange(min(structure, len(message)))] ^= 1 << rng.randrange(4)
        damaged[which] = bytes(message)
        failures += any(reply.HasField("failure") for reply in caller.converse(damaged))
    assert failures > 300

"""The worker as any gRPC client sees it. A malformed request is a Failure, never a crash."""

import random

import grpc
import numpy as np
import pytest

from fedlane._native import fedlane_pb2 as pb
from fedlane._src import wire
from fedlane._src.runtime import framing
from runtime import experiment
from runtime.processes import PATIENCE, standalone

PAIR = pb.TensorType(dtype=pb.FLOAT32, shape=[2])
Node = pb.Graph.Node


@pytest.fixture(scope="module")
def channel():
    with standalone("--memory-limit", "64M") as worker:
        with grpc.insecure_channel(worker.address, [("grpc.enable_http_proxy", 0)]) as channel:
            yield channel
        assert worker.poll() is None


def converse(channel, requests):
    call = channel.stream_stream("/fedlane.v1.Worker/Run", None, pb.Reply.FromString)
    data = [each if isinstance(each, bytes) else each.SerializeToString() for each in requests]
    return list(call(iter(data), timeout=PATIENCE))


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


def typed(dtype, *shape):
    return pb.TensorType(dtype=dtype, shape=shape)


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
    "memory limit": [start(type=typed(pb.FLOAT32, 2**30))],
    "cohort": [start(b"\x7f" * 16, cohort_words=1)],
    "dtype number 5": [start(type=typed(pb.FLOAT64, 1))],
    "dtype number 77": [start(type=typed(77, 1))],
    "negative dimension": [start(type=typed(pb.FLOAT32, -2))],
    "exceeds the limit": [start(type=typed(pb.FLOAT32, 2**40, 2**40))],
    "13 dimensions": [start(type=typed(pb.FLOAT32, *[1] * 13))],
    "int32[2]": [start(type=typed(pb.INT32, 2)), NEGATE],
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
def test_malformed_request(channel, complaint):
    assert complaint in converse(channel, MALFORMED[complaint])[-1].failure.message


def test_program_is_asked_for_once_and_again_after_release(channel):
    request = start(np.float32([1, -2]).tobytes())
    need, first, second = converse(channel, [request, NEGATE, request])
    assert need.need.program
    assert first == second
    assert np.frombuffer(first.chunk, np.float32).tolist() == [-1, 2]
    release = pb.ReleaseRequest(ids=[request.start.program, 12345])
    channel.unary_unary("/fedlane.v1.Worker/Release")(release.SerializeToString(), PATIENCE)
    assert converse(channel, [request, NEGATE]) == [need, first]


def test_any_nonzero_byte_is_true(channel):
    flags = typed(pb.BOOL, 4)
    cast = Node(op="cast", inputs=[0], attributes={"dtype": pb.Attribute(text="int32")})
    requests = [start(bytes([0, 1, 2, 255]), flags), function(cast, inputs=[flags])]
    assert np.frombuffer(converse(channel, requests)[-1].chunk, np.int32).tolist() == [0, 1, 1, 1]


@pytest.mark.parametrize("service", ["", "fedlane.v1.Worker"])
def test_health_service(channel, service):
    check = channel.unary_unary("/grpc.health.v1.Health/Check")
    serving = b"\x08\x01"
    assert check(bytes([0x0A, len(service)]) + service.encode(), PATIENCE) == serving


def test_damaged_copies_of_a_real_round(channel, monkeypatch):
    process = experiment.build_process()
    state = process.initialize()
    sent, encode = [], framing.encode_requests

    def record(request, payload):
        sent.extend(messages := list(encode(request, payload)))
        return messages

    monkeypatch.setattr(framing, "encode_requests", record)
    process.next(state, [experiment.rows(3).batch(3)])
    requests = [pb.Request.FromString(message) for message in sent]
    assert converse(channel, requests)[-1].HasField("result")

    release = channel.unary_unary("/fedlane.v1.Worker/Release")
    first = requests[0].start
    words = np.frombuffer(requests[0].chunk[: first.cohort_words * 8], np.int64)
    ids = pb.ReleaseRequest(ids=[first.program, *first.steps, *words.tolist()])
    rng, failures = random.Random(0), 0
    for _ in range(600):
        release(ids.SerializeToString(), PATIENCE)
        damaged = list(sent)
        which = rng.randrange(len(sent))
        message = bytearray(sent[which])
        # Beyond this lie only the values of weights and rows.
        structure = len(message) - len(requests[which].chunk) + words.nbytes
        message[rng.randrange(min(structure, len(message)))] ^= 1 << rng.randrange(4)
        damaged[which] = bytes(message)
        failures += any(reply.HasField("failure") for reply in converse(channel, damaged))
    assert failures > 300

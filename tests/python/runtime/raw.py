"""A caller that sends a worker whatever a test tells it to."""

import contextlib
import queue
import secrets

import grpc
import numpy as np

from fedlane._native import fedlane_pb2 as pb
from fedlane._src import wire
from fedlane._src.runtime import framing
from runtime.processes import PATIENCE, wait_until

SERVICE = "/fedlane.v1.Worker"
HEALTH = "/grpc.health.v1.Health/Check"
SERVING, NOT_SERVING = b"\x08\x01", b"\x08\x02"


class Caller:
    """Has a connection and a name of its own."""

    def __init__(self, address, token=None):
        options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
        self.channel = grpc.insecure_channel(address, options)
        self._token = [("authorization", f"Bearer {token}")] if token else []
        self.rename()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.channel.close()

    def rename(self):
        """From now on the worker has nothing cached for it."""
        self.metadata = [("fedlane-caller", secrets.token_hex(8)), *self._token]

    def call(self, method, request=b""):
        return self.channel.unary_unary(method)(request, PATIENCE, self.metadata)

    def describe(self):
        return pb.Description.FromString(self.call(f"{SERVICE}/Describe"))

    def holdings(self):
        """The bytes that are cached and claimed, or None if a short --caller-timeout cut in."""
        with contextlib.suppress(grpc.RpcError):
            worker = self.describe()
            return worker.cached_bytes, worker.claimed_bytes

    def await_claim(self, size):
        wait_until(lambda: self.describe().claimed_bytes >= size)

    def drain(self, worker):
        worker.terminate()
        wait_until(lambda: self.call(HEALTH) == NOT_SERVING)

    def release(self, *ids):
        self.call(f"{SERVICE}/Release", pb.ReleaseRequest(ids=ids).SerializeToString())

    def _run(self, messages, seconds, **options):
        run = self.channel.stream_stream(f"{SERVICE}/Run", None, pb.Reply.FromString)
        return run(messages, seconds, self.metadata, **options)

    def converse(self, requests, seconds=PATIENCE, **options):
        """Every reply to a stream of `requests`."""
        return list(self._run(iter(encode(requests)), seconds, **options))

    def complaint(self, *requests):
        return self.converse(requests)[-1].failure.message

    @contextlib.contextmanager
    def begin(self, *requests):
        """A stream that stays open: an iterator over replies, which can `send` more."""
        outbox = queue.SimpleQueue()
        call = self._run(iter(outbox.get, None), PATIENCE)
        call.send = lambda *more: [outbox.put(message) for message in encode(more)]
        call.send(*requests)
        try:
            yield call
        finally:
            call.cancel()
            outbox.put(None)


def encode(requests):
    """Each is a message's bytes, a Request, or a Request with the bytes that follow it."""
    messages = []
    for request in requests:
        if isinstance(request, bytes):
            messages.append(request)
        elif isinstance(request, pb.Request) and request.chunk:
            # Framing would replace its chunk.
            messages.append(request.SerializeToString())
        else:
            header, payload = request if isinstance(request, tuple) else (request, b"")
            messages += framing.encode_requests(header, [memoryview(payload)])
    return messages


def floats(*shape):
    return pb.TensorType(dtype=pb.FLOAT32, shape=shape)


def ints(*shape):
    return pb.TensorType(dtype=pb.INT32, shape=shape)


def bools(*shape):
    return pb.TensorType(dtype=pb.BOOL, shape=shape)


def node(op, *inputs, **attributes):
    encoded = {name: wire.encode_attribute(value) for name, value in attributes.items()}
    return pb.Graph.Node(op=op, inputs=inputs, attributes=encoded)


def start(*types, **fields):
    inputs = [pb.NamedTensor(name=str(i), type=type) for i, type in enumerate(types)]
    return pb.Request(start=pb.Start(**{"program": wire.new_id(), "inputs": inputs} | fields))


def function(inputs, nodes, outputs):
    graph = pb.Graph(inputs=inputs, nodes=nodes, outputs=outputs)
    return pb.Request(program=pb.Program(function=graph))


def of_a_scalar(*nodes, **fields):
    """A round that gives the last value of `nodes` for the number 2."""
    first = (start(floats(), **fields), np.float32(2).tobytes())
    return [first, function([floats()], nodes, [len(nodes)])]


def holding(size):
    """A Start that claims `size` bytes, and their rest. Until that is sent, the round waits."""
    first = start(floats(size // 4))
    program = function([floats(size // 4)], [node("reduce_sum", 0, axes=[0])], [1])
    return first, [(pb.Request(), bytes(size)), program]

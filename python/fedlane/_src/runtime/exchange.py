"""One round's conversation with a worker, as proto/fedlane.proto lays it out."""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from fedlane._native import fedlane_pb2 as pb
from fedlane._src import wire
from fedlane._src.runtime import compatibility
from fedlane._src.runtime.carrier import Carrier
from fedlane._src.runtime.framing import bytes_of
from fedlane._src.runtime.job import Cached, Job, JobResult
from fedlane._src.runtime.lost import WorkerBusyError, WorkerLostError
from fedlane._src.specs import Array
from fedlane.errors import DataError, FedlaneError, ModelError, WorkerError

if TYPE_CHECKING:
    from fedlane._src.runtime.connection import Connection

T = TypeVar("T")

WORD_BYTES = 8
_TABLES_PER_MESSAGE = 1024
# Protocol Buffers stop at 2 GiB.
_MAX_GRAPH_BYTES = 2_000_000_000


def run_round(connection: Connection, job: Job) -> JobResult:
    explain = functools.partial(explain_failure, job, connection.address)
    deadline = time.monotonic() + connection.description.memory_wait_seconds
    while True:
        try:
            with connection.stream() as stream:
                return Exchange(connection, Carrier(connection, stream, explain), job).run()
        except WorkerBusyError:
            # It had to give way to an older round. The waiting is done in the worker.
            if time.monotonic() >= deadline:
                raise


class Exchange:
    def __init__(self, connection: Connection, carrier: Carrier, job: Job) -> None:
        self._connection = connection
        self._carrier = carrier
        self._job = job

    def run(self) -> JobResult:
        """The whole round, on this one worker."""
        job = self._job
        words = job.cohort.words if job.cohort else b""
        request = self.start_request()
        request.start.cohort_words = len(words) // WORD_BYTES
        request.start.inputs.extend(announce(job.inputs))
        self._carrier.send(request, [memoryview(words), *map(bytes_of, job.inputs.values())])
        return self.receive_result()

    def start_request(self) -> pb.Request:
        """Without the cohort and the inputs."""
        job = self._job
        request = pb.Request()
        start = request.start
        start.program = job.program.id
        start.steps.extend([step.id for step in job.steps])
        start.seed = job.seed
        start.round = job.round_number
        start.profile = job.profile
        start.client_tallies = job.client_tallies
        start.client_details = job.client_details
        # So that new rows take the place of dead ones, and the worker's peak is one round's.
        start.released.extend(self._connection.releaser.take_newly_dead())
        return request

    def receive(self, kind: str) -> pb.Reply:
        """Sends whatever the worker needs, until it gives a reply of that kind."""
        while (reply := self._carrier.receive()).HasField("need"):
            self._send_graphs(reply.need)
            self._send_rows(reply.need.rows)
        if reply.WhichOneof("kind") != kind:
            raise WorkerLostError("sent a reply out of turn")
        return reply

    def receive_result(self) -> JobResult:
        result = self.receive("result").result
        return JobResult(
            outputs=self._receive_tensors(result.outputs),
            tallies=self._receive_tensors(result.tallies),
            empty_clients=tuple(result.empty_clients),
            non_finite_clients=tuple(result.non_finite_clients),
            profile=result.profile,
            work_seconds=result.work_seconds,
        )

    def _send_graphs(self, need: pb.Need) -> None:
        items: list[Cached[Any]] = [self._job.program] if need.program else []
        items += _select({step.id: step for step in self._job.steps}, need.steps)
        if not items:
            return
        connection = self._connection
        compatibility.check_support(
            connection.description, connection.address, [item.content for item in items]
        )
        for item in items:
            _check_size(item.content)
            connection.releaser.watch(item)
            kind = "program" if item is self._job.program else "step"
            self._carrier.send(pb.Request(**{kind: item.content}))

    def _send_rows(self, ids: Sequence[int]) -> None:
        for first in range(0, len(ids), _TABLES_PER_MESSAGE):
            request = pb.Request()
            payload: list[memoryview] = []
            for table in _select(self._tables, ids[first : first + _TABLES_PER_MESSAGE]):
                self._connection.releaser.watch(table)
                types = [_encode_type(field.dtype, field.shape) for field in table.content]
                request.rows.tables.add(fields=types)
                payload += map(bytes_of, table.content)
            self._carrier.send(request, payload)

    @functools.cached_property
    def _tables(self) -> Mapping[int, Cached[Sequence[Array]]]:
        return self._job.cohort.tables() if self._job.cohort else {}

    def _receive_tensors(self, announced: Iterable[pb.NamedTensor]) -> dict[str, Array]:
        tensors = {}
        for tensor in announced:
            name, dtype, shape, size = _read_announcement(tensor.SerializeToString())
            tensors[name] = self._carrier.receive_array(dtype, shape, size)
        return tensors


def announce(tensors: Mapping[str, Array]) -> list[pb.NamedTensor]:
    return [_announce(name, array.dtype, array.shape) for name, array in tensors.items()]


def explain_failure(job: Job, address: str, failure: pb.Failure) -> FedlaneError:
    message = failure.message
    if failure.HasField("client") and job.cohort:
        message = f"{job.cohort.describe_client(failure.client)}: {message}"
    if failure.cause == pb.Failure.MODEL:
        return ModelError(message)
    if failure.cause == pb.Failure.DATA:
        return DataError(message)
    worker = f"the worker at {address}"
    if failure.cause == pb.Failure.MEMORY:
        return WorkerError(
            f"{message}. Give {worker} more memory with --memory-limit, or use a smaller "
            f"model, batch or client."
        )
    if failure.cause == pb.Failure.BUSY:
        return WorkerBusyError(f"{message}. Raise --memory-limit or --memory-wait of {worker}.")
    return WorkerError(f"{message} (in {worker})")


# Rounds repeat their types, and building the messages would be much of a small round's cost.
_encode_type = functools.lru_cache(maxsize=4096)(wire.encode_type)


@functools.lru_cache(maxsize=4096)
def _announce(name: str, dtype: np.dtype[Any], shape: tuple[int, ...]) -> pb.NamedTensor:
    return pb.NamedTensor(name=name, type=wire.encode_type(dtype, shape))


@functools.lru_cache(maxsize=4096)
def _read_announcement(message: bytes) -> tuple[str, np.dtype[Any], tuple[int, ...], int]:
    """A tensor's name, dtype, shape and size in bytes."""
    tensor = pb.NamedTensor.FromString(message)
    dtype, shape = wire.decode_type(tensor.type)
    return tensor.name, dtype, shape, dtype.itemsize * math.prod(shape)


def _select(items: Mapping[int, T], ids: Iterable[int]) -> list[T]:
    try:
        return [items[item_id] for item_id in ids]
    except KeyError as error:
        raise WorkerLostError(f"asked for id {error}, which is not in the round") from None


def _check_size(graph: pb.Program | pb.Graph) -> None:
    try:
        fits = graph.ByteSize() <= _MAX_GRAPH_BYTES
    except Exception:  # Each implementation of protobuf has its own error for this.
        fits = False
    if not fits:
        raise ModelError(
            "A traced function holds more than 2 GB of constants. Pass large arrays as "
            "non-trainable weights instead."
        )

"""Moves one round's messages, and their tensors' bytes in chunks or through shared memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from fedlane._native import fedlane_pb2 as pb
from fedlane._src.runtime import framing
from fedlane._src.runtime.lost import WorkerLostError
from fedlane._src.runtime.region import map_region
from fedlane._src.specs import Array

if TYPE_CHECKING:
    from fedlane._src.runtime.connection import Connection
    from fedlane._src.runtime.stream import RunStream

# A smaller payload is as quick inside its message.
_MIN_SHARED_BYTES = 16 << 10


class Carrier:
    """Only the round's own thread touches the stream's region, and only when it is its turn."""

    def __init__(
        self, connection: Connection, stream: RunStream, explain: Callable[[pb.Failure], Exception]
    ) -> None:
        self._connection = connection
        self._stream = stream
        self._explain = explain
        # The last reply's chunk, and how much of it has been read.
        self._chunk = memoryview(b"")
        self._position = 0
        self._worker_has_region = False
        self._worker_waits = False
        self._region = stream.region
        if stream.is_new and connection.shares_memory:
            self._share_memory()
        stream.is_new = False

    def send(self, request: pb.Request, payload: Sequence[memoryview] = ()) -> None:
        self._await_turn()
        region = self._region
        if region is None or sum(map(len, payload)) < _MIN_SHARED_BYTES:
            self._stream.send(request, payload)
            return
        for pieces in framing.cut(payload, len(region)):
            self._await_turn()
            size = 0
            for piece in pieces:
                region[size : size + len(piece)] = piece
                size += len(piece)
            request.shared_bytes = size
            self._stream.send(request)
            self._worker_has_region = True
            request = pb.Request()

    def receive(self) -> pb.Reply:
        """The next reply. A Failure is raised."""
        reply, self._chunk = self._connection.receive(self._stream)
        if reply.HasField("failure"):
            raise self._explain(reply.failure)
        size = reply.shared_bytes
        if size:
            if self._region is None or size > len(self._region):
                raise WorkerLostError(f"sent {size} bytes through memory that it does not share")
            self._chunk = self._region[:size]
        self._position = 0
        self._worker_has_region = False
        self._worker_waits = size > 0
        return reply

    def receive_array(self, dtype: np.dtype[Any], shape: tuple[int, ...], size: int) -> Array:
        """A copy of the next `size` bytes of those that were announced."""
        start = self._position
        if 0 < size <= len(self._chunk) - start:
            self._position += size
            return np.ndarray(shape, dtype, self._chunk, start).copy()
        array = np.empty(shape, dtype)
        rest = framing.bytes_of(array)
        while rest:
            if self._position == len(self._chunk):
                if self._worker_waits:
                    self._stream.send(pb.Request(taken=pb.Taken()))
                self.receive()
            piece = self._chunk[self._position : self._position + len(rest)]
            rest[: len(piece)] = piece
            rest = rest[len(piece) :]
            self._position += len(piece)
        return array

    def _await_turn(self) -> None:
        if self._worker_has_region and not self.receive().HasField("taken"):
            raise WorkerLostError("sent a reply out of turn")

    def _share_memory(self) -> None:
        self._stream.send(pb.Request(share=pb.Share()))
        self._region = self._stream.region = map_region(self.receive().region)
        if self._region is not None:
            self._stream.send(pb.Request(share=pb.Share(mapped=True)))

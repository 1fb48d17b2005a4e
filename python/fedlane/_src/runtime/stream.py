"""One Run call, which carries round after round."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import grpc

from fedlane._native import fedlane_pb2 as pb
from fedlane._src.runtime import framing
from fedlane._src.runtime.lost import WorkerLostError
from fedlane._src.runtime.shield import shielded


def describe_rpc_error(error: grpc.RpcError) -> str:
    return f"{error.code().name}: {error.details()}"


class RunStream:
    """The caller only ever waits on a queue, where a timeout or Ctrl-C can harm nothing."""

    def __init__(self, run: Callable[[Iterator[bytes]], Any]) -> None:
        # Grows while an upload makes progress.
        self.messages_sent = 0
        # Why the call ended, once it has.
        self.end: str | None = None
        # Until its first round, which sets `region` if the worker shares memory.
        self.is_new = True
        self.region: memoryview | None = None
        self._outbox: queue.SimpleQueue[Iterable[bytes] | None] = queue.SimpleQueue()
        self._inbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._call = run(self._requests())
        threading.Thread(target=self._read, name="fedlane-stream", daemon=True).start()

    def send(self, request: pb.Request, payload: Iterable[memoryview] = ()) -> None:
        """Returns at once. `payload` is read as the worker takes it."""
        self._outbox.put(framing.encode_requests(request, payload))

    def receive(self, seconds: float) -> tuple[pb.Reply, memoryview] | None:
        """The next reply and its chunk, or None if there is none in time."""
        try:
            data = self._inbox.get(timeout=seconds)
        except queue.Empty:
            return None
        if data is None:
            raise WorkerLostError(self.end)
        try:
            return framing.decode_reply(data)
        except Exception as error:
            raise WorkerLostError(f"sent something that is not a reply ({error})") from None

    def cancel(self) -> None:
        """Stops the round in the worker, if there is one."""
        self.region = None
        shielded(self._call.cancel)

    def _requests(self) -> Iterator[bytes]:
        while (messages := self._outbox.get()) is not None:
            for message in messages:
                yield message
                self.messages_sent += 1

    def _read(self) -> None:
        end = "ended the stream"
        try:
            for data in self._call:
                self._inbox.put(data)
        except grpc.RpcError as error:
            end = f"dropped the connection ({describe_rpc_error(error)})"
            if error.code() == grpc.StatusCode.CANCELLED:
                # A server that cancels a call cannot send a reason with it.
                end += ", for a reason that its log may give"
        except ValueError:
            end = "was disconnected"  # The channel was closed between two reads.
        finally:
            self.end = end
            self._inbox.put(None)
            self._outbox.put(None)

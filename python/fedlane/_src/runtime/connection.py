"""A gRPC channel to one worker, from the handshake until it is closed or the worker is lost."""

from __future__ import annotations

import contextlib
import functools
import secrets
import threading
import time
from collections.abc import Iterator, Sequence

import grpc

from fedlane._native import fedlane_pb2 as pb
from fedlane._src.runtime import compatibility, forks
from fedlane._src.runtime.credentials import TOKEN_VARIABLE, Credentials
from fedlane._src.runtime.lost import WorkerLostError, WorkerUnreachableError
from fedlane._src.runtime.process import WorkerProcess
from fedlane._src.runtime.releaser import Releaser
from fedlane._src.runtime.shield import shielded
from fedlane._src.runtime.stream import RunStream, describe_rpc_error
from fedlane.errors import AuthenticationError, VersionMismatchError, WorkerError

_SERVICE = "/fedlane.v1.Worker"
# This end has no keepalive. Its pings are ordinary calls, which a server never counts as abuse.
_CHANNEL_OPTIONS = (
    ("grpc.enable_http_proxy", 0),
    ("grpc.max_receive_message_length", -1),
    # gRPC would keep a copy of what was sent, and repeat a call on its own.
    ("grpc.enable_retries", 0),
    # A new channel must not inherit a broken connection or its back-off.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
)
_RECONNECT_SECONDS = 0.05
_QUIET_SECONDS = 0.25
# Several short pings, not one long one, so that a pause of this process costs only one of them.
_PINGS = 4
_RELEASE_SECONDS = 1.0
_IDS_PER_RELEASE = 100_000
_MAX_IDLE_STREAMS = 8
_DIAGNOSIS_SECONDS = 2.0
_NO_CREDENTIALS = Credentials()


class Connection:
    """Thread-safe. It owns `process`, the worker behind it, if that is this process's child."""

    def __init__(
        self,
        address: str,
        seconds: float,
        process: WorkerProcess | None = None,
        credentials: Credentials = _NO_CREDENTIALS,
    ) -> None:
        self.address = address
        self.releaser = Releaser(self._release)
        self._seconds = seconds
        self._process = process
        self._credentials = credentials
        # The worker keeps each caller's ids apart, under a name that nobody else can guess.
        self._metadata: tuple[tuple[str, str], ...] = (("fedlane-caller", secrets.token_hex(16)),)
        if credentials.token is not None:
            self._metadata += (("authorization", f"Bearer {credentials.token}"),)
        self._lock = threading.Lock()
        self._closed = False
        # What `abandon` found. None if the connection is open or was closed on purpose.
        self._report: str | None = None
        # Without a scheme, gRPC would take a host called "unix" or "dns" for one.
        target = address if process else f"dns:///{address}"
        with forks.without_grpc_fork_handlers():
            self._channel = _open_channel(target, credentials)
        self._describe = self._channel.unary_unary(
            f"{_SERVICE}/Describe", pb.DescribeRequest.SerializeToString, pb.Description.FromString
        )
        self._release_call = self._channel.unary_unary(
            f"{_SERVICE}/Release", pb.ReleaseRequest.SerializeToString, pb.ReleaseReply.FromString
        )
        run: grpc.StreamStreamMultiCallable[bytes, bytes] = self._channel.stream_stream(
            f"{_SERVICE}/Run"
        )
        self._run = functools.partial(run, metadata=self._metadata)
        try:
            self.description = self._shake_hands()
            compatibility.check_protocol(self.description, address)
            self.shares_memory = process is not None and self.description.shares_memory
            # One is always kept open, since its end is how an idle connection learns of a loss.
            self._idle = [shielded(RunStream, self._run)]
        except BaseException:
            self._channel.close()
            raise

    def describe(self, seconds: float, wait_for_ready: bool = False) -> pb.Description:
        request = pb.DescribeRequest()
        return shielded(
            self._describe, request, seconds, self._metadata, wait_for_ready=wait_for_ready
        )

    @contextlib.contextmanager
    def stream(self) -> Iterator[RunStream]:
        """Lends a stream for one round, which any exception cancels."""
        stream = self._take_stream()
        try:
            yield stream
        except BaseException:
            stream.cancel()
            if not self._idle:
                with contextlib.suppress(WorkerLostError):
                    self._add_idle_stream()
            raise
        if len(self._idle) < _MAX_IDLE_STREAMS:
            self._idle.append(stream)
        else:
            stream.cancel()

    def receive(self, stream: RunStream) -> tuple[pb.Reply, memoryview]:
        """Waits for a reply for as long as the worker shows signs of life."""
        missed = 0
        while (reply := stream.receive(_QUIET_SECONDS if missed == 0 else 0)) is None:
            if missed == _PINGS:
                raise WorkerLostError(f"did not answer for {self._seconds:g} s")
            sent = stream.messages_sent
            try:
                answered = self._ping()
            except WorkerLostError:
                # A worker that drains exits as soon as it has sent its last reply.
                with contextlib.suppress(WorkerLostError):
                    if reply := stream.receive(_QUIET_SECONDS):
                        return reply
                raise
            # On a slow link a ping can be stuck behind an upload.
            missed = 0 if answered or stream.messages_sent > sent else missed + 1
        return reply

    def known_loss(self) -> str | None:
        """What shows, without asking, that the worker is gone."""
        if self._process and self._process.has_exited():
            return "exited"
        return next((stream.end for stream in self._idle[:] if stream.end), None)

    def abandon(self, symptom: str) -> str | None:
        """Closes after a loss and says what happened, or None if `close` came first."""
        with self._lock:
            if not self._closed:
                self._report = self._explain(symptom)
                self._shut()
            return self._report

    def close(self) -> None:
        with self._lock:
            if not self._closed:
                if self._process is None and (ids := self.releaser.forget_all()):
                    self._release(ids)
                self._shut()

    def _shut(self) -> None:
        self._closed = True
        self.releaser.forget_all()
        if self._process:
            self._process.stop()
        self._channel.close()
        # Their shared memory must not wait for the garbage collector.
        for stream in self._idle[:]:
            stream.region = None

    def _explain(self, symptom: str) -> str:
        if self._process:
            return self._process.stop_and_explain(symptom)
        worker = self.description
        return (
            f"The worker at {self.address} (pid {worker.pid} on host {worker.host}, tier "
            f"{worker.isa} on {worker.cpu}) {symptom}."
        )

    def _shake_hands(self) -> pb.Description:
        deadline = time.monotonic() + self._seconds
        while True:
            try:
                return self.describe(max(deadline - time.monotonic(), _QUIET_SECONDS))
            except grpc.RpcError as error:
                code, cause = error.code(), describe_rpc_error(error)
            if code == grpc.StatusCode.UNIMPLEMENTED:
                raise VersionMismatchError(
                    f"The gRPC server at {self.address} is not a worker for Fedlane "
                    f"{compatibility.package_version()} ({cause})."
                )
            if self._process:
                raise WorkerError(self._explain(f"failed the handshake ({cause})"))
            self._check_credentials(code, min(self._seconds, _DIAGNOSIS_SECONDS))
            # A standalone worker may be just starting.
            if code != grpc.StatusCode.UNAVAILABLE or time.monotonic() > deadline:
                raise WorkerUnreachableError(
                    f"Cannot reach a worker at {self.address} within {self._seconds:g} s "
                    f"({cause}). Check that fedlane-worker runs there with that --port, and with "
                    f"--host if it is on another machine."
                )
            time.sleep(_RECONNECT_SECONDS)
            # Unless a call is waiting, older grpcio looks at a new connection only every 5 s.
            with contextlib.suppress(grpc.RpcError):
                self.describe(_RECONNECT_SECONDS, wait_for_ready=True)

    def _check_credentials(self, code: grpc.StatusCode, seconds: float) -> None:
        """Raises if they are why a call failed with `code`."""
        fault = None
        if code == grpc.StatusCode.UNAUTHENTICATED and self._credentials.token is None:
            fault = f"requires a token, and none was given. Pass token= or set {TOKEN_VARIABLE}"
        elif code == grpc.StatusCode.UNAUTHENTICATED:
            fault = (
                f"rejected the token as wrong. It must be the one in that worker's --token-file "
                f"or {TOKEN_VARIABLE}"
            )
        elif code == grpc.StatusCode.UNAVAILABLE:
            from fedlane._src.runtime.tls_diagnosis import find_tls_fault  # Slow to import.

            fault = find_tls_fault(self.address, self._credentials.authorities, seconds)
        if fault:
            raise AuthenticationError(f"The worker at {self.address} {fault}.")

    def _take_stream(self) -> RunStream:
        while True:
            with contextlib.suppress(IndexError):
                return self._idle.pop()
            self._add_idle_stream()

    def _add_idle_stream(self) -> None:
        """The stream is kept even if Ctrl-C ends the wait for it."""
        with _lost_if_closed():
            shielded(lambda: self._idle.append(RunStream(self._run)))

    def _ping(self) -> bool:
        if self._process and self._process.has_exited():
            raise WorkerLostError("exited")
        try:
            with _lost_if_closed():
                self.describe(self._seconds / _PINGS)
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
                return False
            raise WorkerLostError(f"dropped the connection ({describe_rpc_error(error)})") from None
        return True

    def _release(self, ids: Sequence[int]) -> None:
        # If this fails, the worker evicts them in time.
        with contextlib.suppress(grpc.RpcError, WorkerLostError), _lost_if_closed():
            for first in range(0, len(ids), _IDS_PER_RELEASE):
                request = pb.ReleaseRequest(ids=ids[first : first + _IDS_PER_RELEASE])
                shielded(self._release_call, request, _RELEASE_SECONDS, self._metadata)


def _open_channel(target: str, credentials: Credentials) -> grpc.Channel:
    if credentials.authorities is None:
        return grpc.insecure_channel(target, _CHANNEL_OPTIONS)
    tls = grpc.ssl_channel_credentials(credentials.authorities)
    return grpc.secure_channel(target, tls, _CHANNEL_OPTIONS)


@contextlib.contextmanager
def _lost_if_closed() -> Iterator[None]:
    """gRPC raises ValueError for a call on a channel that another thread has closed."""
    try:
        yield
    except ValueError:
        raise WorkerLostError("was disconnected") from None

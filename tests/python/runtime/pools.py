"""Several standalone workers, an address without one, and a relay that counts what is sent."""

import contextlib
import socket
import threading
import warnings

import fedlane as fl
from runtime.processes import WORKER, Child

ONE_THREAD = (WORKER, "--threads", "1")


class Workers(list):
    """Started at once, each by its command. Leaving the `with` block kills them."""

    def __init__(self, *commands):
        self._stack = contextlib.ExitStack()
        self._commands = commands
        self._ports = [self._reserve_port() for _ in commands]
        super().__init__(map(self._launch, range(len(commands))))

    def __enter__(self):
        with self._stack:
            self.addresses = [worker.read_line() for worker in self]
            assert all(self.addresses)
            self._stack = self._stack.pop_all()
        return self

    def __exit__(self, *exception):
        self._stack.close()

    def backend(self):
        return fl.backends.remote(self.addresses)

    def kill(self, index):
        self[index].kill()
        self[index].wait()

    def restart(self, index):
        self.kill(index)
        self[index] = self._launch(index)
        assert self[index].read_line() == self.addresses[index]

    def _reserve_port(self):
        """A bound socket that does not listen keeps others off while the worker is down."""
        holder = self._stack.enter_context(socket.socket())
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        return holder.getsockname()[1]

    def _launch(self, index):
        command = [*self._commands[index], "--port", str(self._ports[index])]
        return self._stack.enter_context(Child(command))


def single_threaded(count):
    return Workers(*[ONE_THREAD] * count)


@contextlib.contextmanager
def loopback_socket():
    """A socket that is bound but does not listen yet, and its address."""
    with socket.socket() as own:
        own.bind(("127.0.0.1", 0))
        yield own, f"127.0.0.1:{own.getsockname()[1]}"


@contextlib.contextmanager
def recorded_warnings():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", fl.errors.FedlaneWarning)
        yield caught


class Relay:
    """Passes connections on to a worker on loopback."""

    def __init__(self, target):
        self.bytes_sent = 0
        self._target = ("127.0.0.1", int(target.rpartition(":")[2]))
        self._sockets = [socket.create_server(("127.0.0.1", 0))]
        self.address = f"127.0.0.1:{self._sockets[0].getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for each in self._sockets:
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                caller, _ = self._sockets[0].accept()
                worker = socket.create_connection(self._target)
                self._sockets += [caller, worker]
                for ends in ((caller, worker, True), (worker, caller, False)):
                    threading.Thread(target=self._pass, args=ends, daemon=True).start()

    def _pass(self, source, sink, is_counted):
        with contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 20):
                if is_counted:
                    self.bytes_sent += len(data)
                sink.sendall(data)

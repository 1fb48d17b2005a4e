"""Installs a framework in an environment of its own, and runs it cut off from the network."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from job import FOLDER_VARIABLE, RESULT_FILE, SOCKET_VARIABLE, Job, read_arrays

HERE = Path(__file__).resolve().parent
ENVIRONMENTS = HERE.parents[1] / "build" / "frameworks"
# TFF waits for ever if its worker dies.
TIMEOUT_SECONDS = 180
SETTINGS = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    # Despite its name, this keeps Ray on loopback on Linux too.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "OMP_NUM_THREADS": "1",
}
# TFF's worker listens on every interface, so each framework gets a network with only loopback.
# Ending the PID namespace ends all that a framework started.
CONFINED = (
    *("unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"),
    *("sh", "-c", 'ip link set lo up && "$@"', "sh"),
)


class PeerError(Exception):
    """Why a framework has no figure."""


def failure(what: str, output: str) -> PeerError:
    return PeerError("\n    ".join([what, *output.splitlines()[-20:]]))


def requirements(framework: str) -> Path:
    return HERE / "requirements" / f"{framework}.txt"


def install(framework: str) -> None:
    """Does nothing if the environment was made from the same requirements."""
    folder, wanted = ENVIRONMENTS / framework, requirements(framework).read_text()
    installed = folder / "installed.txt"
    if installed.exists() and installed.read_text() == wanted:
        return
    print(f"Installing {framework} in {folder}", flush=True)
    pip = (folder / "bin" / "python", "-m", "pip", "install", "--no-compile", "--no-deps")
    for command in (
        (sys.executable, "-m", "venv", "--clear", folder),
        ("nice", *pip, "--requirement", requirements(framework)),
    ):
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            raise failure(f"does not install on Python {sys.version.split()[0]}:", done.stderr)
    installed.write_text(wanted)


class Peer:
    """A framework's process. Making it waits for the first round."""

    def __init__(self, channel: socket.socket, folder: Path, log: Path) -> None:
        self._channel, self._log = channel, log
        channel.settimeout(TIMEOUT_SECONDS)
        self._ask(b"")
        self.parameters: list[np.ndarray] = read_arrays(folder / RESULT_FILE)
        self.seconds: list[float] = []

    def time_round(self) -> None:
        self.seconds.append(float(self._ask(b"\n")))

    def _ask(self, request: bytes) -> str:
        problem = "ended"
        try:
            self._channel.sendall(request)
            with self._channel.makefile() as answers:
                if answer := answers.readline():
                    return answer
        except TimeoutError:
            problem = f"gave no answer in {TIMEOUT_SECONDS} s"
        except ConnectionError:
            pass
        raise failure(f"{problem}; {self._log} closes with:", self._log.read_text(errors="replace"))


@contextlib.contextmanager
def running(framework: str, job: Job) -> Iterator[Peer]:
    environment = ENVIRONMENTS / framework
    log = environment / "last_run.log"
    ours, theirs = socket.socketpair()
    with ours, theirs, tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        job.save(Path(folder))
        # Without this file Ray asks cloud metadata services where it runs, even with reporting off.
        Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
        scratch = dict.fromkeys((FOLDER_VARIABLE, "HOME", "RAY_TMPDIR"), folder)
        with log.open("w") as output:
            process = subprocess.Popen(
                (*CONFINED, environment / "bin" / "python", HERE / f"with_{framework}.py"),
                env=os.environ | SETTINGS | scratch | {SOCKET_VARIABLE: str(theirs.fileno())},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno()],
            )
        theirs.close()
        try:
            yield Peer(ours, Path(folder), log)
        finally:
            process.kill()
            process.wait()

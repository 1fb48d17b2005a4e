"""Real Ray nodes, each with a network namespace and a host name of its own.

Only for a process that `test_ray.py` has isolated: every process that it can see is its own.
"""

import contextlib
import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

from runtime.processes import WORKER, Child, is_running, wait_until

HEAD_IP = "10.0.0.1"
ADDRESS = f"{HEAD_IP}:6379"
_START = [sys.executable, "-m", "ray.scripts.scripts", "start", "--disable-usage-stats"]
_LIGHT = {
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_worker_niceness": "0",
    # A refused check fails at once. One that is only slow still has Ray's 10 s.
    "RAY_health_check_initial_delay_ms": "0",
    "RAY_health_check_period_ms": "300",
    "RAY_memory_monitor_refresh_ms": "0",
}


def shell(script, prefix=()):
    subprocess.run([*prefix, "sh", "-ec", script], check=True)


def prepare_host(folder):
    """Gives this namespace an address besides loopback, but no route that leads anywhere."""
    hosts = folder / "hosts"
    hosts.write_text(f"127.0.0.1 localhost\n{HEAD_IP} head\n")
    shell(
        f"ip link set lo up; ip address add {HEAD_IP}/32 dev lo; hostname head; "
        f"mount --bind {shlex.quote(str(hosts))} /etc/hosts"
    )


def all_processes():
    """Each living process's command line."""
    found = {}
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if is_running(entry.name):
                found[int(entry.name)] = (entry / "cmdline").read_text().replace("\0", " ")
    return found


def fedlane_processes():
    """Actors, native workers and Ray drivers."""
    marks = ("ray::FedlaneWorker", "--child --host", "ray_cluster.child")
    return [pid for pid, line in all_processes().items() if any(mark in line for mark in marks)]


def listening_hosts():
    listed = subprocess.run(["ss", "-Hltn"], check=True, capture_output=True, text=True).stdout
    return {line.split()[3].rpartition(":")[0] for line in listed.splitlines()}


def _start(flags, cpus, environment, prefix=()):
    flags = [*flags, f"--num-cpus={cpus}", "--num-gpus=0", f"--object-store-memory={80 << 20}"]
    # Its daemons would keep a pipe open.
    with open(Path.home() / "start.log", "w+") as log:
        status = subprocess.run(
            [*prefix, *_START, *flags],
            env=os.environ | _LIGHT | environment,
            stdout=log,
            stderr=log,
        ).returncode
        log.seek(0)
        assert status == 0, log.read()


def _kill(pids):
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not any(map(is_running, pids)))


class Head:
    """It has two CPUs."""

    def start(self):
        flags = ["--head", f"--node-ip-address={HEAD_IP}", "--include-dashboard=false"]
        _start(flags, 2, {})

    def remove(self):
        """With every other node. What `ray start` recorded stays, as after a crash."""
        # Each of Ray's processes names the cluster's folder, which starts with the date.
        _kill([pid for pid, line in all_processes().items() if "/session_2" in line])


# An editable install has a finder that comes before `sys.path`.
SITE_CUSTOMIZE = """
import importlib.machinery, os, sys

class FolderFirst:
    def find_spec(name, path, target=None):
        if name == "fedlane":
            return importlib.machinery.PathFinder.find_spec(name, [os.path.dirname(__file__)])

sys.meta_path.insert(0, FolderFirst)
"""


class Node:
    """It runs `avx2` where there is a choice. Files in `folder` come first in its `sys.path`."""

    def __init__(self, number, folder, cpus):
        self.name, self.ip = f"node{number}", f"10.0.{number}.2"
        self.folder = folder
        self._number, self._cpus = number, cpus
        (folder / "sitecustomize.py").write_text(SITE_CUSTOMIZE)
        self.set_worker()

    def set_worker(self, *emulator):
        is_x86 = os.uname().machine == "x86_64"
        flags = ["--isa", "avx2"] if is_x86 and not emulator else []
        command = shlex.join([*emulator, WORKER, *flags])
        (self.folder / "worker.sh").write_text(f'exec {command} "$@"\n')

    def start(self):
        self._holder = Child(["unshare", "--net", "--uts", "sh", "-c", "echo; exec sleep infinity"])
        self._holder.read_line()
        self._namespace = os.readlink(f"/proc/{self._holder.pid}/ns/net")
        inside = ["nsenter", f"--target={self._holder.pid}", "--net", "--uts"]
        self._link, gateway = f"to{self._holder.pid}", f"10.0.{self._number}.1"
        shell(
            f"ip link add {self._link} type veth peer name eth0 netns {self._holder.pid}; "
            f"ip address add {gateway}/24 dev {self._link}; ip link set {self._link} up"
        )
        shell(
            f"hostname {self.name}; ip link set lo up; ip address add {self.ip}/24 dev eth0; "
            f"ip link set eth0 up; ip route add {HEAD_IP}/32 via {gateway}",
            inside,
        )
        environment = {
            "FEDLANE_WORKER": shlex.join(["sh", str(self.folder / "worker.sh")]),
            "PYTHONPATH": str(self.folder),
        }
        flags = [f"--address={ADDRESS}", f"--node-ip-address={self.ip}"]
        _start(flags, self._cpus, environment, inside)

    def remove(self, silently=False):
        """Kills all of it. If `silently`, no connection is closed, as when the power fails."""
        if silently:
            shell(f"ip link set {self._link} down")
        while pids := [pid for pid in all_processes() if self._holds(pid)]:
            _kill(pids)
        shell(f"ip link delete {self._link} 2>/dev/null || true")
        self._holder.__exit__(None, None, None)

    def _holds(self, pid):
        with contextlib.suppress(OSError):
            return os.readlink(f"/proc/{pid}/ns/net") == self._namespace

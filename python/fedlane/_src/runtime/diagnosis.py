"""Words for why a local worker did not start, or stopped."""

from __future__ import annotations

import contextlib
import errno
import platform
import re
import shlex
import shutil
import signal
import textwrap
from collections.abc import Sequence
from pathlib import Path

_REINSTALL = "Reinstall Fedlane on this machine, or correct FEDLANE_WORKER if it is set."
_ADVICE_BY_SIGNAL = {
    "SIGILL": "The CPU refused an instruction. Try a lower tier, such as FEDLANE_ISA=portable.",
    "SIGKILL": "If nobody killed it, the system probably ran out of memory.",
}
_SHELL_SIGNAL_BASE = 128
_LOADER_STATUS = 127
# The worker's first line of log. Under an emulator, its CPU is not this process's.
_BANNER = re.compile(r"fedlane-worker: version \S+, tier (?P<tier>\w+) on (?P<cpu>.*), threads ")


def host_cpu() -> str:
    with contextlib.suppress(OSError):
        if model := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return model[1]
    return platform.machine()


def describe_launch_error(command: Sequence[str], error: OSError) -> str:
    cause = error.strerror
    if error.errno == errno.ENOEXEC:
        cause = f"{cause}: it is damaged, or not a program for {platform.machine()} Linux"
    elif error.errno == errno.ENOENT and shutil.which(command[0]):
        cause = f"{cause}: the file is there, but the loader or interpreter that it names is not"
    return f"Cannot start the worker {shlex.join(command)}: {cause}. {_REINSTALL}"


def describe_exit(status: int) -> tuple[str, str]:
    """What happened, as in "was killed by SIGILL", and what to do about it, if that is known."""
    if status < 0:
        name = _signal_name(-status)
        return f"was killed by {name}", _ADVICE_BY_SIGNAL.get(name, "")
    if status - _SHELL_SIGNAL_BASE in signal.valid_signals():
        name = _signal_name(status - _SHELL_SIGNAL_BASE)
        event = f"exited with status {status}, which is how a shell reports {name}"
        return event, _ADVICE_BY_SIGNAL.get(name, "")
    return f"exited with status {status}", _REINSTALL if status == _LOADER_STATUS else ""


def describe_circumstances(command: Sequence[str], isa: str | None, head: str, tail: str) -> str:
    """Lines to follow an error. `head` and `tail` are the two ends of the worker's output."""
    banner = _BANNER.search(head)
    cpu = banner["cpu"] if banner else host_cpu()
    tier = banner["tier"] if banner else isa or "not chosen yet"
    output = "\n" + textwrap.indent(tail, "    ") if tail else " (nothing)"
    return (
        f"  command: {shlex.join(command)}\n  CPU: {cpu}\n  tier: {tier}\n"
        f"  end of its stderr:{output}"
    )


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"

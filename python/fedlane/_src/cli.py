"""The `fedlane` and `fedlane-worker` commands."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from fedlane._src.runtime import compatibility, diagnosis
from fedlane._src.runtime.command import packaged_worker
from fedlane._src.runtime.doctor import run_doctor
from fedlane.errors import WorkerError


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="fedlane", description="Federated-learning simulation.")
    parser.add_argument(
        "--version", action="version", version=f"fedlane {compatibility.package_version()}"
    )
    commands = parser.add_subparsers(dest="command", required=True)
    summary = "report on this machine, start a worker and check a small computation"
    commands.add_parser("doctor", help=summary, description=summary).set_defaults(run=run_doctor)
    return int(parser.parse_args(arguments).run())


def exec_worker() -> NoReturn:
    """Becomes the packaged worker. It ignores FEDLANE_WORKER, which may name this very command."""
    try:
        command = [packaged_worker(), *sys.argv[1:]]
        os.execv(command[0], command)
    except WorkerError as error:
        sys.exit(str(error))
    except OSError as error:
        sys.exit(diagnosis.describe_launch_error(command, error))

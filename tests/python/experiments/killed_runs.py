"""Leaves a folder for every moment at which a run can be killed while it saves.

The files change only in the calls that are counted here, so a kill at any other moment leaves one
of these folders. Each run is a fork, which spares it the imports.
"""

import importlib
import itertools
import os
import signal
import sys
from pathlib import Path

import fedlane as fl
from experiments import study

# What a run imports only when it needs it, and each fork would import again.
LATE_IMPORTS = (
    "fedlane._src.runtime.connection",
    "importlib.metadata",
    "numpy.ma",
    "numpy.random",
    "safetensors.numpy",
)


def run(folder):
    stopping = fl.simulation.EarlyStopping(restore_best_weights=True)
    options = {"checkpoint_every": 1, "evaluate_every": 2, "per_client": "weights"}
    study.run(3, out=folder, early_stopping=stopping, **options)


def die_at(step):
    calls = itertools.count()

    def counted(function):
        def call(*arguments, **options):
            if next(calls) == step:
                # Of a file that is being written, half has arrived.
                if function.__name__ == "fsync" and os.path.isfile(arguments[0]):
                    os.ftruncate(arguments[0], os.fstat(arguments[0]).st_size // 2)
                os.kill(os.getpid(), signal.SIGKILL)
            return function(*arguments, **options)

        return call

    os.fsync, os.replace = counted(os.fsync), counted(os.replace)


def main(root):
    for module in LATE_IMPORTS:
        importlib.import_module(module)
    for step in itertools.count():
        if (child := os.fork()) == 0:
            die_at(step)
            run(root / f"killed-{step}")
            os._exit(0)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if status != -signal.SIGKILL:
            return status


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))

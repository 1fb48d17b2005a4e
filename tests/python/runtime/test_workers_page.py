"""What docs/workers.md shows works, with loopback in place of the hosts that it names."""

import subprocess
from pathlib import Path

import manual
from fedlane._src.runtime.current import current_backend
from runtime import experiment
from runtime.experiment import run_example
from runtime.pools import Workers, single_threaded
from runtime.processes import WORKER, probe


def test_backends():
    with single_threaded(1) as workers:
        code = manual.block("workers", "set_default").replace("avx2", probe()["isa"])
        names = run_example(code.replace("localhost:10000", workers.addresses[0]))
        assert names["state"].distributor["round_number"] == 1
        assert [worker.address for worker in current_backend().workers] == workers.addresses


def test_tokens_and_tls(tmp_path, monkeypatch, expected):
    monkeypatch.chdir(tmp_path)
    shell = manual.block("workers", "openssl req").replace("node1", "localhost")
    preparation, _, flags = shell.replace("0.0.0.0", "127.0.0.1").partition("fedlane-worker")
    subprocess.run(["sh", "-ec", preparation], check=True, capture_output=True)
    with Workers([WORKER, *flags.split()]) as workers:
        code = manual.block("workers", "node1:10000").replace("node1", "localhost")
        code = code.replace("10000", workers.addresses[0].split(":")[1])
        with run_example(code, Path=Path)["backend"]:
            assert experiment.train() == expected


def test_profiling(capsys):
    kernels = run_example(manual.block("workers", "profile()"))["profile"].kernels
    assert kernels[0].name in capsys.readouterr().out

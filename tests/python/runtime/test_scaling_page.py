"""What docs/scaling.md shows works. Its Ray example runs in on_ray/two_nodes.py."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import manual
from fedlane._src.runtime.current import current_backend
from fedlane._src.runtime.ray_cluster.placement import Node, spread
from runtime import experiment
from runtime.experiment import run_example
from runtime.pools import Workers, single_threaded
from runtime.processes import WORKER, run


def block(text):
    return manual.block("scaling", text)


def test_a_pool_by_hand(tmp_path, monkeypatch, expected):
    monkeypatch.chdir(tmp_path)
    make_token = block("umask").replace("python", shlex.quote(sys.executable))
    subprocess.run(["sh", "-ec", make_token], check=True)
    assert Path("fedlane.token").stat().st_mode & 0o077 == 0
    _, *flags = block("--token-file fedlane.token").replace("0.0.0.0", "127.0.0.1").split()
    with Workers([WORKER, *flags], [WORKER, *flags]) as workers:
        code = block("node1:10000")
        for number, address in enumerate(workers.addresses, 1):
            code = code.replace(f"node{number}:10000", address)
        assert expected.startswith(experiment.digest(run_example(code)["state"]))


def test_the_driver_of_the_slurm_job(monkeypatch, expected):
    with single_threaded(2) as workers:
        monkeypatch.setattr(sys, "argv", ["train.py", *workers.addresses])
        run_example(block("sys.argv").replace(":10000", ""))
        assert experiment.train() == expected
        assert [worker.address for worker in current_backend().workers] == workers.addresses


@pytest.mark.parametrize("text", ["#SBATCH", "docker build"])
def test_the_scripts_parse(text):
    checked = run("bash", "-n", "-c", block(text))
    assert (checked.returncode, checked.stderr) == (0, "")


def test_the_unit_is_valid(tmp_path):
    if not shutil.which("systemd-analyze"):
        pytest.skip("needs systemd-analyze")
    unit = tmp_path / "fedlane-worker.service"
    unit.write_text(block("[Service]").replace("/opt/fedlane/bin/fedlane-worker", WORKER))
    checked = run("systemd-analyze", "verify", str(unit))
    assert checked.returncode == 0
    assert unit.name not in checked.stderr


def test_the_table_of_placements():
    page = manual.text("scaling")
    rows = re.findall(r"^\| (`ray\(.*?) \| ([\d, ]+) \|([\d, ]+)\|$", page, re.MULTILINE)
    assert len(rows) == 4
    nodes = [Node("a", "a", 16, 16), Node("b", "b", 4, 4)]
    for calls, *cells in rows:
        for call in re.findall("`(.*?)`", calls):
            slots = eval(call, {"ray": lambda n=None, threads=None: spread(nodes, n, threads)})
            for node, cell in zip(nodes, cells, strict=True):
                cpus = [str(slot.cpus) for slot in slots if slot.node_id == node.id]
                assert ", ".join(cpus) == cell.strip()

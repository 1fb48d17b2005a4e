"""A run's folder: resuming, and all that can go wrong with it."""

import contextlib
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import fedlane as fl
from experiments import killed_runs, study
from fedlane.errors import FedlaneWarning, StorageError
from fedlane.simulation import EarlyStopping, load_run
from learning.small import assert_same_bits

HERE = Path(__file__).parent


def test_the_folder_holds_the_run(tmp_path):
    history = study.run(out=tmp_path, settings={"note": "é", "n": np.int64(2)}, save_plots=True)
    loaded = load_run(tmp_path)
    assert_same_bits(loaded.state, history.state)
    assert (loaded.metrics, loaded.settings) == (history.metrics, {"note": "é", "n": 2})
    tensors = safetensors.numpy.load_file(tmp_path / "model.safetensors")
    assert_same_bits(tensors, {f"trainable/{i}": history.weights[0][i] for i in range(2)})
    assert_same_bits(fl.simulation.load_state(tmp_path / "model.safetensors"), history.weights)
    rows = study.read_csv(tmp_path / "metrics.csv")
    assert [float(row["test/loss"]) for row in rows] == history["test/loss"]
    described = json.loads((tmp_path / "run.json").read_text())
    assert (described["seed"], described["versions"]["numpy"]) == (0, np.__version__)
    assert described["process"]["client_optimizer"]["learning_rate"] == 0.1
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")
    assert (tmp_path / "curves.pdf").read_bytes().startswith(b"%PDF")


def test_five_rounds_a_restart_and_five_more_are_ten(tmp_path):
    """Round 5 is evaluated only because the first run ends there."""
    out = str(tmp_path / "a")
    code = f"from experiments import study; study.run(5, evaluate_every=2, out={out!r})"
    subprocess.run([sys.executable, "-c", code], cwd=HERE.parent, check=True)
    assert "test/loss" in load_run(tmp_path / "a").metrics[5]
    seen = []
    study.run(10, evaluate_every=2, out=tmp_path / "a", callbacks=[lambda r: seen.append(r.round)])
    assert seen == [6, 7, 8, 9, 10]
    study.run(10, evaluate_every=2, out=tmp_path / "b")
    assert study.results(tmp_path / "a") == study.results(tmp_path / "b")


def test_sigkill_at_every_step_of_every_save_changes_no_bit(tmp_path):
    done = subprocess.run(
        [sys.executable, "-m", "experiments.killed_runs", tmp_path],
        cwd=HERE.parent,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    killed_runs.run(tmp_path / "whole")
    expected = study.results(tmp_path / "whole")
    killed = list(tmp_path.glob("killed-*"))
    assert len(killed) > 20
    assert any(tmp_path.glob("killed-*/checkpoints/.fedlane-unfinished-*"))
    for folder in killed:
        killed_runs.run(folder)
        assert study.results(folder) == expected, folder
        assert not list(folder.rglob("*unfinished*"))


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
def test_early_stopping_survives_an_interruption_at_any_round(tmp_path, error):
    stopping = EarlyStopping("train/loss", patience=2, min_delta=0.2, restore_best_weights=True)
    whole = study.run(30, out=tmp_path / "whole", early_stopping=stopping)
    assert whole.stopped == "early_stopping"
    for number in range(2, whole.rounds + 1):
        with pytest.raises(error):
            callbacks = [study.interrupt_at(number, error)]
            study.run(30, out=tmp_path / "broken", early_stopping=stopping, callbacks=callbacks)
        assert load_run(tmp_path / "broken").rounds == number - 1
    study.run(30, out=tmp_path / "broken", early_stopping=stopping)
    assert study.results(tmp_path / "broken") == study.results(tmp_path / "whole")
    assert study.run(40, out=tmp_path / "broken", early_stopping=stopping).rounds == whole.rounds


def test_a_real_sigint_is_saved(tmp_path):
    def interrupt(report):
        if report.round == 3:
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        study.run(out=tmp_path, callbacks=[interrupt])
    assert [row["round"] for row in study.read_csv(tmp_path / "metrics.csv")] == ["0", "1", "2"]


def test_a_finished_run_is_neither_trained_nor_written_again(tmp_path):
    first = study.run(out=tmp_path, training=study.process(seed=None), evaluate_every=4)
    times = {path: path.stat().st_mtime_ns for path in study.files(tmp_path)}
    again = study.run(out=tmp_path, training=study.process(seed=None), evaluate_every=4)
    assert again.metrics == first.metrics
    assert times == {path: path.stat().st_mtime_ns for path in study.files(tmp_path)}


@contextlib.contextmanager
def file_size_limit():
    """Yields a function that sets the limit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        yield lambda size: resource.setrlimit(resource.RLIMIT_FSIZE, (size, hard))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft, hard))


def test_a_full_disk_is_named_and_the_last_checkpoint_survives(tmp_path):
    options = {"checkpoint_every": 1, "keep_checkpoints": 1}
    with pytest.raises(StorageError) as caught, file_size_limit() as limit:
        fill = [lambda report: report.round == 4 and limit(2000)]
        study.run(out=tmp_path / "a", callbacks=fill, **options)
    caught.match(r"round_4\.safetensors: File too large\. The disk is full")
    assert os.listdir(tmp_path / "a/checkpoints") == ["round_3.safetensors"]
    assert (load_run(tmp_path / "a").rounds, fl.simulation.unfinished_run().rounds) == (3, 4)
    study.run(out=tmp_path / "a", **options)
    study.run(out=tmp_path / "b")
    assert study.results(tmp_path / "a") == study.results(tmp_path / "b")


@pytest.mark.parametrize("damage", [lambda b: b[:-1] + b"?", lambda b: b[:999], lambda b: b""])
def test_a_damaged_checkpoint_is_named_and_the_one_before_serves(tmp_path, damage):
    study.run(out=tmp_path / "a", checkpoint_every=2)
    expected = study.results(tmp_path / "a")
    newest = tmp_path / "a/checkpoints/round_6.safetensors"
    newest.write_bytes(damage(newest.read_bytes()))
    with pytest.warns(FedlaneWarning, match=r"round_6\.safetensors is damaged.*one, round_4"):
        study.run(out=tmp_path / "a")
    assert study.results(tmp_path / "a") == expected
    assert newest.with_name(newest.name + ".damaged").exists()

    for path in newest.parent.glob("*.safetensors"):
        path.write_bytes(damage(path.read_bytes()))
    before = study.files(tmp_path / "a")
    with pytest.raises(StorageError, match="No sound checkpoint is left"):
        study.run(out=tmp_path / "a")
    assert study.files(tmp_path / "a") == before


def without_dropout(weights, x, training):
    return x @ weights[0][0] + weights[0][1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda: {"training": study.process(0.2)}, "learning_rate: was 0.1, is now 0.2"),
        (lambda: {"training": study.process(first=1.0)}, "starts from other weights"),
        (lambda: {"training": study.process(predict=without_dropout)}, "layers, loss or metrics"),
        (lambda: {"seed": 1, "epochs": 2}, "seed: was 0, is now 1\n  epochs: was 1, is now 2"),
        (lambda: {"sampler": 2}, r"sampler: was 'uniform\(3\)'"),
        (lambda: {"train_data": study.population(2)}, "train_data/fingerprint: the rows"),
        (lambda: {"test_data": study.population(2)}, "test_data/fingerprint"),
        (lambda: {"early_stopping": 3}, "early_stopping/patience: was None, is now 3"),
        (lambda: {"settings": {"note": 1}}, "settings/note"),
        (lambda: {"rounds": 1}, "2 rounds already"),
    ],
)
def test_other_settings_are_refused_by_name(tmp_path, options, message):
    study.run(2, out=tmp_path)
    before = study.files(tmp_path)
    with pytest.raises(StorageError, match=message):
        study.run(out=tmp_path, **options())
    assert study.files(tmp_path) == before


def test_a_call_that_failed_before_its_first_round_does_not_take_the_folder(tmp_path):
    with pytest.raises(fl.errors.DataError):
        study.run(out=tmp_path, sampler=99)
    assert study.run(1, out=tmp_path).rounds == 1


def test_two_runs_cannot_share_a_folder_but_one_can_be_read(tmp_path):
    code = f"from experiments import study; study.run(out={str(tmp_path)!r})"

    def intrude(report):
        if report.round == 2:
            with pytest.raises(StorageError, match="Another run is using"):
                study.run(out=tmp_path)
            other = subprocess.run(
                [sys.executable, "-c", code], cwd=HERE.parent, capture_output=True
            )
            assert b"Another run is using" in other.stderr
            assert load_run(tmp_path).rounds == 1
            report.stop()

    assert study.run(out=tmp_path, callbacks=[intrude]).stopped == "callback"


@pytest.mark.parametrize("name", ["metrics.csv", "run.json", "thesis.tex"])
def test_anothers_files_are_left_alone(tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(StorageError, match=f"not a run's folder, and holds {name}"):
        study.run(out=tmp_path)
    with pytest.raises(StorageError, match=f"Cannot make the folder .*{name}"):
        study.run(out=tmp_path / name)
    assert study.files(tmp_path) == {tmp_path / name: b"{}"}


def test_results_whose_checkpoints_were_deleted_are_not_overwritten(tmp_path):
    study.run(1, out=tmp_path)
    shutil.rmtree(tmp_path / "checkpoints")
    with pytest.raises(StorageError, match="checkpoints are gone"):
        study.run(out=tmp_path)


def test_a_newer_folder_is_refused_by_name(tmp_path):
    (tmp_path / "run.json").write_text('{"format": "fedlane-run", "version": 2}')
    for attempt in lambda: load_run(tmp_path), lambda: study.run(out=tmp_path):
        with pytest.raises(StorageError, match=r"run\.json has format version 2.*upgrade"):
            attempt()

"""Files of format version 1 open for ever. If a test here fails, mend the code and not the file."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import fedlane as fl
from experiments import stored_values, study
from fedlane._src.experiments import configuration
from learning.small import assert_same_bits

HERE = Path(__file__).parent
FIXTURES = HERE / "fixtures/version_1"


def test_a_state_opens():
    state = fl.simulation.load_state(FIXTURES / "state.safetensors")
    stored_values.assert_identical(state, stored_values.every_kind())


def test_a_run_opens():
    history = fl.simulation.load_run(FIXTURES / "run")
    assert (history.rounds, history.best_round, history.settings) == (3, 2, {"note": "é"})
    rows = study.read_csv(FIXTURES / "run/metrics.csv")
    assert history.metrics == [{k: float(v) for k, v in row.items() if v} for row in rows]
    tensors = safetensors.numpy.load_file(FIXTURES / "run/model.safetensors")
    assert_same_bits(
        history.weights,
        fl.learning.models.ModelWeights([tensors[f"trainable/{i}"] for i in (0, 1)], []),
    )
    assert (set(history.client_metrics), len(history.client_weights)) == (set(study.IDS), 3)


def test_a_run_on_a_table_opens_with_its_preprocessing():
    preprocessing = fl.simulation.load_run(FIXTURES / "table_run").preprocessing
    assert preprocessing.classes == ["high", "low", "middle"]
    x = preprocessing.transform(FIXTURES / "table.csv")
    np.testing.assert_allclose(x[:, 0], [-1, 1, -1, 1, -1, 1])


def test_a_run_of_the_command_predicts_as_it_did():
    folder = FIXTURES / "command_run"
    found = fl.simulation.predict(folder, FIXTURES / "table.csv")["probability_high"]
    saved = [float(row["probability_high"]) for row in study.read_csv(folder / "scores.csv")]
    np.testing.assert_allclose(found, saved, rtol=1e-4)


def test_a_later_version_goes_on_with_a_run(tmp_path, monkeypatch):
    monkeypatch.setattr(configuration, "package_version", lambda: "later")
    shutil.copytree(FIXTURES / "run", tmp_path / "run")
    with pytest.warns(fl.errors.FedlaneWarning, match="was begun with fedlane"):
        resumed = stored_values.version_1_run(5, tmp_path / "run")
    whole = stored_values.version_1_run(5, None)
    assert resumed["test/loss"] == pytest.approx(whole["test/loss"], rel=1e-4)

"""`fedlane predict`, `fl.simulation.predict`, and models from the user's file."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fedlane as fl
import manual
from cli.common import PATIENTS, model_bytes, patients, read_csv, write_csv

FUNCTIONAL = """
import pathlib
import numpy as np
import fedlane as fl

pathlib.Path("was_run").touch()

def build(input_shape, num_outputs, scale=1.0):
    kernel = scale * np.random.normal(size=(*input_shape, num_outputs))
    return fl.learning.models.FunctionalModel(
        ([kernel], []),
        lambda weights, x, training: fl.nn.softmax(x @ weights[0][0]),
        fl.learning.losses.SparseCategoricalCrossentropy(),
    )
"""
TORCH = """
import torch

def model_fn(input_shape):
    nn = torch.nn
    return nn.Sequential(nn.Linear(*input_shape, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 1))
"""
KERAS = """
import keras

def model_fn(input_shape):
    return keras.Sequential([keras.Input(input_shape), keras.layers.Dense(2, "softmax")])

def compiled(input_shape):
    model = keras.Sequential([keras.Input(input_shape), keras.layers.Dense(1, "sigmoid")])
    model.compile(keras.optimizers.SGD(0.5), "binary_crossentropy", metrics=["accuracy"])
    return model
"""


def softmax(logits):
    return np.exp(logits) / np.exp(logits).sum(1, keepdims=True)


def features(folder="a"):
    return fl.simulation.load_run(folder).preprocessing.transform("patients.csv")


def test_new_rows_get_class_names_and_probabilities(fedlane):
    fedlane(f"{PATIENTS} --rounds 40 --out a")
    new = patients(1100, seed=9)
    ids = ["007", "=1+1", "a,b", *map(str, range(3, 1100))]
    rows = [[ward, dose, age, key] for key, (_, age, dose, ward, _) in zip(ids, new, strict=True)]
    write_csv("new.csv", [["ward", "dose", "age", "id"], *rows])
    assert not fedlane("predict a --data new.csv --keep-columns id --out scores/new.csv").err
    found = read_csv(Path("scores/new.csv").read_text())
    assert list(found[0]) == ["id", "prediction", "probability_=ill", "probability_well"]
    assert [row["id"] for row in found[:3]] == ["007", "'=1+1", "a,b"]
    assert {row["prediction"] for row in found} == {"'=ill", "well"}
    hits = [row["prediction"].lstrip("'") == it[-1] for row, it in zip(found, new, strict=True)]
    assert np.mean(hits) > 0.9

    run, frame = fl.simulation.load_run("a"), pd.read_csv("new.csv").set_index("id")
    weights, x = run.weights.trainable, run.preprocessing.transform(frame)
    expected = softmax(x @ weights["output_kernel"] + weights["output_bias"])[:, 1]
    np.testing.assert_allclose([float(r["probability_well"]) for r in found], expected, rtol=1e-4)
    table = fl.simulation.predict("a", frame)
    assert table.index.equals(frame.index) and set(table["prediction"]) == {"=ill", "well"}
    np.testing.assert_allclose(table["probability_well"], expected, rtol=1e-4)

    write_csv("short.csv", [["ward", "age"], ["Nord", 3]])
    assert "lacks 'dose'" in fedlane("predict a --data short.csv", 1).err
    assert "same file" in fedlane("predict a --data new.csv --out ./new.csv", 2).err
    assert "not a run's folder" in fedlane("predict scores --data new.csv", 1).err


def test_a_folder_never_chooses_code_to_run(fedlane):
    Path("net.py").write_text(FUNCTIONAL)
    line = f"{PATIENTS} --model 'net.py:build(0.1)' --rounds 2"
    fedlane(f"{line} --out a")
    fedlane(f"{line} --seeds 1,0 --out b")
    assert model_bytes("a") == model_bytes("b/seed-0")
    Path("was_run").unlink()
    assert "--model 'net.py:build(0.1)'" in fedlane("predict a --data patients.csv", 1).err
    recipe = json.loads(Path("b/seed-0/model.json").read_text())
    Path("b/seed-0/model.json").write_text(json.dumps(recipe | {"model": "mlp(open('was_run'))"}))
    assert "no model 'open'" in fedlane("predict b/seed-0 --data patients.csv", 2).err
    fedlane("compare a b --no-plot")
    assert not Path("was_run").exists()

    rows = read_csv(fedlane("predict a --data patients.csv --model net.py:build").out)
    expected = softmax(features() @ fl.simulation.load_run("a").weights.trainable[0])
    np.testing.assert_allclose([float(r["probability_well"]) for r in rows], expected[:, 1], 1e-4)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("def model_fn(:", "net.py is not Python"),
        ("def model_fn():\n    return 1 / 0", "net.py, line 2: ZeroDivisionError"),
        ("import absent_package", "net.py, line 1: ModuleNotFoundError"),
        ("def model_fn():\n    return 3", "not an int"),
        ("def other(): pass", "net.py:NAME"),
    ],
)
def test_a_fault_in_the_file_is_one_line(fedlane, code, message):
    Path("net.py").write_text(code)
    error = fedlane(f"{PATIENTS} --model net.py --out a", 1).err
    assert message in error and error.count("\n") == 1


def test_a_run_from_python_needs_its_model(fedlane):
    data = fl.simulation.datasets.ClientData.from_file(
        "patients.csv", client_column="site", label_column="outcome"
    )
    model = fl.learning.models.FunctionalModel(
        ([np.zeros(len(data.preprocessing.feature_names))], []),
        lambda weights, x, training: (x * weights[0][0]).sum(-1),
        fl.learning.losses.BinaryCrossentropy(from_logits=True),
    )
    process = fl.learning.algorithms.build_weighted_fed_avg(
        model, fl.learning.optimizers.build_sgdm(0.1), seed=0
    )
    history = fl.simulation.run(process, data, 2, batch_size=8)
    with pytest.raises(fl.errors.ModelError, match="model="):
        fl.simulation.predict(history, "patients.csv")
    logits = data.preprocessing.transform("patients.csv") @ history.weights.trainable[0]
    found = fl.simulation.predict(history, "patients.csv", model)
    np.testing.assert_allclose(found["probability_well"], 1 / (1 + np.exp(-logits)), rtol=1e-4)


def test_a_torch_module_predicts_as_in_torch(fedlane):
    import torch

    Path("net.py").write_text(TORCH)
    fedlane(f"{PATIENTS} --model net.py --rounds 20 --out a")
    fedlane(f"{PATIENTS} --model net.py --rounds 30 --out a")
    run, names = fl.simulation.load_run("a"), {}
    assert run.final["test/accuracy"] > 0.8
    exec(TORCH, names)
    module = names["model_fn"](features().shape[1:]).eval()
    run.weights.assign_weights_to(module)
    expected = torch.sigmoid(module(torch.tensor(features())))[:, 0].detach()
    for model in "net.py", module:
        found = fl.simulation.predict("a", "patients.csv", model)
        np.testing.assert_allclose(found["probability_well"], expected, atol=1e-5)


@pytest.mark.parametrize("name", ["model_fn", "compiled"])
def test_a_keras_model_predicts_as_in_keras(fedlane, name):
    Path("net.py").write_text(KERAS)
    fedlane(f"{PATIENTS} --model net.py:{name} --rounds 2 --out a")
    result = fedlane(f"{PATIENTS} --model net.py:{name} --rounds 3 --out a")
    assert "warning" not in result.err
    assert ("compiled with" in result.out) == (name == "compiled")
    run, names = fl.simulation.load_run("a"), {}
    assert run["test/loss"][-1] < run["test/loss"][0] and "test/accuracy" in run.final
    exec(KERAS, names)
    model = names[name](features().shape[1:])
    run.weights.assign_weights_to(model)
    found = fl.simulation.predict("a", "patients.csv", f"net.py:{name}")["probability_well"]
    np.testing.assert_allclose(found, model.predict_on_batch(features())[:, -1], atol=1e-5)


def test_other_code_than_the_runs_is_named(fedlane):
    Path("net.py").write_text(FUNCTIONAL)
    fedlane(f"{PATIENTS} --model net.py:build --rounds 1 --out a")
    line = "predict a --data patients.csv --model net.py:build"
    Path("net.py").write_text(f"# A comment.\n{FUNCTIONAL}")
    assert not fedlane(line).err
    Path("net.py").write_text(FUNCTIONAL.replace("(x @", "(-x @"))
    assert "not the code that this run was trained with" in fedlane(line).err


def test_the_manuals_model_file(fedlane):
    Path("net.py").write_text(manual.block("cli", "def model_fn"))
    fedlane(f"{PATIENTS} --model net.py --rounds 1 --out run")
    assert fl.simulation.load_run("run").weights.trainable[0].shape[0] == 64

"""Data that is no table of features, and the models that are chosen for it."""

from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import fedlane as fl
from cli.common import read_csv
from fedlane._src.readers import sources
from public_data.formats import example, idx_bytes, write_hdf5, write_leaf, write_sqlite


def stripes(count, side=8, seed=0):
    """Noisy images of bytes, whose class is which of three rows is bright."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(3, size=count)
    images = rng.integers(0, 60, (count, side, side), np.uint8)
    images[np.arange(count), 2 * labels] = 255
    return images, labels


def final(name="test/accuracy"):
    return fl.simulation.load_run("a").final[name]


def test_images_in_a_table_get_a_cnn(fedlane):
    images, labels = stripes(150)
    np.savez("images.npz", x=images, y=labels)
    said = fedlane("run --data images.npz --partition 'iid(2)' --epochs 4 --rounds 8 --out a").out
    assert "Model: cnn" in said
    rows = read_csv(fedlane("predict a --data images.npz").out)
    assert [int(row["prediction"]) for row in rows] == labels.tolist()


def test_a_named_data_set_is_partitioned_and_scaled(fedlane):
    Path("idx").mkdir()
    for split, seed in ("train", 0), ("t10k", 1):
        images, labels = stripes(100, 28, seed)
        for name, array in ("images-idx3", images), ("labels-idx1", labels):
            Path(f"idx/{split}-{name}-ubyte").write_bytes(idx_bytes(array))
    line = """run --data 'mnist("idx")' --partition 'dirichlet(4, 5.0)' --model linear"""
    assert "100 in 4 clients" in fedlane(f"{line} --rounds 10 --out a").out
    assert (final(), final("test/num_examples")) == (1, 100)

    weights = fl.simulation.load_run("a").weights.trainable
    logits = images.reshape(100, -1) / 255 @ weights["output_kernel"] + weights["output_bias"]
    np.save("new.npy", images)
    found = fl.simulation.predict("a", "new.npy")
    assert found["prediction"].tolist() == labels.tolist()
    expected = np.exp(logits[:, 2]) / np.exp(logits).sum(1)
    np.testing.assert_allclose(found["probability_2"], expected, rtol=1e-4)
    np.save("flat.npy", images.reshape(100, -1))
    assert "(28, 28)" in fedlane("predict a --data flat.npy", 1).err
    assert "npy or npz" in fedlane("predict a --data patients.csv", 1).err


def test_a_large_population_is_sampled(fedlane):
    line = "run --data 'synthetic(0, 0, num_clients=100000)' --test-sampler 5 --rounds 1"
    assert "uniform(100)" in fedlane(f"{line} --num-classes 10 --out a").out
    assert final("num_clients") == 100 and final("test/num_batches") < 20


def test_leaf(fedlane):
    images, labels = stripes(120)
    users = {
        f"u{i}": ((images[i::3] / 255).reshape(40, -1).tolist(), list(labels[i::3] * 1.0))
        for i in range(3)
    }
    write_leaf(Path("leaf.json"), users)
    assert "3 classes" in fedlane("run --data leaf.json --rounds 20 --out a").out
    assert final() == 1
    assert "regression" in fedlane("run --data leaf.json --task regression --rounds 1 --out b").out


def test_named_features(fedlane):
    images, labels = stripes(90)
    fields = {"image": images, "label": labels, "coarse": labels // 2}
    clients = {f"c{i}": {name: array[i::3] for name, array in fields.items()} for i in range(3)}
    write_hdf5("tff.h5", clients)
    line = "run --data tff.h5 --model linear --rounds 20"
    assert "3 classes, from images of 8 x 8, scaled" in fedlane(f"{line} --out a").out
    assert final() == 1
    assert "2 classes" in fedlane(f"{line} --label-column coarse --out b").out
    assert "--label-column must be" in fedlane(f"{line} --label-column fine --out c", 1).err


def test_tff_s_databases_bring_their_test_split(fedlane):
    images, labels = stripes(60)
    rows = [
        example(pixels=x / np.float32(255), label=int(y))
        for x, y in zip(images, labels, strict=True)
    ]
    splits = {"my_train": {"a": rows[:25], "b": rows[25:50]}, "my_test": {"a": rows[50:]}}
    write_sqlite(Path("images.sqlite"), splits)
    assert "--split" in fedlane("run --data images.sqlite --out a", 2).err
    fedlane("run --data images.sqlite --split my_train --rounds 30 --out a")
    assert (final(), final("test/num_examples")) == (1, 10)

    speeches = {"a": [example(snippets=b"To be" * 20)], "b": [example(snippets=b"or not")], "c": []}
    write_sqlite(Path("text.sqlite"), {"train": speeches, "test": speeches})
    assert "Model: lstm" in fedlane("run --data text.sqlite --rounds 1 --out b").out
    assert fl.simulation.load_run("b").final["test/num_examples"] == 3


def test_plays_get_an_lstm_that_ignores_padding(fedlane):
    Path("plays.txt").write_text("ANNE:\nabcabcabcabc\n\nBEN:\nabcabcabc\n\n" * 5)
    assert "Model: lstm" in fedlane("run --data plays.txt --rounds 1 --out default").out
    flags = "--model 'lstm(16)' --client-optimizer 'adam(0.02)' --epochs 10 --batch-size 4"
    fedlane(f"run --data plays.txt {flags} --rounds 6 --out a")
    # Padding fills most of each row. Of the rest, only where a speech ends cannot be known.
    assert 0.85 < final() < 0.97
    assert fl.simulation.load_run("a")["test/loss"][0] == pytest.approx(np.log(90), rel=0.02)
    assert "one class for a row" in fedlane("predict a --data plays.txt", 1).err


@pytest.mark.parametrize(("flag", "scaled"), [("", True), ("--no-scale-label", False)])
def test_a_regression_is_read_once_and_as_load_table_reads_it(fedlane, monkeypatch, flag, scaled):
    train, _ = fl.simulation.datasets.load_table(
        "patients.csv", client_column="site", label_column="dose", scale_label=scaled
    )
    reader = mock.Mock(wraps=sources.read_delimited)
    monkeypatch.setattr(sources, "read_delimited", reader)
    columns = "--client-column site --label-column dose"
    fedlane(f"run --data patients.csv {columns} --rounds 1 --out a {flag}")
    assert reader.call_count == 1
    history = fl.simulation.load_run("a")
    assert history.preprocessing == train.preprocessing
    assert history.configuration["train_data"]["fingerprint"] == train._fingerprint()

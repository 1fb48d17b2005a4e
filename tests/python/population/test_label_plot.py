"""The plot of labels by client."""

import io
import pickle

import matplotlib
import numpy as np
import pytest

from fedlane._src.extras import require
from fedlane.errors import DataError
from fedlane.simulation import partitioners
from fedlane.simulation.datasets import ClientData


def test_few_clients_show_their_counts_and_literal_names():
    labels = {"$\\oops$": [0, 0, 0, 2], "=1+1": [2], "empty": []}
    data = ClientData.from_arrays({name: (y, y) for name, y in labels.items()})
    figure = data.preprocess(lambda rows: rows.batch(3)).plot_labels(class_names=["$a$", "", "_b"])
    sizes, grid = figure.axes[:2]
    assert [bar.get_height() for bar in sizes.patches] == [4, 1, 0]
    assert grid.images[0].get_array().tolist() == [[0.75, 0, 0], [0.25, 1, 0]]
    assert [text.get_text() for text in grid.texts] == ["3", "1", "1"]
    drawing = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(drawing, format="svg")
    assert all(f"{text}</text>" in drawing.getvalue() for text in [*labels, "$a$", "_b"])
    assert pickle.loads(pickle.dumps(figure))._repr_png_().startswith(b"\x89PNG")


def test_thousands_of_clients_are_ordered_into_blocks():
    y = np.arange(6000) % 10
    grid = partitioners.shards((y, y), 3000, 1).plot_labels().axes[1]
    assert np.array_equal(grid.images[0].get_array(), np.repeat(np.eye(10), 50, axis=1))
    assert grid.get_xlabel().startswith("3,000 clients")


def test_a_huge_population_is_sampled():
    data = ClientData.from_clients_and_tf_fn(range(10**6), lambda name: {"digit": [name[-1]]})
    grid = data.plot_labels("digit", max_clients=200).axes[1]
    assert grid.images[0].get_array().shape == (10, 200)
    assert grid.get_xlabel().startswith("A random 200 of 1,000,000 clients")


def test_targets_that_are_not_classes_need_a_function():
    data = ClientData.from_arrays({"a": ([1, 2, 3, 4], [0.1, 0.2, 0.3, 0.9])})
    with pytest.raises(DataError, match=r"client 'a': .*not a class; label="):
        data.plot_labels()
    grid = data.plot_labels(lambda x, y: y > 0.5).axes[1]
    assert grid.images[0].get_array().tolist() == [[0.75], [0.25]]


def test_a_missing_extra_gives_the_install_command():
    with pytest.raises(ImportError, match=r"needs not_there.*pip install 'fedlane\[plot\]'"):
        require("not_there.figure", "plot")

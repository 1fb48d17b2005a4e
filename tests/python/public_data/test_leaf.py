import json
import tracemalloc

import numpy as np
import pytest

from fedlane._src.readers import spool
from fedlane.errors import DataError, FedlaneWarning
from fedlane.simulation.datasets import read_leaf
from public_data.common import columns, pairs, softmax_regression, train
from public_data.formats import leaf, write_leaf

CLIENTS = {"x": ([[0.5, 1], [2, -3]], [0.0, 1.0]), "y": ([], []), "José": ([[4, 5]], [2])}
ROWS = {"x": [([0.5, 1], 0), ([2, -3], 1)], "y": [], "José": [([4, 5], 2)]}
TEXT = json.dumps(leaf(CLIENTS), ensure_ascii=False)


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode(),
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.replace("é", "e\u0301", 1).encode(),
        json.dumps(json.loads(TEXT, parse_int=str, parse_float=str)).encode(),
        json.dumps({**leaf(CLIENTS), "hierarchies": []}, indent=1, sort_keys=True).encode(),
        json.dumps({"user_data": leaf(CLIENTS)["user_data"]}).encode(),
    ],
    ids=["plain", "mark", "utf-16", "accent", "quoted", "indented", "bare"],
)
def test_ordinary_files(tmp_path, content):
    (tmp_path / "a.JSON").write_bytes(content)
    data = read_leaf(tmp_path)
    assert list(pairs(data).items()) == list(ROWS.items())
    assert [data.num_examples(name) for name in data] == [2, 0, 1]
    for name in data:
        spec = data[name].element_spec
        assert [(s.shape, s.dtype) for s in spec] == [((2,), np.float32), ((), np.int32)]


def test_a_folder_is_merged(tmp_path):
    write_leaf(tmp_path / "0.json", {"7": ([[1]], [1]), "007": ([[2]], [2])})
    write_leaf(tmp_path / "1.json", {"a": ([[3]], [2.5])})
    (tmp_path / "._0.json").write_bytes(b"\0\5\26\7")
    data = read_leaf(tmp_path)
    assert pairs(data) == {"7": [([1], 1)], "007": [([2], 2)], "a": [([3], 2.5)]}
    assert columns(data["7"])[1].dtype == np.float32
    write_leaf(tmp_path / "2.json", {"7": ([[4]], [4])})
    with pytest.warns(FedlaneWarning, match="such as '7', are in several files"):
        joined = read_leaf(tmp_path)
    assert pairs(joined)["7"] == [([1], 1), ([4], 4)]
    assert joined._fingerprint() != data._fingerprint()


def test_text(tmp_path):
    data = read_leaf(write_leaf(tmp_path / "a.json", {"a": (["abc", "a\ré"], ["d", " "])}))
    assert pairs(data) == {"a": [([64, 42, 21], 1), ([64, 86, 87], 14)]}
    assert [column.dtype for column in columns(data["a"])] == [np.int32] * 2
    tweet = ["1467810369", "Mon Apr 06", "NO_QUERY", "someone", "good morning"]
    data = read_leaf(write_leaf(tmp_path / "a.json", {"a": ([tweet], [1])}))
    assert list(data["a"]) == [(tweet, 1)]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("-3", "null", r"client 'x': x\[1\]\[1\] is null"),
        ("-3", "NaN", r"x\[1\]\[1\] is nan"),
        ("-3", "1e39", r"1e\+39, not a finite float32"),
        ("-3", '"n/a"', r"x\[1\] is \[2, 'n/a'\]"),
        ("2, -3", "2", r"x\[1\] has shape \(1,\)"),
        ("4, 5", "4", r"shape \(1,\) in client 'José', but .* \(2,\) in client 'x'"),
        ("0.0, 1.0", "0", "x has 2 rows, but y has 1"),
        ("[2, 0, 1]", "[2, 0, 9]", "'José': num_samples says 9"),
        ("[2, 0, 1]", "[2]", "a number for each of users"),
        ('["x", ', '["z", ', "'z' is in users, but not in user_data"),
        ('["x", ', "[", "'x' is in user_data, so it must be in users once"),
        ('"José": {', '"x": {', "the key 'x' twice"),
        ('"y": [2]', '"label": [2]', "'José': it must be an object with x and y"),
        ("user_data", "data", "not in LEAF's format"),
        ("}}}", "}", "not valid JSON.*line 1"),
        ("-3", "[" * 100_000, "not valid JSON"),
    ],
    ids=lambda value: value[:12],
)
def test_bad_files(tmp_path, old, new, message):
    (tmp_path / "a.json").write_bytes(TEXT.replace(old, new).encode())
    with pytest.raises(DataError, match=message):
        read_leaf(tmp_path / "a.json")


def test_what_is_not_read_is_named(tmp_path):
    (tmp_path / "train").mkdir()
    with pytest.raises(DataError, match="one of its folders: train"):
        read_leaf(tmp_path)
    with (tmp_path / "a.json").open("wb") as file:
        file.truncate(2**31 + 1)
    with pytest.raises(DataError, match="the limit is 2,147,483,648"):
        read_leaf(tmp_path)
    (tmp_path / "a.json").write_bytes(TEXT.replace('"y": [2]', '"y": [2], "w": [1]').encode())
    with pytest.warns(FedlaneWarning, match=r"not \['w'\]"):
        read_leaf(tmp_path)


def test_memory_follows_one_file_and_not_the_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(spool, "_MEMORY_BYTES", 0)
    for i in range(20):
        write_leaf(tmp_path / f"{i}.json", {f"{i}_{k}": ([[i] * 5000], [k]) for k in range(5)})
    tracemalloc.start()
    data = read_leaf(tmp_path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < len(data) * 5000 * 4 / 2
    assert pairs(data.select(["19_4"])) == {"19_4": [([19] * 5000, 4)]}


def test_it_trains(tmp_path):
    x = np.random.default_rng(0).normal(size=(4, 30, 3))
    clients = {str(i): (rows.tolist(), (rows.argmax(1) * 1.0).tolist()) for i, rows in enumerate(x)}
    data = read_leaf(write_leaf(tmp_path / "a.json", clients)).preprocess(lambda d: d.batch(10))
    history, _ = train(softmax_regression(3, 3), dict(data), 0.5, 10)
    assert history[-1]["accuracy"] > 0.9

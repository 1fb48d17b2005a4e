import contextlib
import os
import pickle
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import pytest

from fedlane._src.readers import spool
from fedlane.errors import DataError, FedlaneWarning
from fedlane.simulation.datasets import read_leaf, read_tff_hdf5, read_tff_sqlite
from public_data.common import columns
from public_data.formats import example, write_hdf5, write_leaf, write_sqlite


def test_records_that_tensorflow_wrote(tmp_path):
    tf = pytest.importorskip("tensorflow")
    rows = [(b"a\0", [0.1, -2.5], -(2**63)), (b"", [3e38, 0.0], 2**63 - 1)]
    records = [
        tf.train.Example(
            features={
                "feature": {
                    "text": {"bytes_list": {"value": [text]}},
                    "floats": {"float_list": {"value": floats}},
                    "größe": {"int64_list": {"value": [number]}},
                }
            }
        ).SerializeToString()
        for text, floats, number in rows
    ]
    read = columns(read_tff_sqlite(write_sqlite(tmp_path / "db", {"N/A": {"a": records}}))["a"])
    spec = {
        "floats": tf.io.FixedLenFeature([2], tf.float32),
        "größe": tf.io.FixedLenFeature([], tf.int64),
        "text": tf.io.FixedLenFeature([], tf.string),
    }
    assert list(read) == list(spec)
    for name, tensor in tf.io.parse_example(records, spec).items():
        np.testing.assert_array_equal(read[name], tensor.numpy(), strict=True)


@pytest.mark.parametrize("index", [True, False])
def test_splits_and_ids(tmp_path, index):
    clients = {"7": [example(v=1), example(v=2)], "O'Neil": [], "007": [example(v=3)]}
    splits = {"train": clients, "test": {"7": [example(v=4)]}}
    path = write_sqlite(tmp_path / "what? #1 50%.sqlite", splits, index)
    with pytest.warns(FedlaneWarning, match=r"splits \['test', 'train'\]"):
        data = read_tff_sqlite(path)
    values = [(name, [row["v"] for row in data[name]]) for name in data]
    assert values == [("007", [3]), ("7", [1, 2]), ("O'Neil", [])]
    assert data["O'Neil"].element_spec == data["7"].element_spec
    test = read_tff_sqlite(path, "test")
    assert [row["v"] for row in test["7"]] == [4]
    assert test._fingerprint() != data._fingerprint()
    with pytest.raises(DataError, match="not 'valid'"):
        read_tff_sqlite(path, "valid")


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (b"\xff\xff", "not a serialized tf.train.Example"),
        (None, "not a serialized tf.train.Example"),
        (example(w=1), r"example 0 has the features \['w'\]"),
        (example(v=[1, 2]), "'v' of example 0 .* length 2"),
        (example(v=1.0), "'v' of example 0 is a float_list"),
    ],
)
def test_a_bad_record_is_named_when_its_client_is_read(tmp_path, record, message):
    path = write_sqlite(tmp_path / "db", {"train": {"a": [example(v=1)], "b": [record]}})
    data = read_tff_sqlite(path)
    assert len(data["a"]) == 1
    with pytest.raises(DataError, match=f"client 'b'.*{message}"):
        data["b"]


def test_a_pixel_out_of_range_does_not_wrap(tmp_path):
    record = example(image=[256] * 3072, label=0, coarse_label=0)
    with pytest.raises(DataError, match="256, which is no uint8"):
        read_tff_sqlite(write_sqlite(tmp_path / "db", {"train": {"a": [record]}}))["a"]


def test_bad_databases(tmp_path):
    path = write_sqlite(tmp_path / "db", {"train": {"a": [example(v=1)]}})
    opened = read_tff_sqlite(path)
    for change, message in [
        ("UPDATE client_metadata SET num_examples = 2", "says 2 examples, but there are 1"),
        ("DROP TABLE client_metadata", "no table 'client_metadata'"),
    ]:
        with contextlib.closing(sqlite3.connect(path)) as database, database:
            database.execute(change)
        with pytest.raises(DataError, match=message):
            read_tff_sqlite(path)["a"]
    for content, message in (path.read_bytes()[:200], "malformed"), (b"a,b", "not an SQLite"):
        path.write_bytes(content)
        with pytest.raises(DataError, match=message):
            read_tff_sqlite(path)
    with pytest.raises(DataError, match="changed or removed"):
        opened["a"]


def test_rows_that_cannot_be_found_by_their_ids(tmp_path):
    path = write_sqlite(tmp_path / "db", {"train": {"a": [example(v=1)] * 3}}, index=False)
    with contextlib.closing(sqlite3.connect(path)) as database:
        query = "SELECT (rootpage - 1) * page_size FROM sqlite_master, pragma_page_size"
        (page,) = database.execute(f"{query} WHERE name = 'examples'").fetchone()
    sound = path.read_bytes()
    # A cell begins with its size and its id. Out of order, a scan sees it and a search does not.
    first_id = page + int.from_bytes(sound[page + 8 : page + 10], "big") + 1
    path.write_bytes(sound[:first_id] + b"\x09" + sound[first_id + 1 :])
    with pytest.raises(DataError, match="says 3 examples, but there are 2"):
        read_tff_sqlite(path)["a"]

    path.write_bytes(sound)
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        database.execute("ALTER TABLE examples ADD COLUMN rowid")
    with pytest.raises(DataError, match="rowid of None"):
        read_tff_sqlite(path)


def test_hdf5(tmp_path):
    pixels = np.random.default_rng(0).random((2, 28, 28)).astype(">f4")
    snippets = np.array([b"to be", b"or not"], h5py.string_dtype())
    features = {"pixels": pixels, "label": np.int32([3, 4]), "snippets": snippets}
    empty = {name: values[:0] for name, values in features.items()}
    data = read_tff_hdf5(write_hdf5(tmp_path / "f.h5", {"7": features, "007": empty}))
    assert [(name, data.num_examples(name)) for name in data] == [("007", 0), ("7", 2)]
    read = columns(data["7"])
    assert list(read) == sorted(features)
    assert [column.dtype for column in read.values()] == [np.int32, np.float32, object]
    np.testing.assert_equal(dict(read), features)


def test_bad_hdf5(tmp_path):
    clients = {"a": {"x": [1], "y": [1]}, "short": {"x": [1, 2], "y": [1]}, "other": {"z": [1]}}
    path = write_hdf5(tmp_path / "f.h5", clients)
    with h5py.File(path, "a") as file:
        file.create_dataset("examples/huge/x", (2**40,), "f4", chunks=(1024,))
        file["examples/linked"] = h5py.ExternalLink(write_hdf5(tmp_path / "g.h5", clients), "/")
        file["examples/flat"] = [1]
    data = read_tff_hdf5(path)
    for client, message in [
        ("short", "arrays of one length"),
        ("other", r"has the features \['z'\]"),
        ("huge", "the limit is 2 GiB"),
        ("linked", "stored in another file"),
        ("flat", "is not a group"),
    ]:
        with pytest.raises(DataError, match=message):
            data[client]
    with pytest.raises(DataError, match="no group 'examples'"):
        read_tff_hdf5(write_hdf5(tmp_path / "empty.h5", {}))
    path.write_bytes(path.read_bytes()[:1000])
    with pytest.raises(DataError, match="truncated"):
        read_tff_hdf5(path)


@pytest.mark.parametrize("read", [read_tff_sqlite, read_tff_hdf5, read_leaf])
def test_what_is_no_file(tmp_path, read):
    with pytest.raises(DataError, match="No such file"):
        read(tmp_path / "absent")
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(DataError, match="not a regular file"):
        read(tmp_path / "pipe")


FORKING = """
import os, pickle, sys
from fedlane._src.readers import spool
spool._MEMORY_BYTES = 0
sources = pickle.load(sys.stdin.buffer)
for data in sources:
    data["0"]
child = os.fork()
right = all(
    (row["y"] if isinstance(row, dict) else row[1]) == int(name)
    for data in sources for name in data for row in data[name]
)
if not child:
    os._exit(not right)
print(right, os.waitpid(child, 0)[1], "tensorflow" in sys.modules)
"""


def test_clients_load_in_any_thread_and_process(tmp_path, monkeypatch):
    monkeypatch.setattr(spool, "_MEMORY_BYTES", 0)
    monkeypatch.chdir(tmp_path)
    numbers = range(40)
    write_sqlite("f.sqlite", {"train": {str(i): [example(y=i)] for i in numbers}})
    write_hdf5("f.h5", {i: {"y": [i]} for i in numbers})
    path = write_leaf(tmp_path / "f.json", {str(i): ([[0]], [i]) for i in numbers})
    sources = read_tff_sqlite("f.sqlite"), read_tff_hdf5("f.h5"), read_leaf(path)
    monkeypatch.chdir("/")
    with ThreadPoolExecutor(4) as pool:
        for data, key in zip(sources, ("y", "y", 1), strict=True):
            loaded = pool.map(data.__getitem__, map(str, numbers))
            assert [columns(dataset)[key][0] for dataset in loaded] == list(numbers)
    run = subprocess.run(
        [sys.executable, "-c", FORKING],
        input=pickle.dumps(sources),
        capture_output=True,
        timeout=60,
    )
    assert run.stdout == b"True 0 False\n", run.stderr.decode()


def test_a_schema_that_is_not_text(tmp_path):
    path = write_sqlite(tmp_path / "a", {"train": {"a": [example(label=1)]}})
    path.write_bytes(path.read_bytes().replace(b"CREATE TABLE ex", b"CREATE T\xaaBLE ex"))
    with pytest.raises(DataError, match="cannot read"):
        read_tff_sqlite(path)

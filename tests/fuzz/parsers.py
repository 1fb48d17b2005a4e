"""Every parser in the Python package, as a function of bytes, with valid samples to start from.

Each is given an empty folder. It may return, or raise a FedlaneError.
"""

import argparse
import asyncio
import gzip
import hashlib
import io
import json
import shutil
import struct
import tarfile
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np
import openpyxl
import pyarrow
import pyarrow.parquet
import safetensors.numpy

import fedlane as fl
from experiments import stored_values
from fedlane._src.cli import catalog, messages, options
from fedlane._src.datasets.idx import read_idx
from fedlane._src.program import state_file, state_tree
from fedlane._src.readers import tf_example
from fedlane._src.recipes.saved_recipe import Recipe
from fedlane._src.specs import FLOAT32, TensorType
from fedlane._src.tracing.trace import Trace
from fedlane.simulation import datasets
from public_data import formats
from tables import samples

STORED = Path(stored_values.__file__).parent / "fixtures/version_1"
SHEET = "xl/worksheets/sheet1.xml"


class Target(NamedTuple):
    parse: Callable
    # A function of an empty folder.
    samples: Callable


TARGETS = {}


def target(make_samples):
    def register(parse):
        TARGETS[parse.__name__] = Target(parse, make_samples)
        return parse

    return register


def put(path, data):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(data)
    return path


def written(write):
    stream = io.BytesIO()
    write(stream)
    return stream.getvalue()


def as_json(value):
    return json.dumps(value).encode()


def read_clients(data):
    """Rows are made only when they are asked for."""
    for client in data.client_ids[:3]:
        next(iter(data[client].batch(8)), None)


def read_table(path, **given):
    train, test = datasets.load_table(path, **given)
    read_clients(train)
    read_clients(test)
    if (fitted := train.preprocessing) is not None:
        fitted.describe()
        assert datasets.Preprocessing.from_json(fitted.to_json()) == fitted


IDX = b"\0\0\x08\x02" + struct.pack(">II", 2, 3) + bytes(6)


@target(lambda _: [IDX, gzip.compress(IDX), b"\0\0\x0d\x01" + struct.pack(">If", 1, 2)])
def idx(data, folder):
    read_idx(put(folder / "images", data))


def cifar_samples(_):
    def write(stream):
        with tarfile.open(fileobj=stream, mode="w") as archive:
            for name in [*(f"data_batch_{i}" for i in range(1, 6)), "test_batch"]:
                member = tarfile.TarInfo(f"{name}.bin")
                member.size = 3073
                archive.addfile(member, io.BytesIO(bytes(member.size)))

    return [written(write), gzip.compress(written(write))]


@target(cifar_samples)
def cifar10(data, folder):
    put(folder / "cifar-10-binary.tar.gz", data)
    datasets.cifar10.load_arrays(folder)


EXAMPLE = formats.example(label=3, pixels=[0.5, 1.0], text=b"to be")


@target(lambda _: [EXAMPLE, formats.example(label=3, pixels=np.zeros(784))])
def example(data, _):
    tf_example.parse_columns([data, data], tf_example.infer_schema(data))


def sqlite_samples(folder):
    splits = {"train": {"a": [EXAMPLE] * 2, "b": [EXAMPLE]}}
    return [formats.write_sqlite(folder / f"{i}", splits, i).read_bytes() for i in (0, 1)]


@target(sqlite_samples)
def sqlite(data, folder):
    read_clients(datasets.read_tff_sqlite(put(folder / "a.sqlite", data)))


HDF5_CLIENT = {"label": ["<i4", 2], "pixels": [">f4", 2, 3], "text": ["T", 2], "word": ["S3", 2]}
HDF5_LAYOUTS = [
    {"examples": {"a": HDF5_CLIENT, "b": HDF5_CLIENT | {"label": ["<i4,f8", 2]}, "c": "a"}},
    {"examples": {"a": {"x": ["?", 0], "y": ["V<u2", 0]}, "b": {"x": None, "y": 3}, "c": "o:/"}},
]


def write_hdf5(group, layout):
    """A dict is a group, a list an array's type and shape, and a text a link."""
    for name, member in layout.items():
        key = name.encode(errors="surrogateescape")
        if isinstance(member, dict):
            write_hdf5(group.create_group(key), member)
        elif isinstance(member, list):
            kind, *shape = member
            if kind == "T" or kind.startswith("V"):
                kind = h5py.string_dtype() if kind == "T" else h5py.vlen_dtype(kind[1:])
            # Only the largest sizes are stated and never allocated: the reader must refuse them.
            group.create_dataset(key, [size if size > 2**32 else size % 9 for size in shape], kind)
        elif isinstance(member, str):
            file, _, path = member.rpartition(":")
            group[key] = h5py.ExternalLink("absent.h5", path) if file else h5py.SoftLink(path)
        else:
            group[key] = h5py.Empty("f") if member is None else member


@target(lambda _: [as_json(layout) for layout in HDF5_LAYOUTS])
def hdf5(data, folder):
    """A sound file of any layout. Its bytes are the HDF5 library's to parse."""
    try:
        layout = json.loads(data)
        with h5py.File(folder / "a.h5", "w") as root:
            write_hdf5(root, layout)
    except Exception:
        return
    read_clients(datasets.read_tff_hdf5(folder / "a.h5"))


PLAY = "ROMEO:\nBut, soft!\nWhat light\u2014\n\nJULIET:\nAy me!\n\nROMEO:\nShe speaks:\n"


@target(lambda _: [PLAY.encode(), PLAY.encode("utf-16"), gzip.compress(PLAY.encode())])
def plays(data, folder):
    read_clients(datasets.read_plays(put(folder / "plays.txt", data), 8))


LEAF_CLIENTS = [([[0.5, 1], [2, 3]], [0, 1]), (["to be", "or no"], ["t", "t"])]


@target(lambda _: [as_json(formats.leaf({"a": rows, "b": rows})) for rows in LEAF_CLIENTS])
def leaf(data, folder):
    read_clients(datasets.read_leaf(put(folder / "leaf.json", data)))


TABLE_OPTIONS = [
    samples.COLUMNS,
    {"client_column": 0, "label_column": -1},
    {"client_column": 0, "label_column": 1, "task": "regression", "scale_label": True},
    {"label_column": -1, "header": False, "decimal": ",", "day_first": True},
]
GERMAN = "Studie 7\n\nsite;kg;am;outcome\nA;1.234,5;01.02.2024;1\nB;(12);13.02.2024;0\nA;5;;1\n"


def text_samples(_):
    tabs = samples.as_csv([samples.HEADER, *samples.ROWS], "\t").encode("utf-16")
    texts = [samples.CLEAN.encode(), GERMAN.encode(), tabs, b"1 2.5 0\n1 ? 1\n2 3e4 1\n"]
    return [text + b"\n" * i for text in texts for i in range(len(TABLE_OPTIONS))]


@target(text_samples)
def delimited(data, folder):
    read_table(put(folder / "a.csv", data), **TABLE_OPTIONS[len(data) % len(TABLE_OPTIONS)])


CELLS = [
    ["1,234.5", "(12)", "-3e4", "", "NA"],
    ["$5", "$ 1 000", "-$0.5"],
    ["70 kg", "1.234,5 kg", "12%"],
    ["2024-01-15", "2024-02-29T10:00:00+01:00", "2024-03-01 23:59:59.5Z"],
    ["13/02/2024", "1.2.24 10:30 PM", "3 March 2024", "Mar 3, 2024"],
    ["yes", "no", "TRUE"],
]


@target(lambda _: ["\n".join(cells).encode() for cells in CELLS])
def cells(data, _):
    """One column, with no file around it."""
    column = data.decode(errors="replace").split("\n")
    labels = [i % 2 for i in range(len(column))]
    read_table(pyarrow.table({"x": column, "y": labels}), test_fraction=0)


def typed_table():
    columns = zip(samples.HEADER, zip(*samples.ROWS, strict=True), strict=True)
    return pyarrow.table(dict(columns) | {"age": range(len(samples.ROWS))})


def workbook():
    book = openpyxl.Workbook()
    book.active.append(samples.HEADER)
    for number, row in enumerate(samples.ROWS[:4]):
        book.active.append([row[0], number, *row[2:]])
    return written(book.save)


WORKBOOK = workbook()


def binary_samples(_):
    arrays = {
        "site": np.arange(6) % 2,
        "x": np.ones((6, 2, 2), np.uint8),
        "outcome": np.arange(6.0),
    }
    return [
        WORKBOOK,
        written(lambda stream: np.savez(stream, **arrays)),
        written(lambda stream: np.savez_compressed(stream, **arrays)),
        written(lambda stream: pyarrow.parquet.write_table(typed_table(), stream)),
    ]


@target(binary_samples)
def binary_table(data, folder):
    read_table(put(folder / "table", data), **samples.COLUMNS)


@target(lambda _: [zipfile.ZipFile(io.BytesIO(WORKBOOK)).read(SHEET)])
def sheet(data, folder):
    """Inside a sound archive, whose checksums would stop any other change."""
    with zipfile.ZipFile(io.BytesIO(WORKBOOK)) as old, zipfile.ZipFile(folder / "a", "w") as new:
        for name in old.namelist():
            new.writestr(name, data if name == SHEET else old.read(name))
    read_table(folder / "a", **samples.COLUMNS)


def fitted_samples(_):
    train, _ = datasets.load_table(typed_table(), **samples.COLUMNS)
    return [as_json(train.preprocessing.to_json())]


@target(fitted_samples)
def preprocessing(data, _):
    try:
        fields = json.loads(data)
    except (ValueError, RecursionError):
        return
    fitted = datasets.Preprocessing.from_json(fields)
    fitted.describe()
    fitted.transform(typed_table())


CALLS = {
    "optimizers": "adam(1e-3, beta_1=1/2)",
    "aggregators": "clipping_factory(2 ** -1, MeanFactory())",
    "samplers": "uniform(3)",
    "others": "[1, -2.5, ('a', None), {0: True}, ClientWeighting.UNIFORM, max(1, log(2))]",
    "partitioners": "lambda r: 0.1 * 0.5 ** (r // 2) if r < 9 else cos(pi)",
}


@target(lambda _: [f"{kind} {text}".encode() for kind, text in CALLS.items()])
def call(data, _):
    kind, _, text = data.decode(errors="surrogateescape").partition(" ")
    if kind in CALLS:
        with messages.blaming("aggregator"):
            catalog.interpreter(kind, text).value(text)


@target(lambda _: [b"ij,jk->ik|23,31", b"...ii,...j , k|1233,22,0", b"bA,,bA->|12,,32"])
def einsum(data, _):
    """Subscripts, then a digit for each axis of each operand. NumPy must give the same shape."""
    subscripts, _, sizes = data.decode(errors="replace").partition("|")
    shapes = [tuple(ord(size) % 4 for size in text[:5]) for text in sizes.split(",")[:4]]
    with Trace() as trace:
        result = fl.ops.einsum(subscripts, *(trace.input(TensorType(FLOAT32, s)) for s in shapes))
    # NumPy refuses spaces only inside "..." and "->".
    expected = np.einsum(subscripts.replace(" ", ""), *map(np.ones, shapes), optimize=False)
    assert result.shape == expected.shape


SETTINGS = b"""data = "fashion_mnist"
out = "runs/a"
rounds = 3
seeds = "0-2,7"
test-fraction = "1/3"
drop-columns = ["a", 2]
client-optimizer = "sgdm(0.1)"
model = "~/own.py:build(3)"
"""


@target(lambda _: [SETTINGS])
def settings(data, folder):
    flags = dict.fromkeys(options.by_key()) | {"config": str(put(folder / "a.toml", data))}
    options.to_toml(options.resolve(argparse.Namespace(**flags)))


def signed(content):
    """With the checksum that it should have, so that what lies behind that check is reached."""
    before, key, after = content.partition(rb"\"sha256\":\"")
    checksum = hashlib.sha256(before + key + b"0" * 64 + after[64:]).hexdigest()
    return before + key + checksum.encode() + after[64:] if key else content


@target(lambda _: [(STORED / "state.safetensors").read_bytes()])
def state(data, folder):
    fl.simulation.load_state(put(folder / "state", signed(data)))


def with_tree(tree, tensors):
    entry = f'{{"version":{state_file.VERSION},"sha256":"{"0" * 64}","value":{tree}}}'
    return signed(safetensors.numpy.save(tensors, {"fedlane": entry}))


STATE = state_tree.encode(stored_values.every_kind())
CHECKPOINT = state_tree.encode(
    fl.simulation.load_state(STORED / "run/checkpoints/round_3.safetensors")
)


@target(lambda _: [as_json(STATE[0])])
def state_values(data, folder):
    content = with_tree(data.decode(errors="replace"), STATE[1])
    fl.simulation.load_state(put(folder / "state", content))


@target(lambda _: [as_json(CHECKPOINT[0])])
def checkpoint(data, folder):
    content = with_tree(data.decode(errors="replace"), CHECKPOINT[1])
    put(folder / "checkpoints/round_3.safetensors", content)
    shutil.copy(STORED / "run/run.json", folder)
    fl.simulation.load_run(folder)


@target(lambda _: [(STORED / "command_run/model.json").read_bytes()])
def marker(data, folder):
    put(folder / "model.json", data)
    Recipe.read(folder)


@target(lambda _: [b'key,loss,"a,b"\r\n0,0.5,\'=1\r\n1,0.25,"[1, 2]"\r\n2,0'])
def released_csv(data, folder):
    manager = fl.program.CSVFileReleaseManager(put(folder / "metrics.csv", data))
    asyncio.run(manager.release({"loss": 1.0}, 2))

"""Small files in the real formats."""

import contextlib
import json
import sqlite3
import struct

import numpy as np


def _varint(value):
    value, out = value % 2**64, b""
    while value > 127:
        value, out = value >> 7, out + bytes([value & 127 | 128])
    return out + bytes([value])


def _field(number, payload):
    return _varint(number << 3 | 2) + _varint(len(payload)) + payload


def example(**features):
    """A tf.train.Example, from the wire format's specification."""
    entries = b""
    for name, value in features.items():
        values = np.ravel(value).tolist()
        if isinstance(value, bytes):
            feature = _field(1, _field(1, value))
        elif isinstance(values[0], float):
            feature = _field(2, _field(1, struct.pack(f"<{len(values)}f", *values)))
        else:
            feature = _field(3, _field(1, b"".join(map(_varint, values))))
        entries += _field(1, _field(1, name.encode()) + _field(2, feature))
    return _field(1, entries)


def write_sqlite(path, splits, index=True):
    """`splits` is {split: {client: records}}."""
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        database.executescript(
            "CREATE TABLE examples (split_name TEXT, client_id TEXT, serialized_example_proto);"
            "CREATE TABLE client_metadata (client_id TEXT, split_name TEXT, num_examples INTEGER);"
            + "CREATE INDEX by_client ON examples (split_name, client_id);"
            * index
        )
        for split, clients in splits.items():
            for client, records in clients.items():
                rows = [(split, client, record) for record in records]
                database.executemany("INSERT INTO examples VALUES (?, ?, ?)", rows)
                database.execute(
                    "INSERT INTO client_metadata VALUES (?, ?, ?)", (client, split, len(rows))
                )
    return path


def write_hdf5(path, clients):
    """`clients` is {client: {feature: values}}."""
    import h5py  # Here, so that the other writers do without it.

    with h5py.File(path, "w") as file:
        for client, features in clients.items():
            for name, values in features.items():
                file[f"examples/{client}/{name}"] = values
    return path


def idx_bytes(array):
    """An IDX file of unsigned bytes, as MNIST's are."""
    header = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
    return header + array.astype(np.uint8).tobytes()


def leaf(clients):
    return {
        "users": list(clients),
        "num_samples": [len(y) for _, y in clients.values()],
        "user_data": {name: {"x": x, "y": y} for name, (x, y) in clients.items()},
    }


def write_leaf(path, clients):
    path.write_text(json.dumps(leaf(clients)))
    return path

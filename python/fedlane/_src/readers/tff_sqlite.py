"""TFF's SQLite files: a table `examples` of `tf.train.Example`s, and a table `client_metadata`."""

from __future__ import annotations

import array
import collections
import contextlib
import os
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fedlane._src.population.client_data import ClientData, from_loader
from fedlane._src.readers import source_files, tf_example
from fedlane._src.warn import warn
from fedlane.errors import DataError

_MAGIC = b"SQLite format 3\0"
_LOCK_SECONDS = 5.0
_RECORDS = "SELECT serialized_example_proto FROM examples WHERE "
_OF_CLIENT = _RECORDS + "split_name = ? AND client_id = ? ORDER BY rowid"


def read_tff_sqlite(path: str | os.PathLike[str], split: str | None = None) -> ClientData:
    """The clients of one split of a TFF SQLite file, sorted by id, each read when it is needed.

    `split` is by default the file's only one, or else "train". Rows are `OrderedDict`s of features
    sorted by name: int64, float32 or bytes, each a scalar or a vector of one length. TFF's EMNIST
    and CIFAR-100 get their own shapes and types.
    """
    return read_split(path, split, None)


def read_split(
    path: str | os.PathLike[str], split: str | None, schema: tf_example.Schema | None
) -> ClientData:
    file = source_files.regular_file(path)
    loader = _Loader(file, _choose_split(file, split), schema)
    ids = sorted(loader.sizes)
    return from_loader(
        ids,
        loader,
        sizes=[loader.sizes[client_id] for client_id in ids],
        fingerprint=f"{source_files.fingerprint(file)}/{loader.split}",
    )


def split_names(path: str | os.PathLike[str]) -> list[str]:
    file = source_files.regular_file(path)
    with file.open("rb") as stream:
        if stream.read(len(_MAGIC)) != _MAGIC:
            hint = "; unpack it with `xz -d`" if file.suffix in (".lzma", ".xz") else ""
            raise DataError(f"{file} is not an SQLite database{hint}")
    with _connect(file) as database:
        tables = database.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall()
        for table in "examples", "client_metadata":
            if (table,) not in tables:
                raise DataError(f"it has no table {table!r}, so it is not in TFF's format")
        names = database.execute("SELECT DISTINCT split_name FROM client_metadata")
        return sorted(str(name) for (name,) in names)


def _choose_split(file: Path, split: str | None) -> str:
    names = split_names(file)
    if not names:
        raise DataError(f"{file} has no clients")
    if split is None and len(names) == 1:
        return names[0]
    if split is None and "train" in names:
        warn(
            f"{file} has the splits {names}, and only 'train' was read. To choose one, call "
            "fl.simulation.datasets.read_tff_sqlite(path, split)."
        )
        return "train"
    if split is None or split not in names:
        raise DataError(f"{file} has the splits {names}; split must be one of them, not {split!r}")
    return split


class _Loader:
    def __init__(self, file: Path, split: str, schema: tf_example.Schema | None) -> None:
        self._file, self._version, self.split = file, source_files.version(file), split
        with _connect(file) as database:
            self.sizes = _read_sizes(database, split)
            self._schema = schema or _infer_schema(database, split)
            self._row_ids = None if _has_index(database) else _index_rows(database, split)

    def __call__(self, client_id: str) -> Any:
        source_files.require_unchanged(self._file, self._version)
        with _connect(self._file) as database:
            if self._row_ids is None:
                rows = database.execute(_OF_CLIENT, (self.split, client_id)).fetchall()
            else:
                rows = [
                    row
                    for row_id in self._row_ids.get(client_id, ())
                    for row in database.execute(_RECORDS + "rowid = ?", (row_id,))
                ]
            if len(rows) != self.sizes[client_id]:
                raise DataError(
                    f"client_metadata says {self.sizes[client_id]:,} examples, but there are "
                    f"{len(rows):,}"
                )
            return tf_example.parse_columns((record for (record,) in rows), self._schema)


@contextlib.contextmanager
def _connect(file: Path) -> Iterator[sqlite3.Connection]:
    """A connection serves one read, since it may cross neither a thread nor a fork."""
    try:
        database = sqlite3.connect(f"{file.as_uri()}?mode=ro", timeout=_LOCK_SECONDS, uri=True)
        with contextlib.closing(database):
            yield database
    # SQLite's own complaint may quote bytes that are not text.
    except (sqlite3.Error, UnicodeDecodeError, DataError) as error:
        raise DataError(f"cannot read {file}: {error}") from None


def _read_sizes(database: sqlite3.Connection, split: str) -> dict[str, int]:
    query = "SELECT client_id, num_examples FROM client_metadata WHERE split_name = ?"
    sizes: dict[str, int] = {}
    for client_id, size in database.execute(query, (split,)):
        if not isinstance(size, int) or size < 0 or sizes.setdefault(str(client_id), size) != size:
            raise DataError(f"client_metadata has no single count of examples for {client_id!r}")
    return sizes


def _infer_schema(database: sqlite3.Connection, split: str) -> tf_example.Schema:
    first = database.execute(_RECORDS + "split_name = ? LIMIT 1", (split,)).fetchone()
    if first is None:
        raise DataError(f"the split {split!r} has no examples")
    return tf_example.infer_schema(first[0])


def _has_index(database: sqlite3.Connection) -> bool:
    plan = database.execute(f"EXPLAIN QUERY PLAN {_OF_CLIENT}", ("", ""))
    return any("client_id=" in step[-1] for step in plan)


def _index_rows(database: sqlite3.Connection, split: str) -> dict[str, array.array[int]]:
    """TFF's own writer makes no index, and without one each client would cost a full scan."""
    row_ids: dict[str, array.array[int]] = collections.defaultdict(lambda: array.array("q"))
    query = "SELECT rowid, client_id FROM examples WHERE split_name = ? ORDER BY rowid"
    for row_id, client_id in database.execute(query, (split,)):
        if not isinstance(row_id, int):
            raise DataError(f"an example has a rowid of {row_id!r:.40}, not an integer")
        row_ids[str(client_id)].append(row_id)
    return dict(row_ids)

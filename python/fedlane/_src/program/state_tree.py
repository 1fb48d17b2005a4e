"""A nested value as JSON and named arrays. docs/run-files.md fixes this format for ever."""

from __future__ import annotations

import base64
import collections
import dataclasses
import functools
import json
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from fedlane._src import structure
from fedlane._src.learning import arrays
from fedlane._src.learning.arguments import a_type
from fedlane._src.learning.client_states import ClientStates
from fedlane._src.learning.model import ModelWeights
from fedlane._src.learning.state import LearningAlgorithmState, LearningProcessOutput
from fedlane._src.specs import Array
from fedlane.errors import StorageError

# The only classes that a file can name. Each is stored under its key, whatever it is called later.
_OWN_RECORDS: dict[str, Any] = {
    "fedlane.LearningAlgorithmState": LearningAlgorithmState,
    "fedlane.LearningProcessOutput": LearningProcessOutput,
    "fedlane.ModelWeights": ModelWeights,
}
_OWN_NAMES = {kind: name for name, kind in _OWN_RECORDS.items()}
_DTYPES = frozenset(
    map(np.dtype, ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8"])
)
_SEQUENCES = {"list": list, "tuple": tuple}
_MAPPINGS = {"dict": dict, "ordered_dict": OrderedDict}


def encode(value: Any) -> tuple[Any, dict[str, Array]]:
    """The JSON tree of `value`, and the arrays that it names."""
    encoder = _Encoder()
    return encoder.node(value, ""), encoder.tensors


def decode(tree: Any, tensors: Mapping[str, Array]) -> Any:
    """The inverse of `encode`. A malformed tree raises LookupError, TypeError or ValueError."""
    if not isinstance(tree, dict):
        return tree
    ((kind, content),) = tree.items()
    if kind == "array":
        return tensors[content].copy()
    if kind == "scalar":
        return tensors[content][()]
    if kind == "float":
        return _decode_float(content)
    if kind == "bytes":
        return base64.b64decode(content)
    if kind in _SEQUENCES:
        return _SEQUENCES[kind](decode(item, tensors) for item in content)
    if kind in _MAPPINGS:
        return _MAPPINGS[kind]((decode(k, tensors), decode(v, tensors)) for k, v in content)
    if kind == "record":
        fields = {key: decode(item, tensors) for key, item in content["fields"]}
        return _record(content["name"], fields)
    if kind == "client_states":
        return _decode_client_states(content, tensors)
    raise ValueError(f"unknown kind of value {kind!r}")


def record_fields(value: Any) -> dict[str, Any] | None:
    """The fields of a named tuple, a dataclass or an attrs class, or None for any other value."""
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value, strict=True))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    names = structure.record_names(value)
    return None if names is None else {name: getattr(value, name) for name in names}


class _Encoder:
    def __init__(self) -> None:
        self.tensors: dict[str, Array] = {}

    def node(self, value: Any, path: str) -> Any:
        if value is None or isinstance(value, bool | str):
            return value
        if isinstance(value, np.ndarray | np.generic) and not np.ma.isMaskedArray(value):
            kind = "array" if isinstance(value, np.ndarray) else "scalar"
            return {kind: self._tensor(value, path)}
        if type(value) is int:
            return value
        if isinstance(value, float):
            return {"float": value.hex()}
        if isinstance(value, bytes):
            return {"bytes": base64.b64encode(value).decode()}
        if isinstance(value, ClientStates):
            return {"client_states": self._client_states(value, path)}
        if (fields := record_fields(value)) is not None:
            name = _OWN_NAMES.get(type(value), type(value).__name__)
            return {"record": {"name": name, "fields": self._pairs(fields, path)}}
        if isinstance(value, dict):
            kind = "ordered_dict" if isinstance(value, OrderedDict) else "dict"
            return {kind: self._pairs(value, path)}
        if isinstance(value, list | tuple):
            items = [self.node(item, f"{path}/{i}") for i, item in enumerate(value)]
            return {"list" if isinstance(value, list) else "tuple": items}
        raise _unstorable(path, f"is {a_type(value)}")

    def _pairs(self, mapping: Mapping[Any, Any], path: str) -> list[Any]:
        return [
            [self.node(key, f"{path}/key"), self.node(item, f"{path}/{key}")]
            for key, item in mapping.items()
        ]

    def _tensor(self, value: Any, path: str) -> str:
        dtype = value.dtype.newbyteorder("=")
        if dtype not in _DTYPES:
            raise _unstorable(path, f"has dtype {value.dtype}")
        name = path[1:].encode(errors="backslashreplace").decode() or "value"
        while name in self.tensors or name == "__metadata__":
            name += f"#{len(self.tensors)}"
        self.tensors[name] = np.asarray(value, dtype, order="C")
        return name

    def _client_states(self, states: ClientStates, path: str) -> dict[str, Any]:
        """Clients whose values are alike share one tensor for each leaf, with a row each."""
        groups: dict[Any, tuple[list[int], list[Any]]] = {}
        ids = []
        for position, (client_id, value) in enumerate(states.items()):
            if not isinstance(client_id, str | int):
                raise StorageError(
                    f"Cannot save this state: the client id {client_id!r} in {path[1:] or 'it'} is "
                    "neither text nor an integer."
                )
            ids.append(client_id)
            positions, values = groups.setdefault(_form(value), ([], []))
            positions.append(position)
            values.append(value)
        text = np.frombuffer(json.dumps(ids, separators=(",", ":")).encode(), np.uint8)
        return {
            "ids": self._tensor(text, f"{path}/ids"),
            "groups": [
                {
                    "positions": self._tensor(np.array(places, np.int64), f"{path}/{i}/positions"),
                    "rows": self.node(_stack(values), f"{path}/{i}/rows"),
                }
                for i, (places, values) in enumerate(groups.values())
            ],
        }


def _form(value: Any) -> Any:
    """Equal for values that differ only in their arrays' contents."""
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype, value.shape
    if isinstance(value, dict):
        return type(value), *[(key, _form(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return type(value), *map(_form, value)
    return type(value), repr(value)


def _stack(values: list[Any]) -> Any:
    first = values[0]
    if isinstance(first, np.ndarray | np.generic):
        return np.array(values, first.dtype)
    if isinstance(first, dict):
        return type(first)((key, _stack([value[key] for value in values])) for key in first)
    if isinstance(first, list | tuple):
        return _like(first, [_stack([value[i] for value in values]) for i in range(len(first))])
    return first


def _unstack(rows: Any, count: int) -> Iterator[Any]:
    if isinstance(rows, np.ndarray):
        return iter(rows)
    if isinstance(rows, dict) and rows:
        columns = zip(*[_unstack(item, count) for item in rows.values()], strict=True)
        return (type(rows)(zip(rows, items, strict=True)) for items in columns)
    if isinstance(rows, list | tuple) and rows:
        columns = zip(*[_unstack(item, count) for item in rows], strict=True)
        return (_like(rows, items) for items in columns)
    if isinstance(rows, ClientStates):
        # `encode` never nests them, and each level would multiply the work.
        raise ValueError("a client's state holds other clients' states")
    return iter([rows] * count)


def _like(sequence: Any, items: Any) -> Any:
    return sequence._make(items) if hasattr(sequence, "_fields") else type(sequence)(items)


def _decode_float(text: str) -> float:
    try:
        return float.fromhex(text)
    except OverflowError:
        raise ValueError(f"{text:.40} is too large for a float") from None


def _decode_client_states(content: Any, tensors: Mapping[str, Array]) -> ClientStates:
    ids = json.loads(tensors[content["ids"]].tobytes())
    values: dict[int, Any] = {}
    for group in content["groups"]:
        positions = tensors[group["positions"]].tolist()
        rows = _unstack(decode(group["rows"], tensors), len(positions))
        values.update(zip(positions, rows, strict=True))
    return ClientStates({client_id: values[i] for i, client_id in enumerate(ids)})


def _record(name: str, fields: dict[str, Any]) -> Any:
    if not isinstance(name, str):
        raise TypeError(f"{name!r} is not the name of a record")
    if name not in _OWN_RECORDS:
        return _stand_in(name, tuple(fields))(*fields.values())
    record = _OWN_RECORDS[name](**fields)
    if isinstance(record, LearningAlgorithmState):
        _freeze(record)
    return record


@functools.lru_cache(maxsize=256)
def _stand_in(name: str, fields: tuple[str, ...]) -> Any:
    return collections.namedtuple(name if name.isidentifier() else "Record", fields, rename=True)


def _freeze(value: Any) -> None:
    if isinstance(value, np.ndarray):
        arrays.frozen(value)
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            _freeze(item)


def _unstorable(path: str, problem: str) -> StorageError:
    return StorageError(
        f"Cannot save this state: {path[1:] or 'it'} {problem}. A state is made of dicts, lists, "
        "tuples, dataclasses, NumPy arrays of floats, integers or booleans, numbers, text, bytes "
        "and None."
    )

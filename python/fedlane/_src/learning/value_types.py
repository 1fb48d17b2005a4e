"""The types of the nested arrays on which an aggregator or an optimizer runs alone."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from fedlane._native import fedlane_pb2 as pb
from fedlane._src import structure, wire
from fedlane._src.core.leaves import leaves_of_type, nest
from fedlane._src.core.types import Type
from fedlane._src.learning import arguments, arrays
from fedlane._src.learning.nested_type import NestedType
from fedlane._src.specs import FLOAT32, INT32, Array, TensorSpec, TensorType
from fedlane.errors import ModelError


class ValueTypes:
    """From nested `TensorSpec`s, arrays, dtypes for scalars, or pairs (dtype, shape)."""

    def __init__(self, specs: Any, name: str) -> None:
        if isinstance(specs, Type):
            specs = nest(specs, [leaf.type for leaf in leaves_of_type(specs)])
        leaves, self._nesting = structure.flatten(specs, _is_pair)
        self._paths = self._nesting.paths()
        labels = [arrays.describe_path(name, path) for path in self._paths]
        self.types = tuple(map(_read_type, leaves, labels))
        self.nested_type = NestedType(self._nesting, self.types)

    def encode(self) -> list[pb.TensorType]:
        return [wire.encode_type(*kind) for kind in self.types]

    def nest(self, leaves: Sequence[Any]) -> Any:
        return self._nesting.unflatten(leaves)

    def pick(self, value: Any, name: str) -> list[Any]:
        """What `value` has in the place of each array, which may itself be a list of numbers."""
        found: dict[tuple[Any, ...], Any] = {}
        _pick(value, self._nesting, (), name, found)
        return [found[path] for path in self._paths]

    def leaves(self, value: Any, name: str) -> list[Array]:
        return [
            arrays.conform(leaf, kind, arrays.describe_path(name, path))
            for leaf, kind, path in zip(
                self.pick(value, name), self.types, self._paths, strict=True
            )
        ]


def _pick(
    value: Any, nesting: structure.Structure, path: tuple[Any, ...], name: str, into: dict[Any, Any]
) -> None:
    if nesting.kind is None:
        into[path] = value
        return
    if hasattr(value, "_asdict"):
        value = value._asdict()
    elif (names := structure.record_names(value)) is not None:
        value = {key: getattr(value, key) for key in names}
    if isinstance(value, tuple | list) and len(value) == len(nesting.keys):
        value = dict(zip(nesting.keys, value, strict=True))
    if nesting.keys and (not isinstance(value, dict) or value.keys() != set(nesting.keys)):
        raise ModelError(f"{arrays.describe_path(name, path)} must hold {list(nesting.keys)}.")
    for key, child in zip(nesting.keys, nesting.children, strict=True):
        _pick(value[key], child, (*path, key), name, into)


def _is_dtype(value: Any) -> bool:
    return isinstance(value, type | np.dtype) or hasattr(value, "as_numpy_dtype")


def _is_pair(value: Any) -> bool:
    return (
        isinstance(value, tuple)
        and len(value) == 2
        and _is_dtype(value[0])
        and isinstance(value[1], tuple | list)
        and all(size is None or isinstance(size, int) for size in value[1])
    )


def _read_type(leaf: Any, name: str) -> TensorType:
    if _is_pair(leaf):
        spec = TensorSpec(leaf[1], leaf[0])
    elif _is_dtype(leaf):
        spec = TensorSpec((), leaf)
    elif hasattr(leaf, "shape") and hasattr(leaf, "dtype"):
        spec = TensorSpec(leaf.shape, leaf.dtype)
    elif isinstance(leaf, float | int):
        spec = TensorSpec((), type(leaf))
    else:
        raise ModelError(
            f"{name} must be a TensorSpec, an array or a dtype, not {arguments.a_type(leaf)}."
        )
    shape = tuple(size for size in spec.shape if size is not None)
    if spec.dtype.kind not in "fiu" or shape != spec.shape:
        raise ModelError(f"{name} must be of floats or integers in a known shape, not {spec}.")
    return TensorType(FLOAT32 if spec.dtype.kind == "f" else INT32, shape)

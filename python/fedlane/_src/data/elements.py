"""A dataset's elements: as users see them, and as a structure with a flat list of arrays."""

from __future__ import annotations

import copy
import functools
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from fedlane._src.data.arrays import copy_array
from fedlane._src.specs import Array, TensorSpec
from fedlane._src.structure import Structure, flatten
from fedlane.errors import DataError

Element: TypeAlias = tuple[Structure, Sequence[Array]]


class ElementSpec(NamedTuple):
    structure: Structure
    leaves: tuple[TensorSpec, ...]

    def with_leading(self, *sizes: int | None, replacing: int = 0) -> ElementSpec:
        """Puts `sizes` in place of each leaf's first `replacing` dimensions."""
        leaves = (TensorSpec((*sizes, *leaf.shape[replacing:]), leaf.dtype) for leaf in self.leaves)
        return ElementSpec(self.structure, tuple(leaves))


def spec_of(element: Element) -> ElementSpec:
    return ElementSpec(element[0], tuple(TensorSpec(a.shape, a.dtype) for a in element[1]))


def merge_specs(specs: Sequence[ElementSpec]) -> ElementSpec:
    """The narrowest spec that admits all of `specs`."""
    structure = specs[0].structure
    for spec in specs:
        require_same_fields(structure, spec.structure)
    merged = []
    for index, leaves in enumerate(zip(*(spec.leaves for spec in specs), strict=True)):
        shapes = list(dict.fromkeys(leaf.shape for leaf in leaves))
        for shape in shapes:
            if len(shape) != len(shapes[0]):
                raise DataError(
                    f"{leaf_name(structure, index)} has shape {shapes[0]} in one element "
                    f"and {shape} in another"
                )
        sizes = [n[0] if len(set(n)) == 1 else None for n in zip(*shapes, strict=True)]
        merged.append(TensorSpec(sizes, np.result_type(*{leaf.dtype for leaf in leaves})))
    return ElementSpec(structure, tuple(merged))


def require_same_fields(a: Structure, b: Structure) -> None:
    if a is not b and a != b and a.paths() != b.paths():
        first, second = (", ".join(path_name("", p) for p in s.paths()) for s in (a, b))
        raise DataError(
            f"the elements differ in structure: one has the fields ({first}), another ({second})"
        )


def path_name(root: str, path: Sequence[Any]) -> str:
    return root + "".join(f"[{key!r}]" for key in path)


def leaf_name(structure: Structure, index: int) -> str:
    """A leaf's name in a message: "x" or "y['a']" where the element looks like a batch."""
    path = structure.paths()[index]
    if structure.kind in (tuple, list) and len(structure.keys) in (2, 3):
        return path_name(("x", "y", "weight")[path[0]], path[1:])
    if path and path[0] in ("x", "y", "weight", "sample_weight"):
        return path_name(path[0], path[1:])
    return path_name("element", path)


def common_length(element: Element) -> int | None:
    """The first dimension that all leaves share, if they do."""
    lengths = {leaf.shape[0] if leaf.ndim else None for leaf in element[1]}
    return lengths.pop() if len(lengths) == 1 else None


def describe_shapes(element: Element) -> str:
    structure, leaves = element
    return ", ".join(f"{leaf_name(structure, i)} has shape {a.shape}" for i, a in enumerate(leaves))


def to_value(element: Element) -> Any:
    """The element as a user gets it: fresh arrays, and NumPy scalars for those of rank 0."""
    structure, leaves = element
    values = [
        copy.deepcopy(a[()]) if a.dtype.hasobject else a.copy() if a.ndim else a[()] for a in leaves
    ]
    if structure is _flat_tuple(len(values)):
        return tuple(values)
    kind: Any = structure.kind
    if kind is dict or kind is OrderedDict:
        flat, keys = _flat_mapping(kind, structure.keys)
        if structure is flat:
            mapping = kind.fromkeys(structure.keys)
            mapping.update(zip(keys, values, strict=True))
            return mapping
    return structure.unflatten(values)


def from_tensors(value: Any) -> Element:
    """Copies a nested value in which, as in `tf.data`, every list is an array."""
    return _from_flat(value) or _from_nested(*flatten(value, lambda v: isinstance(v, list)))


def from_value(value: Any) -> Element:
    """Copies a batch, or a function's result.

    A list is a structure at the top, or if it holds arrays, as a `DataLoader`'s lists do.
    """
    if isinstance(value, list):
        value = tuple(value)
    return _from_flat(value) or _from_nested(*flatten(value, _is_list_of_numbers))


def is_array(value: Any) -> bool:
    return hasattr(value, "shape") and hasattr(value, "__array__")


def _is_list_of_numbers(value: Any) -> bool:
    if not isinstance(value, list):
        return False
    first: Any = value[0] if value else 0
    return not (isinstance(first, Mapping) or (is_array(first) and len(first.shape) > 0))


def _from_nested(leaves: list[Any], structure: Structure) -> Element:
    if not leaves:
        raise DataError(f"an element is {structure.unflatten([])!r}, which holds no array")
    return structure, [copy_array(leaf) for leaf in leaves]


def _from_flat(value: Any) -> Element | None:
    """The usual elements skip `flatten`, which would cost more than most mapped functions do."""
    kind = type(value)
    if kind is tuple:
        structure, leaves = _flat_tuple(len(value)), value
    elif kind is dict or kind is OrderedDict:
        structure, keys = _flat_mapping(kind, tuple(value))
        leaves = [value[key] for key in keys]
    else:
        return None
    for leaf in leaves:
        if leaf is None or isinstance(leaf, (tuple, list)) or hasattr(leaf, "items"):
            return None
    return (structure, [copy_array(leaf) for leaf in leaves]) if leaves else None


@functools.lru_cache(maxsize=64)
def _flat_tuple(length: int) -> Structure:
    return flatten((0,) * length)[1]


@functools.lru_cache(maxsize=64)
def _flat_mapping(kind: Any, keys: tuple[Any, ...]) -> tuple[Structure, list[Any]]:
    structure = flatten(kind.fromkeys(keys, 0))[1]
    return structure, [path[0] for path in structure.paths()]

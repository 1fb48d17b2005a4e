"""Which fields a batch has, and of what types."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fedlane._src.data.elements import path_name
from fedlane._src.specs import TensorType
from fedlane._src.structure import LEAF, Structure, flatten
from fedlane.errors import DataError

_WEIGHT_KEYS = ("weight", "sample_weight")
_FORMS = "a batch is (x, y), (x, y, weight) or a mapping with the keys 'x' and 'y'"


@dataclass(frozen=True)
class BatchLayout:
    """A batch's fields: the leaves of x, those of y, and then perhaps the weight."""

    x: Structure
    y: Structure
    # Of the leaves of x and y.
    names: tuple[str, ...]
    weighted: bool

    def __hash__(self) -> int:
        return hash(self.names)

    @property
    def field_names(self) -> tuple[str, ...]:
        return (*self.names, "weight") if self.weighted else self.names


@dataclass(frozen=True)
class BatchType:
    """One shape of batch, for which a model is traced."""

    # In the order of the rows' fields, as a graph holds them.
    types: tuple[TensorType, ...]
    layout: BatchLayout

    @property
    def field_names(self) -> tuple[str, ...]:
        """Such as "x", "x['a']", "y" and "weight"."""
        return self.layout.field_names

    def split(self, leaves: Sequence[Any]) -> tuple[Any, Any, Any | None]:
        """Nests a value for each field as x, y and the sample weight, if there is one."""
        remaining = iter(leaves)
        x = self.layout.x.unflatten(remaining)
        y = self.layout.y.unflatten(remaining)
        return x, y, next(remaining) if self.layout.weighted else None


@functools.lru_cache(maxsize=256)
def read_layout(structure: Structure) -> tuple[BatchLayout, tuple[int, ...]]:
    """The layout of batches of this structure, and which of its leaves each field is."""
    parts = _find_parts(structure.unflatten(range(len(structure.paths()))))
    (x_leaves, x), (y_leaves, y), (weight_leaves, weight) = map(flatten, parts)
    if not x_leaves:
        raise DataError("x holds no array")
    if weight_leaves and weight != LEAF:
        raise DataError("weight must be one array, not a structure of them")
    names = [path_name(root, path) for root, part in (("x", x), ("y", y)) for path in part.paths()]
    layout = BatchLayout(x, y, tuple(names), bool(weight_leaves))
    return layout, (*x_leaves, *y_leaves, *weight_leaves)


def _find_parts(batch: Any) -> tuple[Any, Any, Any]:
    if {"x", "y"} <= set(getattr(batch, "_fields", ())):
        batch = batch._asdict()
    if isinstance(batch, Mapping):
        if "x" not in batch or "y" not in batch:
            raise DataError(
                f"{_FORMS}, but this one has the keys {list(batch)}; regroup it with map, "
                "or in a DataLoader's collate_fn"
            )
        weights = [key for key in _WEIGHT_KEYS if key in batch][:1]
        if extra := [key for key in batch if key not in ("x", "y", *weights)]:
            raise DataError(
                f"a batch has the keys {extra}, which nothing would read; beside 'x' and 'y' it "
                "may have one of 'weight' and 'sample_weight'"
            )
        return batch["x"], batch["y"], batch[weights[0]] if weights else None
    if not isinstance(batch, tuple | list):
        raise DataError(f"{_FORMS}, but this one is a single array")
    if len(batch) not in (2, 3):
        raise DataError(f"{_FORMS}, but this one is a sequence of {len(batch)}")
    return batch[0], batch[1], batch[2] if len(batch) == 3 else None

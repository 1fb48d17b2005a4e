"""How a model's nested weights map to the flat lists of the worker."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from fedlane._src import structure
from fedlane._src.learning import arrays
from fedlane._src.learning.arguments import a_type
from fedlane._src.learning.nested_type import NestedType
from fedlane._src.specs import FLOAT32, Array
from fedlane.errors import ModelError


class WeightGroup:
    """The structure and types of the trainable weights, or of the others."""

    def __init__(self, kind: str, nesting: structure.Structure, leaves: Sequence[Array]) -> None:
        self.kind = kind
        self.types = tuple(arrays.type_of(leaf) for leaf in leaves)
        self.paths = nesting.paths()
        self.names = tuple(arrays.describe_path(kind, path) for path in self.paths)
        self.wire_names = tuple(f"{kind}/{i}" for i in range(len(leaves)))
        self.nested_type = NestedType(nesting, self.types)
        self._nesting = nesting
        is_flat = nesting.kind in (list, tuple) and all(c.kind is None for c in nesting.children)
        self._flat_kind = nesting.kind if is_flat else None

    def nest(self, leaves: Sequence[Any]) -> Any:
        """Puts `leaves` into fresh containers."""
        return self._flat_kind(leaves) if self._flat_kind else self._nesting.unflatten(leaves)

    def leaves(self, weights: Any) -> list[Array]:
        """Checks `weights` against this group, and lists its arrays without copying them."""
        if self._flat_kind and isinstance(weights, list | tuple):
            leaves = weights
            if len(leaves) != len(self.types):
                raise ModelError(
                    f"the model has {len(self.types)} {self.kind} weights, not {len(leaves)}."
                )
        else:
            leaves, nesting = structure.flatten(weights)
            if nesting != self._nesting:
                self._check_names([arrays.describe_path(self.kind, p) for p in nesting.paths()])
        return list(map(arrays.conform, leaves, self.types, self.names))

    def _check_names(self, names: Sequence[str]) -> None:
        for name in self.names:
            if name not in names:
                raise ModelError(f"{name} is missing.")
        for name in names:
            if name not in self.names:
                raise ModelError(f"the model has no weight {name}.")


class WeightsLayout:
    """The structure and types of all of a model's weights."""

    def __init__(self, trainable: WeightGroup, non_trainable: WeightGroup) -> None:
        self.trainable = trainable
        self.non_trainable = non_trainable
        self.names = trainable.names + non_trainable.names
        self.wire_names = trainable.wire_names + non_trainable.wire_names

    def nest(self, leaves: Sequence[Any]) -> tuple[Any, Any]:
        """The pair (trainable, non_trainable), in fresh containers."""
        count = len(self.trainable.types)
        return self.trainable.nest(leaves[:count]), self.non_trainable.nest(leaves[count:])

    def leaves(self, weights: Any, what: str) -> list[Array]:
        """Checks a pair of weights, and lists its arrays, the trainable ones first."""
        trainable, non_trainable = _as_pair(weights, what)
        try:
            return self.trainable.leaves(trainable) + self.non_trainable.leaves(non_trainable)
        except ModelError as error:
            raise ModelError(f"{what} do not fit this model: {error}") from None


def snapshot_weights(weights: Any) -> tuple[WeightsLayout, tuple[Array, ...]]:
    """Copies a model's initial weights, and derives their layout."""
    groups, copies = [], []
    pair = _as_pair(weights, "initial_weights")
    for kind, group in zip(("trainable", "non_trainable"), pair, strict=True):
        values, nesting = structure.flatten(group)
        if nesting.kind is None:
            raise ModelError(
                f"initial_weights must be a pair (trainable, non_trainable) of lists or dicts of "
                f"arrays, but its {kind} part is {a_type(group)}. For two trainable arrays, "
                "write ([w, b], [])."
            )
        leaves = []
        for value, path in zip(values, nesting.paths(), strict=True):
            name = arrays.describe_path(kind, path)
            leaves.append(arrays.snapshot(value, name))
            if kind == "trainable" and leaves[-1].dtype != FLOAT32:
                raise ModelError(
                    f"{name} has dtype {np.asarray(value).dtype}, which has no gradient. Convert "
                    "it to float32, or list it as non-trainable."
                )
        groups.append(WeightGroup(kind, nesting, leaves))
        copies.extend(leaves)
    return WeightsLayout(*groups), tuple(copies)


def _as_pair(weights: Any, what: str) -> tuple[Any, Any]:
    if isinstance(weights, tuple | list):
        if len(weights) == 2:
            return weights[0], weights[1]
        found = f"{a_type(weights)} of length {len(weights)}"
    else:
        found = a_type(weights)
    raise ModelError(
        f"{what} must be a ModelWeights or a pair (trainable, non_trainable), not {found}."
    )

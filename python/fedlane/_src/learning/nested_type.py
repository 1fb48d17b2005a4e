"""The type of nested tensors, as a user's function takes or gives them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from fedlane._src import structure
from fedlane._src.core import types as core_types
from fedlane._src.learning import arrays
from fedlane._src.learning.arguments import a_type
from fedlane._src.ops.primitives import tensor
from fedlane._src.specs import FLOAT32, TensorType
from fedlane._src.tracing.tensor import Tensor
from fedlane._src.tracing.trace import Trace, current_trace
from fedlane.errors import ModelError


class NestedType(NamedTuple):
    nesting: structure.Structure
    types: tuple[TensorType, ...]

    @classmethod
    def read(cls, value: Any, what: str) -> tuple[NestedType, list[Tensor]]:
        """The type of `value`, and its leaves as tensors of the open trace."""
        leaves, nesting = structure.flatten(value)
        tensors = [
            _as_tensor(leaf, arrays.describe_path(what, path))
            for leaf, path in zip(leaves, nesting.paths(), strict=True)
        ]
        return cls(nesting, tuple(map(arrays.type_of, tensors))), tensors

    def inputs(self, trace: Trace) -> Any:
        """New inputs of `trace`, nested."""
        return self.nest([trace.input(kind) for kind in self.types])

    def nest(self, leaves: Sequence[Any]) -> Any:
        return self.nesting.unflatten(leaves)

    def as_core_type(self) -> core_types.Type:
        return core_types.to_type(self.nest([core_types.TensorType(*kind) for kind in self.types]))

    def names(self, root: str) -> list[str]:
        """Each leaf's name in a state: "state/momentum/0"."""
        return ["/".join([root, *map(arrays.escape_key, path)]) for path in self.nesting.paths()]

    def leaves(self, value: Any, what: str, source: str) -> list[Tensor]:
        """The tensors of `value`, which must have this type, that of `source`."""
        found, tensors = NestedType.read(value, what)
        paths = self.nesting.paths()
        if found.nesting.paths() != paths:
            raise ModelError(f"{what} is {found}, but must be {self}, like {source}.")
        for i, (leaf, kind) in enumerate(zip(structure.flatten(value)[0], self.types, strict=True)):
            if type(leaf) is int and kind.dtype == FLOAT32:
                tensors[i] = tensor(leaf, FLOAT32)
            if (own := arrays.type_of(tensors[i])) != kind:
                place = f" at {arrays.describe_path('', paths[i])}" if paths[i] else ""
                raise ModelError(
                    f"{what} is {_text(own)}{place}, but must be {_text(kind)}, like {source}."
                )
        return tensors

    def __str__(self) -> str:
        return self.nesting.text([_text(kind) for kind in self.types])


def _as_tensor(leaf: Any, name: str) -> Tensor:
    if isinstance(leaf, Tensor):
        return current_trace().lift(leaf)
    try:
        return tensor(leaf)
    except (ModelError, TypeError) as error:
        raise ModelError(
            f"{name} must be a tensor, an array or a number, not {a_type(leaf)}."
        ) from error


def _text(kind: TensorType) -> str:
    return kind.dtype.name + (f"[{','.join(map(str, kind.shape))}]" if kind.shape else "")

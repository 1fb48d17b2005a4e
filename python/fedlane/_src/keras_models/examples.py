"""Made-up inputs, to build a model with and to try it on."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from fedlane._src import structure
from fedlane._src.data.arrays import graph_dtype
from fedlane._src.data.batch_type import BatchType
from fedlane._src.data.input_spec import InputSpec
from fedlane._src.keras_models.values import backend, map_nested
from fedlane._src.specs import Array

_ROWS = 2
# Stands for any other size that is left open. Several poolings divide it.
_OPEN_SIZE = 32


def example(shape: Any, dtype: Any, rng: np.random.Generator) -> Array:
    """Floats that logarithms and roots can take, and integers that can be ids or a mask."""
    sizes = [(_OPEN_SIZE if i else _ROWS) if n is None else n for i, n in enumerate(shape)]
    kind = graph_dtype(np.dtype(dtype))
    values = rng.uniform(0.1, 1.9, sizes)
    return np.asarray(values if kind.kind == "f" else values > 0.5).astype(kind)


def like(x: Any) -> Any:
    rng = np.random.default_rng(0)
    return structure.map_leaves(lambda leaf: example(leaf.shape, leaf.dtype, rng), x)


def from_spec(spec: InputSpec) -> tuple[Any, Any, Any]:
    """A batch `(x, y, sample_weight)`."""
    rows = next((field.shape[0] for field in spec.fields if field.shape[0]), None)
    rng = np.random.default_rng(0)
    fields = [example((rows, *field.shape[1:]), field.dtype, rng) for field in spec.fields]
    return BatchType((), spec.layout).split(fields)


def from_model(model: Any) -> Any:
    """An `x` like the model's own inputs, or None if it does not know them."""
    rng = np.random.default_rng(0)
    graph = getattr(model, "_functional", None) or model
    if (inputs := getattr(graph, "_inputs_struct", None)) is not None:
        if any(leaf.dtype == "string" for leaf in backend().keras.tree.flatten(inputs)):
            return None
        return map_nested(lambda leaf: example(leaf.shape, leaf.dtype, rng), inputs)
    shapes = list((getattr(model, "_build_shapes_dict", None) or {}).values())
    if len(shapes) != 1 or shapes[0] is None:
        return None
    leaves, nesting = structure.flatten(shapes[0], _is_shape)
    return nesting.unflatten(example(shape, np.float32, rng) for shape in leaves)


def _is_shape(value: Any) -> bool:
    return not isinstance(value, Mapping | None) and all(isinstance(n, int | None) for n in value)

"""What Keras models may use, for the generated docs page."""

from __future__ import annotations

import importlib
from typing import Any

from fedlane._src.keras_models import layer_calls, rules
from fedlane._src.keras_models.foreign import jax_calls, tensorflow_rules, torch_calls

_NOT_LAYERS = ("InputSpec", "Layer", "Wrapper")


def supported() -> dict[str, list[str]]:
    """Names by heading. Keras's own code is traced, so its layers are all but the refused ones."""
    keras = importlib.import_module("keras")
    left_out = {*_NOT_LAYERS, *layer_calls.REFUSED}
    kinds = {kind.__name__ for kind in vars(keras.layers).values() if isinstance(kind, type)}
    names = {
        "Keras layers": kinds - left_out,
        "keras.ops": _functions(keras.ops, "core", "linalg", "math", "nn", "numpy"),
        "keras.ops.image": _functions(keras.ops.image, "image"),
        "keras.random": _functions(keras.random, "random"),
        "TensorFlow in Keras layers": {f"tf.{n}" for n in tensorflow_rules.RULES if n[0] != "_"},
        "JAX in Keras layers": {
            f"{path}.{name}" for path, table in jax_calls.TABLES.items() for name in table
        },
        "torch in Keras layers": {*torch_calls.RULES, "rand", "randn"},
    }
    from fedlane._src.keras_models import training_support  # It imports Keras.

    listed = {heading: sorted(group) for heading, group in names.items()}
    return listed | training_support.supported()


def _functions(module: Any, *groups: str) -> set[str]:
    return {name for group in groups for name in rules.TABLES[group] if hasattr(module, name)}

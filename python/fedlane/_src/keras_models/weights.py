"""Copies of a Keras model's weights, in both directions."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import numpy as np

from fedlane._src.keras_models.values import backend, to_numpy
from fedlane._src.learning import arrays, frameworks
from fedlane._src.learning.arguments import a_type
from fedlane._src.learning.weight_info import WeightInfo, prefixes
from fedlane._src.specs import Array
from fedlane.errors import ModelError

_KINDS = ("trainable", "non-trainable")
# `Normalization` is preprocessing, and its weights are constants.
_NORMS = ("BatchNormalization", "GroupNormalization", "LayerNormalization", "RMSNormalization")


def require_keras_3(model: Any) -> None:
    is_layer = frameworks.is_instance(model, "keras.layers", "Layer")
    if is_layer and hasattr(model, "stateless_call"):
        return
    if frameworks.model_package(model) == "keras":
        raise ModelError(
            "This is a Keras 2 model (tf_keras, or TensorFlow up to 2.15), and Fedlane takes Keras "
            "3. Build it with `import keras` (and without TF_USE_LEGACY_KERAS), then copy the "
            "weights: new.set_weights(old.get_weights()). Or write old.save('model.h5'), and load "
            "that with Keras 3: keras.models.load_model('model.h5', compile=False)."
        )
    hint = " Call it, and pass the model that it returns." if callable(model) else ""
    if frameworks.model_package(model) == "torch":
        hint = " Pass it to from_torch_module."
    raise ModelError(f"keras_model must be a Keras model, not {a_type(model)}.{hint}")


def variables(model: Any) -> tuple[list[Any], list[Any]]:
    """The trainable weights and the others, in Keras's order. Seeds and metrics are not weights."""
    return list(model.trainable_weights), list(model.non_trainable_weights)


def describe(trainable: list[Any], non_trainable: list[Any], layers: list[Any]) -> list[WeightInfo]:
    """`layers` are all of the model's, at any depth."""
    norms = tuple(filter(None, (getattr(backend().keras.layers, name, None) for name in _NORMS)))
    holders = defaultdict(list)
    for layer in layers:
        for variable in layer.weights:
            holders[id(variable)].append(layer)
    return [
        WeightInfo(
            variable.path,
            tuple(variable.shape),
            trainable=position < len(trainable),
            is_normalization=any(isinstance(layer, norms) for layer in holders[id(variable)]),
            _names=prefixes(variable.path.split("/"))
            | {layer.name for layer in holders[id(variable)]},
            _layer_types=tuple(map(type, holders[id(variable)])),
            _variable=variable,
        )
        for position, variable in enumerate(trainable + non_trainable)
    ]


def read_weights(model: Any) -> tuple[list[Array], list[Array]]:
    """Copies of the trainable weights and of the others, in a graph's dtypes."""
    _require_built(model)
    trainable, non_trainable = (
        [np.array(arrays.snapshot(to_numpy(variable), variable.path)) for variable in group]
        for group in variables(model)
    )
    return trainable, non_trainable


def write_weights(model: Any, weights: Any) -> None:
    """Copies `weights` into the model, or changes nothing if any does not fit."""
    _require_built(model)
    pairs = []
    for kind, group, values in zip(_KINDS, variables(model), weights, strict=True):
        if not isinstance(values, list | tuple):
            raise ModelError(f"A Keras model's {kind} weights are a list, not {a_type(values)}.")
        if len(values) != len(group):
            raise ModelError(
                f"The weights do not fit this model: it has {len(group)} {kind} weights, not "
                f"{len(values)}. Its layers must be frozen as those of the trained model were."
            )
        pairs += [(v, _conform(v, value)) for v, value in zip(group, values, strict=True)]
    for variable, array in pairs:
        variable.assign(array)
    refresh_copies(model._flatten_layers())


def refresh_copies(layers: Any) -> None:
    """A Normalization layer computes with copies of its weights, which it makes on request."""
    for layer in layers:
        if isinstance(layer, backend().keras.layers.Normalization):
            layer.finalize_state()


def _conform(variable: Any, value: Any) -> Array:
    array = arrays.snapshot(value, variable.path)
    if array.shape != tuple(variable.shape):
        raise ModelError(
            f"The weights do not fit this model: {variable.path} has shape "
            f"{tuple(variable.shape)}, but its value has shape {array.shape}."
        )
    if "float" not in variable.dtype:
        array = arrays.snapshot(array, f"The value for {variable.path}", np.dtype(variable.dtype))
    return np.array(array)


def _require_built(model: Any) -> None:
    require_keras_3(model)
    if not model.built and not model.weights:
        raise ModelError(
            f"The Keras model {model.name} is not built, so it has no weights yet. Begin it with "
            "keras.Input(shape), or call it on one batch."
        )

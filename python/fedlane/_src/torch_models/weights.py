"""Which of a module's tensors are a model's weights, and copies of them in both directions."""

from __future__ import annotations

from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
import torch

from fedlane._src.learning import arrays
from fedlane._src.learning.arguments import a_type
from fedlane._src.learning.weight_info import WeightInfo
from fedlane._src.specs import Array
from fedlane.errors import ModelError


class Weights(NamedTuple):
    """Tensors by name. One that is shared appears once, under its first name."""

    trainable: dict[str, Any]
    # Frozen parameters, then buffers.
    non_trainable: dict[str, Any]

    def all(self) -> dict[str, Any]:
        return self.trainable | self.non_trainable


def named_weights(module: Any) -> Weights:
    parameters = dict(module.named_parameters())
    trainable = {name: p for name, p in parameters.items() if p.requires_grad}
    frozen = {name: p for name, p in parameters.items() if not p.requires_grad}
    return Weights(trainable, frozen | dict(module.named_buffers()))


def describe(module: Any, originals: list[Any]) -> list[WeightInfo]:
    """`module` is a copy, and `originals` are the user's own tensors, in its weights' order."""
    nn = torch.nn
    # The first is the base of the batch and instance norms.
    norms = (nn.modules.batchnorm._NormBase, nn.GroupNorm, nn.LayerNorm, getattr(nn, "RMSNorm", ()))
    names, holders = defaultdict(set), defaultdict(list)
    for name, layer in module.named_modules(remove_duplicate=False):
        for tensor in (*layer.parameters(), *layer.buffers()):
            names[id(tensor)].add(name)
            holders[id(tensor)].append(layer)
    for name, tensor in module.named_parameters(remove_duplicate=False):
        names[id(tensor)].add(name)
    weights = named_weights(module)
    return [
        WeightInfo(
            name,
            tuple(tensor.shape),
            trainable=name in weights.trainable,
            is_normalization=any(isinstance(layer, norms) for layer in holders[id(tensor)]),
            _names=frozenset({name, *names[id(tensor)]} - {""}),
            _layer_types=tuple(map(type, holders[id(tensor)])),
            _variable=original,
        )
        for (name, tensor), original in zip(weights.all().items(), originals, strict=True)
    ]


def is_lazy(tensor: Any) -> bool:
    return isinstance(tensor, torch.nn.parameter.UninitializedTensorMixin)


def to_numpy(tensor: Any) -> Array:
    """The values, with floats as float32. They may share the tensor's memory."""
    tensor = tensor.detach().cpu()
    array: Array = (tensor.float() if tensor.is_floating_point() else tensor).numpy()
    return array


def read_weights(module: Any) -> tuple[list[Array], list[Array]]:
    """Copies of the trainable weights and of the others, in a graph's dtypes."""
    trainable, non_trainable = (
        [_read(name, tensor) for name, tensor in group.items()] for group in named_weights(module)
    )
    return trainable, non_trainable


def write_weights(module: Any, weights: Any) -> None:
    """Copies `weights` into the module, or changes nothing if any does not fit."""
    pairs = []
    for kind, tensors, values in zip(Weights._fields, named_weights(module), weights, strict=True):
        if not isinstance(values, list | tuple):
            raise ModelError(f"A torch module's {kind} weights are a list, not {a_type(values)}.")
        if len(values) != len(tensors):
            raise ModelError(
                f"The weights do not fit this module: it has {len(tensors)} {kind} weights, not "
                f"{len(values)}. Its parameters must be frozen as those of the trained module were."
            )
        for (name, tensor), value in zip(tensors.items(), values, strict=True):
            pairs.append((tensor, _conform(name, tensor, value)))
    with torch.no_grad():
        for tensor, array in pairs:
            if is_lazy(tensor):
                tensor.materialize(array.shape)
            elif tensor.dtype == torch.float64 and np.array_equal(to_numpy(tensor), array):
                continue  # Training left it alone, so it keeps the digits that float32 lacks.
            tensor.copy_(torch.from_numpy(array.copy()))


def _read(name: str, tensor: Any) -> Array:
    if is_lazy(tensor):
        raise ModelError(
            f"{name} belongs to a lazy module, and has no shape yet. Call the module on one batch "
            "first, or give from_torch_module an input_spec in which only the batch size is None."
        )
    if tensor.is_meta:
        raise ModelError(f"{name} is on the meta device, and has no values. Load them first.")
    if tensor.layout != torch.strided or tensor.is_complex() or tensor.is_quantized:
        raise ModelError(f"{name} is sparse, complex or quantized; weights must be dense and real.")
    array = arrays.snapshot(to_numpy(tensor), name)
    array.setflags(write=True)
    return array


def _conform(name: str, tensor: Any, value: Any) -> Array:
    array = arrays.snapshot(value, name)
    if not is_lazy(tensor) and array.shape != tuple(tensor.shape):
        raise ModelError(
            f"The weights do not fit this module: {name} has shape {tuple(tensor.shape)}, but its "
            f"value has shape {array.shape}."
        )
    if not tensor.dtype.is_floating_point:
        dtype = torch.empty(0, dtype=tensor.dtype).numpy().dtype
        return arrays.snapshot(array, f"The value for {name}", dtype)
    return array

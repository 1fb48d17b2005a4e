"""Finds and replaces the tensors in arguments and results."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import torch


def map_instances(kind: type, function: Callable[[Any], Any], value: Any) -> Any:
    """Applies `function` to each `kind` in nested tuples, lists, slices and dicts."""
    if isinstance(value, kind):
        return function(value)
    if isinstance(value, tuple | list) and not isinstance(value, torch.Size):
        items = [map_instances(kind, function, item) for item in value]
        container: Any = type(value)
        return container(*items) if hasattr(value, "_make") else container(items)
    if isinstance(value, slice):
        return slice(*map_instances(kind, function, (value.start, value.stop, value.step)))
    if isinstance(value, dict):
        return {key: map_instances(kind, function, item) for key, item in value.items()}
    return value


def map_tensors(function: Callable[[Any], Any], value: Any) -> Any:
    return map_instances(torch.Tensor, function, value)


def tensors_in(value: Any) -> list[Any]:
    found: list[Any] = []
    map_tensors(found.append, value)
    return found


def main_output(output: Any) -> Any:
    """The logits of a Hugging Face `ModelOutput`, or else the output itself."""
    has_logits = hasattr(output, "to_tuple") and isinstance(output, Mapping) and "logits" in output
    return output["logits"] if has_logits else output


def as_plain_nest(value: Any) -> Any:
    """The tensors of an output in tuples, lists and dicts, with None for any other object."""
    if isinstance(value, torch.Tensor):
        return value
    if isinstance(value, Mapping):
        return {key: as_plain_nest(item) for key, item in value.items()}
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(map(as_plain_nest, value))
    if isinstance(value, tuple | list):
        return (list if isinstance(value, list) else tuple)(map(as_plain_nest, value))
    if dataclasses.is_dataclass(value):
        return {f.name: as_plain_nest(getattr(value, f.name)) for f in dataclasses.fields(value)}
    return None

"""Calls that the user's code makes to TensorFlow, JAX or torch directly."""

from __future__ import annotations

from typing import Any

from fedlane._src.keras_models.values import Traced, unwrap, wrap


def patches() -> list[tuple[Any, str, Any]]:
    return []


def tensor_attribute(x: Traced, name: str) -> Any:
    found = getattr(x.tensor, name)
    if callable(found):
        return lambda *args, **kwargs: wrap(found(*unwrap(args), **unwrap(kwargs)))
    return wrap(found)

"""Gradients as each of Keras's backends computes them."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from fedlane._src.keras_models.values import backend, to_numpy


def value_and_gradients(
    function: Callable[[list[Any]], tuple[Any, Any]], tensors: list[Any]
) -> tuple[Any, Any, list[Any]]:
    """Both results of `function(tensors)`, and the first one's gradients. Any may be None."""
    name = backend().name
    library = sys.modules[name]
    if name == "jax":
        (value, extra), found = library.value_and_grad(function, has_aux=True)(tensors)
    elif name == "tensorflow":
        with library.GradientTape() as tape:
            tape.watch(tensors)
            value, extra = function(tensors)
        found = [
            g if g is None else library.convert_to_tensor(g) for g in tape.gradient(value, tensors)
        ]
    else:
        with library.enable_grad():
            value, extra = function([tensor.requires_grad_() for tensor in tensors])
        found = [None] * len(tensors)
        if value.requires_grad and tensors:
            found = library.autograd.grad(value, tensors, allow_unused=True)
    return value, extra, list(found)


def variables_that_move(function: Callable[[], Any], variables: list[Any]) -> list[Any]:
    """The Keras variables on whose own storage `function()` has a gradient."""
    # JAX's arrays are values: what is read behind Keras's back is a constant to Keras too.
    if backend().name == "jax":
        return []
    storage = [variable._value for variable in variables]
    found = value_and_gradients(lambda _: (function(), None), storage)[2]
    return [v for v, g in zip(variables, found, strict=True) if g is not None and to_numpy(g).any()]

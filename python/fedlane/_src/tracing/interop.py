"""Finds the `fl.ops` function behind an operator, a method or a NumPy call."""

from __future__ import annotations

import functools
import importlib
import inspect
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from fedlane.errors import ModelError

if TYPE_CHECKING:
    from fedlane._src.tracing.tensor import Tensor

# NumPy's other names for the same functions.
_ALIASES = {
    "absolute": "abs",
    "amax": "max",
    "amin": "min",
    "around": "round",
    "linalg.norm": "norm",
    "remainder": "mod",
    "rint": "round",
    "round_": "round",
    "true_divide": "divide",
}
_SHAPE_QUERIES = ("ndim", "shape", "size")


@functools.cache
def _ops() -> ModuleType:
    # Imported late, because the ops are built on Tensor.
    return importlib.import_module("fedlane.ops")


def public_op(name: str) -> Callable[..., Tensor]:
    function: Callable[..., Tensor] = getattr(_ops(), name)
    return function


def call_as_numpy(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Answers a call of `np.<name>` that has a tensor among its arguments."""
    if name in _SHAPE_QUERIES:
        return getattr(np, name)(np.broadcast_to(0, args[0].shape), *args[1:], **kwargs)
    own_name = _ALIASES.get(name, name)
    if own_name not in _ops().__all__:
        raise ModelError(
            f"np.{name} cannot be traced, and fl.ops has no function of that name. "
            "Write it with the functions that fl.ops has."
        )
    if kwargs.get("out") is not None:
        raise ModelError(
            f"np.{name} cannot write a traced tensor into an array, as `out=` and `+=` do. "
            "Write `a = a + tensor`."
        )
    function = public_op(own_name)
    try:
        return function(*args, **kwargs)
    except TypeError:
        if mismatch := signature_mismatch(function, args, kwargs):
            raise ModelError(f"np.{name} runs as fl.ops.{own_name} here: {mismatch}") from None
        raise


def signature_mismatch(function: Callable[..., Any], args: Any, kwargs: Any) -> str | None:
    """Why `function` cannot take these arguments, if it cannot."""
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError as mismatch:
        return str(mismatch)
    return None

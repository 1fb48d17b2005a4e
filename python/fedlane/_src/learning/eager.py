"""Lets losses and models be called on NumPy arrays as well as on traced ones."""

from __future__ import annotations

import numbers
import secrets
from collections.abc import Callable
from typing import Any

import numpy as np

from fedlane._src import structure
from fedlane._src.tracing.evaluate import evaluate
from fedlane._src.tracing.trace import current_trace, is_tracing


def call_traced(function: Callable[..., Any], *args: Any) -> Any:
    """Calls `function` on traced arrays. Outside a trace, the worker computes a NumPy result."""
    leaves, nesting = structure.flatten(args, _is_literal)
    if is_tracing():
        return function(*nesting.unflatten(map(current_trace().lift, leaves)))
    arrays = [np.asarray(leaf) if isinstance(leaf, list) else leaf for leaf in leaves]
    result = evaluate(function, *nesting.unflatten(arrays), seed=secrets.randbits(64))
    return structure.map_leaves(lambda array: array if array.ndim else array[()], result)


def _is_literal(value: Any) -> bool:
    """Whether `value` is an array written as nested lists of numbers."""
    while isinstance(value, list) and value:
        value = value[0]
    return isinstance(value, numbers.Number | np.bool_)

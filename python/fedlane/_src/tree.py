"""The public functions on nested values."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from fedlane._src import structure
from fedlane.errors import ModelError


def map(fn: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """Calls `fn` on each leaf of `tree`, with the leaves in the same place in `others`.

    The result is nested as `tree` is. Lists and tuples match each other, and None holds no leaf.
    """
    if not callable(fn):
        raise ModelError(f"tree.map takes a function first, not {type(fn).__name__}.")
    first, nesting = structure.flatten(tree)
    columns = [first]
    for position, other in enumerate(others, 2):
        found, own = structure.flatten(other)
        if own != nesting and own.paths() != nesting.paths():
            raise ModelError(
                f"tree.map needs values that are nested alike, but number 1 is "
                f"{nesting.text(['*'] * len(first))} and number {position} is "
                f"{own.text(['*'] * len(found))}."
            )
        columns.append(found)
    return nesting.unflatten([fn(*row) for row in zip(*columns, strict=True)])


def leaves(tree: Any) -> list[Any]:
    """The leaves of `tree`. Those of a dict come by sorted key."""
    return structure.flatten(tree)[0]

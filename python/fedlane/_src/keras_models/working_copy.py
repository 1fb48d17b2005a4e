"""Copies of Keras's metrics and optimizers, to build and trace in place of the user's own."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any

import keras

Path = tuple[Any, ...]

_STATEFUL = (keras.metrics.Metric, keras.optimizers.Optimizer)
# Keras's own lists of what the other attributes hold.
_REGISTERS = ("_variables", "_trainable_variables", "_metrics")


class Copier:
    """Copies an object's attributes, containers and inner metrics or optimizers.

    Variables are shared, since a trace never writes to one. `get_config` would not do: users'
    subclasses often lack it, and it leaves out exclusions from weight decay.
    """

    def __init__(self) -> None:
        # The originals are kept too, so that their ids stay theirs.
        self._copies: dict[int, tuple[Any, Any]] = {}

    def copy(self, value: Any) -> Any:
        if id(value) not in self._copies:
            self._copies[id(value)] = (value, self._new(value))
        return self._copies[id(value)][1]

    def _class_for(self, original: Any) -> type:
        return type(original)

    def _adjust(self, original: Any, twin: Any) -> None:
        """Called for each metric or optimizer, once it is copied."""

    def _new(self, value: Any) -> Any:
        if isinstance(value, _STATEFUL):
            twin: Any = object.__new__(self._class_for(value))
            self._copies[id(value)] = (value, twin)
            vars(twin).update({name: self.copy(item) for name, item in _attributes(value)})
            twin._tracker = self._tracker(value._tracker)
            self._adjust(value, twin)
            return twin
        if isinstance(value, list):
            return [self.copy(item) for item in value]
        if type(value) is tuple:
            return tuple(self.copy(item) for item in value)
        if isinstance(value, dict):
            return {key: self.copy(item) for key, item in value.items()}
        return set(value) if isinstance(value, set) else value

    def _tracker(self, original: Any) -> Any:
        tracker = copy.copy(original)
        stores = original.config.items()
        tracker.config = {name: (test, self.copy(store)) for name, (test, store) in stores}
        tracker.stored_ids = {
            name: set(map(id, store)) for name, (_, store) in tracker.config.items()
        }
        return tracker


def contents(root: Any) -> dict[Path, Any]:
    """All that a metric or an optimizer holds, inner ones included, by attributes and indices."""
    return dict(_walk(root, (), set()))


def variables(root: Any) -> dict[Path, Any]:
    """Each variable of a metric or an optimizer, once."""
    found: dict[int, tuple[Path, Any]] = {}
    # The registers come last, for variables that no attribute names.
    for path, value in sorted(contents(root).items(), key=lambda item: _in_register(item[0])):
        if isinstance(value, keras.Variable):
            found.setdefault(id(value), (path, value))
    return dict(found.values())


def changed_attribute(before: dict[Path, Any], root: Any) -> str | None:
    """The name of an attribute that has changed since `before = contents(root)`, if one has."""
    after = contents(root)
    for path in {**before, **after}:
        old, new = before.get(path), after.get(path)
        is_plain = type(old) is type(new) and isinstance(old, int | float | str | tuple)
        if old is not new and not (is_plain and old == new):
            return next(key for key in reversed(path) if isinstance(key, str))
    return None


def _in_register(path: Path) -> bool:
    return any(key in _REGISTERS for key in path)


def _attributes(value: Any) -> list[tuple[str, Any]]:
    # Those that start with _self_ are TensorFlow's, for its checkpoints.
    items = vars(value).items()
    return [(k, v) for k, v in items if k != "_tracker" and not k.startswith("_self_")]


def _walk(value: Any, path: Path, parents: set[int]) -> Iterator[tuple[Path, Any]]:
    children: Any
    if isinstance(value, _STATEFUL):
        children = _attributes(value)
        yield path, value
    elif isinstance(value, list | tuple | set):
        children = enumerate(value)
    elif isinstance(value, dict):
        children = value.items()
    else:
        children = ()
        yield path, value
    if id(value) not in parents:
        for key, child in children:
            yield from _walk(child, (*path, key), parents | {id(value)})

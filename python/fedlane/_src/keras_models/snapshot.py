"""A copy of a model's layers, to run in the place of the user's own."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import types
from collections.abc import Iterator
from typing import Any

import numpy as np

from fedlane._src.keras_models import foreign, patches, session
from fedlane._src.keras_models.values import backend


class Snapshot:
    """Twins of the layers, with copies of their settings.

    Keras's own copies go through `get_config`, which custom layers often lack. Variables are
    shared, since only their identity is used. So are a functional model's nodes and the closures
    of functions: when they call one of the user's layers, its twin answers.
    """

    def __init__(self, model: Any) -> None:
        keras = backend().keras
        self._layer_type = keras.layers.Layer
        self._setting_types = (
            types.SimpleNamespace,
            keras.regularizers.Regularizer,
            keras.constraints.Constraint,
            type(model._tracker),
        )
        self._copies = foreign.calls_of(backend().name).stand_ins()
        # The originals are kept, so that their ids stay theirs.
        self._originals: list[Any] = []
        self._twins: dict[int, Any] = {}
        self.model = self.copy(model)
        self._attributes = [(twin, dict(vars(twin))) for twin in self._twins.values()]

    @property
    def layers(self) -> list[Any]:
        return list(self._twins.values())

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Lets the twins answer in this thread, and then undoes what they set on themselves."""
        with patches.applied():
            before, session.state.twins = session.state.twins, self._twins
            try:
                yield
            finally:
                session.state.twins = before
                if before is not self._twins:
                    for twin, attributes in self._attributes:
                        vars(twin).clear()
                        vars(twin).update(attributes)

    def copy(self, value: Any) -> Any:
        if isinstance(value, int | float | str | type(None) | type):
            return value
        if id(value) not in self._copies:
            self._originals.append(value)
            self._copies[id(value)] = self._new(value)
        return self._copies[id(value)]

    def _new(self, value: Any) -> Any:
        if isinstance(value, self._layer_type):
            twin = self._twins[id(value)] = self._filled(object.__new__(type(value)), value)
            # This wrapper builds the original.
            vars(twin).pop("build", None)
            return twin
        if isinstance(value, self._setting_types) or _is_plain_object(value):
            return self._filled(copy.copy(value), value)
        if isinstance(value, list):
            items: list[Any] = []
            self._copies[id(value)] = items
            items.extend(map(self.copy, value))
            return items
        if isinstance(value, dict):
            is_own_kind = type(value).__module__ == "collections"
            entries = self._copies[id(value)] = copy.copy(value) if is_own_kind else {}
            entries.update({key: self.copy(item) for key, item in value.items()})
            return entries
        if isinstance(value, tuple) and not hasattr(value, "_fields"):
            items = [self.copy(item) for item in value]
            is_same = all(new is old for new, old in zip(items, value, strict=True))
            return value if is_same else tuple(items)
        if isinstance(value, types.MethodType) and isinstance(value.__self__, self._layer_type):
            return types.MethodType(value.__func__, self.copy(value.__self__))
        if isinstance(value, set):
            return set(value)
        return value.copy() if isinstance(value, np.ndarray) else value

    def _filled(self, twin: Any, original: Any) -> Any:
        self._copies[id(original)] = twin
        vars(twin).update({name: self.copy(item) for name, item in vars(original).items()})
        return twin


def _is_plain_object(value: Any) -> bool:
    """Whether `value` looks like a bag of settings: a dataclass, or an object of plain numbers."""
    if not isinstance(getattr(value, "__dict__", None), dict):
        return False
    if dataclasses.is_dataclass(value):
        return True
    return (
        type(value).__bases__ == (object,)
        and session.is_users_package(type(value).__module__.partition(".")[0])
        and all(isinstance(item, int | float | str | type(None)) for item in vars(value).values())
    )

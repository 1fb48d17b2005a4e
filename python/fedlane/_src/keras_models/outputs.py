"""Pairs losses, metrics, labels and weights with a model's outputs, as Keras's `compile` does."""

from __future__ import annotations

import contextlib
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from fedlane._src.keras_models import bridge
from fedlane._src.learning.unsupported import UnsupportedError
from fedlane._src.tracing.tensor import Tensor
from fedlane.errors import DataError, FedlaneError, ModelError


def is_nested(value: Any) -> bool:
    return isinstance(value, Mapping | list | tuple)


def leaves(value: Any) -> list[Any]:
    """In Keras's order, in which an OrderedDict is not sorted, and None is a leaf."""
    return [leaf for _, leaf in _walk(value, ())]


def mask_of(output: Any) -> Tensor | None:
    mask = getattr(output, "_keras_mask", None)
    with bridge.tracing():
        return None if mask is None else bridge.as_tensor(mask, "bool")


def with_mask(output: Any, mask: Tensor | None) -> Any:
    """`output` as Keras code takes it."""
    wrapped = bridge.wrap(output)
    if mask is not None:
        wrapped._keras_mask = bridge.wrap(mask)
    return wrapped


@contextlib.contextmanager
def blaming_shapes(y_true: Any, y_pred: Any, name: str, is_built_in: bool) -> Iterator[None]:
    """If Keras's own code fails on labels that are unlike the predictions, says so."""
    try:
        yield
    except (DataError, UnsupportedError):
        raise
    except ValueError as error:
        shapes = [getattr(x, "shape", None) for x in (y_true, y_pred)]
        if not is_built_in or None in shapes or shapes[0] == shapes[1]:
            raise
        raise DataError(
            f"field y has shape {shapes[0]}, but the predictions have shape {shapes[1]}, and "
            f"{name} failed on them: {error}"
        ) from error


def look_up(module: Any, name: str, what: str) -> Any:
    """The loss or metric that one of Keras's modules has under `name`."""
    try:
        return module.get(name)
    except (ValueError, TypeError) as error:
        raise ModelError(f"Keras cannot make a {what} from the name {name!r}: {error}") from None


def by_kind_of_label(binary: Any, sparse: Any, one_hot: Any) -> Callable[[Any, Any], Any]:
    """The function that `compile` picks by the shapes, for "accuracy" or "crossentropy"."""

    def chosen(y_true: Any, y_pred: Any) -> Any:
        if y_pred.shape[-1] == 1 or y_pred.ndim == 1:
            return binary(y_true, y_pred)
        is_sparse = y_true.ndim < y_pred.ndim or y_true.shape[-1] == 1
        return (sparse if is_sparse else one_hot)(y_true, y_pred)

    return chosen


class Outputs:
    """A model's predictions, flat, with their names."""

    def __init__(self, predictions: Any, output_names: Sequence[str] | None) -> None:
        self._nested = predictions
        paths = [path for path, _ in _walk(predictions, ())]
        self.values = leaves(predictions)
        self.names = ["_".join(map(str, path)) for path in paths]
        self.are_named = True
        if isinstance(predictions, Mapping):
            return
        if output_names and len(output_names) == len(paths):
            self.names = list(output_names)
        else:
            self.names = [f"output_{name}".rstrip("_") for name in self.names]
            self.are_named = False

    def assign(self, given: Any, what: str, error: type[FedlaneError] = ModelError) -> list[Any]:
        """An entry of `given` for each output, or None. What is not nested goes to them all."""

        def refuse(problem: str) -> FedlaneError:
            return error(f"{what} {problem}, but the model's outputs are {self.names}.")

        return _assign(given, self._nested, self.names, refuse)

    def labels(self, given: Any, needed: Sequence[bool]) -> list[Any]:
        """The labels of each output. Those that are not `needed` may be left out."""
        if len(self.values) == 1:
            if isinstance(given, Mapping) and list(given) == self.names:
                return list(given.values())
            # A loss of the user's own may take several arrays of labels.
            return leaves(given) if len(leaves(given)) == 1 else [given]
        if not isinstance(given, Mapping) and len(leaves(given)) == sum(needed) < len(needed):
            remaining = iter(leaves(given))
            return [next(remaining) if is_needed else None for is_needed in needed]
        labels = self.assign(given if is_nested(given) else [given], "field y", DataError)
        for name, label, is_needed in zip(self.names, labels, needed, strict=True):
            if is_needed and label is None:
                raise DataError(f"field y has no labels for the output {name}.")
        return labels

    def sample_weights(self, given: Any) -> list[Any]:
        return self.assign(given, "field weight", DataError)


def _assign(
    given: Any, outputs: Any, names: list[str], refuse: Callable[[str], FedlaneError]
) -> list[Any]:
    if not is_nested(given):
        return [given] * len(names)
    parts = dict(_items(outputs)) if is_nested(outputs) else {0: outputs}
    entries = dict(_items(given))
    if isinstance(given, Mapping):
        if entries.keys() <= set(names):
            return [entries.get(name) for name in names]
        if not isinstance(outputs, Mapping) or not entries.keys() <= parts.keys():
            unknown = [key for key in entries if key not in names and key not in parts]
            raise refuse(f"has the keys {unknown or list(entries)}")
    elif len(entries) == len(names):
        return list(entries.values())
    elif len(entries) == len(parts):
        entries = dict(zip(parts, entries.values(), strict=True))
    else:
        raise refuse(f"has {len(entries)} entries")
    assigned: list[Any] = []
    for key, part in parts.items():
        if is_nested(part):
            own = names[len(assigned) :][: len(leaves(part))]
            assigned += _assign(entries.get(key), part, own, refuse)
        else:
            assigned.append(entries.get(key))
    return assigned


def _items(value: Any) -> list[tuple[Any, Any]]:
    if not isinstance(value, Mapping):
        return list(enumerate(value))
    keys = value if isinstance(value, OrderedDict) else sorted(value, key=str)
    return [(key, value[key]) for key in keys]


def _walk(value: Any, path: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], Any]]:
    if not is_nested(value):
        yield path, value
        return
    for key, item in _items(value):
        yield from _walk(item, (*path, key))

"""Calls a user's plain Python during a round, and guards what passes to and from it."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from fedlane._src import structure
from fedlane._src.data.keys import client_key, fold_key
from fedlane._src.learning import arguments, arrays
from fedlane._src.learning.settings import digest
from fedlane.errors import ModelError

T = TypeVar("T")


class UserFunction:
    """Takes the arguments in `names`, and one named `context` if it has such a parameter."""

    def __init__(self, argument: str, function: Any, names: Sequence[str]) -> None:
        self.argument = argument
        self._function = function
        self._takes_context = False
        usage = f"{argument} must be a function of ({', '.join(names)}), and optionally `context`"
        if not callable(function):
            raise ModelError(f"{usage}, not {arguments.a_type(function)}.")
        try:
            signature = inspect.signature(function)
        except ValueError:  # Some built-in functions have none.
            return
        self._takes_context = "context" in signature.parameters
        try:
            signature.bind(*names, **({"context": None} if self._takes_context else {}))
        except TypeError:
            raise ModelError(f"{usage}, but it takes {signature}.") from None

    @property
    def name(self) -> str:
        """The same in every interpreter."""
        return name_of_function(self._function)

    def __call__(self, place: str, context: Any, *values: Any) -> Any:
        """An exception passes as it is, and shows `place`: "client 'a' in round 3"."""
        named = {"context": context} if self._takes_context else {}
        return call_at(place, functools.partial(self._function, *values, **named))


def name_of_function(function: Any) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__))


def call_at(place: str, function: Callable[[], T]) -> T:
    # Python 3.10 shows no notes, but every version shows the name of a frame.
    code = _call.__code__.replace(co_name=f"<{place}>")
    try:
        result: T = types.FunctionType(code, globals())(function)
    except Exception as error:
        if hasattr(error, "add_note"):
            error.add_note(f"Raised for {place}. The state that was passed in is unchanged.")
        raise
    return result


def _call(function: Callable[[], T]) -> T:
    return function()


def place_of(who: str, round_number: int) -> str:
    return f"{who} in round {round_number} (counted from 0)"


def key_of(seed: int, *purpose: Any) -> int:
    return fold_key(seed, int.from_bytes(client_key(purpose), "little"))


def generator(seed: int, round_number: int, *purpose: Any) -> np.random.Generator:
    return np.random.Generator(np.random.PCG64(key_of(fold_key(seed, round_number), *purpose)))


def writable_copy(value: Any) -> Any:
    return structure.map_leaves(lambda leaf: np.array(leaf)[()], value)


def stored_copy(value: Any, name: str) -> Any:
    """Nested numbers as a state holds them, in their own dtypes. Nobody else can write to it."""
    leaves, nesting = structure.flatten(value)
    labels = [arrays.describe_path(name, path) for path in nesting.paths()]
    return nesting.unflatten(list(map(_stored_array, leaves, labels)))


def read_metrics(metrics: Any, name: str) -> dict[str, Any]:
    """A copy of a dict from names to numbers, or to arrays of them."""
    if not isinstance(metrics, Mapping):
        raise ModelError(f"{name} must be a dict, not {arguments.a_type(metrics)}.")
    for key in metrics:
        if not isinstance(key, str) or not key or key.startswith("/"):
            raise ModelError(f"the keys of {name} must be names, not {key!r}.")
    return {key: _stored_array(value, f"{name}[{key!r}]") for key, value in metrics.items()}


def _stored_array(value: Any, name: str) -> Any:
    try:
        array = np.asarray(value).copy()
    except (TypeError, ValueError, RuntimeError) as error:
        raise ModelError(f"{name} is not an array of numbers: {error}") from error
    if array.dtype.kind not in "fiub":
        raise ModelError(
            f"{name} is {arguments.a_type(value)}, not a number or an array of numbers."
        )
    return arrays.stored(array)


def digest_of(value: Any) -> str | None:
    """Of what `stored_copy` gave. None if it holds nothing."""
    leaves = structure.flatten(value)[0]
    return digest(leaf.tobytes() for leaf in leaves) if leaves else None

"""Replaces attributes of Keras and its backend for a while.

Every replacement acts only in a thread that traces, and is the original in all others.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from fedlane._src.keras_models import foreign, layer_calls, rules, session, shortcuts
from fedlane._src.keras_models.routing import Patch, Routed, while_tracing
from fedlane._src.keras_models.values import Traced, backend, unwrap

_lock = threading.RLock()
_depth = 0


@contextlib.contextmanager
def applied() -> Iterator[None]:
    """Holds the patches in place. Threads take turns, and one thread may nest."""
    global _depth
    with _lock, contextlib.ExitStack() as stack:
        if not _depth:
            patches = _patches()
            originals = [(owner, name, vars(owner)[name]) for owner, name, _ in patches]
            stack.callback(_set, originals)
            _set(patches)
        _depth += 1
        try:
            yield
        finally:
            _depth -= 1


def _set(patches: list[Patch]) -> None:
    for owner, name, value in patches:
        setattr(owner, name, value)


@functools.cache
def _patches() -> list[Patch]:
    return [
        *_backend_functions(),
        *_variables(),
        *layer_calls.patches(),
        *shortcuts.patches(),
        *foreign.patches(),
    ]


def _backend_functions() -> Iterator[Patch]:
    """Routes each function of the backend, in every namespace that exports it."""
    package = f"keras.src.backend.{backend().name}"
    modules = {
        name: module
        for name, module in list(sys.modules.items())
        if name == package or name.startswith(f"{package}.")
    }
    replacements: dict[int, Any] = {}
    for path, module in modules.items():
        group = path.rpartition(".")[2]
        if group not in rules.TABLES:
            continue
        for name, real in vars(module).items():
            is_own = callable(real) and getattr(real, "__module__", None) == path
            if is_own and not inspect.isclass(real) and name[0] != "_" and name not in rules.AS_IS:
                rule = rules.find(group, name)
                replacements[id(real)] = Routed(rules.public_name(group, name), real, rule)
    # The operations of a functional model may hold a backend function as a class attribute.
    operations = _subclasses(backend().keras.Operation)
    for owner in (sys.modules["keras.src.backend"], *modules.values(), *operations):
        for name, value in vars(owner).items():
            function = value.__func__ if isinstance(value, staticmethod) else value
            if id(function) in replacements:
                yield owner, name, replacements[id(function)]


def _subclasses(kind: Any) -> set[type]:
    own: list[Any] = [sub for sub in kind.__subclasses__() if sub.__module__.startswith("keras.")]
    return {kind}.union(*map(_subclasses, own))


def _variables() -> Iterator[Patch]:
    own = backend()
    replacements: dict[str, Callable[[Any], Any]] = {
        "__init__": _created_for_real,
        "value": lambda real: property(while_tracing(real.fget, _read)),
        "assign": lambda real: while_tracing(real, _assign),
        "numpy": lambda real: while_tracing(real, lambda self: _read(self).numpy()),
        "__tf_tensor__": lambda real: while_tracing(
            real, lambda self, *args, **kwargs: _read(self).__tf_tensor__()
        ),
    }
    for kind in own.keras.Variable.__mro__:
        if issubclass(kind, own.variable_type):
            for name, replace in replacements.items():
                if name in vars(kind):
                    yield kind, name, replace(vars(kind)[name])


def _read(variable: Any) -> Traced:
    return Traced(session.current().value(variable))


def _assign(variable: Any, value: Any) -> Traced:
    session.current().assign(variable, unwrap(value))
    return _read(variable)


def _created_for_real(real: Callable[..., None]) -> Callable[..., Any]:
    def create(self: Any, *args: Any, **kwargs: Any) -> None:
        session.current().born.append(self)
        with session.suspended():
            real(self, *args, **kwargs)

    return while_tracing(real, create)

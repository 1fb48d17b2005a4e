"""Calls that the user's code makes directly to TensorFlow, JAX, torch or a random generator."""

from __future__ import annotations

import functools
import importlib
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from fedlane._src.keras_models import session
from fedlane._src.keras_models.routing import Patch, while_tracing
from fedlane._src.keras_models.values import Traced, backend, unwrap, wrap

_NUMPY_DRAWS = """
    beta binomial choice exponential gamma laplace normal permutation poisson rand randint randn
    random random_sample shuffle standard_normal uniform
"""
_PYTHON_DRAWS = "choice choices gauss randint random randrange sample shuffle uniform"


def calls_of(name: str) -> Any:
    """The module that answers the calls of one backend."""
    return importlib.import_module(f"{__name__}.{name}_calls")


def patches() -> Iterator[Patch]:
    for module, names in ((np.random, _NUMPY_DRAWS), (random, _PYTHON_DRAWS)):
        for name in names.split():
            real = getattr(module, name)
            draw = functools.partial(_draw, f"{module.__name__}.{name}", real)
            yield module, name, while_tracing(real, draw)
    yield from calls_of(backend().name).patches()


def _draw(name: str, real: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    # Libraries draw seeds and names this way.
    if session.is_users(sys._getframe(2)):
        session.current().refuse(
            f"{name}, whose numbers would be the same in every step (use keras.random)"
        )
    return real(*args, **kwargs)


def tensor_attribute(x: Traced, name: str) -> Any:
    """A method or property of the backend's tensors."""
    found = calls_of(backend().name).tensor_attribute(x, name)
    if found is None:
        raise AttributeError(f"a traced tensor has no attribute {name!r}")
    return found


def numpy_attribute(x: Traced, name: str) -> Any:
    """One of NumPy's methods or properties, or None."""
    found = getattr(x.tensor, name, None)
    if callable(found):
        return lambda *args, **kwargs: wrap(found(*unwrap(args), **unwrap(kwargs)))
    return wrap(found)

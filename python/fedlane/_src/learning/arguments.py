"""Checks of the arguments of losses, metrics, optimizers and builders."""

from __future__ import annotations

import inspect
import math
import numbers
import re
from typing import Any

import numpy as np

from fedlane._src.learning import frameworks
from fedlane._src.specs import FLOAT32
from fedlane.errors import ModelError

_FLOAT32_MAX = float(np.finfo(np.float32).max)
_FRAMEWORKS = ("keras", "tensorflow", "tf_keras", "torch")


def real(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> float:
    """`value` as a float in [low, high] that is finite in float32."""
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value[()]
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise ModelError(f"{name} must be a number, not {value!r}.")
    number = float(value)
    if not abs(number) <= _FLOAT32_MAX:
        raise ModelError(f"{name} must be finite in float32, not {number}.")
    if not low <= number <= high:
        bounds = f"at least {low:g}" if high == math.inf else f"between {low:g} and {high:g}"
        raise ModelError(f"{name} must be {bounds}, not {number}.")
    return number


def decay(name: str, value: Any) -> float:
    """The rate of a moving average whose bias is corrected, which divides by `1 - value`."""
    number = real(name, value, 0.0, 1.0)
    if np.float32(number) == 1:
        raise ModelError(f"{name} must be less than 1 in float32, not {number}.")
    return number


def integer(name: str, value: Any, low: int = -(2**31), high: int = 2**31 - 1) -> int:
    """`value` as an int in [low, high]."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise ModelError(f"{name} must be an integer, not {value!r}.")
    if not low <= int(value) <= high:
        raise ModelError(f"{name} must be between {low} and {high}, not {value}.")
    return int(value)


def optional_integer(name: str, value: Any) -> int | None:
    return None if value is None else integer(name, value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise ModelError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def require_float32(dtype: Any) -> None:
    """Refuses Keras's `dtype` argument unless it asks for what Fedlane does anyway."""
    if dtype is not None and getattr(dtype, "name", dtype) not in ("float32", FLOAT32.type):
        raise ModelError(f"dtype={dtype!r} is not supported: Fedlane computes in float32.")


def require_count(dtype: Any) -> None:
    """Likewise for TFF's counters."""
    if dtype is not None and getattr(dtype, "name", dtype) not in ("int64", np.int64):
        raise ModelError(f"dtype={dtype!r} is not supported: counts are int64.")


def choice(name: str, value: Any, choices: tuple[Any, ...]) -> Any:
    if value not in choices:
        raise ModelError(f"{name} must be one of {choices}, not {value!r}.")
    return value


def name_or_default(name: Any, kind: type) -> str:
    """`name`, or else the class's name in snake case, as Keras has it."""
    if name is None:
        return re.sub(
            r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", kind.__name__
        ).lower()
    if not isinstance(name, str):
        raise ModelError(f"name must be a string, not {name!r}.")
    return name


def type_name(value: Any) -> str:
    """Names a class, or a value's class, with its package: "keras.Adam", "str"."""
    kind = value if isinstance(value, type) else type(value)
    package = kind.__module__.partition(".")[0]
    return kind.__name__ if package in ("builtins", "__main__") else f"{package}.{kind.__name__}"


def a_type(value: Any) -> str:
    """`type_name` with its article: "a str", "an int"."""
    name = type_name(value)
    return f"{'an' if name[0].lower() in 'aeio' else 'a'} {name}"


def accepts(function: Any, count: int) -> bool:
    """Whether `function` can be called with `count` positional arguments, as far as it says."""
    if not callable(function):
        return False
    try:
        inspect.signature(function).bind(*range(count))
    except TypeError:
        return False
    except ValueError:  # Some built-in functions have no signature.
        pass
    return True


def is_factory(value: Any) -> bool:
    """Whether `value` is to be called, without arguments, for the thing that is wanted."""
    return accepts(value, 0) and not is_foreign(value)


def is_foreign(value: Any) -> bool:
    """Whether `value` is one of a framework's classes, objects or functions."""
    return not frameworks.packages_of(value).isdisjoint(_FRAMEWORKS)

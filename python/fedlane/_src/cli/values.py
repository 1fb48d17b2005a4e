"""Checks of one setting. Each takes a flag's text or a TOML value, and raises ValueError."""

from __future__ import annotations

import csv
import math
import os
import re
from collections.abc import Callable
from typing import Any, TypeAlias

from fedlane._src.recipes import calls

Check: TypeAlias = Callable[[Any], Any]

MAX_SEEDS = 1000
_MAX_INTEGER = 2**63 - 1  # As in TOML.


def integer(low: int) -> Check:
    def check(value: Any) -> int:
        if isinstance(value, bool) or not re.fullmatch(r"[-+]?\d{1,19}", str(value)):
            raise ValueError(f"must be a whole number, not {value!r}")
        if not low <= int(value) <= _MAX_INTEGER:
            bound = f"at least {low}" if int(value) < low else f"at most {_MAX_INTEGER}"
            raise ValueError(f"must be {bound}, not {value}")
        return int(value)

    return check


def number(value: Any) -> float:
    """A decimal, or a ratio such as 1/3."""
    above, slash, below = str(value).partition("/")
    try:
        result = float(above) / (float(below) if slash else 1)
    except (ValueError, ZeroDivisionError):
        result = math.nan
    if not math.isfinite(result):
        raise ValueError(f"must be a number, not {value!r}")
    return result


def fraction(value: Any) -> float:
    if not 0 <= number(value) < 1:
        raise ValueError(f"must be at least 0 and less than 1, such as 0.2 or 1/3, not {value}")
    return number(value)


def boolean(value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"must be true or false, not {value!r}")
    return value


def text(value: Any) -> str:
    if not isinstance(value, str) or not value:
        raise ValueError(f"must be text that is not empty, not {value!r}")
    return value


def path(value: Any) -> str:
    return os.path.expanduser(text(value))


def choice(*choices: str) -> Check:
    def check(value: Any) -> Any:
        if value not in choices:
            raise ValueError(f"must be {' or '.join(choices)}, not {value!r}")
        return value

    return check


def name_or_position(value: Any) -> str | int:
    return value if type(value) is int else text(value)


def call(value: Any) -> str:
    return calls.normalized(str(value) if isinstance(value, int | float) else text(value))


def several(check: Check, *, by_commas: bool = True) -> Check:
    """A list. A single text is split at commas, as a line of CSV is."""

    def check_all(value: Any) -> list[Any]:
        if isinstance(value, str) and by_commas:
            try:
                value = next(csv.reader([value], skipinitialspace=True), [])
            except csv.Error:
                raise ValueError(f"must be one line, split by commas, not {value!r:.80}") from None
        return [check(item) for item in (value if isinstance(value, list) else [value])]

    return check_all


def seeds(value: Any) -> list[int]:
    found: list[int] = []
    for item in several(str)(value):
        first, dash, last = item.partition("-")
        if not first.isdigit() or (dash and not (last.isdigit() and int(first) <= int(last))):
            raise ValueError(f"must be seeds and ranges, such as 0-4 or 1,2,3, not {item!r}")
        span = range(integer(0)(first), integer(0)(last or first) + 1)
        found += span[: MAX_SEEDS + 1]
        if len(found) > MAX_SEEDS:
            raise ValueError(f"can name at most {MAX_SEEDS:,} seeds")
    if len(found) < 2:
        raise ValueError("names the seeds, as in 0-4 for five of them; for one, use --seed")
    if len(set(found)) < len(found):
        raise ValueError("names a seed twice")
    return found

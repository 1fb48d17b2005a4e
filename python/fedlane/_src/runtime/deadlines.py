"""How long a worker may stay silent."""

from __future__ import annotations

import os
from dataclasses import dataclass

_DEFAULT_SECONDS = 10.0
_MAX_SECONDS = 86_400.0


@dataclass(frozen=True)
class Deadlines:
    """In seconds. None of them limits how long a round may take."""

    # To accept a connection, or to answer a ping.
    answer: float
    # From the launch of a local worker until it reports ready.
    start: float

    @classmethod
    def from_environment(cls) -> Deadlines:
        text = os.environ.get("FEDLANE_TIMEOUT") or _DEFAULT_SECONDS
        try:
            seconds = float(text)
        except ValueError:
            seconds = 0.0
        if not 0 < seconds <= _MAX_SECONDS:
            raise ValueError(
                f"FEDLANE_TIMEOUT must be a number of seconds above 0 and up to "
                f"{_MAX_SECONDS:.0f}, not {text!r}."
            )
        return cls(answer=seconds, start=2 * seconds)

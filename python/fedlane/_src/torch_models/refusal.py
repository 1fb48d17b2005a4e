"""How the code that follows one torch call says that it cannot."""

from __future__ import annotations


class Refusal(Exception):
    """Its message is read after the function's name: "with max_norm"."""


class NamedRefusal(Refusal):
    """Its message stands alone, because the function that met the problem is not at fault."""


def refuse_unless(condition: object, detail: str) -> None:
    if not condition:
        raise Refusal(detail)

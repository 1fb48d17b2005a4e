"""How a batch's x becomes the arguments of forward()."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any


def call_module(module: Any, x: Any) -> Any:
    """Spreads a tuple or a dict over forward's parameters if they fit, and else passes it whole."""
    if not isinstance(x, Mapping | tuple | list):
        return module(x)
    signature = _signature(module)
    args, kwargs = ((), x) if isinstance(x, Mapping) else (x, {})
    try:
        signature.bind(*args, **kwargs)
    except TypeError as mismatch:
        try:
            signature.bind(x)
        except TypeError:
            found = f"the keys {list(x)}" if kwargs else f"{len(x)} items"
            raise TypeError(f"x has {found}, but forward takes {signature}: {mismatch}") from None
        return module(x)
    return module(*args, **kwargs)


def _signature(module: Any) -> inspect.Signature:
    forward = module.forward
    # A compiled module forwards to the plain one.
    return inspect.signature(getattr(forward, "forward", forward))

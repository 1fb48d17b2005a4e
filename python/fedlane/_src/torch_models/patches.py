"""The two things that a function mode cannot intercept. Other threads see no change."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from fedlane._src.torch_models import internals

# `Function.apply` calls this base's, even if the user took `Custom.apply` before the patch.
_FUNCTION_BASE = internals.FunctionBase
_is_jit_tracing = torch.jit.is_tracing


class _ThisThread(threading.local):
    apply: Callable[..., Any] | None = None


_thread = _ThisThread()
_lock = threading.Lock()
_users = 0


@contextlib.contextmanager
def installed(apply: Callable[..., Any]) -> Iterator[None]:
    """Sends custom autograd functions to `apply(cls, *args)`, and says that torch is tracing.

    Libraries ask `torch.jit.is_tracing()` before they take a shortcut that depends on values.
    """
    outer, _thread.apply = _thread.apply, apply
    _add_users(1)
    try:
        yield
    finally:
        _add_users(-1)
        _thread.apply = outer


def is_autocast_enabled() -> bool:
    try:
        return bool(torch.is_autocast_enabled("cpu"))
    except TypeError:  # Before torch 2.4.
        return bool(torch.is_autocast_cpu_enabled())


def _add_users(count: int) -> None:
    global _users
    with _lock:
        _users += count
        if _users:
            _FUNCTION_BASE.apply, torch.jit.is_tracing = classmethod(_apply), _is_tracing
        else:
            del _FUNCTION_BASE.apply
            torch.jit.is_tracing = _is_jit_tracing


def _apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
    if _thread.apply is None:
        return super(_FUNCTION_BASE, cls).apply(*args, **kwargs)
    return _thread.apply(cls, *args, **kwargs)


def _is_tracing() -> bool:
    return _thread.apply is not None or _is_jit_tracing()

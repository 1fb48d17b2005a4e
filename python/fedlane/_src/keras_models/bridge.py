"""Runs real Keras code on traced values."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

from fedlane._src.keras_models import layer_calls, patches, session
from fedlane._src.keras_models.session import Refusal, Session, suspended
from fedlane._src.keras_models.values import Traced, as_tensor, backend, unwrap, wrap
from fedlane._src.learning.unsupported import Unsupported
from fedlane._src.tracing.tensor import Tensor
from fedlane._src.tracing.trace import Trace, current_trace, is_tracing

__all__ = ["Refusal", "Session", "Traced", "as_tensor", "suspended", "tracing", "unwrap", "wrap"]

_known: weakref.WeakKeyDictionary[Trace, list[tuple[Any, Tensor]]] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def tracing(
    variables: Iterable[tuple[Any, Tensor]] = (), *, for_whole_trace: bool = False
) -> Iterator[Session]:
    """Makes Keras record into the open trace, in this thread and for this block.

    `variables` pairs Keras variables with the tensors that stand for them. The variables never
    change: the session's `value` and `assigned` give what was assigned. Any other variable is a
    constant. Pass tensors to Keras through `wrap`, and take results through `unwrap` or `as_tensor`
    before the block ends. What does not depend on a traced value is computed by the real backend.

    Blocks may nest. The outermost raises one error for all that could not be traced. With
    `for_whole_trace`, later blocks of this trace know `variables` too, as a metric may have to.
    """
    outer, variables = session.state.session, list(variables)
    if for_whole_trace:
        _known[current_trace()] = variables
    elif outer is None and is_tracing():
        variables = [*_known.get(current_trace(), ()), *variables]
    unsupported = Unsupported() if outer is None else outer.unsupported
    with contextlib.ExitStack() as stack:
        if outer is None:
            stack.enter_context(patches.applied())
            stack.enter_context(_plain_errors())
            stack.enter_context(unsupported)
        inner = Session(variables, unsupported, outer)
        stack.enter_context(session.activated(inner))
        try:
            yield inner
        except Refusal as error:
            layer_calls.note_failure(error)
            raise


@contextlib.contextmanager
def _plain_errors() -> Iterator[None]:
    """Keeps Keras from rewriting this thread's exceptions and their tracebacks."""
    config = backend().keras.config
    was_enabled = config.is_traceback_filtering_enabled()
    config.disable_traceback_filtering()
    try:
        yield
    finally:
        if was_enabled:
            config.enable_traceback_filtering()

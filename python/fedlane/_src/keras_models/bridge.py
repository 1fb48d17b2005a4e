"""Runs real Keras code on traced values."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from fedlane._src.keras_models import layer_calls, patches, session
from fedlane._src.keras_models.session import Refusal, Session, suspended
from fedlane._src.keras_models.values import Traced, as_tensor, backend, unwrap, wrap
from fedlane._src.learning.unsupported import Unsupported
from fedlane._src.tracing.tensor import Tensor

__all__ = ["Refusal", "Session", "Traced", "as_tensor", "suspended", "tracing", "unwrap", "wrap"]


@contextlib.contextmanager
def tracing(variables: Iterable[tuple[Any, Tensor]] = ()) -> Iterator[Session]:
    """Makes Keras record into the open trace, in this thread and for this block.

    `variables` pairs Keras variables with the tensors that stand for them. The variables never
    change: the session's `value` and `assigned` give what was assigned. Any other variable is a
    constant. Pass tensors to Keras through `wrap`, and take results through `unwrap` or `as_tensor`
    before the block ends. What does not depend on a traced value is computed by the real backend.

    Blocks may nest. The outermost raises one error for all that could not be traced.
    """
    outer = session.state.session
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

"""The loop behind every recurrent layer."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

from fedlane import ops
from fedlane._src import structure
from fedlane._src.keras_models import session
from fedlane._src.keras_models.routing import Table
from fedlane._src.keras_models.rules.core import loop
from fedlane._src.keras_models.values import as_tensor, backend, unwrap, wrap
from fedlane._src.tracing.tensor import Tensor

RULES = Table()


@RULES.rule("lstm", "gru", "bidirectional_lstm", "bidirectional_gru", always=True, raw=True)
def decline(*args: Any, **kwargs: Any) -> NoReturn:
    """This is how a backend tells a layer that it has no kernel of its own for it."""
    raise NotImplementedError


@RULES.rule(always=True, raw=True)
def rnn(
    step_function: Callable[[Any, Any], tuple[Any, Any]],
    inputs: Any,
    initial_states: Any,
    go_backwards: bool = False,
    mask: Any = None,
    constants: Any = None,
    unroll: bool = False,
    input_length: Any = None,
    time_major: bool = False,
    zero_output_for_mask: bool = False,
    return_all_outputs: bool = True,
) -> tuple[Any, Any, Any]:
    def swap(x: Any) -> Tensor:
        return ops.asarray(x) if time_major else ops.swapaxes(x, 0, 1)

    def step(carry: Any, now: Any) -> tuple[Any, Any]:
        (states, shown), (x, is_real) = carry, unwrap(now)
        output, new = unwrap(step_function(wrap(x), (*states, *(constants or ()))))
        if is_real is None:
            return (new, shown), output
        states = unwrap(states)
        if zero_output_for_mask:
            output = _where(is_real, output, structure.map_leaves(ops.zeros_like, output))
        elif shown is not None:
            shown = output = _where(is_real, output, unwrap(shown))
        else:
            # JAX takes the first state, of the last cell in a stack, for the previous output.
            previous = states[-1][0] if isinstance(states[0], list | tuple) else states[0]
            output = _where(is_real, output, previous)
        return (_where(is_real, new, states), shown), output

    steps = structure.map_leaves(swap, unwrap(inputs))
    states, shown = list(initial_states), None
    if mask is not None:
        mask = swap(as_tensor(mask, "bool"))
        if not zero_output_for_mask and (unroll or backend().name != "jax"):
            shown = _blank_output(step_function, steps, (*states, *(constants or ())))
    (states, _), outputs = loop(step, (states, shown), (steps, mask), reverse=go_backwards)
    if go_backwards:
        outputs = structure.map_leaves(lambda y: ops.flip(y, 0), outputs)
    last = structure.map_leaves(lambda y: y[-1], outputs)
    return last, structure.map_leaves(swap, outputs), states


def _blank_output(step_function: Callable[..., Any], steps: Any, states: Any) -> Any:
    with session.current().rehearsal():
        first = structure.map_leaves(lambda x: x[0], steps)
        output = unwrap(step_function(wrap(first), states)[0])
    return structure.map_leaves(ops.zeros_like, output)


def _where(is_real: Tensor, new: Any, old: Any) -> Any:
    """`new` in the rows whose step is real, and `old` in the others."""
    leaves, nesting = structure.flatten(new)
    return nesting.unflatten(
        ops.where(is_real.reshape(is_real.shape + (1,) * (a.ndim - is_real.ndim)), a, b)
        for a, b in zip(leaves, structure.flatten(old)[0], strict=True)
    )

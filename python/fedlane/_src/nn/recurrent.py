"""Recurrent layers over inputs (batch, time, features). Weights have Keras's layout."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from fedlane._src.nn import layers
from fedlane._src.ops.activations import sigmoid
from fedlane._src.ops.creation import ones, zeros
from fedlane._src.ops.joining import concatenate, split
from fedlane._src.ops.logic import where
from fedlane._src.ops.primitives import TensorLike, floating, tensor
from fedlane._src.ops.reductions import cumsum
from fedlane._src.ops.scan import scan
from fedlane._src.ops.shapes import flip, swapaxes
from fedlane._src.ops.transcendental import tanh
from fedlane._src.specs import BOOL
from fedlane._src.tracing.evaluate import operation
from fedlane._src.tracing.tensor import Tensor
from fedlane.errors import ModelError

Activation: TypeAlias = Callable[[Tensor], Tensor]
# The output comes first.
_State: TypeAlias = tuple[Tensor, ...]
# (projected input, the last output after dropout, state) -> next state
_Cell: TypeAlias = Callable[[Tensor, Tensor, _State], _State]

_MERGES: dict[str | None, Callable[[Tensor, Tensor], Any]] = {
    "concat": lambda a, b: concatenate([a, b], -1),
    "sum": lambda a, b: a + b,
    "mul": lambda a, b: a * b,
    "ave": lambda a, b: (a + b) / 2,
    None: lambda a, b: (a, b),
}


class _Options(NamedTuple):
    mask: TensorLike | None
    zero_output_for_mask: bool
    reverse: bool
    dropout: float
    recurrent_dropout: float
    training: bool | None


@operation
def lstm(
    x: TensorLike,
    kernel: TensorLike,
    recurrent_kernel: TensorLike,
    bias: TensorLike | None = None,
    *,
    initial_state: Sequence[TensorLike] | None = None,
    mask: TensorLike | None = None,
    zero_output_for_mask: bool = False,
    reverse: bool = False,
    activation: Activation = tanh,
    recurrent_activation: Activation = sigmoid,
    dropout: float = 0.0,
    recurrent_dropout: float = 0.0,
    training: bool | None = None,
) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    """Returns an LSTM's outputs, of shape (batch, time, units), and its last state `(h, c)`.

    To stack layers, pass one's outputs to the next.

    Args:
        x: Of shape (batch, time, features).
        kernel: Of shape (features, 4 * units): the input gate, the forget gate, the candidate and
            the output gate.
        recurrent_kernel: Of shape (units, 4 * units).
        bias: Of shape (4 * units,), or None.
        initial_state: `(h, c)`, each of shape (batch, units). Zeros by default.
        mask: Of shape (batch, time). A step where it is false keeps the state, and repeats the
            last output, or gives zeros if there has been none.
        zero_output_for_mask: Whether every masked step gives zeros.
        reverse: Whether to read from the last step to the first. Each output stays beside its
            input.
        activation: For the candidate and the output.
        recurrent_activation: For the gates.
        dropout: The rate at which features are dropped, the same ones in every step.
        recurrent_dropout: Likewise for the units that enter the recurrent kernel.
        training: Whether to drop anything. It must be given with either rate.
    """
    x, kernel, recurrent = _operands(x, kernel, recurrent_kernel, gates=4)
    _check_activations(activation, recurrent_activation)
    if initial_state is not None and (
        not isinstance(initial_state, Sequence) or len(initial_state) != 2
    ):
        raise ModelError("initial_state must be a pair (h, c)")

    def cell(projected: Tensor, h: Tensor, state: _State) -> _State:
        i, f, candidate, o = split(projected + h @ recurrent, 4, -1)
        c = recurrent_activation(f) * state[1] + recurrent_activation(i) * activation(candidate)
        return recurrent_activation(o) * activation(c), c

    options = _Options(mask, zero_output_for_mask, reverse, dropout, recurrent_dropout, training)
    first = _first_state(initial_state or (None, None), x, recurrent)
    outputs, (h, c) = _run(cell, x, kernel, bias, first, options)
    return outputs, (h, c)


@operation
def gru(
    x: TensorLike,
    kernel: TensorLike,
    recurrent_kernel: TensorLike,
    bias: TensorLike | None = None,
    *,
    reset_after: bool = True,
    initial_state: TensorLike | None = None,
    mask: TensorLike | None = None,
    zero_output_for_mask: bool = False,
    reverse: bool = False,
    activation: Activation = tanh,
    recurrent_activation: Activation = sigmoid,
    dropout: float = 0.0,
    recurrent_dropout: float = 0.0,
    training: bool | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns a GRU's outputs, of shape (batch, time, units), and its last state.

    The kernels have 3 * units columns: the update gate, the reset gate and the candidate. With
    `reset_after`, the reset gate acts after the recurrent product, and the bias has shape
    (2, 3 * units): a row for each kernel. Otherwise it acts before, and the bias is one row. The
    state has shape (batch, units). The other arguments are those of `lstm`.
    """
    x, kernel, recurrent = _operands(x, kernel, recurrent_kernel, gates=3)
    _check_activations(activation, recurrent_activation)
    units, recurrent_bias = len(recurrent), None
    if bias is not None:
        bias, expected = floating(bias), (2, 3 * units) if reset_after else (3 * units,)
        if bias.shape != expected:
            raise ModelError(
                f"with reset_after={reset_after} the bias must have shape {expected}, not "
                f"{bias.shape}"
            )
        if reset_after:
            bias, recurrent_bias = bias[0], bias[1]

    def cell(projected: Tensor, h: Tensor, state: _State) -> _State:
        x_gates, x_candidate = split(projected, [2 * units], -1)
        if reset_after:
            h_gates, h_candidate = split(layers.dense(h, recurrent, recurrent_bias), [2 * units], 1)
        else:
            h_gates = h @ recurrent[:, : 2 * units]
        update, reset = map(recurrent_activation, split(x_gates + h_gates, 2, -1))
        past = reset * h_candidate if reset_after else (reset * h) @ recurrent[:, 2 * units :]
        return (update * state[0] + (1 - update) * activation(x_candidate + past),)

    options = _Options(mask, zero_output_for_mask, reverse, dropout, recurrent_dropout, training)
    first = _first_state([initial_state], x, recurrent)
    outputs, (h,) = _run(cell, x, kernel, bias, first, options)
    return outputs, h


@operation
def simple_rnn(
    x: TensorLike,
    kernel: TensorLike,
    recurrent_kernel: TensorLike,
    bias: TensorLike | None = None,
    *,
    initial_state: TensorLike | None = None,
    mask: TensorLike | None = None,
    zero_output_for_mask: bool = False,
    reverse: bool = False,
    activation: Activation = tanh,
    dropout: float = 0.0,
    recurrent_dropout: float = 0.0,
    training: bool | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns every `h = activation(x @ kernel + bias + h @ recurrent_kernel)`, and the last.

    The state has shape (batch, units). The other arguments are those of `lstm`.
    """
    x, kernel, recurrent = _operands(x, kernel, recurrent_kernel, gates=1)
    _check_activations(activation)

    def cell(projected: Tensor, h: Tensor, state: _State) -> _State:
        return (activation(projected + h @ recurrent),)

    options = _Options(mask, zero_output_for_mask, reverse, dropout, recurrent_dropout, training)
    first = _first_state([initial_state], x, recurrent)
    outputs, (h,) = _run(cell, x, kernel, bias, first, options)
    return outputs, h


@operation
def bidirectional(
    layer: Callable[..., tuple[Tensor, Any]],
    x: TensorLike,
    forward_weights: Sequence[TensorLike],
    backward_weights: Sequence[TensorLike],
    *,
    merge_mode: str | None = "concat",
    initial_state: Sequence[Any] | None = None,
    **options: Any,
) -> tuple[Any, tuple[Any, Any]]:
    """Runs a recurrent layer both ways. Returns the merged outputs and the two last states.

    Args:
        layer: `lstm`, `gru` or `simple_rnn`.
        x: Of shape (batch, time, features).
        forward_weights: The kernel, the recurrent kernel and optionally the bias.
        backward_weights: The same for the other direction.
        merge_mode: "concat", "sum", "mul", "ave", or None for a pair.
        initial_state: A state for each direction, or None.
        **options: For `layer`. As in Keras, masked steps give zeros here by default.
    """
    if merge_mode not in _MERGES:
        raise ModelError(f"merge_mode {merge_mode!r} is not one of {tuple(_MERGES)}")
    if "reverse" in options:
        raise ModelError("reverse has no meaning for a layer that reads both ways")
    states = (None, None) if initial_state is None else initial_state
    if not isinstance(states, Sequence) or len(states) != 2:
        raise ModelError("initial_state must be a pair: a state for each direction")
    options.setdefault("zero_output_for_mask", True)
    forward, last = layer(x, *forward_weights, initial_state=states[0], **options)
    backward, first = layer(x, *backward_weights, initial_state=states[1], reverse=True, **options)
    return _MERGES[merge_mode](forward, backward), (last, first)


def _operands(
    x: TensorLike, kernel: TensorLike, recurrent: TensorLike, gates: int
) -> tuple[Tensor, Tensor, Tensor]:
    x, kernel, recurrent = floating(x), floating(kernel), floating(recurrent)
    if x.ndim != 3:
        raise ModelError(f"the input must have shape (batch, time, features), not {x.shape}")
    if recurrent.ndim != 2 or recurrent.shape[1] != gates * len(recurrent):
        raise ModelError(
            f"the recurrent kernel must have shape (units, {gates} * units), not {recurrent.shape}"
        )
    if kernel.shape != (expected := (x.shape[2], recurrent.shape[1])):
        raise ModelError(
            f"an input of shape {x.shape} and {len(recurrent)} units need a kernel of shape "
            f"{expected}, not {kernel.shape}"
        )
    return x, kernel, recurrent


def _check_activations(*activations: Activation) -> None:
    for activation in activations:
        if not callable(activation):
            raise ModelError(
                f"an activation must be a function such as fl.nn.relu, not {activation!r}"
            )


def _first_state(given: Sequence[TensorLike | None], x: Tensor, recurrent: Tensor) -> _State:
    shape = (len(x), len(recurrent))
    state = tuple([zeros(shape) if part is None else floating(part) for part in given])
    for part in state:
        if part.shape != shape:
            raise ModelError(f"initial_state must have shape {shape}, not {part.shape}")
    return state


def _run(
    cell: _Cell,
    x: Tensor,
    kernel: Tensor,
    bias: TensorLike | None,
    first: _State,
    options: _Options,
) -> tuple[Tensor, _State]:
    training = layers.is_training(options.training, options.dropout, options.recurrent_dropout)
    x = layers.dropout(x, options.dropout, training, noise_shape=(len(x), 1, x.shape[2]))
    kept = layers.dropout(ones(first[0].shape), options.recurrent_dropout, training)
    drops = training and options.recurrent_dropout > 0
    valid = None if options.mask is None else _steps_first(options.mask, x)

    def step(state: _State, inputs: tuple[Tensor, Tensor | None]) -> tuple[_State, Tensor]:
        projected, is_valid = inputs
        new = cell(projected, state[0] * kept if drops else state[0], state)
        if is_valid is not None:
            new = tuple([where(is_valid, a, b) for a, b in zip(new, state, strict=True)])
        return new, new[0]

    # One large product for all steps is much faster than a small one in each.
    projected = layers.dense(swapaxes(x, 0, 1), kernel, bias)
    last, outputs = scan(step, first, (projected, valid), reverse=options.reverse)
    if valid is not None:
        if not options.zero_output_for_mask:
            order = (0,) if options.reverse else ()
            valid = flip(cumsum(flip(valid, order), 0), order) > 0
        outputs = where(valid, outputs, 0.0)
    return swapaxes(outputs, 0, 1), last


def _steps_first(mask: TensorLike, x: Tensor) -> Tensor:
    """The mask, in shape (time, batch, 1)."""
    mask = tensor(mask, BOOL)
    if mask.shape != x.shape[:2]:
        raise ModelError(f"the mask must have shape {x.shape[:2]}, not {mask.shape}")
    return mask.T[:, :, None]

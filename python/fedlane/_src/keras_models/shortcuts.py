"""Built-in layers whose own code would trace to many small ops, where a few large ones will do."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from fedlane import nn, ops
from fedlane._src.keras_models.routing import Patch, while_tracing
from fedlane._src.keras_models.rules.rnn import rnn
from fedlane._src.keras_models.values import as_tensor, backend, is_traced, unwrap, wrap
from fedlane._src.tracing.tensor import Tensor

# Keras's packages of layers in which one row never affects another.
_ROW_BY_ROW = tuple(
    f"keras.src.{name}"
    for name in (
        *("layers.activations", "layers.convolutional", "layers.pooling", "layers.reshaping"),
        *("layers.core.dense", "layers.core.input_layer", "layers.merging", "models.sequential"),
        *("layers.normalization.layer_norm", "layers.normalization.group_norm"),
    )
)


def patches() -> Iterator[Patch]:
    layers = backend().keras.layers
    for kind, name, shortcut in (
        (layers.RNN, "inner_loop", _inner_loop),
        (layers.TimeDistributed, "call", _time_distributed),
    ):
        real = vars(kind)[name]
        yield kind, name, while_tracing(real, functools.partial(shortcut, real))


def _time_distributed(
    real: Callable[..., Any], layer: Any, inputs: Any, training: Any = None, mask: Any = None
) -> Any:
    """Keras applies the inner layer step by step. Mostly, the steps can be rows of one batch."""
    inner = layer.layer
    if (mask is not None and inner._call_has_mask_arg) or not all(
        type(part).__module__.startswith(_ROW_BY_ROW) and part.activity_regularizer is None
        for part in inner._flatten_layers()
    ):
        return real(layer, inputs, training=training, mask=mask)
    x = as_tensor(inputs)
    options = {"training": training} if inner._call_has_training_arg else {}
    y = as_tensor(inner.call(wrap(x.reshape(-1, *x.shape[2:])), **options))
    return wrap(y.reshape(*x.shape[:2], *y.shape[1:]))


def _inner_loop(
    real: Callable[..., Any],
    layer: Any,
    sequences: Any,
    initial_state: Any,
    mask: Any,
    training: Any = False,
) -> Any:
    """Multiplies all steps by the input kernel at once, before the loop."""
    own, cell = backend(), layer.cell
    layers = own.keras.layers
    states = own.keras.tree.flatten(initial_state)
    starts_blank = not is_traced(states) and not any(map(np.any, unwrap(states)))
    if (
        type(cell) not in (layers.LSTMCell, layers.GRUCell, layers.SimpleRNNCell)
        or cell.activity_regularizer is not None
        or max(cell.dropout, cell.recurrent_dropout) >= 1
        # The backends differ in what a masked first step gives.
        or (mask is not None and (len(mask.shape) != 2 or not starts_blank))
    ):
        return real(layer, sequences, initial_state, mask, training)
    is_simple = type(cell) is layers.SimpleRNNCell
    if training and not is_simple and cell.recurrent_dropout:
        if not getattr(cell, "dropout_mask_count", None):
            return real(layer, sequences, initial_state, mask, training)
        return wrap(_with_masks_for_each_gate(layer, as_tensor(sequences), states, mask))

    def activation(function: Any) -> Callable[[Tensor], Tensor]:
        return lambda x: as_tensor(function(wrap(x)))

    run: Callable[..., Any] = nn.simple_rnn
    options = {"initial_state": unwrap(states[0] if len(states) == 1 else states)}
    if not is_simple:
        options["recurrent_activation"] = activation(cell.recurrent_activation)
        is_lstm = type(cell) is layers.LSTMCell
        run = nn.lstm if is_lstm else functools.partial(nn.gru, reset_after=cell.reset_after)
    outputs, last = run(
        *unwrap((sequences, cell.kernel, cell.recurrent_kernel, cell.bias)),
        mask=unwrap(mask),
        zero_output_for_mask=layer.zero_output_for_mask,
        reverse=layer.go_backwards,
        activation=activation(cell.activation),
        dropout=cell.dropout,
        recurrent_dropout=cell.recurrent_dropout,
        training=bool(training),
        **options,
    )
    last = list(last) if isinstance(last, tuple) else [last]
    if layer.go_backwards:
        outputs = ops.flip(outputs, 1)
    may_be_zeroed = mask is not None and layer.zero_output_for_mask
    return wrap((outputs[:, -1] if may_be_zeroed else last[0], outputs, last))


def _with_masks_for_each_gate(layer: Any, x: Tensor, states: list[Any], mask: Any) -> Any:
    """With recurrent dropout, each gate of an LSTM or GRU sees its own dropped input and state."""
    cell, count = layer.cell, layer.cell.dropout_mask_count
    kernels = ops.split(as_tensor(cell.kernel), count, 1)
    recurrent = ops.split(as_tensor(cell.recurrent_kernel), count, 1)
    # A GRU may have a second row of biases, for the recurrent products.
    biases: list[Any] = [[None] * count] * 2
    if cell.use_bias:
        rows = as_tensor(cell.bias).reshape(-1, count, cell.units)
        biases[: len(rows)] = rows
    inputs = [x] * count
    if cell.dropout:
        inputs = [x * kept[:, None] for kept in unwrap(cell.get_dropout_mask(wrap(x[:, 0])))]
    kept = unwrap(cell.get_recurrent_dropout_mask(states[0]))
    projected = tuple(map(nn.dense, inputs, kernels, biases[0]))

    def step(now: Any, state: Any) -> tuple[Any, list[Any]]:
        h = as_tensor(state[0])

        def past(gate: int, scale: Any = None) -> Any:
            dropped = h * kept[gate] if scale is None else as_tensor(scale) * h * kept[gate]
            return wrap(nn.dense(dropped, recurrent[gate], biases[1][gate]))

        def gate(i: int) -> Any:
            return cell.recurrent_activation(now[i] + past(i))

        if len(state) == 2:
            c = gate(1) * state[1] + gate(0) * cell.activation(now[2] + past(2))
            output = gate(3) * cell.activation(c)
            return output, [output, c]
        update, reset = gate(0), gate(1)
        candidate = now[2] + (reset * past(2) if cell.reset_after else past(2, reset))
        output = update * state[0] + (1 - update) * cell.activation(candidate)
        return output, [output]

    return rnn(
        step,
        projected,
        states,
        layer.go_backwards,
        mask,
        zero_output_for_mask=layer.zero_output_for_mask,
    )

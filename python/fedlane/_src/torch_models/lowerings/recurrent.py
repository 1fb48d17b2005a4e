"""Recurrent layers, their cells, and packed sequences.

If the lengths are data, so is the shape of a packed sequence. It then stays padded, with its
lengths beside it, and only the functions here can read it.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from fedlane import nn, ops
from fedlane._src.ops.checks import check_index
from fedlane._src.ops.primitives import elementwise
from fedlane._src.specs import FLOAT32, Array
from fedlane._src.torch_models import internals
from fedlane._src.torch_models.lowerings.products import linear
from fedlane._src.torch_models.lowerings.table import lowers
from fedlane._src.torch_models.memory import Memory
from fedlane._src.torch_models.nests import map_tensors, tensors_in
from fedlane._src.tracing.tensor import Tensor

State = tuple[Tensor, ...]
# (x of shape (batch, time, features), state, weights, mask, reverse) -> (outputs, last state)
Layer = Callable[[Tensor, State, Sequence[Any], Any, bool], tuple[Tensor, State]]


def _lstm_step(gates: Tensor, c: Tensor) -> State:
    keep_new, keep_old, candidate, show = ops.split(gates, 4, -1)
    c = ops.sigmoid(keep_old) * c + ops.sigmoid(keep_new) * ops.tanh(candidate)
    return ops.sigmoid(show) * ops.tanh(c), c


def _lstm(x: Tensor, state: State, weights: Sequence[Any], mask: Any, reverse: bool) -> Any:
    w_ih, w_hh, b_ih, b_hh, *projection = weights
    bias = None if b_ih is None else b_ih + b_hh
    if not projection:
        return nn.lstm(x, w_ih.T, w_hh.T, bias, **_options(state, mask, reverse))

    def step(old: State, inputs: tuple[Tensor, Tensor]) -> tuple[State, Tensor]:
        h, c = _lstm_step(inputs[0] + linear(old[0], w_hh), old[1])
        pairs = zip((linear(h, *projection), c), old, strict=True)
        new = tuple([ops.where(inputs[1], a, b) for a, b in pairs])
        return new, ops.where(inputs[1], new[0], 0.0)

    valid = (ops.ones(x.shape[:2], bool) if mask is None else mask).T[..., None]
    last, outputs = ops.scan(
        step, state, (linear(x.swapaxes(0, 1), w_ih, bias), valid), reverse=reverse
    )
    return outputs.swapaxes(0, 1), last


def _gru(x: Tensor, state: State, weights: Sequence[Any], mask: Any, reverse: bool) -> Any:
    def update_gate_first(weight: Tensor) -> Tensor:
        reset, update, candidate = ops.split(weight, 3)
        return ops.concatenate([update, reset, candidate])

    w_ih, w_hh, *biases = (update_gate_first(w) for w in weights if w is not None)
    bias = ops.stack(biases) if biases else None
    outputs, h = nn.gru(x, w_ih.T, w_hh.T, bias, **_options(state[0], mask, reverse))
    return outputs, (h,)


def _simple(
    activation: Any, x: Tensor, state: State, weights: Sequence[Any], mask: Any, reverse: bool
) -> Any:
    w_ih, w_hh, b_ih, b_hh = weights
    bias = None if b_ih is None else b_ih + b_hh
    options = _options(state[0], mask, reverse)
    outputs, h = nn.simple_rnn(x, w_ih.T, w_hh.T, bias, activation=activation, **options)
    return outputs, (h,)


def _options(state: Any, mask: Any, reverse: bool) -> dict[str, Any]:
    return {"initial_state": state, "mask": mask, "reverse": reverse, "zero_output_for_mask": True}


def _stacked(
    layer: Layer,
    x: Tensor,
    mask: Tensor | None,
    first: list[Tensor],
    weights: list[Any],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
) -> list[Tensor]:
    """The outputs, then each part of the last state."""
    directions = 1 + bidirectional
    count, last = len(weights) // (num_layers * directions), list[State]()
    for depth in range(num_layers):
        x, outputs = nn.dropout(x, dropout if depth else 0.0, train), []
        for direction in range(directions):
            i = depth * directions + direction
            own = weights[i * count : (i + 1) * count]
            own = own if has_biases else [*own[:2], None, None, *own[2:]]
            y, state = layer(x, tuple([part[i] for part in first]), own, mask, direction == 1)
            outputs.append(y)
            last.append(state)
        x = ops.concatenate(outputs, -1)
    return [x, *map(ops.stack, zip(*last, strict=True))]


def _network(layer: Layer, memory: Memory, input: Any, *args: Any) -> tuple[Any, ...]:
    """torch's two signatures, for padded and for packed input, have no keywords in use."""
    if not isinstance(args[2], bool):
        batch_sizes, hx, *rest = args
        x, lengths = _unpacked(memory, input, batch_sizes)
        mask = ops.arange(x.shape[1]) < ops.expand_dims(lengths, 1)
        y, *state = _stacked(layer, x, mask, *map_tensors(memory.read, [tensors_in(hx), *rest]))
        return _packed(
            memory, y, lengths, any(map(memory.has_gradient, tensors_in((input, args))))
        ), *state
    hx, *rest, batch_first = args
    x = memory.read(input) if batch_first else memory.read(input).swapaxes(0, 1)
    y, *state = _stacked(layer, x, None, *map_tensors(memory.read, [tensors_in(hx), *rest]))
    return y if batch_first else y.swapaxes(0, 1), *state


def _steps_in_packing_order(lengths: Array) -> tuple[Array, Array]:
    steps, rows = np.nonzero(np.arange(lengths.max())[:, None] < lengths)
    return rows, steps


def _packed(memory: Memory, x: Tensor, lengths: Tensor | Array, has_gradient: bool) -> Any:
    if not isinstance(lengths, Tensor):
        return x[_steps_in_packing_order(lengths)]
    if not torch.is_grad_enabled():
        x, has_gradient = ops.stop_gradient(x), False
    data = torch.empty(x.shape[0] * x.shape[1], *x.shape[2:], device="meta")
    cell = memory.bind(data, x, has_gradient)
    cell.lengths = lengths
    cell.problem = "the data of a PackedSequence, whose shape depends on the lengths (pad it first)"
    return data


def _unpacked(memory: Memory, data: Any, batch_sizes: Any) -> tuple[Tensor, Any]:
    """The sequences in shape (batch, time, ...), with anything as padding, and their lengths."""
    cell = memory.cell(data)
    if cell is not None and cell.lengths is not None and cell.owner is data:
        return cell.value, cell.lengths
    sizes = batch_sizes.numpy()
    lengths = (np.arange(sizes[0])[:, None] < sizes).sum(1)
    positions = np.zeros((sizes[0], len(sizes)), int)
    positions[_steps_in_packing_order(lengths)] = np.arange(len(data))
    return memory.read(data)[positions], lengths


@lowers("_pack_padded_sequence", is_raw=True)
def _pack(memory: Memory, input: Any, lengths: Any, batch_first: bool) -> tuple[Any, Any]:
    x = memory.read(input) if batch_first else memory.read(input).swapaxes(0, 1)
    if memory.is_traced(lengths):
        counts = check_index(memory.read(lengths) - 1, x.shape[1], "last step of a sequence") + 1
        batch_sizes = torch.full(x.shape[1:2], len(x))
    else:
        counts = lengths.numpy()
        batch_sizes = internals.pack_padded_sequence(torch.empty(x.shape[:2]), lengths, True)[1]
    return _packed(memory, x, counts, memory.has_gradient(input)), batch_sizes


@lowers("_pad_packed_sequence", is_raw=True)
def _pad_packed(
    memory: Memory, data: Any, batch_sizes: Any, batch_first: bool, value: float, total_length: int
) -> tuple[Tensor, Any]:
    x, lengths = _unpacked(memory, data, batch_sizes)
    x = ops.pad(x, [(0, total_length - size if i == 1 else 0) for i, size in enumerate(x.shape)])
    valid = ops.arange(total_length) < ops.expand_dims(lengths, 1)
    x = ops.where(valid.reshape(valid.shape + (1,) * (x.ndim - 2)), x, ops.astype(value, x.dtype))
    if not isinstance(lengths, Tensor):
        lengths = torch.tensor(lengths)
    elif not _was_given_total_length():
        # Many models unpack the outputs and then use only the last state.
        x = elementwise("identity", x.astype(FLOAT32))
        memory.doubts.append(
            (x, "pad_packed_sequence without total_length (pass the padded length)")
        )
    return x if batch_first else x.swapaxes(0, 1), lengths


def _was_given_total_length() -> bool:
    """torch replaces None before the call that the tracer sees."""
    frame: Any = sys._getframe()
    while frame is not None and frame.f_code.co_name != "pad_packed_sequence":
        frame = frame.f_back
    return frame is not None and frame.f_locals["total_length"] is not None


@lowers("lstm_cell")
def _lstm_cell(
    input: Tensor, hx: State, w_ih: Tensor, w_hh: Tensor, b_ih: Any = None, b_hh: Any = None
) -> State:
    return _lstm_step(linear(input, w_ih, b_ih) + linear(hx[0], w_hh, b_hh), hx[1])


@lowers("gru_cell")
def _gru_cell(
    input: Tensor, hx: Tensor, w_ih: Tensor, w_hh: Tensor, b_ih: Any = None, b_hh: Any = None
) -> Tensor:
    new, old = ops.split(linear(input, w_ih, b_ih), 3, -1), ops.split(linear(hx, w_hh, b_hh), 3, -1)
    reset, update = ops.sigmoid(new[0] + old[0]), ops.sigmoid(new[1] + old[1])
    return update * hx + (1 - update) * ops.tanh(new[2] + reset * old[2])


def _simple_cell(
    activation: Callable[[Tensor], Tensor],
    input: Tensor,
    hx: Tensor,
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Any = None,
    b_hh: Any = None,
) -> Tensor:
    return activation(linear(input, w_ih, b_ih) + linear(hx, w_hh, b_hh))


lowers("lstm", is_raw=True)(functools.partial(_network, _lstm))
lowers("gru", is_raw=True)(functools.partial(_network, _gru))
for _name, _activation in (("rnn_tanh", ops.tanh), ("rnn_relu", ops.relu)):
    lowers(_name, is_raw=True)(functools.partial(_network, functools.partial(_simple, _activation)))
    lowers(f"{_name}_cell")(functools.partial(_simple_cell, _activation))

"""Mistakes in traced code get an error that names the cause and the way out."""

import math

import numpy as np
import pytest

from fedlane import nn, ops
from fedlane._src.tracing.evaluate import evaluate
from fedlane._src.tracing.trace import Trace, current_trace
from fedlane.errors import DataError, ModelError
from ops.harness import floats, inputs_like


def set_item(x):
    x[0] = 1


def add_into_array(x):
    total = np.zeros((2, 3))
    total += x


def assign_to(weight, value):
    current_trace().allow_assign([weight])
    ops.assign(weight, value)


NEEDS_A_VALUE = [
    (lambda x: 1 if x.sum() > 0 else 0, ["bool(tensor)", "fl.ops.where"]),
    (lambda x: max(x[0, 0], 0), ["Python's `max`", "fl.ops.maximum"]),
    (lambda x: float(x[0, 0]), ["float(tensor)", "astype"]),
    (lambda x: math.exp(x[0, 0]), ["`math` function", "fl.ops"]),
    (lambda x: int(x[0, 0]), ["int(tensor)", "astype"]),
    (lambda x: x[0, 0].item(), ["tensor.item()", "fl.ops"]),
    (lambda x: x.tolist(), ["tensor.tolist()"]),
    (lambda x: x.numpy(), ["tensor.numpy()"]),
    (lambda x: f"{x.sum():.2f}", ["format", "metric"]),
    (lambda x: np.asarray(x), ["np.asarray", "fl.ops.asarray"]),
    (lambda x: np.array([x, x]), ["fl.ops.asarray"]),
    (lambda x: np.ones(6)[x.argmax()], ["fl.ops.take"]),
    (lambda x: range(x.argmax()), ["as a size", "tensor.shape"]),
    (lambda x: x[: x.argmax()], ["slice's bound", "fl.ops.take"]),
    (lambda x: ops.zeros(x.argmax()), ["zeros:", "as a size"]),
    (lambda x: ops.arange(x.argmax()), ["arange:", "known while tracing"]),
    (lambda x: x[x > 0], ["boolean mask", "fl.ops.where"]),
    (lambda x: np.where(x > 0), ["where:", "both x and y"]),
    (set_item, ["in place", "fl.ops.where", "fl.ops.assign"]),
    (add_into_array, ["np.add", "a = a + tensor"]),
    (lambda x: np.median(x), ["np.median", "fl.ops has no function"]),
    (lambda x: np.cbrt(x), ["np.cbrt"]),
    (lambda x: np.add.reduce(x), ["np.add.reduce"]),
    (lambda x: np.linalg.inv(x), ["np.linalg.inv"]),
    (lambda x: np.sum(x, initial=1), ["np.sum", "initial"]),
    (lambda x: np.exp(x, where=True), ["np.exp", "where"]),
]
BAD_SHAPES = [
    (lambda x: x + np.ones(4), ["add:", "(2, 3)", "(4,)"]),
    (lambda x: x > x.T, ["greater:", "(2, 3)", "(3, 2)"]),
    (lambda x: ops.where(x > 0, x.T, 0), ["where:", "(2, 3)", "(3, 2)"]),
    (lambda x: x @ np.ones((4, 5)), ["matmul:", "(2, 3)", "(4, 5)"]),
    (lambda x: x @ 2, ["matmul:", "(2, 3)", "()"]),
    (lambda x: ops.ones((4, 2, 3)) @ ops.ones((5, 3, 2)), ["matmul:", "(4, 2, 3)", "(5, 3, 2)"]),
    (lambda x: ops.tensordot(x, x.T), ["tensordot:", "(2, 3)", "(3, 2)"]),
    (lambda x: ops.einsum("ij,jk", x, np.ones((4, 5))), ["einsum:", "(2, 3)", "(4, 5)", "'j'"]),
    (lambda x: ops.einsum("ii", x[:1]), ["einsum:", "(1, 3)", "'i'"]),
    (lambda x: ops.einsum("ijk", x), ["'ijk'", "(2, 3)"]),
    (lambda x: ops.einsum("ij,jk", x), ["2 operands", "got 1"]),
    (lambda x: ops.einsum("ij->k", x), ["output"]),
    (lambda x: ops.einsum("...j->j", x), ["needs ..."]),
    (lambda x: ops.einsum("i2", x), ["only letters"]),
    (lambda x: x.reshape(4, -1), ["reshape:", "(2, 3)", "(4, -1)"]),
    (lambda x: x.reshape(-2, -3), ["reshape:", "(-2, -3)"]),
    (lambda x: x.reshape(3.0, 2), ["reshape:", "integers", "3.0"]),
    (lambda x: x.sum(2), ["sum:", "axis 2", "(2, 3)"]),
    (lambda x: x.mean((0, -2)), ["mean:", "twice"]),
    (lambda x: x[:0].max(), ["max:", "(0, 3)", "no elements"]),
    (lambda x: x[:0].argmin(0), ["argmin:", "(0, 3)"]),
    (lambda x: x.squeeze(0), ["squeeze:", "(2, 3)"]),
    (lambda x: x.transpose(0), ["transpose:", "(2, 3)"]),
    (lambda x: ops.broadcast_to(x, (3,)), ["broadcast_to:", "(2, 3)", "(3,)"]),
    (lambda x: ops.concatenate([x, x.T]), ["concatenate:", "(2, 3)", "(3, 2)"]),
    (lambda x: ops.concatenate([]), ["at least one"]),
    (lambda x: ops.stack([x, x[0]]), ["stack:", "(2, 3)", "(3,)"]),
    (lambda x: ops.split(x, 2, 1), ["split:", "(2, 3)", "2 equal parts"]),
    (lambda x: ops.repeat(x, [1, 2], 1), ["repeat:", "(2, 3)"]),
    (lambda x: ops.pad(x, -1), ["pad:", "negative"]),
    (lambda x: ops.pad(x, [(1, 1)] * 3), ["pad:", "(2, 3)"]),
    (lambda x: ops.top_k(x, 4), ["top_k:", "k=4", "(2, 3)"]),
    (lambda x: ops.take_along_axis(x, [0], 1), ["take_along_axis:", "(2, 3)", "(1,)"]),
    (lambda x: x[2], ["2 is out of range", "(2, 3)"]),
    (lambda x: x[:, [0, -4]], ["-4 is out of range", "axis 1"]),
    (lambda x: x[0, 0, 0], ["3 indices", "(2, 3)"]),
    (lambda x: x[..., ...], ["only one"]),
    (lambda x: x[::0], ["step cannot be zero"]),
    (lambda x: x[[0, 1], [0, 1, 2]], ["(2,)", "(3,)"]),
    (lambda x: x[np.ones(3, bool)], ["mask of shape (3,)", "(2, 3)"]),
    (lambda x: ops.zeros((2**16, 2**15)), ["zeros:", "2,147,483,647 elements"]),
    (lambda x: ops.zeros((1,) * 13), ["12 axes"]),
    (lambda x: nn.dense(x, np.ones((4, 5))), ["dense:", "(2, 3)", "(4, 5)"]),
    (lambda x: nn.dense(x, x.T, np.ones(3)), ["dense:", "(3,)", "(3, 2)"]),
    (lambda x: nn.layer_norm(x, np.ones(2)), ["layer_norm:", "scale", "(2,)", "(2, 3)"]),
    (lambda x: nn.embedding([0], x[0]), ["embedding:", "(3,)"]),
    (lambda x: nn.sparse_softmax_cross_entropy(x, x), ["labels of shape (2,)", "(2, 3)"]),
    (lambda x: nn.softmax_cross_entropy(x, [0, 1]), ["(2, 3)", "(2,)"]),
    (lambda x: nn.sigmoid_cross_entropy(x[:, :2], [0, 1]), ["(2, 2)", "(2,)"]),
    (lambda x: assign_to(x, x.T), ["assign:", "(2, 3)", "(3, 2)"]),
]
BAD_ARGUMENTS = [
    (lambda x: x.argmax() + 2**31, ["2147483648 does not fit in int32"]),
    (lambda x: ops.asarray(np.uint32([1, 2**32 - 1])), ["4294967295 does not fit"]),
    (lambda x: ops.asarray(2**70), ["does not fit"]),
    (lambda x: x * 1j, ["multiply:", "complex"]),
    (lambda x: ops.exp("one"), ["exp:", "str"]),
    (lambda x: ops.exp(None), ["exp:", "NoneType"]),
    (lambda x: x.astype(np.complex64), ["astype:", "complex64"]),
    (lambda x: x & 1, ["bitwise_and:", "floats"]),
    (lambda x: -(x > 0), ["~x"]),
    (lambda x: (x > 0) - (x > 1), ["subtract:", "bools"]),
    (lambda x: x.argmax() ** -1, ["power:", "negative"]),
    (lambda x: x[x[0]], ["integers, not float32", "astype"]),
    (lambda x: x[0.5], ["integers, not float64"]),
    (lambda x: ops.norm(x, 2), ["norm:", "ord=2"]),
    (lambda x: ops.pad(x, 1, "mean"), ["'mean'", "reflect"]),
    (lambda x: ops.pad(x, 1, "edge", constant_values=1), ["constant_values"]),
    (lambda x: ops.take(x, 0, mode="fill"), ["'fill'"]),
    (lambda x: ops.clip(x, 0, min=1), ["each bound once"]),
    (lambda x: ops.assign(x, x + 1), ["assign:", "non-trainable weight"]),
    (lambda x: assign_to(x.argmax(), 0.5), ["int32", "astype"]),
    (lambda x: ops.random.normal(x.shape), ["looks like a shape", "size=(2, 3)"]),
    (lambda x: ops.random.normal(x, size=3), ["(2, 3)", "(3,)"]),
    (lambda x: ops.random.normal(0, -1), ["scale", "-1"]),
    (lambda x: ops.random.bernoulli(1.5), ["p must lie in [0, 1]"]),
    (lambda x: nn.dropout(x, 1.5, False), ["dropout:", "rate", "1.5"]),
    (lambda x: nn.dropout(x, 0.5, True, noise_shape=2), ["noise_shape (2,)", "(2, 3)"]),
    (lambda x: nn.gelu(x, "none"), ["approximate", "'none'"]),
    (lambda x: nn.batch_norm(x, None, None, x[0], x[1], True), ["batch_norm:", "non-trainable"]),
]


def message_of(function):
    with Trace() as trace, pytest.raises(ModelError) as caught:
        function(*inputs_like(trace, floats(2, 3)))
    return str(caught.value)


@pytest.mark.parametrize(("function", "words"), NEEDS_A_VALUE + BAD_SHAPES + BAD_ARGUMENTS)
def test_a_mistake_is_explained_while_tracing(function, words):
    message = message_of(function)
    assert all(word in message for word in words), message


def test_only_the_function_that_the_user_called_is_named():
    assert message_of(lambda x: ops.std(x, 5)) == "std: axis 5 is out of range for shape (2, 3)"


def test_torch_is_refused_by_name():
    torch = pytest.importorskip("torch")
    assert "torch's relu" in message_of(torch.relu)
    assert "torch's linear" in message_of(torch.nn.Linear(3, 2))
    assert "fl.ops" in message_of(lambda x: torch.ones(3) * x)
    assert "Parameter" in message_of(lambda x: x * torch.nn.Parameter(torch.ones(3)))


def test_tensorflows_conversion_hook_refuses():
    assert "TensorFlow" in message_of(lambda x: x.__tf_tensor__(dtype=None, name=None))


@pytest.mark.parametrize(
    ("function", "values", "message"),
    [
        (lambda x, i: x[i], [0, 2], "index 2 is outside"),
        (lambda x, i: x[i], [-3], "index -3 is outside"),
        (lambda x, i: x[i * 0, i], [4], "index 4 is outside"),
        (lambda x, i: ops.take_along_axis(x, i, 1), [[3], [0]], "index 3 is outside"),
        (lambda x, i: ops.one_hot(i, 3), [3], "class 3 is outside"),
        (lambda x, i: nn.embedding(i, x), [-1], "embedding id -1 is outside"),
        (lambda x, i: 2**i, [-1], "integer exponent -1"),
        (nn.sparse_softmax_cross_entropy, [0, 3], r"label 3 is outside \[0, 3\)"),
        (nn.sparse_softmax_cross_entropy, [0, 1.5], "label 1.5 is not a whole number"),
        (nn.sparse_softmax_cross_entropy, [0, np.nan], "label nan"),
    ],
)
def test_a_bad_value_is_named_by_the_worker(function, values, message):
    with pytest.raises(DataError, match=message):
        evaluate(function, floats(2, 3), np.array(values))

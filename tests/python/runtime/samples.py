"""A valid call of every op, and a small model with its cohort, for tests and fuzzers to damage."""

import math

import numpy as np

import fedlane as fl
from fedlane._native import fedlane_pb2 as pb
from learning.small import FEATURES
from runtime import raw
from runtime.raw import bools, floats, ints, node


def windows(size, stride=1, pad=0, prefix=""):
    values = {"window": size, "strides": stride, "dilations": 1}
    values |= {"pads_before": pad, "pads_after": pad}
    return {prefix + name: [value] * 2 for name, value in values.items()}


M = floats(3, 4)
IMAGE, KERNEL, RESULT = floats(2, 8, 8, 16), floats(3, 3, 16, 32), floats(2, 8, 8, 32)
POOLED, CHOSEN = floats(2, 4, 4, 32), ints(2, 4, 4, 32)
CONV = windows(3, pad=1) | {"groups": 1}
POOLED_CONV = CONV | windows(2, 2, prefix="pool_") | {"pool_shape": RESULT.shape}
DIGITS = {"bits": 16, "digits": 2, "wraps": 1}
BODY = pb.Graph(
    inputs=[floats(3, 4), floats(3, 4), floats(4, 4)],
    nodes=[node("matmul", 0, 2, transpose_a=0, transpose_b=1), node("multiply", 3, 1)],
    outputs=[4, 3],
)
SGD = pb.Part(name="sgdm", options=node("", learning_rate=0.1).attributes)
UNARY = "abs argsort ceil cos erf exp expm1 floor identity is_finite log log1p log_softmax negative"
UNARY += " relu round sigmoid sign sin softmax sqrt stop_gradient tanh"
BINARY = "add atan2 divide equal global_norm less less_equal maximum minimum multiply power"
BINARY += " subtract"

# An op, its inputs and its attributes.
CALLS = [
    *((op, [M], {}) for op in UNARY.split()),
    *((op, [M, floats(4)], {}) for op in BINARY.split()),
    *((op, [ints(3, 4), ints(3, 1)], {}) for op in ("and", "or", "xor", "floor_divide")),
    *((f"reduce_{op}", [floats(3, 4, 5)], {"axes": [0, 2]}) for op in ("max", "min", "sum")),
    ("argmax", [M], {"axis": 1}),
    ("broadcast_to", [floats(3, 1)], {"shape": [2, 3, 4]}),
    ("cast", [M], {"dtype": "int32"}),
    ("check_index", [ints(3)], {"limit": 4, "what": "label"}),
    ("concatenate", [M, floats(3, 5)], {"axis": 1}),
    ("constant", [], {"value": np.ones((3, 4), np.float32)}),
    ("conv", [IMAGE, KERNEL], CONV),
    ("conv", [IMAGE, floats(3, 3, 1, 16)], CONV | {"groups": 16}),
    ("conv", [floats(17, 6, 6, 2), floats(3, 3, 2, 4)], CONV),
    ("conv", [floats(4, 16, 16, 64), floats(3, 3, 64, 64)], CONV),
    ("conv_kernel_gradient", [IMAGE, RESULT], CONV),
    ("conv_transpose", [KERNEL, RESULT], CONV | {"shape": IMAGE.shape}),
    ("cumsum", [M], {"axis": 0, "reverse": 1}),
    ("distances", [M, floats(5, 4)], {}),
    ("fold_key", [ints(2), ints()], {}),
    ("from_digits", [ints(2, 3), ints(), ints(), ints()], DIGITS),
    ("gather", [floats(3, 4, 5), ints(3, 2)], {"axis": 1, "batch_dims": 1}),
    ("gradient", [floats(), M], {}),
    ("keep_largest", [M], {"k": 5}),
    ("matmul", [floats(2, 3, 4), floats(2, 5, 4)], {"transpose_a": 0, "transpose_b": 1}),
    ("max_pool", [RESULT], windows(2, 2)),
    ("mean_cross_entropy", [M, ints(3)], {"ignored": 1}),
    ("multiply_add", [M, floats(4), floats()], {}),
    ("optimizer_step", [floats(), M, M], {"weights": 1}),
    ("pooled_conv_kernel_gradient", [IMAGE, POOLED, CHOSEN], POOLED_CONV),
    ("pooled_conv_transpose", [KERNEL, POOLED, CHOSEN], POOLED_CONV | {"shape": IMAGE.shape}),
    ("random_uniform", [ints(2)], {"shape": [3, 4], "ordinal": 1}),
    ("reshape", [M], {"shape": [4, 1, 3]}),
    (
        "scan",
        [M, floats(5, 3, 4), floats(4, 4)],
        {"body": BODY, "carried": 1, "scanned": 1, "length": 5, "reverse": 1},
    ),
    ("scatter_add", [floats(3, 2, 5), ints(3, 2)], {"axis": 1, "batch_dims": 1, "extent": 4}),
    ("select", [bools(4), M, floats()], {}),
    ("slice", [M], {"starts": [2, 0], "steps": [-1, 2], "sizes": [3, 2]}),
    ("softmax_cross_entropy", [M, ints(3)], {}),
    ("spread_pool", [POOLED, CHOSEN], windows(2, 2) | {"shape": RESULT.shape}),
    ("sum_pool", [RESULT, CHOSEN], windows(2, 2)),
    ("to_digits", [ints(3), ints(), ints()], DIGITS),
    ("transpose", [floats(3, 4, 5)], {"permutation": [2, 0, 1]}),
    ("trimmed_mean", [M, bools(3), ints()], {}),
    ("unslice", [floats(3, 2)], {"starts": [2, 0], "steps": [-1, 2], "shape": [3, 4]}),
]


def round_of(graph, rng, is_wild):
    """With inputs of the graph's own types. Wild ones are any bits at all."""
    sizes = [math.prod(t.shape) * (1 if t.dtype == pb.BOOL else 4) for t in graph.inputs]
    size = sum(sizes) if all(0 <= size < 1 << 20 for size in sizes) else 0
    data = rng.randbytes(size) if is_wild else bytes(size)
    return [(raw.start(*graph.inputs), data), pb.Request(program=pb.Program(function=graph))]


def small_model():
    def predict(weights, x, training):
        (w1, b1, w2, b2), _ = weights
        return fl.ops.tanh(x @ w1 + b1) @ w2 + b2

    shapes = [(FEATURES, 8), (8,), (8, 2), (2,)]
    return fl.learning.models.FunctionalModel(
        initial_weights=([np.full(shape, 0.1, np.float32) for shape in shapes], []),
        predict_on_batch_fn=predict,
        loss_fn=fl.learning.losses.SparseCategoricalCrossentropy(from_logits=True),
    )


def small_cohort():
    x = np.ones((4, FEATURES), np.float32)
    rows = fl.data.Dataset.from_tensor_slices((x, np.arange(4) % 2))
    return dict.fromkeys("abcde", rows.shuffle(4).repeat(2).batch(4))

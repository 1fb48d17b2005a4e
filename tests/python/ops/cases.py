"""The calls of `fl.ops` and `fl.nn` that are checked against NumPy, with their derivatives."""

import numpy as np

from fedlane import nn, ops
from fedlane._src.ops.primitives import emit
from fedlane._src.tracing.trace import current_trace
from ops import references
from ops.harness import Case, bools, floats, ints, positive
from ops.layer_cases import LAYER_CASES

INF, NAN = np.inf, np.nan
SPECIAL = np.array([NAN, -INF, -2.5, -1, 0, 0.5, 1, 1.5, INF], np.float32)
SHAPES = [(), (37,), (2, 3, 5), (3, 0)]
BROADCASTS = [((3, 5), (3, 5)), ((4, 1, 3), (5, 1)), ((), (19,)), ((2, 3), ()), ((0, 3), (3,))]
CUBE = floats(3, 4, 5)


def case(name, *args, smooth=True, **kwargs):
    """Pairs the function of that name with our reference for it, or else with NumPy's."""
    function = getattr(ops, name, None) or getattr(nn, name)
    reference = getattr(references, name, None) or getattr(np, name)
    return Case(function, reference, args, kwargs, smooth)


def unary_cases():
    domains = {
        (-2.0, 2.0): "negative abs sign floor ceil trunc round square exp expm1 exp2 erf sin cos "
        "arctan sinh cosh tanh arcsinh relu sigmoid isfinite isnan isinf nan_to_num logical_not",
        (0.3, 2.5): "sqrt rsqrt reciprocal log log1p log2 log10",
        (-0.9, 0.9): "tan arcsin arccos arctanh",
        (1.2, 4.0): "arccosh",
        (-7.0, 7.0): "relu6 leaky_relu elu selu gelu silu softplus log_sigmoid softsign mish "
        "hard_sigmoid hard_swish",
    }
    for (low, high), names in domains.items():
        for name in names.split():
            yield from (case(name, floats(*shape, low=low, high=high)) for shape in SHAPES)
            if name not in ("nan_to_num", "gelu", "silu", "softsign", "mish", "hard_swish"):
                yield case(name, SPECIAL, smooth=False)
    for name in ("negative", "abs", "sign", "square", "round", "relu", "invert", "logical_not"):
        yield case(name, ints(3, 7))
    yield from (case(name, bools(9)) for name in ("abs", "invert", "logical_not", "isnan"))
    yield from (case(name, ints(9, low=1)) for name in ("sqrt", "log", "reciprocal", "exp2"))
    yield case("round", floats(9), 2, smooth=False)
    yield case("round", floats(9, low=-500, high=500), -1, smooth=False)
    yield case("round", ints(9, low=-500, high=500), -2)
    yield case("nan_to_num", SPECIAL, nan=7.0, posinf=8.0, neginf=-9.0, smooth=False)
    yield case("nan_to_num", ints(3))
    yield case("stop_gradient", floats(2, 3), smooth=False)
    yield case("gelu", floats(37, low=-7, high=7), approximate=True)
    yield case("leaky_relu", floats(4, 3), positive(3))
    yield case("elu", floats(9), 0.5)


def binary_cases():
    exact = "add subtract multiply maximum minimum equal not_equal less less_equal greater "
    exact += "greater_equal logical_and logical_or logical_xor"
    for name in f"{exact} divide floor_divide mod arctan2 logaddexp isclose".split():
        for left, right in BROADCASTS:
            sides = np.where(bools(*right), 1, -1).astype(np.float32)
            yield case(name, floats(*left), np.asarray(positive(*right, seed=1) * sides))
        yield case(name, ints(4, 5), ints(5, low=1))
        yield case(name, ints(4, 5), ints(5, high=0))
        yield case(name, ints(4, 1), positive(3))
        yield case(name, floats(5), 2)
        yield case(name, 1.5, ints(5, low=1))
        if name not in ("floor_divide", "mod"):
            yield case(name, SPECIAL[:, None], SPECIAL, smooth=False)
    for name in exact.replace("subtract", "bitwise_and bitwise_or bitwise_xor").split():
        yield case(name, bools(4, 1), bools(7))
        yield case(name, bools(4, 1), ints(7))
    yield case("bitwise_xor", ints(3, 7), ints(7))
    yield from (case(name, ints(5), 0) for name in ("floor_divide", "mod"))
    # 1 / float32(0.1) rounds up to 10, but 0.1 goes into 1 only 9 times.
    for name in ("floor_divide", "mod"):
        yield case(name, np.float32([1, -1, 6, -6]), np.float32([[0.1], [-3]]), smooth=False)
    yield from (case("power", positive(*a), floats(*b, seed=1)) for a, b in BROADCASTS)
    yield from (case("power", -positive(7), n) for n in (0, 1, 2, 3, 7, 2.0, -1, -2, 9))
    yield from (case("power", positive(7), n) for n in (0.5, -0.5, 1.7))
    yield case("power", 2, floats(5))
    yield case("power", ints(7), 9)
    yield case("power", ints(3, 1), [0, 1, 5, 8])
    yield case("power", 3, np.int32([0, 1, 19]))
    yield case("power", -1, np.int32([100, 2**30 + 1]))
    yield case("where", bools(4, 1), floats(3), floats(2, 1, 1))
    yield case("where", ints(5, low=0, high=2), 1, floats(5))
    yield case("where", bools(5), bools(5, seed=1), False)
    yield case("clip", floats(4, 5), floats(5, low=-1, high=0), positive(4, 1))
    yield case("clip", floats(9), None, 0.5)
    yield case("clip", ints(9), -2, 3)
    yield case("clip", floats(9), 1, -1)
    yield case("clip", SPECIAL, -1, 1, smooth=False)


def reduction_cases():
    for name in ("sum", "mean", "var", "std", "prod", "max", "min", "any", "all", "logsumexp"):
        x = floats(3, 4, 5, low=0.6, high=1.4) if name == "prod" else CUBE
        yield from (case(name, x, axis) for axis in (None, 0, 1, -1, (2, 0)))
        yield case(name, x, (0, 1), keepdims=True)
        yield case(name, floats(2, 35, low=-1.5, high=1.5), 1)
        yield case(name, floats(0, 3), 1)
        yield case(name, ints(3, 5), 0)
        yield case(name, np.stack([SPECIAL, SPECIAL[::-1]]), 0, smooth=False)
    for name in ("sum", "prod", "any", "all", "logsumexp"):
        yield case(name, floats(0, 3), 0, smooth=name != "logsumexp")
    for name in ("sum", "mean", "prod", "max", "min", "any", "all"):
        yield case(name, bools(2, 7), 0)
        yield case(name, floats())
        yield case(name, floats(3, 1), 1)
        yield case(name, floats(3), ())
    yield from (case(name, ints(5), dtype=np.float32) for name in ("sum", "mean", "prod", "cumsum"))
    yield case("prod", np.float32([[2, 0, 3], [0, 0, 5]]), 1)
    yield case("var", CUBE, 1, ddof=1)
    yield case("std", floats(7), ddof=1)
    yield case("logsumexp", np.float32([[1000, 1001], [-INF, -INF]]), 1, smooth=False)
    for name in ("argmax", "argmin", "cumsum", "sort", "argsort"):
        yield from (case(name, CUBE, axis) for axis in (None, 0, 1, -1))
        yield case(name, ints(3, 40, low=0, high=4), 1)
        yield case(name, bools(9), 0)
        yield case(name, floats(0, 3), 1)
        yield case(name, np.float32([[1, NAN, INF, NAN], [2, -INF, 2, 0]]), 1, smooth=False)
    yield case("argmax", CUBE, 1, keepdims=True)
    yield case("argmin", CUBE, keepdims=True)
    yield case("argmin", np.int32([0, -(2**31), 5]))
    yield from (case("top_k", CUBE, k, axis) for k, axis in ((2, -1), (3, 0), (0, 1)))
    yield case("top_k", ints(3, 20, low=0, high=4), 7)
    yield from (case("norm", CUBE, order, 1) for order in (None, 0, 1, 2, 3, 1.5, INF, -INF))
    yield from (case("norm", CUBE, order, (2, 0)) for order in (None, "fro", 1, -1, INF, -INF))
    yield case("norm", positive(5), -1)
    yield case("norm", CUBE, keepdims=True)
    for name in ("softmax", "log_softmax"):
        yield from (case(name, CUBE, axis) for axis in (0, 1, -1))
        yield from (case(name, floats(*shape)) for shape in ((37,), (0, 3), (3, 0), (3, 1)))
        yield case(name, np.float32([[1000, 1001, -INF], [-1e30, 0, 5]]), smooth=False)


def product_cases():
    for left, right in [
        ((3, 5), (5, 7)),
        ((5,), (5,)),
        ((5,), (5, 3)),
        ((3, 5), (5,)),
        ((5,), (2, 5, 3)),
        ((2, 3, 5), (5,)),
        ((2, 3, 5), (5, 4)),
        ((3, 5), (2, 5, 4)),
        ((2, 1, 3, 2), (3, 2, 4)),
        ((1, 17), (17, 1)),
        ((3, 1), (1, 19)),
        ((3, 0), (0, 4)),
        ((0, 3), (3, 4)),
        ((0, 2, 3), (0, 3, 4)),
    ]:
        for name in ("matmul", "dot"):
            yield case(name, floats(*left), floats(*right, seed=1))
            yield case(name, ints(*left, high=5000), ints(*right, high=5000, seed=1))
    yield case("matmul", ints(3, 5), floats(5, 2))
    yield case("matmul", bools(3, 2), bools(2, 5))
    yield case("dot", floats(), floats(3))
    yield case("outer", floats(2, 2), floats(3))
    yield case("tensordot", CUBE, floats(4, 5, 2))
    yield case("tensordot", floats(2), floats(3, 2), 0)
    yield case("tensordot", CUBE, floats(5, 2, 3), ((0, 2), (2, 0)))
    yield case("tensordot", floats(4, 3), floats(2, 4), (0, 1))
    for subscripts, shapes in {
        "bqhd,bkhd->bhqk": [(2, 3, 2, 3), (2, 2, 2, 3)],
        "...ij,...jk": [(2, 1, 2, 3), (3, 3, 2)],
        "ii": [(4, 4)],
        "iji->ij": [(3, 2, 3)],
        "bA": [(2, 3)],
        "i,j": [(2,), (3,)],
        "i...,i...->...": [(3, 2), (3, 1)],
        "ij, jk, kl, l -> i": [(2, 3), (3, 4), (4, 2), (2,)],
        ",i->": [(), (3,)],
        "ij,jk": [(2, 0), (0, 3)],
    }.items():
        yield case("einsum", subscripts, *[floats(*s, seed=i) for i, s in enumerate(shapes)])
    yield case("einsum", "ij,jk,k", ints(2, 3), ints(3, 4), ints(4), optimize=False)


def layout_cases():
    for x in (CUBE, ints(3, 4, 5), bools(3, 4, 5), floats(3, 0, 5)):
        yield case("reshape", x, (5, -1))
        yield case("ravel", x)
        yield case("transpose", x)
        yield case("transpose", x, (1, -1, 0))
        yield case("swapaxes", x, 0, -2)
        yield case("moveaxis", x, (0, 1), (-1, 0))
        yield case("expand_dims", x, (0, -2))
        yield case("broadcast_to", x[:, :, :1], (2, *x.shape))
        yield from (case("flip", x, axis) for axis in (None, 1))
        yield from (case("roll", x, *how) for how in ((7,), (-1, 2), ((1, 6), (0, 1)), (2, (0, 2))))
        yield from (case("diagonal", x, *how) for how in ((), (2, 0, 2), (-1, 2, 1), (9,), (-9,)))
        yield from (case(name, x, k) for name in ("tril", "triu") for k in (0, 1, -2))
        yield from (case("concatenate", [x, x[:2], x[:0]], axis) for axis in (0, None))
        yield case("concatenate", (x, x[..., :2]), -1)
        yield from (case("stack", [x, x[::-1]], axis) for axis in (0, 2, -1))
        yield case("split", x, 3)
        yield case("split", x, [1, -1, 9], 2)
        yield case("tile", x, (2, 1))
        yield case("repeat", x, 2, 1)
        yield case("repeat", x, [0, 1, 3], 0)
        yield case("pad", x, ((1, 0), (0, 2), (0, 0)))
        yield case("pad", x[:2], ((1, 1), (2, 0), (0, 1)), constant_values=(1, 0))
        yield case("take", x, ints(2, 3, low=-5, high=5), -1)
        yield case("take", x, [2, -1, 2], 0)
        yield case("take_along_axis", x, ints(1, x.shape[1], 7, low=-5, high=5), 2)
    yield case("squeeze", floats(1, 3, 1))
    yield case("squeeze", floats(1, 3, 1), -1)
    yield case("reshape", floats(1), ())
    yield case("concatenate", [ints(2), floats(3), bools(1)])
    yield case("stack", [floats(), 2.0])
    yield case("tile", floats(3), (2, 0, 2))
    yield case("tile", floats(), 3)
    yield case("repeat", floats(2, 2), 3)
    yield case("tril", floats(4))
    yield case("pad", floats(3), 0)
    for mode in ("edge", "reflect", "symmetric", "wrap"):
        yield case("pad", floats(3, 4), ((1, 2), (7, 0)), mode)
    yield Case(
        padded_with_tensor, lambda x, v: np.pad(x, 1, constant_values=v), (CUBE[0], floats())
    )
    yield case("take", CUBE, ints(4, low=0, high=60))
    yield case("take", CUBE, ints(low=0, high=4), 1)
    yield from (case("take", floats(4), ints(9), mode=mode) for mode in ("wrap", "clip"))
    yield case("take_along_axis", floats(3, 1), ints(5, 4, low=0, high=3), 0)
    yield case("take_along_axis", floats(2, 3), ints(4, low=0, high=6), None)


def creation_cases():
    for dtype in (None, np.int64, bool, "float64"):
        yield from (case(name, (2, 3), dtype) for name in ("zeros", "ones"))
        yield from (case(name, ints(2, 3), dtype) for name in ("zeros_like", "ones_like"))
        yield case("full", 3, 2.5, dtype)
        yield case("full_like", floats(3), 2, dtype)
        yield case("eye", 3, 4, 1, dtype)
        yield case("asarray", [[1, 2], [0, 4]], dtype)
    yield case("zeros", (0, 2))
    yield case("full", (2, 3), floats(3))
    yield case("eye", 3)
    yield case("asarray", [[floats(), 1], [2.5, floats(seed=1)]])
    yield from (case("arange", *bounds) for bounds in ((5,), (0,), (7, 1, -2), (0, 1, 0.25)))
    yield case("arange", 3, dtype=np.float32)
    for x in (floats(7, low=0, high=5), ints(7, low=0, high=3), bools(7)):
        yield from (case("astype", x, dtype) for dtype in (float, np.uint8, bool))
    yield case("cast", floats(9), "int32")
    yield from (case("one_hot", ints(2, 3, low=0, high=4), 4, axis) for axis in (-1, 0, 1))
    yield case("one_hot", np.float32([2, 0]), 3, dtype=bool, smooth=False)


def simple_layer_cases():
    """Those with windows, loops or attention are in layer_cases.py."""
    labels = ints(3, 4, low=0, high=5)
    scale, offset, mean, variance = positive(4), floats(4), floats(4, seed=1), positive(4, seed=1)
    yield case("dense", CUBE, floats(5, 3), floats(3))
    yield case("dense", ints(2, 5), floats(5, 1))
    yield case("embedding", labels, floats(5, 3))
    yield case("embedding", labels.astype(np.float32), floats(5, 3), smooth=False)
    yield from (case("flatten", floats(*shape)) for shape in ((3,), (2, 3, 2), (0, 3, 2)))
    yield case("layer_norm", CUBE)
    yield case("layer_norm", CUBE, scale, offset, axis=1, epsilon=0.1)
    yield case("layer_norm", CUBE, positive(3, 5), floats(3, 5), axis=(0, 2))
    yield case("batch_norm", CUBE, scale, offset, mean, variance, False, axis=1)
    yield case("batch_norm", floats(3, 4), None, None, mean, variance, False, epsilon=0.1)
    for x, axis in ((CUBE, 1), (floats(5, 4), -1)):
        arguments = (x, scale, offset, mean, variance, True, axis)
        yield Case(training_batch_norm, references.batch_norm, arguments)
    yield case("sparse_softmax_cross_entropy", CUBE, labels)
    yield case("sparse_softmax_cross_entropy", CUBE, labels[..., None])
    yield case("sparse_softmax_cross_entropy", CUBE, labels.astype(np.float32), smooth=False)
    yield case("sparse_softmax_cross_entropy", floats(37), ints(low=0, high=37))
    yield case("sparse_softmax_cross_entropy", floats(0, 3), ints(0))
    yield case("sparse_softmax_cross_entropy", CUBE * 1e4, labels, smooth=False)
    yield from (case("softmax_cross_entropy", CUBE, positive(3, 4, 5), axis) for axis in (-1, 1))
    yield case("sigmoid_cross_entropy", CUBE, floats(3, 4, 5, low=0, high=1, seed=1))
    yield case("sigmoid_cross_entropy", floats(9), bools(9))
    # Smooth at a point where the obvious formula, with abs and maximum, has two kinks.
    zeros = np.zeros(3, np.float32)
    yield from (case(name, zeros) for name in ("softplus", "log_sigmoid", "mish", "arcsinh"))
    yield case("sigmoid_cross_entropy", zeros, np.float32([0, 0.3, 1]))
    yield case("logaddexp", floats(3), floats(3))


def adjoint_cases():
    """Ops that only the worker's own gradients use."""
    yield Case(scatter_add, add_at, (floats(2, 7, 3), ints(7, low=0, high=4)))
    yield Case(cumsum_from_end, lambda x: np.cumsum(x[:, ::-1], 1)[:, ::-1], (CUBE,))


def padded_with_tensor(x, value):
    return ops.pad(x, 1, constant_values=value)


def training_batch_norm(x, scale, offset, mean, variance, training, axis):
    current_trace().allow_assign([mean, variance])
    return nn.batch_norm(x, scale, offset, mean, variance, training, axis=axis)


def scatter_add(updates, indices):
    attributes = {"axis": 1, "batch_dims": 0, "extent": 5}
    return emit("scatter_add", [updates, indices], updates.dtype, (2, 5, 3), **attributes)


def add_at(updates, indices):
    table = np.zeros((2, 5, 3))
    np.add.at(table, (slice(None), indices), updates)
    return table


def cumsum_from_end(x):
    return emit("cumsum", [x], x.dtype, x.shape, axis=1, reverse=1)


CASES = [
    *unary_cases(),
    *binary_cases(),
    *reduction_cases(),
    *product_cases(),
    *layout_cases(),
    *creation_cases(),
    *simple_layer_cases(),
    *adjoint_cases(),
    *LAYER_CASES,
]

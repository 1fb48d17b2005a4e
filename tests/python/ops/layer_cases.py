"""The calls of the layers with windows, loops or attention that are checked against NumPy."""

import numpy as np

from fedlane import nn, ops
from fedlane._src.ops.primitives import emit
from ops import layer_references
from ops.harness import Case, bools, floats, positive

LINE, IMAGE, VOLUME = floats(2, 7, 2), floats(2, 5, 4, 3), floats(1, 3, 4, 3, 2)
SEQUENCES = floats(3, 4, 2)
# Masked at the start, in the middle and at the end, and throughout.
STEPS = np.array([[0, 1, 0, 1], [1, 1, 0, 0], [0, 0, 0, 0]], bool)
WINDOW = {
    "window": [2],
    "strides": [2],
    "dilations": [1],
    "pads_before": [0],
    "pads_after": [0],
}


def case(name, *args, smooth=True, **kwargs):
    """Arrays among the keyword arguments are traced, and differentiated by, like the others."""
    function = getattr(nn, name, None) or getattr(ops, name)
    reference = getattr(layer_references, name)
    traced = {key: kwargs.pop(key) for key in ("initial_state", "mask", "bias") if key in kwargs}
    return Case(function, reference, args, kwargs, smooth, traced)


def small(*shape, seed=0):
    return floats(*shape, low=-0.7, high=0.7, seed=seed)


def convolution_cases():
    for padding in ("valid", "same", "causal", 2, [(0, 3)], np.array([[3, 0]])):
        yield case("conv", LINE, small(3, 2, 3), small(3), strides=2, padding=padding)
    yield case("conv", LINE, small(2, 2, 1), dilations=3, padding="same")
    yield case("conv", IMAGE, small(2, 3, 3, 2), strides=(2, 1), padding=(1, 0), dilations=(2, 1))
    yield case("conv", IMAGE, small(1, 1, 3, 2), small(2), strides=2, padding=[(1, 0), (0, 1)])
    yield case("conv", floats(1, 5, 4), small(2, 2, 6), groups=2)
    yield case("conv", VOLUME, small(2, 2, 2, 2, 1), padding="same")
    yield case("conv", floats(0, 5, 2), small(3, 2, 2))
    yield case("depthwise_conv", IMAGE, small(3, 3, 3, 1), small(3), padding="same")
    yield case("depthwise_conv", LINE, small(2, 2, 3), small(6), strides=2, dilations=2)
    yield case("depthwise_conv", floats(2, 4, 1), small(2, 1, 2))
    short = floats(2, 3, 2)
    for padding in ("valid", "same", 1, [(-1, 2)], [(2, -4)], [(9, -5)]):
        yield case("conv_transpose", short, small(3, 3, 2), small(3), strides=2, padding=padding)
    yield case("conv_transpose", short, small(2, 1, 2), strides=3, padding="same")
    yield case("conv_transpose", short, small(3, 1, 2), strides=2, padding=1, output_padding=1)
    yield case("conv_transpose", floats(1, 2, 3, 4), small(2, 2, 1, 4), dilations=(2, 1), groups=2)
    yield case("conv_transpose", short, small(2, 1, 2), strides=2, groups=2)


def pooling_cases():
    for name in ("max_pool", "avg_pool"):
        yield from (case(name, x, 2) for x in (LINE, IMAGE, VOLUME, floats(0, 4, 2)))
        yield case(name, IMAGE, (3, 2), strides=(2, 1), padding="same")
        yield case(name, LINE, 3, strides=1, padding=[(2, 1)])
    yield case("max_pool", LINE, 2, strides=1, dilations=3, padding=1)
    yield case(
        "max_pool",
        np.float32([1, np.nan, np.nan, 2, -np.inf, -np.inf])[None, :, None],
        2,
        smooth=False,
    )
    yield case("avg_pool", IMAGE, 3, strides=2, padding=1, count_padding=True)
    for name in ("adaptive_avg_pool", "adaptive_max_pool"):
        yield from (case(name, IMAGE, size) for size in (1, (3, 2), (5, 7), (1, 3)))
        yield from (case(name, x, 2) for x in (LINE, VOLUME))
    for method in ("nearest", "nearest-exact", "bilinear"):
        yield from (case("resize", IMAGE, size, method) for size in ((10, 4), (3, 7), 1))
    yield from (case("resize", x, 5, "bilinear", align_corners=True) for x in (LINE, VOLUME))
    yield case("resize", IMAGE, 1, "bilinear", align_corners=True)


def normalization_cases():
    yield case("rms_norm", IMAGE)
    yield case("rms_norm", IMAGE, positive(5, 4), axis=(1, 2), epsilon=0.1)
    yield from (case("group_norm", floats(2, 3, 6), groups=groups) for groups in (1, 2, 6))
    yield case("group_norm", floats(3, 8), positive(8), floats(8), groups=2, epsilon=0.1)
    yield case("group_norm", floats(2, 4, 2, 3), positive(4), floats(4), groups=2, axis=1)


def recurrent_weights(name, seed=0):
    columns = 3 * {"lstm": 4, "gru": 3, "simple_rnn": 1}[name]
    bias = small(2, columns, seed=seed) if name == "gru" else small(columns, seed=seed)
    return small(2, columns, seed=seed + 1), small(3, columns, seed=seed + 2), bias


def recurrent_state(name, seed=0):
    h = small(3, 3, seed=seed + 3)
    return (h, small(3, 3, seed=seed + 4)) if name == "lstm" else h


def squash(x):
    return x / (1 + x * x) ** 0.5


def recurrent_cases():
    for name in ("lstm", "gru", "simple_rnn"):
        weights, state = recurrent_weights(name), recurrent_state(name)
        yield case(name, SEQUENCES, *weights[:2])
        yield case(name, SEQUENCES, *weights, initial_state=state, mask=STEPS)
        yield case(name, SEQUENCES, *weights, initial_state=state, mask=STEPS, reverse=True)
        yield case(name, SEQUENCES, *weights, mask=STEPS, zero_output_for_mask=True)
        yield case(name, SEQUENCES[:, :0], *weights, initial_state=state)
        gates = {} if name == "simple_rnn" else {"recurrent_activation": np.cos}
        yield case(name, SEQUENCES[:, :2], *weights, activation=squash, **gates)
        states = state, recurrent_state(name, seed=5)
        both = getattr(nn, name), SEQUENCES, weights, recurrent_weights(name, seed=5)
        yield case("bidirectional", *both, initial_state=states, mask=STEPS)
    yield from (case("bidirectional", *both, merge_mode=m) for m in ("sum", "mul", "ave", None))
    kernel, recurrent, bias = recurrent_weights("gru")
    yield case("gru", SEQUENCES, kernel, recurrent, bias[0], reset_after=False, mask=STEPS)
    yield case("scan", lambda c, x: (c * x + 1, c - x), small(2), small(4, 2))
    yield case("scan", lambda c, x: (c * x + 1, c - x), small(2), small(4, 2), reverse=True)
    yield case("scan", lambda c, _: (c * c, c), small(2), length=3)


def attention_cases():
    query, key, value = floats(2, 3, 2, 2), floats(2, 4, 2, 2, seed=1), floats(2, 4, 2, 3)
    three = "dot_product_attention", query, key, value
    mask = bools(2, 1, 3, 4)
    mask[0, 0, 1] = False
    yield case(*three)
    yield case(*three, causal=True, scale=0.3, return_weights=True)
    yield case(*three, mask=mask, bias=floats(2, 1, 4), return_weights=True)
    yield case(*three, mask=np.array([False, True, True, False]), causal=True)
    yield case(*three, bias=np.where(mask, floats(3, 4), -np.inf).astype(np.float32), smooth=False)
    yield case(three[0], floats(3, 4, 2), key[0], value[0])
    inputs = floats(2, 3, 3), floats(2, 4, 2), floats(2, 4, 1)
    kernels = [small(3, 2, 2), small(2, 2, 2), small(1, 2, 3), small(2, 3, 2)]
    biases = [small(2, 2), small(2, 2, seed=1), small(2, 3), small(2)]
    yield case("multi_head_attention", *inputs, kernels, causal=True, bias=floats(2, 3, 4))
    yield case("multi_head_attention", *inputs, kernels, biases, mask=mask[:, 0])
    yield case("multi_head_attention", *[x[0] for x in inputs], kernels, return_weights=True)


def adjoint_cases():
    """Ops that only the worker's own gradients use, for windows that are pairs of pixels."""

    def kernel_gradient(x, y):
        return emit("conv_kernel_gradient", [x, y], x.dtype, (2, 2, 3), groups=1, **WINDOW)

    def spread_pool(y):
        return emit("spread_pool", [y], y.dtype, (2, 6, 3), shape=(2, 6, 3), **WINDOW)

    def correlation(x, y):
        return np.einsum("bpwc,bpf->wcf", x.reshape(2, 3, 2, 2), y)

    yield Case(kernel_gradient, correlation, (floats(2, 6, 2), floats(2, 3, 3)))
    yield Case(spread_pool, lambda y: np.repeat(y, 2, 1), (floats(2, 3, 3),))
    yield from pooled_adjoint_cases()


def pooled_adjoint_cases():
    """The same windows, under a max-pool of four whose gradient is not spread out."""
    pool = WINDOW | {"window": [4], "strides": [4], "shape": (2, 8, 3)}
    attributes = {"groups": 1, **WINDOW, **{f"pool_{name}": pool[name] for name in pool}}
    # A choice outside the window takes nothing.
    choices = np.array([0, 3, 1, 2, 2, -1, 3, 0, 4, 1, 1, 2], np.int32).reshape(2, 2, 3)

    def pooled_kernel_gradient(x, y, chosen):
        return emit("pooled_conv_kernel_gradient", [x, y, chosen], x.dtype, (2, 5, 3), **attributes)

    def pooled_transpose(w, y, chosen):
        shape = (2, 16, 5)
        inputs = [w, y, chosen]
        return emit("pooled_conv_transpose", inputs, w.dtype, shape, shape=shape, **attributes)

    def spread(y, chosen):
        return (y[:, :, None] * (chosen[:, :, None] == np.arange(4)[:, None])).reshape(2, 8, 3)

    def correlation(x, y, chosen):
        return np.einsum("bpwc,bpf->wcf", x.reshape(2, 8, 2, 5), spread(y, chosen))

    def transpose(w, y, chosen):
        return np.einsum("wcf,bpf->bpwc", w, spread(y, chosen)).reshape(2, 16, 5)

    yield Case(pooled_kernel_gradient, correlation, (floats(2, 16, 5), floats(2, 2, 3), choices))
    yield Case(pooled_transpose, transpose, (floats(2, 5, 3), floats(2, 2, 3), choices))


LAYER_CASES = [
    *convolution_cases(),
    *pooling_cases(),
    *normalization_cases(),
    *recurrent_cases(),
    *attention_cases(),
    *adjoint_cases(),
]

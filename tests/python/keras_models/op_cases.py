"""Functions of a float32 `x` of shape (rows, 4, 6), for the tables of ops."""

import math
import sys

import numpy as np
from keras import ops as K

from keras_models.harness import BACKEND, floats

MATRIX = np.linspace(-1, 1, 18, dtype="float32").reshape(6, 3)
KERNEL = np.linspace(-1, 1, 36, dtype="float32").reshape(2, 6, 3)
PICKS = np.array([2, 0, 2], "int32")


def unit(x):
    """Between 0.1 and 0.9."""
    return K.sigmoid(x) * 0.8 + 0.1


def labels(x):
    return K.argmax(K.flip(x, 1), -1)


def other(x):
    return K.flip(x, -1) * 0.7


def image(x):
    return K.reshape(x, (-1, 4, 2, 3))


def table(names, make, module=K):
    return {name: make(getattr(module, name)) for name in names.split() if hasattr(module, name)}


ANY_FLOAT = """
    abs absolute arcsinh arctan argsort array ceil celu convert_to_tensor copy cos cosh deg2rad diff
    elu erf erfc exp exp2 expm1 fabs fliplr flipud floor gelu glu hard_shrink hard_sigmoid hard_silu
    hard_tanh isfinite isinf isnan isneginf isposinf leaky_relu log_sigmoid log_softmax nan_to_num
    negative ones_like relu relu6 round selu sigmoid sign silu sin sinh soft_shrink softmax softplus
    softsign sort sparse_plus sparse_sigmoid sparsemax square squareplus stop_gradient tanh
    tanh_shrink tril triu trunc zeros_like
"""
UNIT = "arccos arcsin arctanh log log10 log1p log2 reciprocal rsqrt sqrt tan"
BINARY = """
    add arctan2 equal greater greater_equal hypot isclose less less_equal logaddexp maximum
    minimum multiply not_equal subtract
"""
DIVISION = "divide divide_no_nan mod true_divide"
REDUCTION = "amax amin logsumexp max mean median min norm prod ptp std sum var"
ALONG = "argmax argmin average cumprod cumsum flip expand_dims"

KERAS_OPS = {
    **table(ANY_FLOAT, lambda f: f),
    **table(UNIT, lambda f: lambda x: f(unit(x))),
    **table(BINARY, lambda f: lambda x: f(x, other(x))),
    **table(DIVISION, lambda f: lambda x: f(x, unit(other(x)))),
    **table(REDUCTION, lambda f: lambda x: (f(x, axis=-1), f(x, axis=(1, 2), keepdims=True))),
    **table(ALONG, lambda f: lambda x: f(x, axis=1)),
    **table("all any", lambda f: lambda x: f(x > 0, axis=1)),
    **table("logical_and logical_or logical_xor", lambda f: lambda x: f(x > 0, other(x) > 0)),
    **table("dot matmul", lambda f: lambda x: f(x, MATRIX)),
    **table("concatenate stack", lambda f: lambda x: f([x, other(x)], axis=1)),
    **table("hstack vstack", lambda f: lambda x: f([x, other(x)])),
    **table("max_pool average_pool", lambda f: lambda x: f(x, 3, 2, "same")),
    **table("adaptive_max_pool adaptive_average_pool", lambda f: lambda x: f(x, 2)),
    **table("map vectorized_map", lambda f: lambda x: f(lambda row: K.tanh(K.dot(row, MATRIX)), x)),
    **table("segment_sum segment_max", lambda f: lambda x: f(x[0], np.array([0, 1, 0, 2]), 3)),
    **table("rad2deg", lambda f: lambda x: f(x / 50)),
    **table("depth_to_space", lambda f: lambda x: f(K.reshape(x, (-1, 1, 3, 8)), 2)),
    **table("threshold", lambda f: lambda x: f(x, 0.2, -1.0)),
    **table("rot90", lambda f: lambda x: f(x, 3, (1, 2))),
    "append": lambda x: K.append(x, x, 1),
    "arccosh": lambda x: K.arccosh(unit(x) + 1),
    "average weighted": lambda x: K.average(x, axis=1, weights=unit(x[0, :, 0])),
    "batch_normalization": lambda x: K.batch_normalization(x, x[0, 0], unit(x[0, 1]), -1, x[0, 2]),
    "binary_crossentropy": lambda x: K.binary_crossentropy(K.cast(x > 1, "float32"), unit(x)),
    "bincount": lambda x: K.bincount(labels(x), minlength=6),
    "broadcast_to": lambda x: K.broadcast_to(x[:, :1], K.shape(x)),
    "cast": lambda x: K.cast(K.cast(x * 3, "int64"), "float32"),
    "categorical_crossentropy": lambda x: K.categorical_crossentropy(
        K.one_hot(labels(x), 6), x, from_logits=True
    ),
    "ctc_loss": lambda x: K.ctc_loss(
        np.tile(PICKS[:2] + 1, (len(x), 1)),
        x,
        K.full((len(x),), 2, "int32"),
        K.full((len(x),), 4, "int32"),
    ),
    "clip": lambda x: K.clip(x, -0.5, 0.8),
    "cond": lambda x: K.cond(K.sum(x) > 0, lambda: x * 2, lambda: K.tanh(x)),
    "cond on a shape": lambda x: K.cond(K.greater(K.shape(x)[0], 2), lambda: x * 2, lambda: -x),
    "conv": lambda x: K.conv(x, KERNEL, padding="same"),
    "conv_transpose": lambda x: K.conv_transpose(x, KERNEL.swapaxes(1, 2), 2),
    "depthwise_conv": lambda x: K.depthwise_conv(x, KERNEL),
    "separable_conv": lambda x: K.separable_conv(x, KERNEL[..., :1], KERNEL[:1]),
    "diag": lambda x: (K.diag(x[0, 0], 1), K.diag(x[0])),
    "count_nonzero": lambda x: K.count_nonzero(K.relu(x), axis=(1, 2)),
    "floor_divide": lambda x: K.floor_divide(K.stop_gradient(x), 0.7),
    "heaviside": lambda x: K.heaviside(K.round(K.stop_gradient(x)), 0.5),
    "diagonal": lambda x: K.diagonal(x, 1, 1, 2),
    "digitize": lambda x: K.digitize(x, np.array([-1, 0, 0.5], "float32")),
    "dot_product_attention": lambda x: K.dot_product_attention(
        image(x), image(other(x)), image(x), is_causal=True
    ),
    "einsum": lambda x: K.einsum("bij,bkj->bik", x, other(x)),
    "extract_sequences": lambda x: K.extract_sequences(x, 3, 2),
    "fori_loop": lambda x: K.fori_loop(0, 3, lambda i, y: K.tanh(y + x), x),
    "full": lambda x: K.full((2, 3), K.stop_gradient(x[0, 0, 0])),
    "full_like": lambda x: K.full_like(x, 0.5),
    "in_top_k": lambda x: K.in_top_k(labels(x)[:, 0], x[:, 0], 2),
    "inner": lambda x: K.inner(x, MATRIX.T.copy()),
    "is_tensor": lambda x: x * (2 if K.is_tensor(x) else 3),
    "layer_normalization": lambda x: K.layer_normalization(x, x[0, 0], x[0, 1]),
    "rms_normalization": lambda x: K.rms_normalization(x, x[0, 0]),
    "logical_not": lambda x: K.logical_not(x > 0),
    "meshgrid": lambda x: K.meshgrid(x[0, 0], x[0, :, 1]),
    "moments": lambda x: K.moments(x, axes=[0, 1]),
    "moveaxis": lambda x: K.moveaxis(x, 1, 2),
    "multi_hot": lambda x: K.multi_hot(labels(x), 6),
    "ndim size shape": lambda x: x * K.ndim(x) / K.cast(K.size(x) + K.shape(x)[1], "float32"),
    "normalize": lambda x: K.normalize(x, axis=1),
    "one_hot": lambda x: K.one_hot(labels(x), 6, axis=1),
    "outer": lambda x: K.outer(x[0, 0], x[1, :, 0]),
    "pad": lambda x: K.pad(x, ((0, 0), (1, 2), (0, 1)), constant_values=0.5),
    "pad reflect": lambda x: K.pad(x, ((0, 0), (1, 2), (0, 1)), "reflect"),
    "power": lambda x: (K.power(x, 3), K.power(unit(x), other(x))),
    "ravel": K.ravel,
    "repeat": lambda x: K.repeat(x, 2, 1),
    "reshape": lambda x: K.reshape(x, (K.shape(x)[0], K.prod(K.array(K.shape(x)[1:])))),
    "roll": lambda x: K.roll(x, 2, -1),
    "scan": lambda x: K.scan(lambda c, row: (K.tanh(c + row), c * row), x[0], x, reverse=True),
    "scatter": lambda x: K.scatter(np.array([[0, 1], [2, 0], [0, 1]]), x[0, :3], (3, 2, 6)),
    "searchsorted": lambda x: K.searchsorted(np.array([-1, 0, 0.5], "float32"), x[0, 0]),
    "select": lambda x: K.select([x > 1, x > 0], [x, x * x], 0.5),
    "slice": lambda x: K.slice(x, [0, 1, 2], [1, 2, 3]),
    "slice_update": lambda x: K.slice_update(K.stop_gradient(x), [0, 1, 2], K.ones((1, 2, 3))),
    "sparse_categorical_crossentropy": lambda x: K.sparse_categorical_crossentropy(
        labels(x), K.softmax(x)
    ),
    "split": lambda x: K.split(x, [1, 4], -1),
    "squeeze": lambda x: K.squeeze(x[:, :1], 1),
    "swapaxes": lambda x: K.swapaxes(x, 1, 2),
    "switch": lambda x: K.switch(labels(x)[0, 0] % 3, [K.sin, K.cos, K.tanh], x),
    "take": lambda x: K.take(x, PICKS, axis=1),
    "take_along_axis": lambda x: K.take_along_axis(x, labels(x)[..., None], -1),
    "tensordot": lambda x: K.tensordot(x, MATRIX, 1),
    "tile": lambda x: K.tile(x, (1, 2, 1)),
    "top_k": lambda x: tuple(K.top_k(x, 2)),
    "trace": lambda x: K.trace(x, 0, 1, 2),
    "transpose": lambda x: K.transpose(x, (0, 2, 1)),
    "unstack": lambda x: K.unstack(x, axis=1),
    "vdot": lambda x: K.vdot(x, other(x)) / 10,
    "where": lambda x: K.where(x > 0, x, 0.1 * x),
    "while_loop": lambda x: K.while_loop(
        lambda y: K.max(K.abs(y)) > 0.7,
        lambda y: y / 2,
        # JAX cannot differentiate this loop.
        K.stop_gradient(x) if BACKEND == "jax" else x,
        maximum_iterations=4,
    ),
    "operators": lambda x: (2 - x) * (x / 3) ** 2 + abs(-x) @ K.ones((6, 6)) / 6,
    "constants first": lambda x: K.arange(6.0) * x + K.cast(K.ones(6) < x, "float32"),
    "indexing": lambda x: x[..., None, 1::2][:, -1],
    "resize": lambda x: K.image.resize(image(x), (3, 5)),
    "rgb_to_grayscale": lambda x: K.image.rgb_to_grayscale(image(x)),
}
for mode in ("constant", "nearest", "reflect"):
    KERAS_OPS[f"affine_transform {mode}"] = lambda x, mode=mode: K.image.affine_transform(
        K.stop_gradient(image(x)),
        np.tile(np.array([0.9, 0.1, -0.6, -0.2, 1.1, 0.7, 0, 0], "float32"), (x.shape[0], 1)),
        fill_mode=mode,
    )


def tensorflow_calls(tf):
    legacy = tf.keras.backend
    unary = """
        abs asinh atan ceil cos cosh erf exp expm1 floor is_finite is_inf is_nan log_sigmoid
        negative round sigmoid sign sin sinh square tanh
    """
    binary = """
        add atan2 equal greater greater_equal less less_equal maximum minimum multiply not_equal
        squared_difference subtract
    """
    reductions = " ".join(
        f"reduce_{n}" for n in ("logsumexp", "max", "mean", "min", "prod", "std", "sum", "variance")
    )
    positive = "acos asin atanh log log1p reciprocal rsqrt sqrt tan"
    activations = "elu gelu leaky_relu log_softmax relu relu6 selu silu softmax softplus softsign"
    pools = " ".join(f"{kind}_pool{rank}" for kind in ("max", "avg") for rank in ("", "2d"))
    return {
        **table(unary, lambda f: f, tf.math),
        **table(positive, lambda f: lambda x: f(unit(x)), tf.math),
        **table(binary, lambda f: lambda x: f(x, other(x)), tf.math),
        **table(reductions, lambda f: lambda x: (f(x), f(x, axis=1, keepdims=True)), tf.math),
        **table("reduce_all reduce_any", lambda f: lambda x: f(x > 0, 1), tf.math),
        **table(
            "divide divide_no_nan floordiv floormod truediv", lambda f: lambda x: f(x, 0.7), tf.math
        ),
        **table("logical_and logical_or logical_xor", lambda f: lambda x: f(x > 0, x < 1), tf.math),
        **table("argmax argmin count_nonzero l2_normalize", lambda f: lambda x: f(x, 1), tf.math),
        **table(activations, lambda f: f, tf.nn),
        **table(pools, lambda f: lambda x: f(image(x), 2, [1, 2, 1, 1], "SAME"), tf.nn),
        **table("max_pool1d avg_pool1d", lambda f: lambda x: f(x, 2, 2, "VALID"), tf.nn),
        **table(
            "max_pool3d avg_pool3d",
            lambda f: lambda x: f(image(x)[..., None], 2, 1, "VALID"),
            tf.nn,
        ),
        **table(
            "argsort convert_to_tensor identity ones_like sort stop_gradient transpose zeros_like",
            lambda f: f,
            tf,
        ),
        **table("concat stack", lambda f: lambda x: f([x, other(x), tf.ones(x.shape)], 1), tf),
        **table("diag_part matrix_transpose trace", lambda f: f, tf.linalg),
        **table("flip_left_right flip_up_down", lambda f: lambda x: f(image(x)), tf.image),
        "acosh pow": lambda x: tf.acosh(tf.pow(x, 2) + 1.5),
        "extract_patches": lambda x: [
            tf.image.extract_patches(tf.reshape(x + 1, (1, 6, 6, 2)), *options)
            for options in (
                ([1, 2, 3, 1], [1, 2, 3, 1], [1, 1, 1, 1], "VALID"),
                ([1, 2, 3, 1], [1, 1, 2, 1], [1, 2, 1, 1], "SAME"),
                ([1, 4, 4, 1], [1, 4, 4, 1], [1, 1, 1, 1], "SAME"),
                ([1, 4, 2, 1], [1, 4, 1, 1], [1, 1, 3, 1], "VALID"),
            )
        ],
        "depth_to_space": lambda x: tf.nn.depth_to_space(tf.reshape(x, (1, 3, 3, 8)), 2),
        "space_to_depth": lambda x: tf.nn.space_to_depth(tf.reshape(x, (1, 4, 6, 3)), 2),
        "conv2d_transpose": lambda x: [
            tf.nn.conv2d_transpose(tf.reshape(x, (3, 2, 3, 4)), floats(3, 2, 5, 4), *options)
            for options in (
                ((3, 4, 5, 5), 2, "SAME"),
                ((3, 6, 4, 5), [1, 2, 1, 1], "VALID"),
            )
        ],
        "local_response_normalization": lambda x: tf.nn.local_response_normalization(
            x[:, None], 1, 2.0, 0.3, 0.75
        ),
        "per_image_standardization": lambda x: tf.image.per_image_standardization(image(x)),
        "rgb_to_grayscale": lambda x: tf.image.rgb_to_grayscale(tf.reshape(x, (3, 4, 2, 3))),
        "boolean_mask": lambda x: tf.boolean_mask(x, [True, False, True, True], axis=1),
        "clip_by_norm": lambda x: (tf.clip_by_norm(x, 2.3, [2]), tf.clip_by_norm(x, 1)),
        "diag": lambda x: tf.linalg.diag(x),
        "indexing a constant": lambda x: x * tf.constant(floats(7, 6))[tf.argmax(x[0, 0])],
        "map_fn": lambda x: tf.map_fn(lambda p: p[0] * p[1], (x, other(x)), tf.float32),
        "normalize": lambda x: tf.linalg.normalize(x, axis=-1),
        "scalar_mul": lambda x: tf.math.scalar_mul(2.0, x),
        "vectorized_map": lambda x: tf.vectorized_map(lambda row: tf.tanh(row[0]), x),
        "weighted_cross_entropy_with_logits": lambda x: tf.nn.weighted_cross_entropy_with_logits(
            tf.sigmoid(other(x)), x, 3.0
        ),
        "add_n": lambda x: tf.add_n([x, other(x)]),
        "band_part": lambda x: tf.linalg.band_part(x, 1, 0),
        "batch_normalization moments": lambda x: tf.nn.batch_normalization(
            x, *tf.nn.moments(x, [0, 1]), None, x[0, 0], 0.1
        ),
        "bincount": lambda x: tf.math.bincount(labels(x), minlength=4, maxlength=4, axis=-1),
        "bias_add": lambda x: tf.nn.bias_add(x, x[0, 0]),
        "broadcast_to shape": lambda x: tf.broadcast_to(x[:, :1], tf.shape(x)),
        "cast sqrt": lambda x: x / tf.math.sqrt(tf.cast(tf.shape(x)[-1], x.dtype)),
        "clip_by_value": lambda x: tf.clip_by_value(x, -0.5, 0.8),
        "cond": lambda x: tf.cond(tf.reduce_sum(x) > 0, lambda: x * 2, lambda: tf.tanh(x)),
        "constants first": lambda x: tf.range(6.0) * x + (tf.ones(6) - x) + (tf.ones(6) + x),
        "conv1d": lambda x: tf.nn.conv1d(x, KERNEL, 2, "SAME"),
        "conv2d": lambda x: tf.nn.conv2d(x[:, None], KERNEL[None], [1, 1, 1, 1], "VALID"),
        "conv3d": lambda x: tf.nn.conv3d(x[:, None, None], KERNEL[None, None], [1] * 5, "SAME"),
        "convolution": lambda x: tf.nn.convolution(x, KERNEL, dilations=2),
        "cumsum": lambda x: tf.cumsum(x, 1, exclusive=True, reverse=True),
        "depthwise_conv2d": lambda x: tf.nn.depthwise_conv2d(
            x[:, None], KERNEL[None], [1] * 4, "SAME"
        ),
        "einsum": lambda x: tf.einsum("bij,jk->bik", x, MATRIX),
        "embedding_lookup": lambda x: tf.nn.embedding_lookup(x[0], PICKS),
        "ensure_shape": lambda x: tf.ensure_shape(x, [None, 4, 6]),
        "expand_dims squeeze": lambda x: tf.squeeze(tf.expand_dims(x, 1), [1]),
        "fill": lambda x: tf.fill([2, 3], x[0, 0, 0]),
        "gather": lambda x: (tf.gather(x, PICKS, axis=1), tf.gather(x, labels(x), batch_dims=2)),
        "gather_nd": lambda x: tf.gather_nd(x, [[0, 1], [1, 3]]),
        "get_shape": lambda x: tf.reshape(x, [-1, math.prod(x.get_shape().as_list()[1:])]),
        "l2_loss": lambda x: tf.nn.l2_loss(x) / 20,
        "logical_not": lambda x: tf.logical_not(x > 0),
        "matmul": lambda x: (tf.matmul(x, x, transpose_b=True), tf.matmul(x, MATRIX)),
        "matvec": lambda x: tf.linalg.matvec(x, x[:, 0]),
        "norm": lambda x: (tf.norm(x, axis=-1), tf.norm(x), tf.norm(x, 1, 1, True)),
        "one_hot": lambda x: tf.one_hot(labels(x), 6),
        "pad": lambda x: tf.pad(x, [[0, 0], [1, 2], [0, 1]], "SYMMETRIC"),
        "rank size": lambda x: x * tf.cast(tf.size(x) // tf.rank(x), "float32") / 20,
        "repeat": lambda x: tf.repeat(x, 2, 1),
        "reshape": lambda x: tf.reshape(x, (tf.shape(x)[0], -1, 3)),
        "resize": lambda x: tf.image.resize(image(x), (3, 5)),
        "reverse roll": lambda x: tf.roll(tf.reverse(x, [1]), 2, 2),
        "sequence_mask": lambda x: tf.sequence_mask(labels(x), 5, tf.float32),
        "sigmoid_cross_entropy_with_logits": lambda x: tf.nn.sigmoid_cross_entropy_with_logits(
            labels=tf.cast(other(x) > 0, "float32"), logits=x
        ),
        "softmax_cross_entropy_with_logits": lambda x: tf.nn.softmax_cross_entropy_with_logits(
            tf.one_hot(labels(x), 6), x
        ),
        "sparse_softmax_cross_entropy_with_logits": lambda x: (
            tf.nn.sparse_softmax_cross_entropy_with_logits(labels(x), x)
        ),
        "slice": lambda x: tf.slice(x, [0, 1, 2], [-1, 2, 3]),
        "split": lambda x: (tf.split(x, 2, -1), tf.split(x, [1, -1, 2], 2)),
        "tensordot": lambda x: tf.tensordot(x, MATRIX, axes=1),
        "tile": lambda x: tf.tile(x[:1], [tf.shape(x)[0], 2, 1]),
        "top_k": lambda x: tf.math.top_k(x, 2).values,
        "unsorted_segment_sum": lambda x: tf.math.unsorted_segment_sum(x[0], [0, 1, 0, 2], 3),
        "unstack": lambda x: tf.unstack(x, axis=1),
        "where": lambda x: tf.where(x > 0, x, 0.1 * x),
        "K.sum, mean and max": lambda x: legacy.sum(x, 1) + legacy.mean(x, 1) + legacy.max(x, 1),
        "K.dot": lambda x: legacy.dot(x, legacy.constant(MATRIX)),
        "K.batch_dot": lambda x: legacy.batch_dot(x, other(x), axes=2),
        "K.sqrt and clip": lambda x: legacy.sqrt(legacy.clip(legacy.square(x), 0.1, 2.0)),
        "K.softmax": lambda x: legacy.softmax(legacy.tanh(x), axis=1),
        "K.concatenate": lambda x: legacy.concatenate([x, legacy.exp(x)]),
        "K.shapes": lambda x: legacy.batch_flatten(
            legacy.permute_dimensions(legacy.expand_dims(x), (0, 2, 1, 3))
        ),
        "K.l2_normalize": lambda x: legacy.l2_normalize(x, -1) * legacy.int_shape(x)[1],
        "K.repeat_elements": lambda x: legacy.repeat_elements(x, 2, 1),
        "K.std": lambda x: legacy.std(x, -1, keepdims=True),
    }


def jax_calls(jax):
    jnp = jax.numpy
    return {
        "reductions": lambda x: jnp.mean(x, axis=1) + jnp.max(x, 1) + x.sum(axis=1),
        "products": lambda x: jnp.einsum("bij,jk->bik", x, MATRIX) + jnp.dot(x, MATRIX),
        "shapes": lambda x: jnp.concatenate([x, jnp.ones(x.shape)], 1).reshape(len(x), -1).T,
        "activations": lambda x: jax.nn.gelu(x) + jax.nn.softmax(x, axis=1) + jax.nn.leaky_relu(x),
        "constants first": lambda x: jnp.arange(6) * x + (jnp.ones(6) < x).astype(jnp.float32),
        "lax": lambda x: jax.lax.stop_gradient(x) * jax.lax.rsqrt(x * x + 1),
        "where": lambda x: jnp.where(
            x > 0, jnp.tanh(x), jnp.linalg.norm(x, axis=-1, keepdims=True)
        ),
    }


def torch_calls(torch):
    F = torch.nn.functional
    matrix = torch.from_numpy(MATRIX)
    return {
        "reductions": lambda x: torch.mean(x, dim=1) + x.sum(1) + x.amax(1) + x.std(1) + x.var(1),
        "products": lambda x: torch.einsum("bij,jk->bik", x, matrix) + F.linear(x, matrix.T),
        "shapes": lambda x: torch.cat([x, torch.ones(x.shape)], 1).view(x.size(0), -1).unsqueeze(1),
        "permutations": lambda x: x.permute(0, 2, 1).transpose(0, 1).contiguous().flatten(1),
        "parts": lambda x: (*x.chunk(4, -1), *torch.split(x, [1, 3], 1), *x.unbind(1)),
        "activations": lambda x: F.gelu(x) + F.softmax(x, dim=1) + F.relu(x) + F.normalize(x),
        "constants first": lambda x: (
            torch.arange(6) * x + (torch.ones(6) - x) + (torch.ones(6) < x).float()
        ),
        "where": lambda x: torch.where(x > 0, x.tanh(), x.detach().clamp(min=-1) * x),
        "masked_fill": lambda x: x.masked_fill(x > 1, 0.5),
    }


BACKEND_CALLS = globals()[f"{BACKEND}_calls"](sys.modules[BACKEND])

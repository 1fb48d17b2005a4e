"""Textbook float64 versions of the functions that NumPy lacks, under the same names."""

import math

import numpy as np

erf = np.vectorize(math.erf, otypes=[np.float64])
norm = np.linalg.norm


def astype(x, dtype):
    return np.asarray(x).astype(dtype)


cast = astype


def rsqrt(x):
    return 1 / np.sqrt(x)


def reciprocal(x):
    return 1 / x


def sort(a, axis=-1):
    return np.sort(a, axis, kind="stable")


def argsort(a, axis=-1):
    return np.argsort(a, axis, kind="stable")


def top_k(a, k, axis=-1):
    positions = np.take(np.argsort(-a, axis, kind="stable"), range(k), axis)
    return np.take_along_axis(a, positions, axis), positions


def one_hot(indices, num_classes, axis=-1, dtype=float):
    return np.moveaxis(np.eye(num_classes, dtype=dtype)[indices.astype(int)], -1, axis)


def logsumexp(a, axis=None, keepdims=False):
    return np.logaddexp.reduce(a, axis, keepdims=keepdims)


def stop_gradient(x):
    return x


def relu(x):
    return np.maximum(x, 0)


def sigmoid(x):
    return np.exp(log_sigmoid(x))


def log_softmax(x, axis=-1):
    shifted = x - x.max(axis, keepdims=True, initial=-np.inf)
    return shifted - logsumexp(shifted, axis, keepdims=True)


def softmax(x, axis=-1):
    return np.exp(log_softmax(x, axis))


def relu6(x):
    return np.clip(x, 0, 6)


def leaky_relu(x, negative_slope=0.01):
    return np.maximum(x, 0) + negative_slope * np.minimum(x, 0)


def elu(x, alpha=1.0):
    return np.maximum(x, 0) + alpha * np.expm1(np.minimum(x, 0))


def selu(x):
    return 1.05070098735548 * elu(x, 1.67326324235438)


def gelu(x, approximate=False):
    if approximate:
        return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return 0.5 * x * (1 + erf(x / math.sqrt(2)))


def silu(x):
    return x * sigmoid(x)


def softplus(x):
    return np.logaddexp(0, x)


def log_sigmoid(x):
    return -np.logaddexp(0, -x)


def softsign(x):
    return x / (1 + np.abs(x))


def mish(x):
    return x * np.tanh(softplus(x))


def hard_sigmoid(x):
    return np.clip(x / 6 + 0.5, 0, 1)


def hard_swish(x):
    return x * hard_sigmoid(x)


def dense(x, kernel, bias=0.0):
    return x @ kernel + bias


def embedding(ids, table):
    return table[ids.astype(int)]


def flatten(x):
    return x.reshape(len(x), math.prod(x.shape[1:]))


def layer_norm(x, scale=None, offset=None, axis=-1, epsilon=1e-5):
    others = tuple(np.delete(np.arange(x.ndim), axis))
    y = (x - x.mean(axis, keepdims=True)) / np.sqrt(x.var(axis, keepdims=True) + epsilon)
    y = y if scale is None else y * np.expand_dims(scale, others)
    return y if offset is None else y + np.expand_dims(offset, others)


def batch_norm(x, scale, offset, mean, variance, training, axis=-1, epsilon=1e-3):
    x = np.moveaxis(x, axis, -1)
    if training:
        rows = x.reshape(-1, x.shape[-1])
        mean, variance = rows.mean(0), rows.var(0)
    y = (x - mean) / np.sqrt(variance + epsilon) * (1 if scale is None else scale)
    return np.moveaxis(y + (0 if offset is None else offset), -1, axis)


def sparse_softmax_cross_entropy(logits, labels):
    picks = labels.astype(int).reshape(*logits.shape[:-1], 1)
    return -np.take_along_axis(log_softmax(logits), picks, -1)[..., 0]


def softmax_cross_entropy(logits, labels, axis=-1):
    return -(labels * log_softmax(logits, axis)).sum(axis)


def sigmoid_cross_entropy(logits, labels):
    return -(labels * log_sigmoid(logits) + (1 - labels) * log_sigmoid(-logits))

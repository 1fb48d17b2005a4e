"""Layers, activations and losses as plain functions on `fl.ops`, and weight initialisers."""

from fedlane._src.nn.activations import (
    elu,
    gelu,
    hard_sigmoid,
    hard_swish,
    leaky_relu,
    log_sigmoid,
    mish,
    relu6,
    selu,
    silu,
    softplus,
    softsign,
)
from fedlane._src.nn.cross_entropy import (
    sigmoid_cross_entropy,
    softmax_cross_entropy,
    sparse_softmax_cross_entropy,
)
from fedlane._src.nn.initializers import glorot_uniform, he_normal
from fedlane._src.nn.layers import dense, dropout, embedding, flatten
from fedlane._src.nn.normalization import batch_norm, layer_norm
from fedlane._src.ops.activations import log_softmax, relu, sigmoid, softmax
from fedlane._src.ops.transcendental import tanh

__all__ = [
    "batch_norm",
    "dense",
    "dropout",
    "elu",
    "embedding",
    "flatten",
    "gelu",
    "glorot_uniform",
    "hard_sigmoid",
    "hard_swish",
    "he_normal",
    "layer_norm",
    "leaky_relu",
    "log_sigmoid",
    "log_softmax",
    "mish",
    "relu",
    "relu6",
    "selu",
    "sigmoid",
    "sigmoid_cross_entropy",
    "silu",
    "softmax",
    "softmax_cross_entropy",
    "softplus",
    "softsign",
    "sparse_softmax_cross_entropy",
    "tanh",
]

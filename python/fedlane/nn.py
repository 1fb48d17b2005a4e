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
from fedlane._src.nn.attention import dot_product_attention, multi_head_attention
from fedlane._src.nn.convolution import conv, conv_transpose, depthwise_conv
from fedlane._src.nn.cross_entropy import (
    sigmoid_cross_entropy,
    softmax_cross_entropy,
    sparse_softmax_cross_entropy,
)
from fedlane._src.nn.initializers import glorot_uniform, he_normal, orthogonal
from fedlane._src.nn.layers import dense, dropout, embedding, flatten
from fedlane._src.nn.normalization import batch_norm, group_norm, layer_norm, rms_norm
from fedlane._src.nn.pooling import adaptive_avg_pool, adaptive_max_pool, avg_pool, max_pool
from fedlane._src.nn.recurrent import bidirectional, gru, lstm, simple_rnn
from fedlane._src.nn.resizing import resize
from fedlane._src.ops.activations import log_softmax, relu, sigmoid, softmax
from fedlane._src.ops.transcendental import tanh

__all__ = [
    "adaptive_avg_pool",
    "adaptive_max_pool",
    "avg_pool",
    "batch_norm",
    "bidirectional",
    "conv",
    "conv_transpose",
    "dense",
    "depthwise_conv",
    "dot_product_attention",
    "dropout",
    "elu",
    "embedding",
    "flatten",
    "gelu",
    "glorot_uniform",
    "group_norm",
    "gru",
    "hard_sigmoid",
    "hard_swish",
    "he_normal",
    "layer_norm",
    "leaky_relu",
    "log_sigmoid",
    "log_softmax",
    "lstm",
    "max_pool",
    "mish",
    "multi_head_attention",
    "orthogonal",
    "relu",
    "relu6",
    "resize",
    "rms_norm",
    "selu",
    "sigmoid",
    "sigmoid_cross_entropy",
    "silu",
    "simple_rnn",
    "softmax",
    "softmax_cross_entropy",
    "softplus",
    "softsign",
    "sparse_softmax_cross_entropy",
    "tanh",
]

"""Activation functions, with torch's gradients at their corners."""

from __future__ import annotations

from typing import Any

from fedlane import nn, ops
from fedlane._src.torch_models.lowerings.table import along, cast, lower_unary, lowers
from fedlane._src.torch_models.refusal import refuse_unless
from fedlane._src.tracing.tensor import Tensor

lower_unary(
    {
        "hardsigmoid": nn.hard_sigmoid,
        "hardswish": nn.hard_swish,
        "log_sigmoid": nn.log_sigmoid,
        "mish": nn.mish,
        "relu": ops.relu,
        "relu6": nn.relu6,
        "selu": nn.selu,
        "sigmoid special_expit": ops.sigmoid,
        "silu": nn.silu,
    }
)


@lowers("leaky_relu")
def _leaky_relu(input: Tensor, negative_slope: float = 0.01) -> Tensor:
    return nn.leaky_relu(input, negative_slope)


@lowers("prelu")
def _prelu(input: Tensor, weight: Any) -> Tensor:
    slopes = ops.asarray(weight)
    return nn.leaky_relu(
        input, slopes.reshape(()) if slopes.size == 1 else along(slopes, 1, input.ndim)
    )


@lowers("elu")
def _elu(input: Tensor, alpha: float = 1.0) -> Tensor:
    return nn.elu(input, alpha)


@lowers("celu")
def _celu(input: Tensor, alpha: float = 1.0) -> Tensor:
    return ops.where(input > 0, input, alpha * ops.expm1(ops.where(input > 0, 0.0, input) / alpha))


@lowers("gelu")
def _gelu(input: Tensor, *, approximate: str = "none") -> Tensor:
    refuse_unless(approximate in ("none", "tanh"), f"with {approximate=}")
    return nn.gelu(input, approximate == "tanh")


@lowers("glu")
def _glu(input: Tensor, dim: int = -1) -> Tensor:
    values, gates = ops.split(input, 2, dim)
    return values * ops.sigmoid(gates)


@lowers("hardtanh")
def _hardtanh(input: Tensor, min_val: float = -1.0, max_val: float = 1.0) -> Tensor:
    if (min_val, max_val) == (0, 6):
        return nn.relu6(input)
    return ops.where(input <= min_val, min_val, ops.where(input >= max_val, max_val, input))


@lowers("hardshrink")
def _hardshrink(input: Tensor, lambd: float = 0.5) -> Tensor:
    return ops.where(abs(input) <= lambd, 0.0, input)


@lowers("softshrink")
def _softshrink(input: Tensor, lambd: float = 0.5) -> Tensor:
    return ops.where(abs(input) <= lambd, 0.0, input - ops.sign(input) * lambd)


@lowers("softplus")
def _softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    return ops.where(input * beta > threshold, input, nn.softplus(input * beta) / beta)


@lowers("threshold")
def _threshold(input: Tensor, threshold: float, value: float) -> Tensor:
    return ops.where(input <= threshold, value, input)


@lowers("softmax special_softmax")
def _softmax(input: Tensor, dim: int, dtype: Any = None) -> Tensor:
    return ops.softmax(cast(input, dtype), dim)


@lowers("log_softmax special_log_softmax")
def _log_softmax(input: Tensor, dim: int, dtype: Any = None) -> Tensor:
    return ops.log_softmax(cast(input, dtype), dim)

"""Element-wise arithmetic, comparisons and logic."""

from __future__ import annotations

import math
from typing import Any

from fedlane import ops
from fedlane._src.specs import FLOAT32
from fedlane._src.torch_models.lowerings.table import lower_binary, lower_unary, lowers
from fedlane._src.torch_models.refusal import refuse_unless
from fedlane._src.tracing.tensor import Tensor


def xlogy(x: Any, y: Any) -> Tensor:
    return ops.multiply(x, ops.log(ops.where(ops.equal(x, 0), 1.0, y)))


def _truncated_quotient(a: Any, b: Any) -> Tensor:
    if FLOAT32 in (ops.asarray(a).dtype, ops.asarray(b).dtype):
        return ops.trunc(ops.divide(a, b))
    return ops.abs(a) // ops.abs(b) * ops.sign(a) * ops.sign(b)


def _sinc(x: Tensor) -> Tensor:
    angle = math.pi * ops.where(x == 0, 1.0, x)
    return ops.where(x == 0, 1.0, ops.sin(angle) / angle)


lower_unary(
    {
        "abs absolute": ops.abs,
        "acos arccos": ops.arccos,
        "acosh arccosh": ops.arccosh,
        "asin arcsin": ops.arcsin,
        "asinh arcsinh": ops.arcsinh,
        "atan arctan": ops.arctan,
        "atanh arctanh": ops.arctanh,
        "bitwise_not __invert__": ops.invert,
        "ceil": ops.ceil,
        "cos": ops.cos,
        "cosh": ops.cosh,
        "deg2rad": lambda x: x * (math.pi / 180),
        "erf special_erf": ops.erf,
        "erfc special_erfc": lambda x: 1 - ops.erf(x),
        "exp": ops.exp,
        "exp2": ops.exp2,
        "expm1 special_expm1": ops.expm1,
        "floor": ops.floor,
        "frac": lambda x: x - ops.trunc(x),
        "isfinite": ops.isfinite,
        "isinf": ops.isinf,
        "isnan": ops.isnan,
        "isneginf": lambda x: x == -math.inf,
        "isposinf": lambda x: x == math.inf,
        "log": ops.log,
        "log10": ops.log10,
        "log1p special_log1p": ops.log1p,
        "log2": ops.log2,
        "logical_not": ops.logical_not,
        "neg negative": ops.negative,
        "positive": lambda x: x,
        "rad2deg": lambda x: x * (180 / math.pi),
        "reciprocal": ops.reciprocal,
        "rsqrt": ops.rsqrt,
        "sign sgn": ops.sign,
        "sin": ops.sin,
        "sinc": _sinc,
        "sinh": ops.sinh,
        "special_ndtr": lambda x: 0.5 + 0.5 * ops.erf(x * math.sqrt(0.5)),
        "sqrt": ops.sqrt,
        "square": ops.square,
        "tan": ops.tan,
        "tanh": ops.tanh,
        "trunc fix": ops.trunc,
        "zero": ops.zeros_like,
    }
)
lower_binary(
    {
        "__rdiv__": lambda a, b: ops.divide(b, a),
        "__rfloordiv__": lambda a, b: ops.floor_divide(b, a),
        "__rmod__": lambda a, b: ops.mod(b, a),
        "__rpow__": lambda a, b: ops.power(b, a),
        "atan2 arctan2": ops.arctan2,
        "bitwise_and __and__": ops.bitwise_and,
        "bitwise_or __or__": ops.bitwise_or,
        "bitwise_xor __xor__": ops.bitwise_xor,
        "eq __eq__": ops.equal,
        "floor_divide __floordiv__": ops.floor_divide,
        "fmod": lambda a, b: a - _truncated_quotient(a, b) * b,
        "ge greater_equal": ops.greater_equal,
        "gt greater": ops.greater,
        "hypot": lambda a, b: ops.sqrt(a * a + b * b),
        "le less_equal": ops.less_equal,
        "logaddexp": ops.logaddexp,
        "logical_and": ops.logical_and,
        "logical_or": ops.logical_or,
        "logical_xor": ops.logical_xor,
        "lt less": ops.less,
        "maximum": ops.maximum,
        "minimum": ops.minimum,
        "mul multiply": ops.multiply,
        "ne not_equal": ops.not_equal,
        "remainder": ops.mod,
        "xlogy special_xlogy": xlogy,
    }
)


def scaled(x: Any, factor: Any) -> Any:
    return x if isinstance(factor, int | float) and factor == 1 else x * factor


@lowers("add")
def _add(input: Any, other: Any, *, alpha: Any = 1) -> Tensor:
    return ops.add(input, scaled(other, alpha))


@lowers("sub subtract")
def _sub(input: Any, other: Any, *, alpha: Any = 1) -> Tensor:
    return ops.subtract(input, scaled(other, alpha))


@lowers("rsub __rsub__")
def _rsub(input: Any, other: Any, *, alpha: Any = 1) -> Tensor:
    return _sub(other, input, alpha=alpha)


@lowers("div divide true_divide")
def _div(input: Any, other: Any, *, rounding_mode: str | None = None) -> Tensor:
    refuse_unless(rounding_mode in (None, "floor", "trunc"), f"with {rounding_mode=}")
    if rounding_mode == "trunc":
        return _truncated_quotient(input, other)
    return ops.floor_divide(input, other) if rounding_mode else ops.divide(input, other)


@lowers("pow")
def _pow(input: Any, exponent: Any) -> Tensor:
    return ops.power(input, exponent)


@lowers("round")
def _round(input: Tensor, *, decimals: int = 0) -> Tensor:
    return ops.round(input, decimals)


@lowers("clamp clip")
def _clamp(input: Tensor, min: Any = None, max: Any = None) -> Tensor:
    return ops.clip(input, min, max)


@lowers("clamp_min")
def _clamp_min(input: Tensor, min: Any) -> Tensor:
    return ops.clip(input, min, None)


@lowers("clamp_max")
def _clamp_max(input: Tensor, max: Any) -> Tensor:
    return ops.clip(input, None, max)


@lowers("lerp")
def _lerp(input: Tensor, end: Any, weight: Any) -> Tensor:
    return input + ops.multiply(weight, end - input)


@lowers("addcmul")
def _addcmul(input: Tensor, tensor1: Any, tensor2: Any, *, value: Any = 1) -> Tensor:
    return _add(input, tensor1 * tensor2, alpha=value)


@lowers("addcdiv")
def _addcdiv(input: Tensor, tensor1: Any, tensor2: Any, *, value: Any = 1) -> Tensor:
    return _add(input, tensor1 / tensor2, alpha=value)


@lowers("logit special_logit")
def _logit(input: Tensor, eps: float | None = None) -> Tensor:
    p = input if eps is None else ops.clip(input, eps, 1 - eps)
    return ops.log(p / (1 - p))


@lowers("nan_to_num")
def _nan_to_num(input: Tensor, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Tensor:
    return ops.nan_to_num(input, nan=nan or 0.0, posinf=posinf, neginf=neginf)


@lowers("isclose")
def _isclose(input: Tensor, other: Any, rtol: float = 1e-5, atol: float = 1e-8) -> Tensor:
    return ops.isclose(input, other, rtol, atol)


@lowers("isin")
def _isin(elements: Any, test_elements: Any, *, invert: bool = False) -> Tensor:
    found = ops.any(ops.expand_dims(elements, -1) == ops.ravel(test_elements), -1)
    return ~found if invert else found


@lowers("where")
def _where(condition: Tensor, input: Any = None, other: Any = None) -> Tensor:
    refuse_unless(other is not None, "with one argument (its shape would depend on the data)")
    return ops.where(condition, input, other)


@lowers("Tensor.where")
def _where_method(input: Tensor, condition: Any, other: Any) -> Tensor:
    return ops.where(condition, input, other)


@lowers("masked_fill")
def _masked_fill(input: Tensor, mask: Any, value: Any) -> Tensor:
    return ops.where(mask, ops.astype(value, input.dtype), input)


@lowers("fill")
def _fill(input: Tensor, value: Any) -> Tensor:
    return ops.full_like(input, value)


@lowers("copy")
def _copy(input: Tensor, src: Any, non_blocking: bool = False) -> Tensor:
    return ops.broadcast_to(src, input.shape)


@lowers("clone")
def _clone(input: Tensor, *, memory_format: Any = None) -> Tensor:
    return input

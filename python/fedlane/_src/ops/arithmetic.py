"""Element-wise arithmetic and rounding."""

from __future__ import annotations

import builtins

import numpy as np

from fedlane._src.ops.arguments import as_int, broadcast_shapes
from fedlane._src.ops.checks import check_index
from fedlane._src.ops.logic import where
from fedlane._src.ops.primitives import (
    TensorLike,
    broadcast,
    elementwise,
    floating,
    known,
    numeric,
    operand,
    promote,
    tensor,
)
from fedlane._src.specs import BOOL, FLOAT32, INT32, Array
from fedlane._src.tracing import dtypes
from fedlane._src.tracing.evaluate import operation
from fedlane._src.tracing.tensor import Tensor
from fedlane.errors import ModelError

# Beyond this, repeated multiplication gathers more rounding error than the worker's power.
_MAX_MULTIPLIED_EXPONENT = 8


@operation
def add(x1: TensorLike, x2: TensorLike) -> Tensor:
    """`x1 + x2`."""
    return _binary("add", "or", x1, x2)


@operation
def subtract(x1: TensorLike, x2: TensorLike) -> Tensor:
    """`x1 - x2`."""
    a, b = promote(x1, x2)
    if a.dtype == BOOL:
        raise ModelError("cannot subtract bools; write `a ^ b`, or convert them with astype")
    return elementwise("subtract", a, b)


@operation
def multiply(x1: TensorLike, x2: TensorLike) -> Tensor:
    """`x1 * x2`."""
    return _binary("multiply", "and", x1, x2)


@operation
def divide(x1: TensorLike, x2: TensorLike) -> Tensor:
    """`x1 / x2`, as floats."""
    return elementwise("divide", floating(x1), floating(x2))


@operation
def maximum(x1: TensorLike, x2: TensorLike) -> Tensor:
    """The larger of each pair, or NaN if either is. Equal elements share the gradient."""
    return _binary("maximum", "or", x1, x2)


@operation
def minimum(x1: TensorLike, x2: TensorLike) -> Tensor:
    """The smaller of each pair, or NaN if either is. Equal elements share the gradient."""
    return _binary("minimum", "and", x1, x2)


@operation
def floor_divide(x1: TensorLike, x2: TensorLike) -> Tensor:
    """`x1 // x2`: the quotient, rounded down."""
    a, b = promote(x1, x2, at_least=INT32)
    return _float_divmod(a, b)[0] if a.dtype == FLOAT32 else elementwise("floor_divide", a, b)


@operation
def mod(x1: TensorLike, x2: TensorLike) -> Tensor:
    """`x1 % x2`: the remainder, which has the sign of `x2`.

    For floats, `x2` must be finite and the quotient below 2**24.
    """
    a, b = promote(x1, x2, at_least=INT32)
    return _float_divmod(a, b)[1] if a.dtype == FLOAT32 else where(b == 0, 0, a - a // b * b)


@operation
def negative(x: TensorLike) -> Tensor:
    """`-x`."""
    x = tensor(x)
    if x.dtype == BOOL:
        raise ModelError("cannot negate bools; write `~x`, or convert them with astype")
    return elementwise("negative", x) if x.dtype == FLOAT32 else subtract(0, x)


@operation
def abs(x: TensorLike) -> Tensor:
    """The absolute value. Its gradient at 0 is 0."""
    x = tensor(x)
    if x.dtype == BOOL:
        return x
    return elementwise("abs", x) if x.dtype == FLOAT32 else maximum(x, -x)


@operation
def sign(x: TensorLike) -> Tensor:
    """-1, 0 or 1."""
    x = numeric(x)
    return elementwise("sign", x) if x.dtype == FLOAT32 else minimum(maximum(x, -1), 1)


@operation
def floor(x: TensorLike) -> Tensor:
    """Rounds down."""
    return _rounded("floor", x)


@operation
def ceil(x: TensorLike) -> Tensor:
    """Rounds up."""
    return _rounded("ceil", x)


@operation
def trunc(x: TensorLike) -> Tensor:
    """Rounds toward zero."""
    x = tensor(x)
    return where(x < 0, ceil(x), floor(x)) if x.dtype == FLOAT32 else x


@operation
def round(a: TensorLike, decimals: int = 0) -> Tensor:
    """Rounds to `decimals` places. Halves go to the even neighbour."""
    a, decimals = tensor(a), as_int(decimals, "decimals")
    if decimals < 0:
        unit: int = 10**-decimals
        return tensor(_rounded("round", a / unit), a.dtype) * unit
    if decimals == 0 or a.dtype != FLOAT32:
        return _rounded("round", a)
    return _rounded("round", a * 10.0**decimals) / 10.0**decimals


@operation
def square(x: TensorLike) -> Tensor:
    """`x * x`."""
    x = numeric(x)
    return x * x


@operation
def sqrt(x: TensorLike) -> Tensor:
    """The square root."""
    return elementwise("sqrt", floating(x))


@operation
def rsqrt(x: TensorLike) -> Tensor:
    """`1 / sqrt(x)`."""
    return reciprocal(sqrt(x))


@operation
def reciprocal(x: TensorLike) -> Tensor:
    """`1 / x`, as floats."""
    return divide(1.0, x)


@operation
def power(x1: TensorLike, x2: TensorLike) -> Tensor:
    """`x1 ** x2`. An integer takes no negative integer exponent."""
    base, exponent = operand(x1), known(x2)
    if dtypes.common(base.dtype, exponent.dtype) != FLOAT32:
        return _integer_power(numeric(base), exponent)
    base = floating(base)
    if not isinstance(exponent, Tensor) and exponent.ndim == 0:
        n = float(exponent)
        if n.is_integer() and builtins.abs(n) <= _MAX_MULTIPLIED_EXPONENT:
            return _multiplied(base if n >= 0 else reciprocal(base), int(builtins.abs(n)))
        if builtins.abs(n) == 0.5:
            return sqrt(base) if n > 0 else rsqrt(base)
    return elementwise("power", base, floating(exponent))


def _binary(op: str, op_on_bools: str, x1: TensorLike, x2: TensorLike) -> Tensor:
    a, b = promote(x1, x2)
    return elementwise(op_on_bools if a.dtype == BOOL else op, a, b)


def _rounded(op: str, x: TensorLike) -> Tensor:
    x = tensor(x)
    return elementwise(op, x) if x.dtype == FLOAT32 else x


def _float_divmod(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    quotient = floor(a / b)
    remainder = elementwise("multiply_add", -quotient, b, a)
    # The division may round up to a whole number, which leaves a remainder of the wrong sign.
    too_far = remainder * sign(b) < 0
    return quotient - too_far, where(too_far, remainder + b, remainder)


def _multiplied(base: Tensor, exponent: int) -> Tensor:
    if exponent < 2:
        return base if exponent else broadcast(tensor(1, base.dtype), base.shape)
    even_part = square(_multiplied(base, exponent // 2))
    return even_part * base if exponent % 2 else even_part


def _integer_power(base: Tensor, exponent: Tensor | Array) -> Tensor:
    """Exact, where a float power would round results above 2**24."""
    if isinstance(exponent, Tensor):
        bits, exponent = 31, check_index(exponent, 2**31 - 1, "integer exponent")
    elif np.any(exponent < 0):
        raise ModelError("an integer takes no negative integer exponent; make either a float")
    elif exponent.ndim == 0:
        return _multiplied(base, int(exponent))
    else:
        bits, exponent = int(exponent.max(initial=0)).bit_length(), numeric(exponent)
    result = broadcast(tensor(1), broadcast_shapes(base.shape, exponent.shape))
    for bit in range(bits):
        result, base = where((exponent & (1 << bit)) == 0, result, result * base), base * base
    return result

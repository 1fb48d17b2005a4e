"""Matrix products and attention."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from fedlane import nn, ops
from fedlane._src.specs import BOOL, FLOAT32
from fedlane._src.torch_models.lowerings.arithmetic import scaled
from fedlane._src.torch_models.lowerings.table import lower_binary, lowers
from fedlane._src.torch_models.refusal import refuse_unless
from fedlane._src.tracing.tensor import Tensor

lower_binary(
    {
        "__rmatmul__": lambda a, b: ops.matmul(b, a),
        "inner": lambda a, b: ops.tensordot(a, b, (-1, -1)),
        "matmul linalg_matmul vdot": ops.matmul,
    }
)


@lowers("mm bmm _sparse_mm")
def _mm(input: Tensor, mat2: Tensor) -> Tensor:
    return input @ mat2


@lowers("mv")
def _mv(input: Tensor, vec: Tensor) -> Tensor:
    return input @ vec


@lowers("dot")
def _dot(input: Tensor, tensor: Tensor) -> Tensor:
    return input @ tensor


@lowers("outer ger")
def _outer(input: Tensor, vec2: Tensor) -> Tensor:
    return ops.outer(input, vec2)


def _accumulated(input: Any, product: Tensor, beta: float, alpha: float) -> Tensor:
    # With beta=0, torch ignores even NaN in the input.
    result: Tensor = scaled(product, alpha)
    return result + scaled(input, beta) if beta else result


@lowers("addmm addmv")
def _addmm(input: Any, mat1: Tensor, mat2: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    return _accumulated(input, mat1 @ mat2, beta, alpha)


@lowers("baddbmm")
def _baddbmm(
    input: Any, batch1: Tensor, batch2: Tensor, *, beta: float = 1, alpha: float = 1
) -> Tensor:
    return _accumulated(input, batch1 @ batch2, beta, alpha)


@lowers("einsum")
def _einsum(equation: str, *operands: Any) -> Tensor:
    refuse_unless(isinstance(equation, str), "with lists of axes (write an equation)")
    is_list = len(operands) == 1 and isinstance(operands[0], list | tuple)
    return ops.einsum(equation, *(operands[0] if is_list else operands))


@lowers("tensordot")
def _tensordot(input: Tensor, other: Tensor, dims_self: Any, dims_other: Any) -> Tensor:
    return ops.tensordot(input, other, (dims_self, dims_other))


@lowers("linalg_vecdot")
def _vecdot(x: Tensor, y: Tensor, *, dim: int = -1) -> Tensor:
    return ops.sum(x * y, dim)


def _cross(default_dim: Callable[[Tensor], int]) -> Callable[..., Tensor]:
    def cross(input: Tensor, other: Tensor, dim: int | None = None) -> Tensor:
        axis = default_dim(input) if dim is None else dim
        rolled = input * ops.roll(other, -1, axis) - ops.roll(input, -1, axis) * other
        return ops.roll(rolled, -1, axis)

    return cross


lowers("cross")(_cross(lambda x: x.shape.index(3)))
lowers("linalg_cross")(_cross(lambda x: -1))


@lowers("linear")
def linear(input: Tensor, weight: Tensor, bias: Any = None) -> Tensor:
    if input.shape[-1:] != weight.shape[-1:]:
        raise ValueError(f"an input of shape {input.shape} does not fit a weight of {weight.shape}")
    product = ops.tensordot(input.astype(FLOAT32), weight, (-1, -1))
    return product if bias is None else product + bias


@lowers("bilinear")
def _bilinear(input1: Tensor, input2: Tensor, weight: Tensor, bias: Any = None) -> Tensor:
    product = ops.sum(ops.tensordot(input1, weight, (-1, 1)) * input2[..., None, :], -1)
    return product if bias is None else product + bias


@lowers("scaled_dot_product_attention")
def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if query.ndim == 2:
        arguments = query[None], key[None], value[None], attn_mask, dropout_p, is_causal
        return _attention(*arguments, scale=scale)[0]
    # With grouped queries the heads differ, and only the axes before them broadcast.
    own = 3 if enable_gqa else 2
    batch = max((x.shape[:-own] for x in (query, key, value)), key=lambda s: (math.prod(s), len(s)))
    q, k, v = (
        ops.swapaxes(ops.broadcast_to(x, batch + x.shape[-own:]), -3, -2)
        for x in (query, key, value)
    )
    is_mask = attn_mask is not None and ops.asarray(attn_mask).dtype == BOOL
    attended = nn.dot_product_attention(
        q,
        k,
        v,
        mask=attn_mask if is_mask else None,
        bias=None if is_mask else attn_mask,
        causal=is_causal,
        scale=scale,
        dropout=dropout_p,
        training=True,
    )
    return ops.swapaxes(attended, -3, -2)

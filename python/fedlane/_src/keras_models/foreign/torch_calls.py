"""Calls of torch's functions and tensor methods on traced values, by their common name."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from fedlane import nn, ops
from fedlane._src.keras_models import routing
from fedlane._src.keras_models.routing import Patch, Routed, Rule, Table
from fedlane._src.keras_models.rules import core, random
from fedlane._src.keras_models.rules.numpy import binary, unary
from fedlane._src.keras_models.values import OPERATORS, Traced, as_tensor, graph_dtype, wrap
from fedlane._src.tracing.tensor import Tensor

RULES = Table()

_UNARY = """
    abs ceil cos cosh erf exp expm1 floor isfinite isinf isnan log log1p logical_not reciprocal
    round rsqrt sigmoid sign sin sinh sqrt square tan tanh
"""
_BINARY = "add divide greater less logical_and logical_or matmul maximum minimum multiply outer"
_RENAMED = {
    "bmm": "matmul",
    "div": "divide",
    "mm": "matmul",
    "mul": "multiply",
    "pow": "power",
    "eq": "equal",
    "ge": "greater_equal",
    "gt": "greater",
    "le": "less_equal",
    "lt": "less",
    "ne": "not_equal",
    "sub": "subtract",
}
_DRAWS = "bernoulli multinomial normal poisson randint randperm"


def _reduction(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, dim=None, keepdim=False: function(x, dim, keepdims=keepdim)


def _activation(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, inplace=False: function(x)


def _sizes(sizes: tuple[Any, ...]) -> Any:
    """Lets `x.view(2, 3)` mean `x.view((2, 3))`."""
    return sizes[0] if len(sizes) == 1 else sizes


def _spread(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, dim=None, unbiased=True, keepdim=False: function(
        x, dim, ddof=int(unbiased), keepdims=keepdim
    )


@RULES.rule()
def split(x: Tensor, split_size_or_sections: Any, dim: int = 0) -> Any:
    sizes = split_size_or_sections
    ends = range(sizes, x.shape[dim], sizes) if isinstance(sizes, int) else np.cumsum(sizes)[:-1]
    return tuple(ops.split(x, list(ends), dim))


RULES.add(**{name: unary(getattr(ops, name)) for name in _UNARY.split()})
RULES.add(**{name: binary(getattr(ops, name)) for name in _BINARY.split()})
RULES.add(**{name: binary(getattr(ops, own)) for name, own in _RENAMED.items()})
RULES.add(
    **{name: _reduction(getattr(ops, name)) for name in ("all", "any", "logsumexp", "mean", "sum")}
)
RULES.add(
    amax=_reduction(ops.max),
    amin=_reduction(ops.min),
    argmax=_reduction(ops.argmax),
    bool=lambda x: x.astype(bool),
    cat=lambda tensors, dim=0: ops.concatenate(tensors, dim),
    chunk=lambda x, chunks, dim=0: split(x, -(-x.shape[dim] // chunks), dim),
    clamp=lambda x, min=None, max=None: ops.clip(x, min, max),
    clone=unary(ops.asarray),
    contiguous=unary(ops.asarray),
    cumsum=lambda x, dim: ops.cumsum(x, dim),
    detach=unary(ops.stop_gradient),
    dim=lambda x: x.ndim,
    einsum=lambda equation, *operands: ops.einsum(equation, *operands),
    elu=lambda x, alpha=1.0, inplace=False: nn.elu(x, alpha),
    flatten=lambda x, start_dim=0, end_dim=-1: x.reshape(
        *x.shape[:start_dim], -1, *x.shape[end_dim % x.ndim + 1 :]
    ),
    flip=lambda x, dims: ops.flip(x, dims),
    float=lambda x: x.astype(np.float32),
    gelu=lambda x, approximate="none": nn.gelu(x, approximate == "tanh"),
    leaky_relu=lambda x, negative_slope=0.01, inplace=False: nn.leaky_relu(x, negative_slope),
    linear=lambda x, weight, bias=None: nn.dense(x, ops.transpose(weight), bias),
    log_softmax=lambda x, dim, _stacklevel=3, dtype=None: ops.log_softmax(x, dim),
    long=lambda x: x.astype(np.int32),
    masked_fill=lambda x, mask, value: ops.where(mask, value, x),
    neg=unary(ops.negative),
    ones_like=lambda x, dtype=None: ops.ones_like(x, graph_dtype(dtype)),
    permute=lambda x, *dims: ops.transpose(x, _sizes(dims)),
    rand_like=lambda x: random.uniform(x.shape),
    randn_like=lambda x: random.normal(x.shape),
    relu=_activation(ops.relu),
    reshape=lambda x, *shape: ops.reshape(x, _sizes(shape)),
    silu=_activation(nn.silu),
    size=lambda x, dim=None: x.shape if dim is None else x.shape[dim],
    softmax=lambda x, dim, _stacklevel=3, dtype=None: ops.softmax(x, dim),
    softplus=unary(nn.softplus),
    squeeze=lambda x, dim=None: ops.squeeze(x, dim) if dim is None or x.shape[dim] == 1 else x,
    stack=lambda tensors, dim=0: ops.stack(tensors, dim),
    std=_spread(ops.std),
    transpose=lambda x, dim0, dim1: ops.swapaxes(x, dim0, dim1),
    tril=lambda x, diagonal=0: ops.tril(x, diagonal),
    triu=lambda x, diagonal=0: ops.triu(x, diagonal),
    unbind=lambda x, dim=0: core.unstack(x, axis=dim),
    unsqueeze=lambda x, dim: ops.expand_dims(x, dim),
    var=_spread(ops.var),
    view=lambda x, *shape: ops.reshape(x, _sizes(shape)),
    where=lambda condition, a, b: ops.where(condition, a, b),
    zeros_like=lambda x, dtype=None: ops.zeros_like(x, graph_dtype(dtype)),
)


@RULES.rule()
def normalize(x: Tensor, p: float = 2.0, dim: int = 1, eps: float = 1e-12, out: None = None) -> Any:
    return x / ops.maximum(ops.norm(x, p, dim, True), eps)


@RULES.rule()
def dropout(x: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    return nn.dropout(x, p, training)


def answer(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """What `__torch_function__` gives."""
    name = getattr(function, "__name__", str(function))
    if name in OPERATORS:
        return getattr(Traced(as_tensor(args[0])), name)(*args[1:])
    rule = None if kwargs.get("inplace") or kwargs.get("out") is not None else RULES.get(name)
    # As a method, `where` has its condition second.
    if name == "where" and function is not sys.modules["torch"].where:
        rule = None
    return routing.answer(f"torch's {name}", function, rule, args, kwargs)


def tensor_attribute(x: Traced, name: str) -> Any:
    torch = sys.modules["torch"]
    if name in ("T", "mT"):
        return wrap(getattr(x.tensor, name))
    if name == "device":
        return torch.device("cpu")
    method = getattr(torch.Tensor, name, None)
    # Keras asks whether its values have some of these.
    if not callable(method) or name in ("values", "indices"):
        return None
    return lambda *args, **kwargs: answer(method, (x, *args), kwargs)


def patches() -> Iterator[Patch]:
    torch = sys.modules["torch"]
    rules = dict.fromkeys(_DRAWS.split(), random.REFUSED)
    for name, draw in (("rand", random.uniform), ("randn", random.normal)):
        rules[name] = Rule(functools.partial(_draw, draw), always=True)
    for name, rule in rules.items():
        yield torch, name, Routed(f"torch.{name}", getattr(torch, name), rule)
    function = torch.autograd.Function
    yield function, "apply", classmethod(routing.with_custom_gradient(function.apply.__func__))


def stand_ins() -> dict[int, Any]:
    return {}


def _draw(draw: Callable[..., Any], *size: Any, dtype: Any = None, device: Any = None) -> Any:
    return draw(_sizes(size), dtype=dtype)

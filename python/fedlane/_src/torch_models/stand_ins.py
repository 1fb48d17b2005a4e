"""Lets a trace go on past a call that it cannot record, so that one error can list them all."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from fedlane import ops
from fedlane._src.torch_models.memory import Memory, graph_dtype
from fedlane._src.torch_models.nests import map_tensors
from fedlane._src.tracing.tensor import Tensor
from fedlane.errors import ModelError

# Random functions without a lowering. Even on constants, they must not run once and for all.
RANDOM = frozenset(
    """
    _sample_dirichlet _standard_gamma binomial cauchy_ geometric_ log_normal_ native_dropout
    poisson
    """.split()  # noqa: SIM905
)
_NEED_VALUES = frozenset(
    """
    __array__ __bool__ __complex__ __contains__ __dlpack__ __float__ __index__ __int__ allclose
    equal is_nonzero item numpy tolist
    """.split()  # noqa: SIM905
)
_SHAPED_BY_VALUES = frozenset(
    """
    _unique2 arange argwhere bincount linspace masked_select nonzero ones
    unique_consecutive unique_dim zeros
    """.split()  # noqa: SIM905
)
NEEDS_VALUE = "(Python needs a value that depends on the data or the weights; use torch.where)"
SHAPED_BY_VALUES = "(a shape would depend on the data or the weights; multiply by a mask instead)"


def reason(name: str) -> str:
    """Why a function has no lowering, if none can be written."""
    if name in _NEED_VALUES:
        return NEEDS_VALUE
    return SHAPED_BY_VALUES if name in _SHAPED_BY_VALUES else ""


def zeros_like(tensor: Any) -> Tensor:
    return ops.zeros(
        tuple(tensor.shape), float if tensor.is_complex() else graph_dtype(tensor.dtype)
    )


def result_of(function: Any, args: Any, kwargs: dict[str, Any], memory: Memory) -> Any:
    """What torch makes of arbitrary numbers, with placeholders for its tensors."""
    generator = np.random.default_rng(0)

    def arbitrary(tensor: Any) -> Any:
        if not memory.is_traced(tensor):
            return tensor.detach().clone()
        if tensor.is_floating_point():
            return torch.tensor(generator.random(tuple(tensor.shape)), dtype=tensor.dtype)
        return torch.ones(tensor.shape, dtype=tensor.dtype)

    def placeholder(tensor: Any) -> Any:
        return memory.new(zeros_like(tensor), dtype=tensor.dtype)

    real_args, real_kwargs = map_tensors(arbitrary, (args, kwargs))
    try:
        with torch.random.fork_rng(devices=[]):
            return map_tensors(placeholder, function(*real_args, **real_kwargs))
    except (RuntimeError, IndexError) as error:
        raise ModelError("the call failed on stand-in values") from error

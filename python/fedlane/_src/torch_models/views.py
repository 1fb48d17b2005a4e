"""Functions that torch itself answers on placeholders, because they touch no numbers."""

from __future__ import annotations

from typing import Any

import torch

from fedlane._src.torch_models.memory import Memory
from fedlane._src.torch_models.nests import tensors_in
from fedlane._src.torch_models.refusal import refuse_unless
from fedlane._src.torch_models.stand_ins import SHAPED_BY_VALUES

QUERIES = frozenset(
    """
    .dtype .is_cuda .is_mkldnn .is_mps .is_nested .is_quantized .is_sparse .is_xla .is_xpu
    .itemsize .layout .names .nbytes .ndim .shape __dir__ __hash__ __len__ dim element_size
    is_complex is_contiguous is_floating_point is_same_size is_signed ndimension nelement numel
    result_type size storage_offset stride
    """.split()  # noqa: SIM905
)

_DETACHING = frozenset((".data", "detach"))
# These copy when the strides leave no choice.
_RESHAPING = frozenset(
    ("contiguous", "flatten", "ravel", "reshape", "reshape_as", "view", "view_as")
)
# These take other tensors, but no numbers from them.
_OF_SEVERAL = frozenset(
    """
    atleast_1d atleast_2d atleast_3d broadcast_tensors expand_as meshgrid reshape_as view_as
    """.split()  # noqa: SIM905
)
_PLAIN = frozenset(
    """
    .H .T .mT as_strided broadcast_to chunk diagonal expand hsplit moveaxis movedim narrow
    permute select split split_with_sizes squeeze swapaxes swapdims t tensor_split transpose
    unbind unflatten unfold unsqueeze vsplit
    """.split()  # noqa: SIM905
)
# These change what the tensor itself is a view of.
_IN_PLACE = frozenset(("detach_", "squeeze_", "t_", "transpose_", "unsqueeze_"))
VIEWS = _DETACHING | _RESHAPING | _OF_SEVERAL | _PLAIN | _IN_PLACE


def apply(memory: Memory, name: str, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    sources = tensors_in((args, kwargs))
    source = sources[0]
    if name not in _OF_SEVERAL:
        refuse_unless(not any(map(memory.is_traced, sources[1:])), SHAPED_BY_VALUES)
    if name in _IN_PLACE:
        plain = getattr(torch.Tensor, name[:-1])
        view = apply(memory, name[:-1], plain, args, kwargs)
        if view is not source:
            memory.replace(source, view)
        return source
    if name in _RESHAPING:
        source, result = _reshape(memory, name, function, source, args, kwargs)
    else:
        if name == "meshgrid":  # torch wants its arguments on one device.
            args = ([_on_meta_device(memory, tensor) for tensor in sources],)
            sources = args[0]
        result = function(*args, **kwargs)
    for i, view in enumerate(tensors_in(result)):
        is_paired = name in _OF_SEVERAL and isinstance(result, tuple)
        memory.mark_view(view, sources[i] if is_paired else source, name in _DETACHING)
    return result


def _reshape(
    memory: Memory, name: str, function: Any, source: Any, args: Any, kwargs: dict[str, Any]
) -> tuple[Any, Any]:
    """What the result is a view of, and the result."""
    is_cast = any(isinstance(value, torch.dtype) for value in (*args, *kwargs.values()))
    refuse_unless(not is_cast, "as another dtype")
    if not memory.is_traced(source):
        return source, function(*args, **kwargs)
    # The memory format changes no value.
    kwargs = {key: value for key, value in kwargs.items() if key not in ("input", "memory_format")}
    if source.is_contiguous():
        return source, function(source, *args[1:], **kwargs)
    copy = memory.new(memory.read(source), memory.has_gradient(source), source.dtype)
    result = function(copy, *args[1:], **kwargs)
    if name not in ("contiguous", "ravel"):
        try:
            return source, source.view(result.shape)
        except RuntimeError:
            pass
    return copy, result.view(result.shape)


def _on_meta_device(memory: Memory, tensor: Any) -> Any:
    return memory.new(memory.read(tensor), memory.has_gradient(tensor), tensor.dtype)

"""What torch's tensors stand for while a module is traced.

The module computes with placeholders: tensors of the meta device, which have torch's own shapes,
strides and aliasing, but no numbers that could be frozen into a trace. Each storage maps to a
traced value, so a write through one view is seen by all others. Every other tensor is a constant.

Nothing here may be called while torch's functions are being intercepted.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch

from fedlane import ops
from fedlane._src.ops.primitives import broadcast
from fedlane._src.specs import BOOL, FLOAT32, INT32
from fedlane._src.torch_models import strides
from fedlane._src.torch_models.refusal import NamedRefusal, Refusal
from fedlane._src.torch_models.strides import Layout
from fedlane._src.torch_models.weights import to_numpy
from fedlane._src.tracing.dtypes import DType
from fedlane._src.tracing.tensor import Tensor

TORCH_DTYPES = {FLOAT32: torch.float32, INT32: torch.int64, BOOL: torch.bool}


def graph_dtype(dtype: Any) -> DType:
    if dtype.is_complex:
        raise Refusal("of complex numbers")
    return FLOAT32 if dtype.is_floating_point else BOOL if dtype == torch.bool else INT32


@dataclass
class Cell:
    """The contents of one storage."""

    # Keeps the storage, and so its key, alive.
    owner: Any
    value: Tensor
    has_gradient: bool
    # Why it may not be read, if so.
    problem: str = ""
    # A trainable parameter's name. Only the optimizer may change those.
    parameter: str = ""
    is_written: bool = False
    # Those of a packed sequence, whose value is then the padded one.
    lengths: Tensor | None = None
    views: dict[Layout, Tensor] = field(default_factory=dict)


class Memory:
    def __init__(self) -> None:
        self._cells: dict[int, Cell] = {}
        # By id, each with the tensor, so that the id stays its own.
        self._replaced: dict[int, tuple[Any, Any]] = {}
        self._detached: dict[int, tuple[Any, bool]] = {}
        # Values that may differ from torch's, and why. They are refused if they are used.
        self.doubts: list[tuple[Tensor, str]] = []
        # Such a tensor might outlive the batch.
        self.has_written_to_constant = False

    def new(self, value: Tensor, has_gradient: bool = False, dtype: Any = None) -> Any:
        """A placeholder for `value`."""
        dtype = TORCH_DTYPES[value.dtype] if dtype is None else dtype
        placeholder = torch.empty(value.shape, dtype=dtype, device="meta")
        self.bind(placeholder, value, has_gradient)
        return placeholder

    def bind(self, placeholder: Any, value: Tensor, has_gradient: bool) -> Cell:
        cell = Cell(placeholder, value, has_gradient and value.dtype == FLOAT32)
        self._cells[_key(placeholder)] = cell
        return cell

    def cell(self, tensor: Any) -> Cell | None:
        return self._cells.get(_key(tensor)) if tensor.layout == torch.strided else None

    def is_traced(self, tensor: Any) -> bool:
        return tensor.is_meta or self.cell(tensor) is not None

    def replace(self, tensor: Any, replacement: Any) -> None:
        """From now on, `tensor` means `replacement`."""
        self._replaced[id(tensor)] = tensor, replacement

    def resolve(self, tensor: Any) -> Any:
        while id(tensor) in self._replaced:
            tensor = self._replaced[id(tensor)][1]
        return tensor

    def mark_view(self, view: Any, source: Any, detaches: bool = False) -> None:
        # A view of a tensor without a gradient follows it, should it get one later.
        is_cut_off = not torch.is_grad_enabled() and self.has_gradient(source)
        if view is not source:
            self._detached[id(view)] = view, detaches or is_cut_off or self._is_detached(source)

    def has_gradient(self, tensor: Any) -> bool:
        cell = self.cell(tensor)
        return cell is not None and cell.has_gradient and not self._is_detached(tensor)

    def read(self, tensor: Any) -> Tensor:
        cell = self._readable_cell(tensor)
        if cell is None:
            return _constant(tensor)
        layout = _layout(tensor)
        if layout not in cell.views:
            cell.views[layout] = strides.read(cell.value, layout)
        value = cell.views[layout]
        return (
            ops.stop_gradient(value) if cell.has_gradient and self._is_detached(tensor) else value
        )

    def write(self, tensor: Any, value: Any, has_gradient: bool) -> None:
        """Does what `tensor.copy_(value)` would."""
        value = broadcast(ops.astype(value, graph_dtype(tensor.dtype)), tuple(tensor.shape))
        cell = self._readable_cell(tensor) or self._bind_constant(tensor)
        if cell.parameter:
            raise NamedRefusal(f"changing the trainable parameter {cell.parameter} in forward()")
        layout = _layout(tensor)
        is_recorded = torch.is_grad_enabled()
        if cell.has_gradient and (not is_recorded or self._is_detached(tensor)):
            value = with_gradient_of(strides.read(cell.value, layout), value)
        elif has_gradient and is_recorded and value.dtype == FLOAT32:
            if self._is_detached(tensor):
                raise Refusal("writing a value that has a gradient through a detached view")
            cell.has_gradient = True
        cell.value = strides.write(cell.value, layout, value)
        cell.views = {layout: value}
        cell.is_written = True

    def expire(self, problem: str) -> None:
        """Forbids reading any value so far."""
        for cell in self._cells.values():
            cell.problem, cell.lengths = problem, None
        self._replaced.clear()

    def _readable_cell(self, tensor: Any) -> Cell | None:
        cell = self.cell(tensor)
        if cell is None and tensor.is_meta:
            raise NamedRefusal(
                "a tensor that TorchScript or a compiled extension computed, or that is left "
                "from an earlier batch"
            )
        if cell is not None and cell.problem:
            raise NamedRefusal(cell.problem)
        return cell

    def _bind_constant(self, tensor: Any) -> Cell:
        self.has_written_to_constant = True
        whole = torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage())
        owner = tensor if tensor._base is None else tensor._base
        if owner.numel() == whole.numel():
            whole = whole.view(owner.shape)
        return self.bind(owner, _constant(whole), False)

    def _is_detached(self, tensor: Any) -> bool:
        if id(tensor) in self._detached:
            return self._detached[id(tensor)][1]
        # An alias that was made without an intercepted call, as by Variable(x), is no view.
        cell = self.cell(tensor)
        return cell is not None and cell.owner is not tensor and cell.owner is not tensor._base


def with_gradient_of(source: Tensor, value: Tensor) -> Tensor:
    """`value`, whose gradient goes to `source` unchanged."""
    return ops.stop_gradient(value) + vanishing(source)


def vanishing(x: Tensor) -> Tensor:
    """Zeros that have the derivatives of `x`."""
    return ops.where(ops.isfinite(x), x - ops.stop_gradient(x), 0.0)


def _key(tensor: Any) -> int:
    key: int = tensor.untyped_storage()._cdata
    return key


def _layout(tensor: Any) -> Layout:
    return Layout(tuple(tensor.shape), tensor.stride(), tensor.storage_offset())


def _constant(tensor: Any) -> Tensor:
    graph_dtype(tensor.dtype)
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    # An expanded tensor is stored once.
    distinct = tensor[tuple([slice(None if stride else 1) for stride in tensor.stride()])]
    return broadcast(ops.asarray(to_numpy(distinct)), tuple(tensor.shape))

"""Names of torch's functions, and of places in the user's model."""

from __future__ import annotations

import os
import sys
import types
from collections.abc import Container, Mapping
from typing import Any

import torch

from fedlane._src.warn import is_own_file

_TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
_FUNCTIONAL = "torch.nn.functional"
_IN_PLACE_OPERATORS = {
    "__iadd__": "add_",
    "__isub__": "sub_",
    "__imul__": "mul_",
    "__idiv__": "div_",
    "__itruediv__": "div_",
    "__ifloordiv__": "floor_divide_",
    "__imod__": "remainder_",
    "__iand__": "bitwise_and_",
    "__ior__": "bitwise_or_",
    "__ixor__": "bitwise_xor_",
}


def dispatch_name(function: Any, known: Container[str]) -> str:
    """The key of `function` in the tables.

    A compiled function and the method of the same name share one, unless `known` has
    "Tensor.name". Properties are ".name", and ".name=" when set. Python functions of
    torch.nn.functional are "F.name".
    """
    name: str = getattr(function, "__name__", "")
    if name in ("__get__", "__set__"):
        return f".{getattr(function.__self__, '__name__', '')}{'=' * (name == '__set__')}"
    if isinstance(function, types.FunctionType):
        if function.__module__ == _FUNCTIONAL:
            return f"F.{name}"
        if not _is_thin_wrapper(function):
            return f"{function.__module__}.{name}"
    elif isinstance(function, types.MethodDescriptorType):
        if f"Tensor.{name}" in known:
            return f"Tensor.{name}"
    elif not isinstance(function, types.BuiltinFunctionType | types.WrapperDescriptorType):
        # Such as torch.ops.*, whose signatures are not those of the functions of the same names.
        return str(function)
    return _IN_PLACE_OPERATORS.get(name, name)


def is_composite(function: Any, is_traced: bool) -> bool:
    """Whether to follow the calls inside `function`. Dropout is random even on a constant."""
    return (
        isinstance(function, types.FunctionType)
        and not _is_thin_wrapper(function)
        and (is_traced or function.__module__ == _FUNCTIONAL)
    )


def display_name(function: Any) -> str:
    name: str = getattr(function, "__name__", "")
    if name in ("__get__", "__set__"):
        return f"Tensor{dispatch_name(function, ())}"
    if getattr(function, "__qualname__", "").startswith(("Tensor", "_TensorBase")):
        return f"Tensor.{name}"
    module = getattr(function, "__module__", None) or "torch"
    for package in ("linalg", "fft", "special"):
        if module == f"torch._C._{package}":
            return f"torch.{package}.{name.removeprefix(package + '_')}"
    public = {"torch._C._nn": _FUNCTIONAL, "torch.functional": "torch"}
    return f"{public.get(module, module)}.{name}"


def current_place(paths: Mapping[int, str]) -> str:
    """The innermost module that is running, and the innermost line outside torch."""
    module = line = ""
    frame: types.FrameType | None = sys._getframe()
    while frame is not None and not (module and line):
        filename = frame.f_code.co_filename
        if not is_own_file(filename):
            module = module or paths.get(id(frame.f_locals.get("self")), "")
            if not line and not filename.startswith(_TORCH_FOLDER):
                line = f"{os.path.basename(filename)}:{frame.f_lineno}"
        elif frame.f_code.co_name == "call" and filename.endswith("tracer.py"):
            break
        frame = frame.f_back
    module = module or "the loss"
    return f"{module} ({line})" if line else module


def _is_thin_wrapper(function: Any) -> bool:
    """Whether this Python function is in the tables under its bare name, like a compiled one."""
    name: str = function.__name__
    if function.__module__ == "torch.functional":
        return name in ("einsum", "meshgrid")
    return function.__module__ == "torch._tensor" and name.startswith(("__", "pow", "unflatten"))

"""Deep copies of a module and its loss that are cut loose from the originals."""

from __future__ import annotations

import copy
import functools
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from fedlane._src.torch_models.weights import is_lazy
from fedlane.errors import ModelError


def deep_copy(objects: tuple[Any, ...], memo: dict[int, Any]) -> tuple[Any, ...]:
    """Copies `objects`, with `memo[id(x)]` in the place of any x that is listed there.

    `copy.deepcopy` shares functions. A hook, a lambda layer or a loss that refers to the module
    would go on using the original, so those get copies that refer to the new one.
    """
    members = [value for module in _modules(objects) for value in vars(module).values()]
    containers = {id(value) for value in members if isinstance(value, dict | list)}

    def is_copied(value: Any) -> bool:
        return isinstance(value, torch.Tensor | torch.nn.Module) or id(value) in containers

    functions = {
        function: _blank_copy(function)
        for function in _functions([*objects, *members])
        if any(map(is_copied, _references(function)))
    }
    memo.update({id(function): blank for function, blank in functions.items()})
    try:
        with _DetachedCopies():
            for function, blank in functions.items():
                _fill(blank, function, lambda x: copy.deepcopy(x, memo) if is_copied(x) else x)
            return copy.deepcopy(objects, memo)
    except (TypeError, RuntimeError, copy.Error) as error:
        raise ModelError(
            f"Fedlane works on a copy of the module and its loss, but copy.deepcopy failed: "
            f"{error}. Remove that attribute, or leave it out in __getstate__."
        ) from error


class _DetachedCopies(TorchFunctionMode):  # type: ignore[misc]
    """torch will not copy a tensor that has a history, such as an output kept in an attribute."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not torch.Tensor.__deepcopy__:
            return function(*args, **(kwargs or {}))
        if is_lazy(args[0]):
            return type(args[0])(dtype=args[0].dtype)
        return args[0].detach().to("cpu", copy=True)


def _modules(objects: tuple[Any, ...]) -> Iterator[Any]:
    for root in objects:
        if isinstance(root, torch.nn.Module):
            yield from root.modules()


def _functions(values: Any, depth: int = 2) -> Iterator[types.FunctionType]:
    for value in values:
        if isinstance(value, types.FunctionType):
            yield value
        elif isinstance(value, functools.partial):
            yield from _functions([value.func], depth)
        elif depth and isinstance(value, dict | list | tuple) and value:
            yield from _functions(value.values() if isinstance(value, dict) else value, depth - 1)


def _global_names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _global_names(constant)


def _references(function: types.FunctionType) -> list[Any]:
    return [
        *map(_contents, function.__closure__ or ()),
        *map(function.__globals__.get, _global_names(function.__code__)),
        *(function.__defaults__ or ()),
        *(function.__kwdefaults__ or {}).values(),
    ]


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None


def _blank_copy(function: types.FunctionType) -> types.FunctionType:
    cells = tuple([types.CellType() for _ in function.__closure__ or ()])
    blank = types.FunctionType(function.__code__, dict(function.__globals__), closure=cells)
    vars(blank).update(vars(function))
    return blank


def _fill(blank: types.FunctionType, function: types.FunctionType, convert: Any) -> None:
    for new, old in zip(blank.__closure__ or (), function.__closure__ or (), strict=True):
        new.cell_contents = convert(_contents(old))
    for name in function.__globals__.keys() & _global_names(function.__code__):
        blank.__globals__[name] = convert(function.__globals__[name])
    blank.__defaults__ = tuple(map(convert, function.__defaults__ or ()))
    blank.__kwdefaults__ = {k: convert(v) for k, v in (function.__kwdefaults__ or {}).items()}

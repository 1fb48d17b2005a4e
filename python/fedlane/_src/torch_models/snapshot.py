"""A module and its loss as they were when the model was made."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from fedlane._src.learning.unsupported import Unsupported
from fedlane._src.specs import Array
from fedlane._src.torch_models.copying import deep_copy
from fedlane._src.torch_models.weights import named_weights, read_weights


class Replica(NamedTuple):
    """A copy for one run, which may do to it what it likes."""

    module: Any
    loss: Any
    # By name, the trainable ones first.
    weights: dict[str, Any]


class Snapshot:
    """Holds no weights, only the code and the constants around them."""

    def __init__(self, module: Any, loss: Any, originals: Sequence[Any]) -> None:
        """`originals` are the user's own weights, which their code may reach by other ways."""
        weights = named_weights(module)
        self.trainable_names = tuple(weights.trainable)
        self.originals = [weakref.ref(tensor) for tensor in originals]
        self.problems = _problems(module, weights.all())
        self._template = _replicate(Replica(module, loss, weights.all()), _placeholders)

    @property
    def module(self) -> Any:
        return self._template.module

    def with_placeholders(self) -> Replica:
        return _replicate(self._template, _placeholders)

    def with_values(self, values: Sequence[Array]) -> Replica:
        def real(tensors: list[Any]) -> list[Any]:
            pairs = zip(values, tensors, strict=True)
            return [torch.tensor(value, dtype=tensor.dtype) for value, tensor in pairs]

        return _replicate(self._template, real)


def take_snapshot(
    module: Any, loss: Any, run_once: Callable[[Any], Any] | None
) -> tuple[Snapshot, Any]:
    """The snapshot and the weights. `run_once` gives lazy parameters their shapes."""
    if any(isinstance(part, torch.jit.ScriptModule) for part in module.modules()):
        with Unsupported("Pass the Python module that it was made from.") as unsupported:
            unsupported.add("TorchScript", "")
    originals = list(named_weights(module).all().values())
    if run_once is not None:
        module, loss = deep_copy((module, loss), {})
        modes = [(part, part.training) for part in module.modules()]
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            run_once(module.eval())
        for part, mode in modes:
            part.training = mode
    weights = read_weights(module)
    return Snapshot(module, loss, originals), weights


def set_mode(module: Any, training: bool) -> None:
    """Calls `train()` or `eval()`, but what the user had singled out for eval mode stays in it."""
    kept = _kept_in_eval(module) if module.training else []
    module.train(training)
    for part in kept:
        part.training = False


def _kept_in_eval(module: Any) -> list[Any]:
    # Hugging Face's models arrive in eval mode, so that mode says nothing if they are to be tuned.
    if hasattr(module, "save_pretrained") and not module.training:
        is_tuned = any(parameter.requires_grad for parameter in module.parameters())
        return [] if is_tuned else list(module.modules())
    inner = [part for child in module.children() for part in _kept_in_eval(child)]
    return inner if module.training else [module, *inner]


def _replicate(source: Replica, make: Callable[[list[Any]], list[Any]]) -> Replica:
    old = list(source.weights.values())
    new = [
        torch.nn.Parameter(made, like.requires_grad)
        if isinstance(like, torch.nn.Parameter)
        else made
        for made, like in zip(make(old), old, strict=True)
    ]
    memo = dict(zip(map(id, old), new, strict=True))
    module, loss = deep_copy((source.module, source.loss), memo)
    for part in module.modules():
        _remove_compilation(part)
    return Replica(module, loss, dict(zip(source.weights, new, strict=True)))


def _remove_compilation(module: Any) -> None:
    """`torch.compile` changes no result, so the plain module is traced."""
    vars(module).pop("_compiled_call_impl", None)
    if "_orig_mod" in module._modules:
        vars(module)["forward"] = module._modules["_orig_mod"]


def _placeholders(tensors: list[Any]) -> list[Any]:
    return [
        torch.empty(
            x.shape, dtype=torch.float32 if x.is_floating_point() else x.dtype, device="meta"
        )
        for x in tensors
    ]


def _problems(module: Any, weights: dict[str, Any]) -> list[tuple[str, str]]:
    """What no trace would see, and where."""
    problems = []
    owners: dict[int, str] = {}
    for name, tensor in weights.items():
        if tensor._backward_hooks:
            problems.append(("a hook on a parameter's gradient", name))
        if tensor.numel() and (other := owners.setdefault(tensor.data_ptr(), name)) != name:
            problems.append(("two weights in one memory (share one Parameter)", f"{other}, {name}"))
    ids = set(map(id, weights.values()))
    for path, part in module.named_modules():
        place = path or type(part).__name__
        if part._backward_hooks or part._backward_pre_hooks:
            problems.append(("a backward hook", place))
        for key, value in vars(part).items():
            is_view = isinstance(value, torch.Tensor) and id(value._base) in ids
            if is_view and value._base.requires_grad:
                what = "a view of a parameter kept in an attribute (take it in forward())"
                problems.append((what, f"{place}.{key}"))
    return problems

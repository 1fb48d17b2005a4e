"""Reads an optimizer of `torch.optim`: its class, its groups and their options."""

from __future__ import annotations

import contextlib
import inspect
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from fedlane._src.learning import arguments
from fedlane._src.learning.parts import Momentum
from fedlane._src.learning.traced_optimizer import OptimizerContext, Slot, TracedOptimizer
from fedlane._src.specs import FLOAT32, INT32, TensorType
from fedlane._src.torch_models.optimizers_formulas import FORMULAS, Formula
from fedlane._src.tracing.tensor import Tensor
from fedlane.errors import ModelError

# The last three choose among torch's implementations of one formula.
_COMMON_OPTIONS = ("lr", "weight_decay", "maximize", "foreach", "fused", "capturable")
_FACTORY = "`lambda params: torch.optim.SGD(params, lr=0.1)`"
_patch_lock = threading.RLock()


def supported() -> list[str]:
    """The names of the supported classes of `torch.optim`."""
    return sorted(FORMULAS, key=str.lower)


def call_with_parameters(
    argument: str, factory: Callable[[Any], Any], context: OptimizerContext
) -> tuple[Any, OptimizerContext]:
    """Calls `factory` on the module's trainable parameters, or on stand-ins for other weights."""
    try:
        import torch
    except ImportError:
        raise ModelError(
            f"{argument} takes an argument, as a function that makes a torch optimizer does, but "
            "torch is not installed. Any other optimizer's function must take none."
        ) from None

    if not context.variables or not isinstance(context.variables[0], torch.Tensor):
        stand_ins = [torch.nn.Parameter(torch.empty(kind.shape)) for kind in context.types]
        context = context._replace(variables=tuple(stand_ins))
    with _without_importing_dynamo(torch.optim.Optimizer):
        optimizer = factory(list(context.variables or ()))
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise ModelError(
            f"{argument} takes an argument, so it must return a torch optimizer, as {_FACTORY} "
            f"does, not {arguments.a_type(optimizer)}. Any other optimizer's function must "
            "take none."
        )
    return optimizer, context


@contextlib.contextmanager
def _without_importing_dynamo(base: Any) -> Iterator[None]:
    """Saves seconds. `add_param_group` imports torch's compiler only to hide from it.

    While that compiler is not even imported, the bare method does the same, in any thread.
    """
    with _patch_lock:
        method = base.add_param_group
        if "torch._dynamo" not in sys.modules:
            code = getattr(method, "__code__", None)
            if code is not None and code.co_filename.endswith("_compile.py"):
                base.add_param_group = getattr(method, "__wrapped__", method)
        try:
            yield
        finally:
            base.add_param_group = method


def from_torch_optimizer(optimizer: Any, context: OptimizerContext) -> TracedOptimizer:
    """A snapshot of `optimizer`, whose parameters must be among `context.variables`."""
    name, formula = _find_formula(optimizer)
    _require_plain(optimizer, name)
    positions = {id(variable): i for i, variable in enumerate(context.variables or ())}
    groups = []
    for number, group in enumerate(optimizer.param_groups):
        for option in optimizer.defaults:
            if group[option] and option not in (*_COMMON_OPTIONS, *formula.options):
                raise ModelError(f"{name}({option}={group[option]!r}) is not supported.")
        options = {key: _plain(value) for key, value in group.items() if key in optimizer.defaults}
        # torch's Adagrad fills every group's sums with the constructor's value.
        if (first := optimizer.defaults.get("initial_accumulator_value")) is not None:
            options["initial_accumulator_value"] = first
        prefix = f"group_{number}_" if len(optimizer.param_groups) > 1 else ""
        groups.append(_Group(prefix, formula(options), _find(group["params"], positions, name)))
    if not any(group.positions for group in groups):
        raise ModelError(f"{name} was given only frozen parameters, so it would change nothing.")
    return _TorchOptimizer(groups)


def _find_formula(optimizer: Any) -> tuple[str, type[Formula]]:
    kind, optim = type(optimizer), sys.modules["torch.optim"]
    for base in kind.__mro__:
        if base.__name__ in FORMULAS and base is getattr(optim, base.__name__):
            # torch wraps each class's step for its profiler.
            if inspect.unwrap(kind.step) is not inspect.unwrap(base.step):
                raise ModelError(
                    f"{kind.__name__} overrides the step of torch.optim.{base.__name__}, and "
                    "Fedlane knows only torch's own formula. Use that class itself."
                )
            return f"torch.optim.{base.__name__}", FORMULAS[base.__name__]
    raise ModelError(
        f"The optimizer {kind.__name__} is not supported. Those of torch.optim that are: "
        f"{', '.join(supported())}."
    )


def _require_plain(optimizer: Any, name: str) -> None:
    """Refuses whatever would make torch's next step differ from a new optimizer's first."""
    if any("initial_lr" in group for group in optimizer.param_groups):
        raise ModelError(
            f"{name} has a learning-rate scheduler, which Fedlane would not step. Change the rate "
            "between rounds with process.set_hparams."
        )
    hooks = [getattr(optimizer, f"_optimizer_step_{when}_hooks", None) for when in ("pre", "post")]
    if any(hooks) or "step" in vars(optimizer):
        raise ModelError(f"{name} has a step hook or a replaced step, which Fedlane cannot run.")
    # Adagrad has a state from the start, at step 0.
    if any(state and state.get("step", 1) for state in optimizer.state.values()):
        raise ModelError(
            f"{name} has already taken steps, and its state would be lost. Pass a new one, or a "
            f"function such as {_FACTORY}."
        )


def _find(parameters: Sequence[Any], positions: Mapping[int, int], name: str) -> tuple[int, ...]:
    """The positions of the trainable ones."""
    for parameter in parameters:
        if parameter.requires_grad and id(parameter) not in positions:
            raise ModelError(
                f"{name} holds a parameter of shape {tuple(parameter.shape)} that is not one of "
                "this model's. It may belong to another instance of the module. Pass a function "
                f"that uses its argument, such as {_FACTORY}."
            )
    found = tuple(positions[id(p)] for p in parameters if id(p) in positions)
    if len(set(found)) < len(found):
        raise ModelError(f"{name} holds a parameter twice. List each one once.")
    return found


def _plain(option: Any) -> Any:
    """Numbers in the place of tensors."""
    if isinstance(option, tuple | list):
        return tuple(map(_plain, option))
    return option.item() if hasattr(option, "item") else option


class _Group(NamedTuple):
    # Of the names of its hyperparameters and scalar slots.
    prefix: str
    formula: Formula
    positions: tuple[int, ...]


class _TorchOptimizer(TracedOptimizer):
    def __init__(self, groups: Sequence[_Group]) -> None:
        self._groups = groups
        self.skips_weights_without_gradient = not all(
            group.formula.ignores_zero_gradient() for group in groups
        )

    def hyperparameters(self) -> dict[str, float]:
        return {
            prefix + name: self.check_hyperparameter(prefix + name, value)
            for prefix, formula, _ in self._groups
            for name, value in formula.hyperparameters().items()
        }

    def check_hyperparameter(self, name: str, value: Any) -> float:
        if name.endswith(("beta_1", "beta_2")):
            return arguments.decay(name, value)
        if name.endswith("dampening"):
            return arguments.real(name, value)
        if name.endswith("rho"):
            return arguments.real(name, value, 0.0, 1.0)
        return super().check_hyperparameter(name, value)

    def sgd_momenta(self) -> tuple[Momentum, ...]:
        groups = [group for group in self._groups if group.positions]
        momenta = [formula.sgd_momentum(prefix) for prefix, formula, _ in groups]
        return () if None in momenta else tuple(filter(None, momenta))

    def slots(self, context: OptimizerContext) -> dict[str, Slot]:
        slots = {}
        # A weight takes every step or none, so one count serves for all.
        if any(group.formula.counts_steps() for group in self._groups):
            slots["step"] = Slot(TensorType(INT32, ()))
        for prefix, formula, positions in self._groups:
            for name, fill in formula.group_slots().items():
                slots[prefix + name] = Slot(TensorType(FLOAT32, ()), fill)
            for name, fill in formula.slots().items():
                slots.update({f"{name}/{i}": Slot(context.types[i], fill) for i in positions})
        return slots

    def step(
        self,
        context: OptimizerContext,
        hyperparameters: Mapping[str, Tensor],
        slots: Mapping[str, Tensor],
        weights: Sequence[Tensor],
        gradients: Sequence[Any],
    ) -> tuple[dict[str, Tensor], list[Tensor]]:
        changed, moved = {}, list(weights)
        t = None
        if "step" in slots:
            changed["step"] = slots["step"] + 1
            t = changed["step"].astype(FLOAT32)
        for prefix, formula, positions in self._groups:
            settings = {name: hyperparameters[prefix + name] for name in formula.hyperparameters()}
            kept = {name: slots[prefix + name] for name in formula.group_slots()}
            update = formula.begin(settings, t, kept)
            changed.update({prefix + name: value for name, value in kept.items()})
            for i in positions:
                if gradients[i] is not None:
                    own = {name: slots[f"{name}/{i}"] for name in formula.slots()}
                    moved[i] = update(weights[i], gradients[i], own)
                    changed.update({f"{name}/{i}": value for name, value in own.items()})
        return changed, moved

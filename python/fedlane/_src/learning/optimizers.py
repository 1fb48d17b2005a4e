"""Optimizers. The worker does their arithmetic; here they only have names and settings."""

from __future__ import annotations

import functools
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from fedlane._src.learning import arguments, frameworks, lone_optimizer
from fedlane._src.learning.binding import bind
from fedlane._src.learning.model import Model
from fedlane._src.learning.nested_type import NestedType
from fedlane._src.learning.parts import Momentum, OptimizerPart, Part
from fedlane._src.learning.traced_optimizer import (
    OptimizerContext,
    TracedOptimizer,
    trace_optimizer,
)
from fedlane.errors import ModelError

# A number, or a function of the round number, which counts from 0.
Rate: TypeAlias = float | Callable[[int], float]

_TINY = float(np.finfo(np.float32).tiny)
# They divide, so 0 will not do.
_LIMITS = ("clip_value", "clip_norm", "global_clip_norm", "clip_threshold")


class Optimizer:
    """An optimizer for clients or the server, as `build_sgdm` and the others return it."""

    def __init__(self, part: OptimizerPart) -> None:
        self._part = part

    def initialize(self, specs: Any) -> Any:
        """The first state for weights of these types: nested `TensorSpec`s or arrays."""
        return lone_optimizer.initialize(self._part, specs)

    def next(self, state: Any, weights: Any, gradients: Any) -> tuple[Any, Any]:
        """One step on nested NumPy arrays or traced ones: the next state and weights.

        A weight whose gradient is None is skipped.
        """
        return lone_optimizer.step(self._part, state, weights, gradients)

    def get_hparams(self, state: Any) -> OrderedDict[str, Any]:
        """The state's hyperparameters, nested as they are there."""
        return lone_optimizer.get_hparams(self._part, state)

    def set_hparams(self, state: Any, hparams: Mapping[str, Any]) -> Any:
        """A new state with `hparams`, nested as `get_hparams` gives them. Others stay as is."""
        return lone_optimizer.set_hparams(self._part, state, hparams)

    def __repr__(self) -> str:
        return _as_call(self._part)


def _as_call(part: Part) -> str:
    options = {**part.options, **part.schedules}
    settings = [f"{key}={value}" for key, value in options.items() if key != "schedule"]
    name = part.name if part.children else f"build_{part.name}"
    return f"{name}({', '.join([*map(_as_call, part.children), *settings])})"


def build_sgdm(
    learning_rate: Rate = 0.01,
    momentum: float | None = None,
    *,
    nesterov: bool = False,
    weight_decay: float | None = None,
) -> Optimizer:
    """Gradient descent: `m = momentum * m + g`, then `w -= learning_rate * m`.

    With `nesterov`, `w` moves along `g + momentum * m`. `weight_decay * w` is first added to `g`.
    A momentum or a weight decay of None or 0 is left out of the step, and is no hyperparameter.
    """
    hparams = _unless_zero(momentum=momentum, weight_decay=weight_decay)
    fixed = {"nesterov": True} if arguments.flag("nesterov", nesterov) else {}
    if nesterov and "momentum" not in hparams:
        raise ModelError("nesterov=True needs a momentum above 0.")
    part = _native("sgdm", fixed, learning_rate=learning_rate, **hparams)._part
    momenta = (Momentum("momentum" if "momentum" in hparams else 0.0, bool(nesterov)),)
    return Optimizer(replace(part, sgd_momenta=momenta))


def build_adam(
    learning_rate: Rate,
    beta_1: float = 0.9,
    beta_2: float = 0.999,
    epsilon: float = 1e-7,
    *,
    weight_decay: float | None = None,
) -> Optimizer:
    """Adam (Kingma and Ba, 2015), with `epsilon` added before the bias correction, as in TFF.

    With moving averages `m` of the gradient and `v` of its square, step `t` does
    `w -= learning_rate * sqrt(1 - beta_2**t) / (1 - beta_1**t) * m / (sqrt(v) + epsilon)`.
    `weight_decay * w` is first added to the gradient; `build_adamw` keeps it apart.
    """
    hparams = {"beta_1": beta_1, "beta_2": beta_2, "epsilon": epsilon}
    decay = _unless_zero(weight_decay=weight_decay)
    return _native("adam", {}, learning_rate=learning_rate, **hparams, **decay)


def build_adamw(
    learning_rate: Rate,
    beta_1: float = 0.9,
    beta_2: float = 0.999,
    epsilon: float = 1e-7,
    weight_decay: float = 0.004,
) -> Optimizer:
    """AdamW (Loshchilov and Hutter, 2019): `w -= learning_rate * weight_decay * w`, then Adam."""
    hparams = {"beta_1": beta_1, "beta_2": beta_2, "epsilon": epsilon, "weight_decay": weight_decay}
    return _native("adamw", {}, learning_rate=learning_rate, **hparams)


def build_adagrad(
    learning_rate: Rate,
    initial_preconditioner_value: float = 0.1,
    epsilon: float = 1e-7,
    *,
    weight_decay: float | None = None,
) -> Optimizer:
    """Adagrad (Duchi et al., 2011): `v += g**2`, then `w -= learning_rate * g / sqrt(v + epsilon)`.

    `v` starts at `initial_preconditioner_value`. `weight_decay * w` is first added to `g`.
    """
    fixed = _first_preconditioner(initial_preconditioner_value)
    decay = _unless_zero(weight_decay=weight_decay)
    return _native("adagrad", fixed, learning_rate=learning_rate, epsilon=epsilon, **decay)


def build_rmsprop(
    learning_rate: Rate,
    decay: float = 0.9,
    epsilon: float = 1e-7,
    *,
    weight_decay: float | None = None,
) -> Optimizer:
    """RMSprop (Tieleman and Hinton, 2012): `w -= learning_rate * g / (sqrt(v) + epsilon)`.

    `v` is a moving average of `g**2`. `weight_decay * w` is first added to `g`.
    """
    hparams = {"decay": decay, "epsilon": epsilon} | _unless_zero(weight_decay=weight_decay)
    return _native("rmsprop", {}, learning_rate=learning_rate, **hparams)


def build_yogi(
    learning_rate: Rate,
    beta_1: float = 0.9,
    beta_2: float = 0.999,
    epsilon: float = 1e-3,
    initial_preconditioner_value: float = 1e-6,
    *,
    weight_decay: float | None = None,
) -> Optimizer:
    """Yogi (Zaheer et al., 2018): Adam, but with `v += (1 - beta_2) * sign(g**2 - v) * g**2`.

    `v` starts at `initial_preconditioner_value`. `weight_decay * w` is first added to `g`.
    """
    hparams = {"beta_1": beta_1, "beta_2": beta_2, "epsilon": epsilon}
    fixed = _first_preconditioner(initial_preconditioner_value)
    decay = _unless_zero(weight_decay=weight_decay)
    return _native("yogi", fixed, learning_rate=learning_rate, **hparams, **decay)


def build_adafactor(
    learning_rate: Rate,
    *,
    beta_2_decay: float = -0.8,
    epsilon_1: float = 1e-30,
    epsilon_2: float = 1e-3,
    clip_threshold: float = 1.0,
    relative_step: bool = True,
    weight_decay: float | None = None,
) -> Optimizer:
    """Adafactor (Shazeer and Stern, 2018), which keeps a row and a column for each matrix.

    A step's size is relative to the weight's root mean square. With `relative_step`, the rate of
    step `t` is at most `1 / sqrt(t)`. `weight_decay` is decoupled, as in `build_adamw`.
    """
    return _native(
        "adafactor",
        {"relative_step": arguments.flag("relative_step", relative_step)},
        learning_rate=learning_rate,
        beta_2_decay=beta_2_decay,
        epsilon_1=epsilon_1,
        epsilon_2=epsilon_2,
        clip_threshold=clip_threshold,
        **_unless_zero(weight_decay=weight_decay),
    )


def clip_gradients(
    optimizer: Optimizer,
    *,
    value: float | None = None,
    norm: float | None = None,
    global_norm: float | None = None,
) -> Optimizer:
    """`optimizer`, with its gradients clipped before each step and before any weight decay.

    Give one limit: on each element's `value`, on each gradient's L2 `norm`, or on the `global_norm`
    of them all. It is the hyperparameter `clip_value`, `clip_norm` or `global_clip_norm`.
    """
    inner = own_part(optimizer, "Keras's take clipvalue, clipnorm and global_clipnorm.")
    given = {"clip_value": value, "clip_norm": norm, "global_clip_norm": global_norm}
    limits = {key: limit for key, limit in given.items() if limit is not None}
    if len(limits) != 1:
        raise ModelError(
            "clip_gradients takes exactly one of value, norm and global_norm. Nest it for more."
        )
    if any(limits.keys() & part.options.keys() for _, part in inner.walk("")):
        raise ModelError(f"{optimizer} already has a {next(iter(limits))}.")
    part = _native("clip_gradients", {}, **limits)._part
    return Optimizer(replace(part, children=(inner,), sgd_momenta=inner.sgd_momenta))


def own_part(optimizer: Any, advice: str) -> OptimizerPart:
    """The part of an optimizer that is to be wrapped."""
    if not isinstance(optimizer, Optimizer):
        raise ModelError(
            "optimizer must be one of fl.learning.optimizers, such as build_sgdm(0.1), not "
            f"{arguments.a_type(optimizer)}. {advice}"
        )
    return optimizer._part


def _native(name: str, fixed: Mapping[str, Any], **hparams: Any) -> Optimizer:
    """The worker's optimizer of this name. Any hyperparameter may be a function of the round."""
    schedules = {key: value for key, value in hparams.items() if callable(value)}
    for key, schedule in schedules.items():
        if not arguments.accepts(schedule, 1):
            raise ModelError(f"{key} must be a number, or a function of the round number.")
        hparams[key] = schedule(0)
    part = OptimizerPart(
        name,
        {key: check_hparam(key, value) for key, value in hparams.items()} | dict(fixed),
        hyperparameters=tuple(key for key in hparams if key not in schedules),
        check=check_hparam,
        schedules=schedules,
    )
    if "weight_decay" in hparams:
        part = replace(part, skipping=functools.partial(_sparing, part))
    return Optimizer(part)


def _sparing(part: Part, without_gradient: frozenset[int]) -> Part:
    return replace(part, options={**part.options, "without_gradient": sorted(without_gradient)})


def _unless_zero(**hparams: Any) -> dict[str, Any]:
    return {
        key: value
        for key, value in hparams.items()
        if callable(value) or (value is not None and check_hparam(key, value) != 0)
    }


def _first_preconditioner(value: Any) -> dict[str, float]:
    name = "initial_preconditioner_value"
    return {name: arguments.real(name, value, 0.0)}


def check_hparam(name: str, value: Any) -> float:
    """Validates the value of a hyperparameter."""
    if name in ("beta_1", "beta_2"):
        return arguments.decay(name, value)
    if name == "beta_2_decay":
        return arguments.real(name, value, high=0.0)
    number = arguments.real(name, value, 0.0, 1.0 if name in ("momentum", "decay") else np.inf)
    if name in _LIMITS and number < _TINY:
        raise ModelError(f"{name} must be above 0, not {number}.")
    return number


def for_model(optimizer_fn: Any, model: Model) -> Optimizer:
    """An optimizer of the model's trainable weights, with `initialize` and `next`.

    `optimizer_fn` is whatever an algorithm takes as one: a Keras optimizer, or a function like
    `lambda params: torch.optim.SGD(params, lr=0.1)`. The result works inside a computation too.
    """
    if not isinstance(model, Model):
        raise ModelError(f"model must be a Model, not {arguments.a_type(model)}.")
    context = model._framework_optimizer_context()
    return Optimizer(resolve_optimizer("optimizer_fn", optimizer_fn, context))


def resolve_optimizer(argument: str, value: Any, context: OptimizerContext) -> OptimizerPart:
    """The optimizer that a builder's argument is, or returns."""
    optimizer = value
    if arguments.accepts(value, 0):
        optimizer = value()
    elif getattr(value, "__module__", None) != build_sgdm.__module__ and arguments.accepts(
        value, 1
    ):
        optimizer, context = frameworks.converters("torch", "optimizers").call_with_parameters(
            argument, value, context
        )
    if isinstance(optimizer, Optimizer):
        return bind(optimizer._part, NestedType(context.nesting, context.types))
    if frameworks.is_instance(optimizer, "torch.optim", "Optimizer"):
        optimizer = frameworks.converters("torch", "optimizers").from_torch_optimizer(
            optimizer, context
        )
    elif frameworks.package_of(optimizer) == "keras":
        optimizer = frameworks.converters("keras", "optimizers").from_keras_optimizer(optimizer)
    if not isinstance(optimizer, TracedOptimizer):
        raise ModelError(
            f"{argument} must be an optimizer of fl.learning.optimizers, such as build_sgdm(0.1), "
            "or of Keras; a function without arguments that returns one; or a function like "
            f"`lambda params: torch.optim.SGD(params, lr=0.1)`. Got "
            f"{arguments.a_type(optimizer)}."
        )
    return trace_optimizer(optimizer, context)

"""Optimizers. The worker does their arithmetic; here they only have names and settings."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from fedlane._src.learning import arguments
from fedlane._src.learning.parts import Part
from fedlane.errors import ModelError


class Optimizer:
    """An optimizer for clients or the server, as `build_sgdm` and `build_adam` return it."""

    def __init__(self, kind: str, **hparams: Any) -> None:
        self._part = Part(kind, {key: check_hparam(key, value) for key, value in hparams.items()})

    def __repr__(self) -> str:
        settings = ", ".join(f"{key}={value}" for key, value in self._part.options.items())
        return f"build_{self._part.name}({settings})"


def build_sgdm(learning_rate: float = 0.01, momentum: float | None = None) -> Optimizer:
    """Gradient descent: `m = momentum * m + g`, then `w -= learning_rate * m`.

    With a momentum of None or 0 there is no accumulator, and `momentum` is no hyperparameter.
    """
    if momentum is None or check_hparam("momentum", momentum) == 0:
        return Optimizer("sgdm", learning_rate=learning_rate)
    return Optimizer("sgdm", learning_rate=learning_rate, momentum=momentum)


def build_adam(
    learning_rate: float, beta_1: float = 0.9, beta_2: float = 0.999, epsilon: float = 1e-7
) -> Optimizer:
    """Adam (Kingma and Ba, 2015), with `epsilon` added before the bias correction, as in TFF.

    With moving averages `m` of the gradient and `v` of its square, step `t` does
    `w -= learning_rate * sqrt(1 - beta_2**t) / (1 - beta_1**t) * m / (sqrt(v) + epsilon)`.
    """
    return Optimizer(
        "adam", learning_rate=learning_rate, beta_1=beta_1, beta_2=beta_2, epsilon=epsilon
    )


def check_hparam(name: str, value: Any) -> float:
    """Validates the value of a hyperparameter."""
    is_decay = name in ("beta_1", "beta_2")
    high = 1.0 if is_decay or name == "momentum" else np.inf
    number = arguments.real(name, value, 0.0, high)
    if is_decay and np.float32(number) == 1:
        raise ModelError(f"{name} must be less than 1 in float32, not {number}.")
    return number


def resolve_optimizer(argument: str, value: Optimizer | Callable[[], Optimizer]) -> Part:
    """The optimizer that a builder's argument is, or returns."""
    optimizer: Any = value
    if callable(value) and arguments.is_factory(value):
        optimizer = value()
    if not isinstance(optimizer, Optimizer):
        raise ModelError(
            f"{argument} must be an optimizer of fl.learning.optimizers, such as build_sgdm(0.1), "
            f"or a function without arguments that returns one. Got a "
            f"{arguments.type_name(optimizer)}."
        )
    return optimizer._part

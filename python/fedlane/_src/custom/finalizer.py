"""The finalizer that applies an optimizer, and may ask a user's function first."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from fedlane import ops
from fedlane._src import tree
from fedlane._src.custom.builders import build_finalizer
from fedlane._src.custom.function import Function
from fedlane._src.custom.places import Server
from fedlane._src.learning import arguments, recipe
from fedlane._src.learning.hooks import Hooks, Outcome, Report, Round
from fedlane._src.learning.left_out import REJECTED
from fedlane._src.learning.nested_type import NestedType
from fedlane._src.learning.optimizers import Optimizer
from fedlane._src.learning.recipe import OptimizerFn
from fedlane._src.learning.slots import FinalizerProcess
from fedlane.errors import ModelError

_NON_FINITE = "update_non_finite"


def build_apply_optimizer_finalizer(
    optimizer_fn: OptimizerFn,
    model_weights_type: Any = None,
    should_reject_update: Callable[[Any, Any], Any] | None = None,
) -> FinalizerProcess:
    """Steps an optimizer with the aggregate as its gradient, unless the result is not finite.

    Args:
        optimizer_fn: As `server_optimizer_fn` of `build_weighted_fed_avg`.
        model_weights_type: If it is given, it is checked against the model.
        should_reject_update: `(the optimizer's next state, the aggregate) -> (a bool, a dict of
            measurements or None)`, written with `fl.ops`. Where the bool is true, all weights and
            the optimizer's state stay as they were, and the finalizer measures `update_rejected`.
            The optimizer must then be one of `fl.learning.optimizers`.
    """
    if should_reject_update is None:
        return FinalizerProcess(
            lambda model: recipe.server_step(model, optimizer_fn, "optimizer_fn"),
            model_weights_type,
        )
    judge = Function("should_reject_update", should_reject_update, "state", "update")
    if not isinstance(optimizer_fn, Optimizer):
        raise ModelError(
            "With should_reject_update, optimizer_fn must be an optimizer of "
            f"fl.learning.optimizers, not {arguments.a_type(optimizer_fn)}."
        )
    make = _rejecting(optimizer_fn, judge)._make
    return FinalizerProcess(lambda model: make(model).with_hooks(_Rejection()), model_weights_type)


def _rejecting(optimizer: Optimizer, judge: Function) -> FinalizerProcess:
    hparams = {name: optimizer._part.options[name] for name in optimizer._part.hyperparameters}

    def slots_of(state: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in state.items() if name not in hparams}

    def step(server: Server, weights: Any, update: Any) -> Any:
        state, moved = optimizer.next({**server.hparams, **server.state}, weights, update)
        server.state = slots_of(state)
        rejects, measurements = _verdict(judge, judge.call(state, update))
        server.measure(**{REJECTED: rejects.astype(np.int32)}, **measurements)
        # The worker takes no part of a step that is not finite, batch norm's statistics included.
        return tree.map(lambda weight: ops.where(rejects, np.nan, weight), moved)

    return build_finalizer(
        step, server_state=lambda weights: slots_of(optimizer.initialize(weights)), hparams=hparams
    )


def _verdict(judge: Function, returned: Any) -> tuple[Any, Mapping[str, Any]]:
    is_pair = isinstance(returned, tuple | list) and len(returned) == 2
    if not is_pair or not (isinstance(returned[1], Mapping | None) or returned[1] == ()):
        raise ModelError(f"{judge} must return a pair: a bool, and a dict of measurements or None.")
    kind, leaves = NestedType.read(returned[0], f"The first result of {judge}")
    if str(kind) != "bool":
        raise ModelError(f"The first result of {judge} must be one bool, but is {kind}.")
    measurements = returned[1] or {}
    if taken := {REJECTED, _NON_FINITE} & set(measurements):
        raise ModelError(
            f"{judge} cannot measure {min(taken)!r}, which the finalizer reports itself. It always "
            "rejects an update that is not finite."
        )
    return leaves[0], measurements


class _Rejection(Hooks):
    """The worker takes a rejected step for one that is not finite."""

    def report(self, this_round: Round, outcome: Outcome) -> Report:
        is_rejected = outcome.result.outputs[f"metrics/{this_round.path}/{REJECTED}"]
        return Report({_NON_FINITE: np.int32(0)} if is_rejected else {})

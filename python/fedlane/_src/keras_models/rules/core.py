"""`keras.ops.core`: conversions, slices and control flow."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fedlane import ops
from fedlane._src import structure
from fedlane._src.keras_models import session
from fedlane._src.keras_models.routing import Table
from fedlane._src.keras_models.session import MustUnroll, Refusal
from fedlane._src.keras_models.values import (
    Traced,
    as_tensor,
    graph_dtype,
    is_traced,
    unwrap,
    wrap,
)
from fedlane._src.tracing.tensor import Tensor

RULES = Table()

# A while_loop that has not ended by then most likely never will.
_MAX_UNROLLED = 10_000

RULES.add(shape=lambda x: np.shape(x), stop_gradient=lambda variable: ops.stop_gradient(variable))


@RULES.rule(raw=True)
def is_tensor(x: Any) -> bool:
    return not isinstance(x, list | tuple | dict) and not hasattr(x, "regularizer")


@RULES.rule("cast", "convert_to_tensor", raw=True)
def convert(x: Any, dtype: Any = None, sparse: Any = None, ragged: Any = None) -> Any:
    # Only the same object keeps its mask.
    if isinstance(x, Traced) and (dtype is None or graph_dtype(dtype) == x.tensor.dtype):
        return x
    return as_tensor(x, dtype)


@RULES.rule()
def unstack(x: Tensor, num: int | None = None, axis: int = 0) -> list[Tensor]:
    return list(ops.moveaxis(x, axis, 0))


@RULES.rule()
def slice_(inputs: Any, start_indices: Any, shape: Sequence[int]) -> Tensor:
    x = ops.asarray(inputs)
    for axis, (start, size) in enumerate(zip(start_indices, shape, strict=True)):
        if isinstance(start, Tensor):
            x = ops.take(x, start + np.arange(size), axis)
        else:
            x = x[(slice(None),) * axis + (slice(start, None if size == -1 else start + size),)]
    return x


@RULES.rule()
def slice_update(inputs: Any, start_indices: Any, updates: Any) -> Tensor:
    spread, inside = ops.asarray(updates), ops.asarray(True)
    for axis, (start, size) in enumerate(zip(start_indices, np.shape(inputs), strict=True)):
        positions = np.arange(size) - start
        within = (positions >= 0) & (positions < spread.shape[axis])
        inside = inside & ops.reshape(within, (-1,) + (1,) * (spread.ndim - axis - 1))
        spread = ops.take(spread, positions, axis, mode="clip")
    return ops.where(inside, spread, inputs)


@RULES.rule(always=True, raw=True)
def cond(pred: Any, true_fn: Callable[[], Any], false_fn: Callable[[], Any]) -> Any:
    if not is_traced(pred):
        return true_fn() if pred else false_fn()
    return _choose([as_tensor(pred, "bool")], [true_fn, false_fn])


@RULES.rule(always=True, raw=True)
def switch(index: Any, branches: Sequence[Callable[..., Any]], *operands: Any) -> Any:
    if not is_traced(index):
        return branches[min(max(int(index), 0), len(branches) - 1)](*operands)
    conditions = [as_tensor(index) <= i for i in range(len(branches) - 1)]
    return _choose(conditions, [functools.partial(branch, *operands) for branch in branches])


def _choose(conditions: Sequence[Tensor], branches: Sequence[Callable[[], Any]]) -> Any:
    """Computes every branch, and keeps the first whose condition holds, or else the last."""
    active = session.current()
    results, assignments = [], []
    for branch in branches:
        with active.branch() as changes:
            results.append(unwrap(branch()))
        assignments.append(changes)

    def select(*options: Any) -> Any:
        chosen = options[-1]
        for condition, option in zip(conditions[::-1], options[-2::-1], strict=True):
            chosen = ops.where(condition, option, chosen)
        return chosen

    assigned = {key: pair[0] for changes in assignments for key, pair in changes.items()}
    for key, variable in assigned.items():
        unchanged = (variable, active.value(variable))
        active.assign(variable, select(*[each.get(key, unchanged)[1] for each in assignments]))
    flat = [structure.flatten(result) for result in results]
    return flat[-1][1].unflatten(map(select, *[leaves for leaves, _ in flat]))


def loop(
    step: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any,
    length: int | None = None,
    reverse: bool = False,
    unroll: bool = False,
) -> tuple[Any, Any]:
    """`ops.scan` over Keras code. A body that has side effects is unrolled."""
    init, xs = structure.map_leaves(ops.asarray, unwrap((init, xs)))
    nesting = structure.flatten(init)[1]

    def body(carry: Any, x: Any) -> tuple[Any, Any]:
        carry, y = unwrap(step(wrap(carry), wrap(x)))
        return nesting.unflatten(map(ops.asarray, structure.flatten(carry)[0])), y

    if not unroll:
        try:
            with session.current().without_side_effects():
                return ops.scan(body, init, xs, length, reverse)
        except MustUnroll:
            pass
    count = len(structure.flatten(xs)[0][0]) if length is None else length
    order = -1 if reverse else 1
    outputs = []
    for i in range(count)[::order]:
        init, y = body(init, structure.map_leaves(operator.itemgetter(i), xs))
        outputs.append(structure.flatten(y))
    columns = zip(*[leaves for leaves, _ in outputs[::order]], strict=True)
    return init, outputs[0][1].unflatten(map(ops.stack, columns))


@RULES.rule(always=True, raw=True)
def scan(
    f: Any, init: Any, xs: Any = None, length: Any = None, reverse: bool = False, unroll: Any = 1
) -> tuple[Any, Any]:
    return loop(f, init, xs, None if length is None else int(length), reverse)


@RULES.rule("map", "vectorized_map", always=True, raw=True)
def map_rows(function: Callable[[Any], Any], elements: Any) -> Any:
    return loop(lambda carry, x: (carry, function(x)), (), elements)[1]


@RULES.rule(always=True, raw=True)
def fori_loop(lower: Any, upper: Any, body_fun: Callable[[Any, Any], Any], init_val: Any) -> Any:
    if is_traced((lower, upper)):
        raise Refusal("its bounds depend on a tensor's value")
    # Unrolled, so that the body can slice and branch by its counter.
    for i in range(int(lower), int(upper)):
        init_val = body_fun(i, init_val)
    return init_val


@RULES.rule(always=True, raw=True)
def while_loop(cond: Any, body: Any, loop_vars: Any, maximum_iterations: Any = None) -> Any:
    is_tuple = isinstance(loop_vars, tuple | list)
    carried = tuple(loop_vars) if is_tuple else (loop_vars,)

    def advance() -> tuple[Any, ...]:
        result = body(*carried)
        return tuple(result) if is_tuple else (result,)

    for _ in range(_MAX_UNROLLED if maximum_iterations is None else int(maximum_iterations)):
        goes_on = cond(*carried)
        if is_traced(goes_on):
            if maximum_iterations is None:
                raise Refusal("a condition that depends on a tensor needs maximum_iterations")
            branches: list[Any] = [advance, functools.partial(tuple, carried)]
            carried = wrap(_choose([as_tensor(goes_on, "bool")], branches))
        elif goes_on:
            carried = advance()
        else:
            break
    else:
        if maximum_iterations is None:
            raise Refusal(f"more than {_MAX_UNROLLED:,} iterations")
    return carried if is_tuple else carried[0]


@RULES.rule(always=True, raw=True)
def remat(f: Callable[..., Any]) -> Callable[..., Any]:
    return f

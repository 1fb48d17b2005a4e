"""Runs traced functions on NumPy arrays, in the worker."""

from __future__ import annotations

import functools
import secrets
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import numpy as np

from fedlane._native import fedlane_pb2 as pb
from fedlane._src import structure
from fedlane._src.runtime import current
from fedlane._src.runtime.job import Cached, Job
from fedlane._src.specs import INT32, Array, TensorType
from fedlane._src.tracing import dtypes
from fedlane._src.tracing.dtypes import DType
from fedlane._src.tracing.tensor import Tensor
from fedlane._src.tracing.trace import Trace, is_tracing
from fedlane.errors import ModelError

P = ParamSpec("P")
R = TypeVar("R")


class _Evaluation(Trace):
    """A trace that is run once, and so knows the values of its inputs."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._values: list[Array] = []
        self.random_key = self.feed(np.array([seed % 2**64], "<u8").view(INT32))

    def feed(self, value: Any) -> Tensor:
        if isinstance(value, Tensor):
            return self.lift(value)
        array = dtypes.as_array(value)
        array = np.array(dtypes.convert(array, dtypes.common(array.dtype)), order="C")
        self._values.append(array)
        return self.input(TensorType(array.dtype, array.shape))

    def run(self, result: Any) -> Any:
        """`result`, with arrays in the place of its leaves."""
        leaves, layout = structure.flatten(result)
        program = Cached(pb.Program(function=self.graph(leaves)))
        inputs = {str(i): value for i, value in enumerate(self._values)}
        outputs = current.run_job(Job(program, inputs)).outputs
        return layout.unflatten(outputs[str(i)] for i in range(len(leaves)))


class _EagerCall(_Evaluation):
    """Sends large arrays as inputs, which travel faster than constants and have no size limit."""

    _MAX_CONSTANT_SIZE = 2**16

    def constant(self, array: Array, dtype: DType) -> Tensor:
        if array.size > self._MAX_CONSTANT_SIZE:
            return self.feed(dtypes.convert(array, dtype))
        return super().constant(array, dtype)


def evaluate(fn: Callable[..., Any], *args: Any, seed: int = 0) -> Any:
    """Traces `fn` on nested NumPy arguments, runs it in the worker, and returns nested NumPy."""
    evaluation = _Evaluation(seed)
    with evaluation:
        result = fn(*structure.map_leaves(evaluation.feed, args))
    return evaluation.run(result)


def eager_outside_trace(function: Callable[P, R]) -> Callable[P, R]:
    """Makes a traced function compute at once, and return NumPy, when no trace is open."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if is_tracing():
            return function(*args, **kwargs)
        # Like NumPy's unseeded functions, each eager call draws new random numbers.
        evaluation = _EagerCall(secrets.randbits(64))
        with evaluation:
            result = function(*args, **kwargs)
        arrays: R = evaluation.run(result)
        return arrays

    return call


def operation(function: Callable[P, R]) -> Callable[P, R]:
    """Marks a function of `fl.ops` or `fl.nn`: it works eagerly, and its errors carry its name."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return function(*args, **kwargs)
        except ModelError as error:
            # Ops call ops. The outermost, which the user wrote, has the last word.
            problem = vars(error).setdefault("_problem", str(error))
            error.args = (f"{function.__name__}: {problem}",)
            raise

    return eager_outside_trace(call)

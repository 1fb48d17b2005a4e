"""A user's function, and the trace that records it."""

from __future__ import annotations

import inspect
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from fedlane._src.learning import arguments
from fedlane._src.learning.nested_type import NestedType
from fedlane._src.specs import FLOAT32
from fedlane._src.tracing.dtypes import DType
from fedlane._src.tracing.tensor import Tensor
from fedlane._src.tracing.trace import Trace
from fedlane.errors import ModelError


class Function:
    """An argument that must be a function of `parameters`. It prints as errors name it."""

    def __init__(self, argument: str, function: Any, *parameters: str) -> None:
        if isinstance(function, type) or not arguments.accepts(function, len(parameters)):
            is_function = inspect.isroutine(function)
            found = _describe(function) if is_function else arguments.a_type(function)
            raise ModelError(
                f"{argument} must be a function of ({', '.join(parameters)}), not {found}."
            )
        self.call = function
        self._label = f"{argument} {_describe(function)}"

    def result(self, value: Any, kind: NestedType, source: str) -> list[Tensor]:
        """The leaves of what it returned, which must have the type of `source`."""
        return kind.leaves(value, f"The result of {self}", source)

    def __str__(self) -> str:
        return self._label


def first_value(argument: str, given: Any, weights: Any) -> tuple[NestedType, list[Tensor]]:
    """Traces a first state, which is a nested value or a function of the weights."""
    if not callable(given):
        return NestedType.read(given, argument)
    function = Function(argument, given, "weights")
    value = function.call(weights)
    if value is None:
        raise ModelError(f"{function} returned None. It must return the first state.")
    return NestedType.read(value, f"The result of {function}")


def _describe(function: Any) -> str:
    function = inspect.unwrap(getattr(function, "func", function))
    name = getattr(function, "__name__", type(function).__name__)
    code = getattr(function, "__code__", None)
    where = f" ({os.path.basename(code.co_filename)}:{code.co_firstlineno})" if code else ""
    return f"`{name}`{where}"


class PartTrace(Trace):
    """Rounds `a + scalar * b` and `a - scalar * b` once, as the built-in parts do.

    In that form the worker fuses a step into the product behind its gradient.
    """

    def __init__(self) -> None:
        super().__init__()
        # The outputs at which the worker runs the model, and the inputs that hold its answer.
        self.requests: list[Tensor] = []
        self._answers: list[tuple[str, list[Tensor], list[Tensor]]] = []

    def request(self, name: str, given: list[Tensor], answer: NestedType) -> Any:
        """Has the worker run the model on `given`, and returns the answer."""
        inputs = [self.input(kind) for kind in answer.types]
        self.requests += given
        self._answers.append((name, given, inputs))
        return answer.nest(inputs)

    def reads(self, outputs: Sequence[Tensor], sources: Iterable[Tensor]) -> bool:
        """Whether any of `outputs` is computed from any of `sources`."""
        return not self._needed_for(outputs)[1].isdisjoint(source._id for source in sources)

    def add(
        self,
        op: str,
        inputs: Iterable[Tensor],
        types: Sequence[tuple[DType, tuple[int, ...]]],
        attributes: Mapping[str, Any],
    ) -> list[Tensor]:
        operands = [self.lift(x) for x in inputs]
        if op == "gradient":
            self._require_differentiable(operands[0], operands[1:])
        if op in ("add", "subtract") and types[0][0] == FLOAT32:
            for position in (1, 0) if op == "add" else (1,):
                if (factors := self._scaled(operands[position])) is None:
                    continue
                scale, scaled = factors
                if op == "subtract":
                    (scale,) = super().add("negative", [scale], [(FLOAT32, ())], {})
                op, operands = "multiply_add", [scale, scaled, operands[1 - position]]
                break
        return super().add(op, operands, types, attributes)

    def _scaled(self, product: Tensor) -> tuple[Tensor, Tensor] | None:
        """The scalar and the tensor of which `product` is the product."""
        node = self.node(product)
        if node is None or node.op != "multiply" or not product.shape:
            return None
        a, b = node.inputs
        return (a, b) if not a.shape else (b, a) if not b.shape else None

    def _require_differentiable(self, objective: Tensor, variables: list[Tensor]) -> None:
        moved = list(variables)
        for name, given, answer in self._answers:
            if not self.reads(given, moved):
                continue
            if self.reads([objective], answer):
                raise ModelError(
                    f"grad: no gradient passes through {name}. client.gradient and "
                    "step.gradients_at give the model's gradient at any weights."
                )
            moved += answer

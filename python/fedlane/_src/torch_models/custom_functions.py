"""Subclasses of `torch.autograd.Function`, whose `backward` replaces the true gradient.

The graph has no op for that. But a `backward` that is linear in the incoming gradient is the
transpose of some linear map. Adding that map of zeros, which have the inputs' derivatives, to the
outputs changes no value and gives exactly the gradient that `backward` computes.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from fedlane import ops
from fedlane._src.specs import FLOAT32
from fedlane._src.torch_models import internals
from fedlane._src.torch_models.memory import vanishing
from fedlane._src.tracing.tensor import Tensor
from fedlane._src.tracing.trace import current_trace

if TYPE_CHECKING:
    from fedlane._src.torch_models.tracer import Tracer

# Linear in one operand at a time.
_PRODUCTS = frozenset(("multiply", "matmul", "conv", "conv_transpose", "conv_kernel_gradient"))
# Linear in all of their float operands together.
_SUMS = frozenset(
    """
    add broadcast_to concatenate cumsum gather identity negative reduce_sum reshape scatter_add
    select slice spread_pool subtract sum_pool transpose unslice
    """.split()  # noqa: SIM905
)


class _Context:
    """What `forward` and `backward` know as `ctx`."""

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad
        self.saved_tensors: tuple[Any, ...] = ()
        self.non_differentiable: tuple[Any, ...] = ()
        self.dirty: tuple[Any, ...] = ()

    def save_for_backward(self, *tensors: Any) -> None:
        self.saved_tensors = tensors

    def mark_non_differentiable(self, *tensors: Any) -> None:
        self.non_differentiable = tensors

    def mark_dirty(self, *tensors: Any) -> None:
        self.dirty = tensors

    def set_materialize_grads(self, value: bool) -> None:
        """Zeros are always right where None is allowed."""


def apply(tracer: Tracer, function: Any, *args: Any, **kwargs: Any) -> Any:
    """Stands in for `function.apply`, while the tracer intercepts calls."""
    if function.__module__ == "torch.utils.checkpoint":
        body, _, *arguments = args
        return body(*arguments)
    wanted = [isinstance(x, torch.Tensor) and x.requires_grad for x in args]
    context = _Context(tuple(wanted))
    with torch.no_grad():
        if function.setup_context is torch.autograd.Function.setup_context:
            result = function.forward(context, *args, **kwargs)
        else:
            result = function.forward(*args, **kwargs)
            function.setup_context(context, args, result)
    if not torch.is_grad_enabled() or not any(wanted):
        return result
    if context.dirty:
        tracer.refuse(f"{function.__name__}, an autograd.Function that changes its input")
    outputs = list(result) if isinstance(result, tuple) else [result]
    with internals.DisableTorchFunction():
        outputs = _with_custom_gradient(tracer, function, context, args, outputs)
    return tuple(outputs) if isinstance(result, tuple) else outputs[0]


def _with_custom_gradient(
    tracer: Tracer, function: Any, context: _Context, args: Sequence[Any], outputs: list[Any]
) -> list[Any]:
    values = {i: tracer.unwrap(y) for i, y in enumerate(outputs) if isinstance(y, torch.Tensor)}

    def pairing(incoming: dict[int, Tensor]) -> Tensor:
        given = [
            tracer.wrap(incoming[i], True) if i in incoming else None for i in range(len(outputs))
        ]
        for i in values.keys() - incoming.keys():
            given[i] = torch.zeros(outputs[i].shape)
        gradients = _run_backward(tracer, function, context, given)
        total = ops.zeros(())
        for x, is_wanted, gradient in zip(args, context.needs_input_grad, gradients, strict=False):
            if is_wanted and gradient is not None:
                gradient = tracer.unwrap(gradient)
                if not _is_linear(gradient, list(incoming.values())):
                    tracer.refuse(
                        f"{function.__name__}, an autograd.Function whose backward() is not linear "
                        "in the gradient that it is given"
                    )
                total = total + ops.sum(gradient * vanishing(tracer.unwrap(x)))
        return total

    zeros = {
        i: ops.zeros_like(value)
        for i, value in values.items()
        if value.dtype == FLOAT32 and not any(outputs[i] is y for y in context.non_differentiable)
    }
    terms = ops.grad(pairing)(zeros)
    return [
        tracer.wrap(ops.stop_gradient(values[i]) + terms[i], True) if i in terms else output
        for i, output in enumerate(outputs)
    ]


def _run_backward(tracer: Tracer, function: Any, context: _Context, given: list[Any]) -> Any:
    # Gradients stay enabled, for the transposition to see through the calls.
    backward = getattr(function.backward, "__wrapped__", function.backward)
    with internals.EnableTorchFunction():
        gradients = backward(context, *given)
    return gradients if isinstance(gradients, tuple) else (gradients,)


def _is_linear(result: Tensor, sources: list[Tensor]) -> bool:
    trace = current_trace()

    def varies(x: Tensor) -> bool:
        return any(trace.depends_on(x, source) for source in sources)

    seen = {id(source) for source in sources}
    pending = [result]
    while pending:
        x = pending.pop()
        if id(x) in seen:
            continue
        seen.add(id(x))
        producer = trace.producer(x)
        if producer is None or not varies(x):
            if not _is_zero(x):
                return False
            continue
        op, operands = producer
        varying = [operand for operand in operands if varies(operand)]
        if op in _SUMS and all(operand.dtype == FLOAT32 for operand in varying):
            pending += [operand for operand in operands if operand.dtype == FLOAT32]
        elif len(varying) == 1 and (
            op in _PRODUCTS or (op == "divide" and not varies(operands[1]))
        ):
            pending += varying
        else:
            return False
    return True


def _is_zero(x: Tensor) -> bool:
    trace = current_trace()
    while (producer := trace.producer(x)) and producer[0] in ("broadcast_to", "cast", "reshape"):
        (x,) = producer[1]
    value = trace.constant_value(x)
    return value is not None and not value.any()

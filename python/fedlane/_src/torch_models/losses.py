"""Losses written in torch: its modules and functions, and the user's own."""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

from fedlane import ops
from fedlane._src import structure
from fedlane._src.learning import arguments, frameworks, targets
from fedlane._src.learning.label_broadcast import call_with_aligned_labels
from fedlane._src.learning.loss_function import LossFunction, resolve_loss
from fedlane._src.learning.losses import Loss, as_losses, reduce_losses
from fedlane._src.learning.unsupported import Unsupported
from fedlane._src.torch_models.copying import deep_copy
from fedlane._src.torch_models.lowerings.losses import class_labels, has_soft_labels
from fedlane._src.torch_models.memory import Memory
from fedlane._src.torch_models.nests import as_plain_nest, main_output
from fedlane._src.torch_models.tracer import Tracer
from fedlane._src.tracing.tensor import Tensor
from fedlane._src.warn import warn
from fedlane.errors import ModelError

_CLASS_LOSSES = ("CrossEntropyLoss", "NLLLoss", "cross_entropy", "nll_loss")


def from_torch_loss(loss: Any) -> Loss:
    """A torch loss for a model of any kind."""
    check_loss(loss)
    return _TorchLoss(*deep_copy((loss,), {}))


class _TorchLoss(Loss):
    def __init__(self, loss: Any) -> None:
        super().__init__()
        self._loss = loss

    def call(self, y_true: Any, y_pred: Any) -> Any:
        return self._reduce(y_true, y_pred, None)

    def _reduce(self, y_true: Any, y_pred: Any, sample_weight: Any) -> Tensor:
        with Unsupported() as unsupported, torch.inference_mode(False), torch.enable_grad():
            tracer = Tracer(Memory(), unsupported, {})
            return trace_loss(tracer, self._loss, tracer.wrap(y_pred, True), y_true, sample_weight)


def as_traced_loss(loss: Any) -> Callable[[Any, Any, Any], Any] | None:
    """A function (label, predictions, sample_weight) for a loss of Fedlane or Keras, else None."""
    is_class = isinstance(loss, type) and issubclass(loss, Loss)
    if is_class or isinstance(loss, Loss) or frameworks.package_of(loss) == "keras":
        return resolve_loss(loss)
    return None


def with_gradient(loss: Any) -> Callable[[Any, Any, Any], Any]:
    """Makes a traced loss give its value, and its gradient for each leaf of the predictions."""

    def both(predictions: Any, label: Any, sample_weight: Any) -> Any:
        leaves, nesting = structure.flatten(predictions)

        def scalar(floats: list[Tensor]) -> Tensor:
            output = nesting.unflatten(floats)
            return reduce_losses(call_with_aligned_labels(loss, label, output, sample_weight))

        return ops.value_and_grad(scalar)([leaf.astype(float) for leaf in leaves])

    return both


def check_loss(loss: Any) -> None:
    if isinstance(loss, type):
        raise ModelError(f"The loss must be an instance: write {loss.__name__}(...).")
    if not callable(loss):
        raise ModelError(
            "The loss must be a torch loss such as nn.CrossEntropyLoss(), a function (output, "
            f"label), or a loss of fl.learning.losses, not {arguments.a_type(loss)}."
        )
    if _builtin_options(loss) is not None and not arguments.accepts(_signature_source(loss), 2):
        raise ModelError(
            f"{_name(loss)} takes more than an output and a label. Call it in a function "
            "(output, label) that picks its arguments."
        )
    _as_loss_function(loss, loss)


def is_class_loss(loss: Any) -> bool:
    """Whether `loss` is one of torch's own that take the classes on axis 1."""
    return _builtin_options(loss) is not None and _name(loss) in _CLASS_LOSSES


def warn_of_own_parameters(loss: Any, module: Any) -> None:
    if isinstance(loss, torch.nn.Module):
        trained = set(map(id, module.parameters()))
        names = [n for n, p in loss.named_parameters() if p.requires_grad and id(p) not in trained]
        if names:
            warn(
                f"The loss has parameters ({', '.join(names[:3])}) that are not the module's, so "
                "they stay constant. To train them, make the loss an attribute of the module too."
            )


def trace_loss(tracer: Tracer, loss: Any, output: Any, label: Any, sample_weight: Any) -> Tensor:
    """The scalar loss of a module's `output`, given traced labels and sample weights."""
    if _builtin_options(loss) is not None:
        return _trace_builtin(tracer, loss, main_output(output), label, sample_weight)

    def call(_: Any, *args: Any, **kwargs: Any) -> Any:
        return tracer.unwrap(tracer.call(loss, output, *tracer.wrap(args), **tracer.wrap(kwargs)))

    return _as_loss_function(loss, call)(label, None, sample_weight)


def run_loss(loss: Any, output: Any, label: Any, sample_weight: Any) -> Any:
    """What `trace_loss` records, computed by torch on real tensors."""
    options = _builtin_options(loss)
    if options is None:
        return _run_function(loss, output, label, sample_weight).mean()
    output = main_output(output)
    label = _real_label(loss, output, label)
    if sample_weight is None:
        return loss(output, label).mean()
    values = _unreduced(loss)(output, label)
    total = (values * _from_first_axis(sample_weight, values)).sum()
    # Whatever torch divides by.
    return total * torch.nan_to_num(loss(output, label).mean() / values.sum()).detach()


def _trace_builtin(
    tracer: Tracer, loss: Any, output: Any, label: Any, sample_weight: Any
) -> Tensor:
    """Sample weights scale the values, and leave torch's divisor as it is."""
    options = _builtin_options(loss) or {}
    scores = targets.as_floats(tracer.unwrap(as_plain_nest(output)), "the predictions")
    targets.as_floats(label, "y")
    reduction = options["reduction"]
    if sample_weight is None or reduction == "none":
        values = tracer.unwrap(tracer.call(loss, output, tracer.wrap(label)))
        return reduce_losses(as_losses(values), sample_weight)
    values = tracer.unwrap(tracer.call(_unreduced(loss), output, tracer.wrap(label)))
    total = reduce_losses(values, sample_weight, "sum")
    if reduction != "mean":
        return total / len(values) if reduction == "batchmean" else total
    if is_class_loss(loss) and not has_soft_labels(scores, label):
        weight = tracer.unwrap(options["weight"])
        return total / class_labels(scores, label, options["ignore_index"], weight).divisor()
    return total / max(values.size, 1)


def _builtin_options(loss: Any) -> dict[str, Any] | None:
    """The options of one of torch.nn's own losses, which all have a reduction."""
    if isinstance(loss, torch.nn.Module):
        if type(loss).forward.__module__ != "torch.nn.modules.loss":
            return None
        return {**vars(loss), "weight": getattr(loss, "weight", None)}
    function = loss.func if isinstance(loss, functools.partial) else loss
    if getattr(function, "__module__", None) != "torch.nn.functional":
        return None
    options = {name: p.default for name, p in inspect.signature(loss).parameters.items()}
    return options if "reduction" in options else None


def _name(loss: Any) -> str:
    if isinstance(loss, torch.nn.Module):
        return str(type(loss).forward.__qualname__.partition(".")[0])
    return str(getattr(loss, "func", loss).__name__)


def _unreduced(loss: Any) -> Any:
    if not isinstance(loss, torch.nn.Module):
        return functools.partial(loss, reduction="none")
    unreduced = copy.copy(loss)
    unreduced.reduction = "none"
    return unreduced


def _signature_source(loss: Any) -> Any:
    return loss.forward if isinstance(loss, torch.nn.Module) else loss


def _as_loss_function(loss: Any, call: Callable[..., Any]) -> LossFunction:
    """`call`, to be given the arguments that `loss` takes."""

    def function(*args: Any, **kwargs: Any) -> Any:
        return call(*args, **kwargs)

    vars(function)["__signature__"] = inspect.signature(_signature_source(loss))
    return LossFunction(function)


def _run_function(loss: Any, output: Any, label: Any, sample_weight: Any) -> Any:
    source = _signature_source(loss)
    if "sample_weight" in inspect.signature(source).parameters:
        return loss(output, label, sample_weight=sample_weight)
    if not arguments.accepts(source, 2):
        return loss(output, label, sample_weight)
    values = loss(output, label)
    return values if sample_weight is None else values * _from_first_axis(sample_weight, values)


def _from_first_axis(weights: Any, values: Any) -> Any:
    shape = weights.shape[: values.ndim]
    return weights.reshape(*shape, *[1] * (values.ndim - len(shape)))


def _real_label(loss: Any, output: Any, label: Any) -> Any:
    """Converts as the lowerings do, since torch itself takes only one dtype and shape."""
    if "MultiLabelMargin" in _name(loss) or "multilabel_margin" in _name(loss):
        return label.long()
    if label.numel() == output.numel():
        return label.reshape(output.shape).float()
    return label.reshape(output.shape[:1] + output.shape[2:]).long()

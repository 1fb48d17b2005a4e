"""The entry point for torch modules. It imports torch only when it is called."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from fedlane._src.learning import arguments, frameworks
from fedlane._src.learning.model import Model
from fedlane.errors import ModelError


def from_torch_module(
    module: Any,
    loss: Any,
    input_spec: Any = None,
    metrics: Any = None,
    *,
    class_weight: Mapping[int, float] | None = None,
) -> Model:
    """A model that computes what a `torch.nn.Module` does.

    The module is copied, and never changed. Its trainable weights are its parameters that require
    gradients, in `parameters()` order; the others are its frozen parameters, then its buffers.
    `ModelWeights.assign_weights_to(module)` writes them back.

    Args:
        module: Its `forward` gets a batch's x: a tuple as positional arguments and a dict as
            keyword arguments, if it has such parameters. It is traced once for each shape of batch.
        loss: A loss of `torch.nn`, `torch.nn.functional`, `fl.learning.losses` or Keras, or a
            function or module `(output, label)` in torch code that returns a scalar or a value for
            each example. That gets `sample_weight` if it has such a parameter.
        input_spec: The `TensorSpec`s of a batch, such as a dataset's `element_spec`. With it, the
            module is checked when a process is built, and lazy modules get their shapes.
        metrics: Metrics of `fl.learning.metrics` or Keras, or constructors of them.
        class_weight: A dict from class numbers to weights of the training loss, as in Keras.
    """
    package = frameworks.model_package(module)
    if package != "torch":
        hint = " Use from_keras_model." if package == "keras" else ""
        found = "a class" if isinstance(module, type) else arguments.a_type(module)
        raise ModelError(f"from_torch_module takes a torch.nn.Module, not {found}.{hint}")
    from fedlane._src.torch_models.torch_model import TorchModel

    return TorchModel(module, loss, input_spec, metrics, class_weight)

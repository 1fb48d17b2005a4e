"""A model's loss on the backend's real tensors, for comparisons with Keras."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

from fedlane import ops
from fedlane._src import structure
from fedlane._src.keras_models.losses import ModelLoss
from fedlane._src.keras_models.network import as_backend
from fedlane._src.keras_models.outputs import leaves, with_mask
from fedlane._src.keras_models.values import backend, to_numpy
from fedlane._src.learning import frameworks
from fedlane._src.learning.losses import Loss
from fedlane._src.tracing.evaluate import evaluate


def is_for_keras(loss: Any) -> bool:
    return not any(isinstance(x, Loss) or frameworks.package_of(x) == "torch" for x in leaves(loss))


def by_keras(
    loss: Any, loss_weights: Any, output_names: Any, y: Any, sample_weight: Any
) -> Callable[[Any], Any]:
    """The loss as `fit` computes it."""
    compile_utils = importlib.import_module("keras.src.trainers.compile_utils")
    compiled = compile_utils.CompileLoss(loss, loss_weights, output_names=output_names)
    return lambda outputs: compiled(as_backend(y), outputs, as_backend(sample_weight))


def by_worker(loss: ModelLoss, outputs: Any, y: Any, sample_weight: Any) -> Callable[[Any], Any]:
    """For a loss that Keras cannot run: a linear function with its value and slope at `outputs`."""
    keras = backend().keras
    get_mask = importlib.import_module("keras.src.backend.common.masking").get_keras_mask
    flat, nesting = structure.flatten(outputs)
    masks = [None if mask is None else to_numpy(mask) for mask in map(get_mask, flat)]
    points = [to_numpy(output).astype("float32") for output in flat]

    def traced(points: Any, masks: Any, y: Any, sample_weight: Any) -> Any:
        return loss(y, nesting.unflatten(map(with_mask, points, masks)), sample_weight)

    value, slopes = evaluate(ops.value_and_grad(traced), points, masks, y, sample_weight)

    def linear(outputs: Any) -> Any:
        rows = zip(structure.flatten(outputs)[0], points, slopes, strict=True)
        terms = (keras.ops.multiply(keras.ops.subtract(a, b), slope) for a, b, slope in rows)
        return sum(map(keras.ops.sum, terms), float(value))

    return linear

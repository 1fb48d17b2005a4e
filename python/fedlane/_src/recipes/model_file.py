"""A model from the user's Python file."""

from __future__ import annotations

import functools
import sys
from typing import Any, NamedTuple

import numpy as np

from fedlane._src.learning import arguments, frameworks
from fedlane._src.learning.model import Model
from fedlane._src.recipes import calls
from fedlane._src.recipes.scores import score
from fedlane._src.recipes.task import MoreMetrics, Task
from fedlane._src.recipes.user_file import UserFile
from fedlane.errors import ModelError
from fedlane.learning import models

_USUAL_NAMES = ("model_fn", "create_model", "build_model", "model")
_TASK_FIELDS = ("input_shape", "input_spec", "num_outputs", "num_classes", "vocabulary_size")
_FRAMEWORKS = ("keras", "torch")


class Loaded(NamedTuple):
    model: Model
    # That of a compiled Keras model.
    optimizer: Any = None


def load_model(
    file: UserFile, task: Task | None, seed: int, more_metrics: MoreMetrics | None = None
) -> Loaded:
    """Runs the file, and wraps what it makes."""
    choose = functools.partial(_choose, file, task, seed)
    imported = [name in sys.modules for name in _FRAMEWORKS]
    made = file.run(seed, choose)
    if imported != [name in sys.modules for name in _FRAMEWORKS]:
        # A framework can be seeded only once the file has imported it, in its own way.
        made = file.run(seed, choose)
    return wrap(made, task, str(file), more_metrics)


def _choose(file: UserFile, task: Task | None, seed: int, own: dict[str, Any]) -> Any:
    text = file.call or next((name for name in _USUAL_NAMES if name in own), None)
    if text is None:
        raise ModelError(
            f"{file.path} defines none of {', '.join(_USUAL_NAMES)}. Name the function, class "
            f"or model after a colon, as in {file.path}:NAME."
        )
    if isinstance(own.get(text), Model) or frameworks.model_package(own.get(text)):
        return own[text]
    call = calls.Interpreter(calls.lookup_in(own, f"name in {file.path.name} like")).call(text)
    known = {name: getattr(task, name) for name in _TASK_FIELDS if task} | {"seed": seed}
    return call.invoke(
        {key: it for key, it in known.items() if call.takes(key) and key not in call.kwargs}
    )


def wrap(
    made: Any, task: Task | None, name: str, more_metrics: MoreMetrics | None = None
) -> Loaded:
    """Gives a bare Keras model or torch module the task's loss and metrics, if it has none."""
    package = frameworks.model_package(made)
    is_compiled = package == "keras" and bool(getattr(made, "loss", None))
    if more_metrics and (is_compiled or isinstance(made, Model)):
        raise ModelError(f"{name} has its own loss and metrics. Add any further metrics there.")
    if isinstance(made, Model):
        return Loaded(made)
    if package is None:
        raise ModelError(
            f"{name} must give a FunctionalModel, a Keras model, a torch module, or the result of "
            f"from_keras_model or from_torch_module, not {arguments.a_type(made)}."
        )
    spec = None if task is None else task.input_spec
    if is_compiled:
        return Loaded(models.from_keras_model(made, input_spec=spec), made.optimizer)
    convert = models.from_keras_model if package == "keras" else models.from_torch_module
    without_loss = convert(made, lambda first, second: 0.0, spec)
    if task is None:
        return Loaded(without_loss)
    rows = np.zeros((2, *task.input_shape), task.input_spec[0].dtype)
    scores = score(without_loss, without_loss.initial_weights, rows)
    is_binary = task.num_classes == 2 and scores.width == 1
    if scores.width != task.num_outputs and not is_binary:
        raise ModelError(
            f"{name} gives outputs of shape {scores.values.shape[1:]} for a row, but needs "
            f"{task.num_outputs} on the last axis: the task is {task.describe()}."
        )
    from_logits = not scores.are_probabilities
    metrics = task.metrics(scores.width, from_logits)
    metrics += more_metrics(from_logits) if more_metrics else []
    return Loaded(convert(made, task.loss(scores.width, from_logits), spec, metrics=metrics))

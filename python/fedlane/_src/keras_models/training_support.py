"""The built-in losses, metrics and optimizers that work, for the generated docs page."""

from __future__ import annotations

from typing import Any

import keras

from fedlane._src.keras_models.metric_adapter import TAKE_VALUES


def supported() -> dict[str, list[str]]:
    """Keras's own code is traced, so this is all that it has, less what is refused."""
    schedules = keras.optimizers.schedules
    return {
        "Keras losses": _names(keras.losses, keras.losses.Loss),
        "Keras metrics": _names(keras.metrics, keras.metrics.Metric, *TAKE_VALUES),
        "Keras optimizers": _names(keras.optimizers, keras.optimizers.Optimizer),
        "Keras learning-rate schedules": _names(schedules, schedules.LearningRateSchedule),
    }


def _names(module: Any, base: type, *refused: type) -> list[str]:
    kinds = {kind for kind in vars(module).values() if isinstance(kind, type)} - {base, *refused}
    return sorted(kind.__name__ for kind in kinds if issubclass(kind, base))

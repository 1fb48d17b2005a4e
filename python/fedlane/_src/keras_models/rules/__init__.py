"""The functions of a Keras backend, written with `fl.ops` and `fl.nn`."""

from __future__ import annotations

from fedlane._src.keras_models.routing import Rule
from fedlane._src.keras_models.rules import core, image, math, nn, numpy, random, rnn, training

# By the name of the backend's module.
TABLES = {
    "core": core.RULES | training.CORE,
    "image": image.RULES,
    "linalg": math.LINALG,
    "math": math.RULES | training.MATH,
    "nn": nn.RULES | training.NN,
    "numpy": numpy.RULES,
    "random": random.RULES,
    "rnn": rnn.RULES,
}

# Functions in those modules that do no arithmetic.
AS_IS = frozenset(
    ["compute_output_spec", "device_scope", "get_device", "seed_dtype", "to_torch_dtype"]
)

_PREFIXES = {"image": "keras.ops.image", "linalg": "keras.ops.linalg", "random": "keras.random"}


def find(group: str, name: str) -> Rule | None:
    """Keras moves a function between these modules now and then, so each is asked."""
    for table in (group, *(() if group in _PREFIXES else ("math", "nn", "numpy", "linalg"))):
        if name in TABLES[table]:
            return TABLES[table][name]
    return random.REFUSED if group == "random" and name in random.NOT_TRACED else None


def public_name(group: str, name: str) -> str:
    return f"{_PREFIXES.get(group, 'keras.ops')}.{name}"

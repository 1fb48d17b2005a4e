"""One client's round equals Keras's own steps, for every built-in layer."""

import re

import jax
import pytest

from fedlane._src.keras_models.supported import supported
from keras_models.harness import assert_function_trains
from keras_models.layer_cases import CASES
from keras_models.random_cases import RANDOM_CASES


@pytest.mark.parametrize("name", CASES)
def test_a_round_equals_keras(name):
    make, inputs = CASES[name]
    # On JAX, this layer's own gradient is not the same with jit as without.
    with jax.disable_jit(name.startswith("AutoContrast")):
        assert_function_trains(make(), *inputs)


def test_every_supported_layer_has_a_case():
    named = {word for name in (*CASES, *RANDOM_CASES) for word in re.findall(r"\w+", name)}
    # Every case begins with one.
    assert set(supported()["Keras layers"]) - named == {"InputLayer"}

"""Seeded random stacks of layers, against Keras's own steps."""

import keras
import numpy as np
import pytest
from keras import layers as L

from keras_models.harness import assert_trains_as_keras, batches_for, floats, shake

# By the rank of their input.
STEPS = {
    2: [
        lambda pick: L.Dense(
            pick(3, 5), pick("tanh", "elu", None), kernel_regularizer=pick("l2", None)
        ),
        lambda pick: L.RepeatVector(pick(3, 4)),
    ],
    3: [
        lambda pick: L.Conv1D(4, pick(1, 2, 3), pick(1, 2), "same", activation=pick("gelu", None)),
        lambda pick: L.Bidirectional(pick(L.GRU, L.LSTM, L.SimpleRNN)(2, return_sequences=True)),
        lambda pick: lambda x: L.MultiHeadAttention(2, 2)(x, x, use_causal_mask=pick(True, False)),
        lambda pick: L.Reshape((-1, 1, 1)),
        lambda pick: pick(L.GlobalAveragePooling1D, lambda: L.LSTM(3))(),
    ],
    4: [
        lambda pick: pick(L.Conv2D, L.SeparableConv2D, L.Conv2DTranspose)(
            3, pick(2, 3), padding="same"
        ),
        lambda pick: L.AveragePooling2D(pick(2, 3), pick(1, 2), "same"),
        lambda pick: L.TimeDistributed(L.Flatten()),
    ],
}
ANYWHERE = [
    lambda pick: L.BatchNormalization(epsilon=0.1),
    lambda pick: L.LayerNormalization(epsilon=0.1),
    lambda pick: lambda x: pick(L.Add, L.Multiply, L.Concatenate)()([x, L.Activation("tanh")(x)]),
]


@pytest.mark.parametrize("seed", range(12))
def test_a_random_composition(seed):
    keras.utils.set_random_seed(seed)
    rng = np.random.default_rng(seed)

    def pick(*options):
        return options[rng.integers(len(options))]

    x = y = keras.Input(pick((5,), (4, 3), (3, 4, 2)))
    for _ in range(6):
        y = pick(*STEPS[y.ndim] * 2, *ANYWHERE)(pick)(y)
    model = shake(keras.Model(x, L.Dense(2)(y)))
    assert_trains_as_keras(model, batches_for(model, floats(5, *x.shape[1:])), rate=0.03)

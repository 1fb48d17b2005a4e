"""TFF's baseline models, and one of Keras's applications."""

import keras
import numpy as np
import pytest
from keras import layers as L

import fedlane as fl
from keras_models.harness import (
    assert_trains_as_keras,
    evaluation,
    floats,
    from_keras_model,
    ids,
    one_round,
    split,
)

SPARSE = "sparse_categorical_crossentropy"
DIGITS = np.random.default_rng(0).random((5, 28, 28, 1), "float32")
LABELS = np.array([3, 1, 4, 1, 5], "int32")


def cnn_dropout(rates=(0.25, 0.5)):
    return [
        *(L.Conv2D(32, 3, activation="relu"), L.Conv2D(64, 3, activation="relu")),
        *(L.MaxPooling2D(2), L.Dropout(rates[0]), L.Flatten()),
        *(L.Dense(128, "relu"), L.Dropout(rates[1]), L.Dense(62, "softmax")),
    ]


def cnn():
    return [
        *(L.Conv2D(32, 5, padding="same", activation="relu"), L.MaxPooling2D(2, padding="same")),
        *(L.Conv2D(64, 5, padding="same", activation="relu"), L.MaxPooling2D(2, padding="same")),
        *(L.Flatten(), L.Dense(512, "relu"), L.Dense(62, "softmax")),
    ]


def two_layers():
    return [L.Reshape((784,)), L.Dense(200, "relu"), L.Dense(200, "relu"), L.Dense(10, "softmax")]


def built(shape, layers, dtype="float32"):
    return keras.Sequential([keras.Input(shape, dtype=dtype), *layers])


def assert_size(model, count):
    weights = fl.learning.models.ModelWeights.from_model(model)
    assert sum(w.size for w in weights.trainable) == count


@pytest.fixture(autouse=True)
def _seed():
    keras.utils.set_random_seed(0)


@pytest.mark.parametrize(
    ("layers", "count"),
    [(lambda: cnn_dropout((0.0, 0.0)), 1_206_590), (cnn, 1_690_046), (two_layers, 199_210)],
)
def test_emnist_character_models(layers, count):
    model = built((28, 28, 1), layers())
    assert_size(model, count)
    assert_trains_as_keras(model, split((DIGITS, LABELS)), SPARSE, rate=0.02)


def test_the_emnist_model_with_dropout_learns():
    model, batches = from_keras_model(built((28, 28, 1), cnn_dropout()), SPARSE), [(DIGITS, LABELS)]
    before = evaluation(model, batches)["loss"]
    one_round(model, batches * 15, rate=0.02)[0].assign_weights_to(model)
    assert evaluation(model, batches)["loss"] < before / 2


def test_emnist_autoencoder():
    widths = (1000, 500, 250, 30, 250, 500, 1000, 784)
    model = built((784,), [L.Dense(n, None if n == 30 else "sigmoid") for n in widths])
    assert_size(model, 2_837_314)
    pixels = DIGITS.reshape(5, 784)
    assert_trains_as_keras(model, split((pixels, pixels)), rate=10.0)


def test_shakespeare_lstm():
    lstms = [L.LSTM(256, kernel_initializer="he_normal", return_sequences=True) for _ in range(2)]
    model = built((None,), [L.Embedding(90, 8, mask_zero=True), *lstms, L.Dense(90)], "int32")
    assert_size(model, 820_522)
    text = ids(5, 21, limit=90)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    assert_trains_as_keras(model, split((text[:, :-1], text[:, 1:])), loss, rate=1.0)


def resnet_18(norm):
    def conv(x, width, size, strides=1):
        options = {
            "kernel_initializer": "he_normal",
            "kernel_regularizer": keras.regularizers.L2(1e-4),
        }
        return L.Conv2D(width, size, strides, "same", use_bias=False, **options)(x)

    def activated(x):
        return L.ReLU()(norm()(x))

    images = keras.Input((24, 24, 3))
    x = L.MaxPooling2D(3, 2, "same")(activated(conv(images, 64, 7, 2)))
    for i, width in enumerate(np.repeat([64, 128, 256, 512], 2).tolist()):
        y = conv(activated(conv(activated(x) if i else x, width, 3)), width, 3)
        x = y + (x if x.shape[-1] == width else norm()(conv(x, width, 1)))
    x = L.GlobalAveragePooling2D()(activated(x))
    head = L.Dense(100, "softmax", kernel_initializer=keras.initializers.RandomNormal(stddev=0.01))
    return keras.Model(images, head(x))


@pytest.mark.large
@pytest.mark.parametrize("norm", [L.GroupNormalization, L.BatchNormalization])
def test_resnet_18(norm):
    model = resnet_18(norm)
    assert_size(model, 11_227_812)
    assert_trains_as_keras(model, [(floats(5, 24, 24, 3), LABELS)], SPARSE, rate=0.01)


@pytest.mark.large
def test_mobilenet_v2():
    model = keras.applications.MobileNetV2((64, 64, 3), weights=None, classes=10)
    batch = floats(8, 64, 64, 3), np.arange(8, dtype="int32")
    # Rounding puts a few of its millions of activations on the other side of a ReLU's kink, which
    # shows in the gradients. So they are compared closely with a smooth activation in its place.
    smooth = keras.models.clone_model(
        model,
        clone_function=lambda layer: L.Activation("silu") if isinstance(layer, L.ReLU) else layer,
    )
    assert fl.learning.models.check(from_keras_model(smooth, SPARSE), batch).ok
    assert_trains_as_keras(model, [batch], SPARSE, rate=1e-4, compare_steps=False)

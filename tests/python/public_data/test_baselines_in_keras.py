"""Each baseline model against the same architecture in Keras."""

import numpy as np
import pytest

from fedlane.simulation.baselines import ClientSpec, cifar100, emnist, shakespeare
from public_data.common import train

tf = pytest.importorskip("tensorflow")
keras = pytest.importorskip("keras")
L = keras.layers
SPEC = ClientSpec(1, 10, shuffle_buffer_size=1)


def first_batch(task):
    return next(iter(task.datasets.sample_train_clients(1, random_seed=0)[0]))


def assert_same(task, reference, variables, loss, steps=True):
    """The output, and the loss and weights of one step of SGD."""
    model, (x, y) = task.model_fn(), first_batch(task)
    for variable, value in zip(variables, model.initial_weights.trainable, strict=True):
        variable.assign(value)
    with tf.GradientTape() as tape:
        output = reference(x)
        reported = loss(y, output)
        objective = reported + sum(reference.losses)
    ours = model.predict_on_batch(model.initial_weights, x, False)
    np.testing.assert_allclose(ours, output, rtol=1e-3, atol=1e-5)
    if steps:
        (metrics,), weights = train(model, [[(x, y)]], 100.0, 1)
        assert metrics["loss"] == pytest.approx(float(reported), rel=1e-4)
        gradients = tape.gradient(objective, variables)
        for after, before, gradient in zip(weights, variables, gradients, strict=True):
            expected = 100 * tf.convert_to_tensor(gradient).numpy()
            error = np.linalg.norm(before.numpy() - after - expected)
            assert error <= 1e-2 * np.linalg.norm(expected), before.path


def relu(layer, *args, **options):
    return layer(*args, activation="relu", **options)


EMNIST = {
    "2nn": lambda: [L.Flatten(), relu(L.Dense, 200), relu(L.Dense, 200)],
    "cnn": lambda: [
        *(relu(L.Conv2D, 32, 5, padding="same"), L.MaxPool2D(padding="same")),
        *(relu(L.Conv2D, 64, 5, padding="same"), L.MaxPool2D(padding="same")),
        *(L.Flatten(), relu(L.Dense, 512)),
    ],
    "cnn_dropout": lambda: [
        *(relu(L.Conv2D, 32, 3), relu(L.Conv2D, 64, 3), L.MaxPool2D(), L.Dropout(0.25)),
        *(L.Flatten(), relu(L.Dense, 128), L.Dropout(0.5)),
    ],
}


@pytest.mark.parametrize("model_id", EMNIST)
def test_character_recognition(model_id):
    task = emnist.create_character_recognition_task(SPEC, None, model_id, use_synthetic_data=True)
    net = keras.Sequential([L.Input((28, 28, 1)), *EMNIST[model_id](), L.Dense(62, "softmax")])
    # Dropout differs, and so does the choice among equal pixels in a pool.
    steps = model_id == "2nn"
    assert_same(task, net, net.weights, keras.losses.SparseCategoricalCrossentropy(), steps)


def test_autoencoder():
    widths = 1000, 500, 250, 30, 250, 500, 1000, 784
    net = keras.Sequential(
        [L.Input((784,)), *(L.Dense(n, None if n == 30 else "sigmoid") for n in widths)]
    )
    task = emnist.create_autoencoder_task(SPEC, use_synthetic_data=True)
    assert_same(task, net, net.weights, keras.losses.MeanSquaredError())


def test_character_prediction_masks_padding():
    task = shakespeare.create_character_prediction_task(SPEC, None, 15, use_synthetic_data=True)
    assert (first_batch(task)[0] == 0).any()
    lstms = [L.LSTM(256, return_sequences=True) for _ in range(2)]
    for lstm in lstms:
        lstm.supports_masking = True  # As TFF sets it: Keras 3 would drop the mask.
    net = keras.Sequential(
        [L.Input((15,)), L.Embedding(90, 8, mask_zero=True), *lstms, L.Dense(90)]
    )
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    assert_same(task, net, net.weights, loss)


def keras_resnet(shape, repetitions, bottleneck):
    made, l2 = [], keras.regularizers.L2(1e-4)

    def use(layer, x):
        made.append(layer)
        return layer(x)

    def conv(x, filters, size, strides=1):
        options = {"use_bias": False, "kernel_regularizer": l2, "kernel_initializer": "zeros"}
        return use(L.Conv2D(filters, size, strides, "same", **options), x)

    def activate(x):
        return L.ReLU()(use(L.GroupNormalization(), x))

    image = L.Input(shape)
    x = stem = L.MaxPool2D(3, 2, "same")(activate(conv(image, 64, 7, 2)))
    for filters in np.repeat([64, 128, 256, 512], repetitions).tolist():
        y = conv(x if x is stem else activate(x), filters, 1 if bottleneck else 3)
        y = conv(activate(y), filters, 3)
        if bottleneck:
            y = conv(activate(y), 4 * filters, 1)
        if x.shape != y.shape:
            x = use(L.GroupNormalization(), conv(x, y.shape[-1], 1))
        x = x + y
    x = L.GlobalAveragePooling2D()(activate(x))
    output = use(L.Dense(100, "softmax", kernel_regularizer=l2, bias_regularizer=l2), x)
    return keras.Model(image, output), [weight for layer in made for weight in layer.weights]


@pytest.mark.parametrize(
    ("depth", "repetitions"),
    [
        (18, [2, 2, 2, 2]),
        pytest.param(34, [3, 4, 6, 3], marks=pytest.mark.large),
        pytest.param(50, [3, 4, 6, 3], marks=pytest.mark.large),
        pytest.param(101, [3, 4, 23, 3], marks=pytest.mark.large),
        pytest.param(152, [3, 8, 36, 3], marks=pytest.mark.large),
    ],
)
def test_resnet(depth, repetitions):
    task = cifar100.create_image_classification_task(
        SPEC, None, f"resnet{depth}", 9, 12, use_synthetic_data=True
    )
    net, variables = keras_resnet((9, 12, 3), repetitions, bottleneck=depth >= 50)
    assert_same(task, net, variables, keras.losses.SparseCategoricalCrossentropy(), depth == 18)


@pytest.mark.parametrize("crop", [(24, 24), (9, 32), (1, 1)])
def test_images_are_prepared_as_tensorflow_does(crop):
    task = cifar100.create_image_classification_task(
        SPEC, None, "resnet18", *crop, use_synthetic_data=True
    )
    rows = task.datasets.train_data["synthetic_0"]
    rows = rows.concatenate(rows.take(1).map(lambda row: {**row, "image": row["image"] * 0}))
    ((x, _),) = task.datasets.train_preprocess_fn(rows)
    cropped = tf.image.resize_with_crop_or_pad(np.float32([row["image"] for row in rows]), *crop)
    np.testing.assert_allclose(x, tf.image.per_image_standardization(cropped), atol=1e-5)

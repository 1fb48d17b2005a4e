"""Models as people write them with `tf.keras`, each compared with Keras's own steps."""

import collections

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers as L

import fedlane as fl
from keras_models.harness import (
    BACKEND,
    assert_close,
    assert_function_trains,
    assert_trains_as_keras,
    batches_for,
    floats,
    from_keras_model,
    ids,
    shake,
    split,
)

pytestmark = pytest.mark.skipif(BACKEND != "tensorflow", reason="They call TensorFlow.")
CLASSES = np.array([0, 1, 2, 1, 0], "int32")


class Attention(L.Layer):
    def __init__(self):
        super().__init__()
        self.dense = [L.Dense(8) for _ in range(4)]

    def call(self, x, padding):
        batch_size, length = tf.shape(x)[0], tf.shape(x)[1]
        q, k, v = (
            tf.transpose(tf.reshape(dense(x), (batch_size, -1, 2, 4)), perm=[0, 2, 1, 3])
            for dense in self.dense[:3]
        )
        scores = tf.matmul(q, k, transpose_b=True)
        scores /= tf.math.sqrt(tf.cast(tf.shape(k)[-1], tf.float32))
        ahead = 1 - tf.linalg.band_part(tf.ones((length, length)), -1, 0)
        scores += tf.maximum(padding, ahead) * -1e4
        mixed = tf.transpose(tf.nn.softmax(scores, axis=-1) @ v, perm=[0, 2, 1, 3])
        return self.dense[3](tf.reshape(mixed, (batch_size, -1, 8)))


class Transformer(keras.Model):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = L.Embedding(7, 8), L.Embedding(9, 8)
        self.signal = tf.cast(np.sin(np.arange(72).reshape(1, 9, 8)), tf.float32)
        self.attention, self.norm, self.head = Attention(), L.LayerNormalization(), L.Dense(7)

    def call(self, tokens, training=False):
        length = tf.shape(tokens)[-1]
        padding = tf.cast(tf.math.equal(tokens, 0), tf.float32)[:, tf.newaxis, tf.newaxis, :]
        x = self.tokens(tokens) + self.positions(tf.range(start=0, limit=length, delta=1))
        x *= tf.math.sqrt(tf.cast(8, tf.float32))
        x += self.signal[:, :length, :]
        return self.head(self.norm(x + self.attention(x, padding)))


def masked_loss(real, pred):
    losses = tf.keras.losses.SparseCategoricalCrossentropy(True, reduction="none")(real, pred)
    mask = tf.cast(tf.math.logical_not(tf.math.equal(real, 0)), dtype=losses.dtype)
    return tf.reduce_sum(losses * mask) / tf.reduce_sum(mask)


def test_a_transformer_with_a_masked_loss():
    model, x = Transformer(), ids(5, 6)
    x[:, 0] = 1
    model(x)
    assert_trains_as_keras(shake(model), split((x, ids(5, 6, seed=1))), masked_loss)


class Patches(L.Layer):
    def build(self, shape):
        self.token = self.add_weight(shape=(1, 1, 12))

    def call(self, images):
        batch_size = tf.shape(images)[0]
        patches = tf.image.extract_patches(
            images=images, sizes=[1, 2, 2, 1], strides=[1, 2, 2, 1], rates=[1] * 4, padding="VALID"
        )
        patches = tf.reshape(patches, [batch_size, -1, patches.shape[-1]])
        return tf.concat([tf.broadcast_to(self.token, [batch_size, 1, 12]), patches], axis=1)


def test_a_vision_transformer():
    def net(images):
        x = L.Dense(4, tf.nn.gelu)(Patches()(images))
        return L.Lambda(lambda v: v[:, 0])(x + L.MultiHeadAttention(2, 2)(x, x))

    assert_function_trains(net, (4, 6, 3))


class Autoencoder(keras.Model):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = L.Dense(4), L.Dense(4)

    def call(self, x):
        mean, log_var = tf.split(self.encoder(x), num_or_size_splits=2, axis=1)
        noise = tf.keras.backend.random_normal(shape=(tf.shape(mean)[0], tf.shape(mean)[1]))
        self.add_loss(-0.5 * tf.reduce_mean(log_var - tf.square(mean) - tf.exp(log_var) + 1))
        output = self.decoder(mean + 1e-7 * tf.exp(0.5 * log_var) * noise)
        self.add_loss(tf.reduce_mean(tf.keras.losses.mse(x, output)))
        return output


def test_a_variational_autoencoder():
    model = Autoencoder()
    assert_trains_as_keras(model, batches_for(model, floats(5, 4)))


def test_a_model_whose_whole_loss_comes_from_add_loss():
    model = Autoencoder()
    batches = batches_for(model, floats(5, 4))
    with pytest.raises(fl.errors.ModelError, match=r"add_loss.*loss=lambda y_true, y_pred: 0.0"):
        from_keras_model(model)
    assert_trains_as_keras(model, batches, lambda y_true, y_pred: 0.0)


def test_tf_functions_are_traced_and_keep_no_weights():
    class Compiled(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = L.Dense(2)

        @tf.function
        def call(self, x):
            return self.dense(x) + again(x * x)

    model, again = Compiled(), tf.function(lambda x: model.dense(x))
    model.dense.build((None, 4))
    model.built = True
    loss = tf.function(lambda y_true, y_pred: tf.reduce_mean(tf.square(y_true - y_pred)))
    batches = split((floats(5, 4), floats(5, 2, seed=1)))
    assert fl.learning.models.check(from_keras_model(model, loss), batches[0]).ok
    assert_trains_as_keras(shake(model), batches, loss)


def test_a_u_net_with_a_dice_loss():
    backend = tf.keras.backend

    def dice(y_true, y_pred):
        a, b = backend.flatten(y_true), backend.flatten(y_pred)
        return (2.0 * backend.sum(a * b) + 1) / (backend.sum(a) + backend.sum(b) + 1)

    def loss(y_true, y_pred):
        return tf.keras.losses.binary_crossentropy(y_true, y_pred) + 1 - dice(y_true, y_pred)

    images = keras.Input((None, None, 2))
    skip = L.BatchNormalization()(L.Conv2D(3, 3, padding="same", activation="relu")(images))
    x = L.Conv2DTranspose(2, 3, 2, "same")(L.MaxPooling2D()(skip))
    x = L.Lambda(lambda v: tf.image.resize(v[0], tf.shape(v[1])[1:3]), (None, None, 2))([x, skip])
    model = keras.Model(images, L.Conv2D(1, 1, activation="sigmoid")(L.concatenate([x, skip])))
    y = (floats(5, 5, 6, 1, seed=1) > 0).astype("float32")
    assert_trains_as_keras(shake(model), split((floats(5, 5, 6, 2), y)), loss)


def test_a_siamese_net_with_a_contrastive_loss():
    def distance(pair):
        squares = tf.math.reduce_sum(tf.math.square(pair[0] - pair[1]), axis=1, keepdims=True)
        return tf.math.sqrt(tf.math.maximum(squares, tf.keras.backend.epsilon()))

    def loss(y_true, y_pred):
        margin = tf.math.square(tf.math.maximum(1 - y_pred, 0))
        return tf.math.reduce_mean((1 - y_true) * tf.math.square(y_pred) + y_true * margin)

    tower = keras.Sequential([L.BatchNormalization(), L.Dense(3, "tanh")])
    pair = [keras.Input((4,)), keras.Input((4,))]
    model = keras.Model(pair, L.Dense(1, "sigmoid")(L.Lambda(distance)([tower(x) for x in pair])))
    assert_trains_as_keras(model, split(([floats(5, 4), floats(5, 4, seed=1)], CLASSES % 2)), loss)


def test_wide_and_deep_with_named_columns():
    inputs = {
        "zone": keras.Input((), dtype="int64", name="zone"),
        "age": keras.Input((1,), name="age"),
        "job": keras.Input((1,), dtype="int64", name="job"),
    }
    age = L.Normalization(axis=None, mean=40, variance=100)(inputs["age"])
    buckets = L.Discretization([30.0, 45.0], output_mode="one_hot")(inputs["age"])
    wide = L.concatenate([L.CategoryEncoding(3, "multi_hot")(inputs["job"]), buckets])
    deep = L.Dense(3, "relu")(L.concatenate([L.Embedding(3, 2)(inputs["zone"]), age]))
    model = keras.Model(inputs, L.Dense(1, "sigmoid")(L.concatenate([wide, deep])))
    x = {"job": CLASSES[::-1].astype("int64"), "age": 40 + 10 * floats(5), "zone": CLASSES}
    assert_trains_as_keras(model, split((x, CLASSES % 2)), "binary_crossentropy")


def test_a_masked_sequence_to_sequence_model():
    source, target = (keras.Input((None,), dtype="int32") for _ in range(2))
    embed = L.Embedding(7, 3, mask_zero=True)
    memory, *state = L.LSTM(4, return_sequences=True, return_state=True)(embed(source))
    x = L.LSTM(4, return_sequences=True)(embed(target), initial_state=state)
    x = L.Concatenate()([x, L.AdditiveAttention()([x, memory])])
    model = shake(keras.Model([source, target], L.TimeDistributed(L.Dense(7, "softmax"))(x)))
    data = [ids(5, 6), ids(5, 4, seed=1)], ids(5, 4, seed=2)
    assert_trains_as_keras(model, split(data), "sparse_categorical_crossentropy")


def test_a_temporal_convolutional_net():
    def net(x):
        for rate in (1, 2):
            y = L.Conv1D(3, 2, padding="causal", dilation_rate=rate, kernel_regularizer="l2")(x)
            x = L.add([x, L.Activation(tf.nn.swish)(y)])
        return L.Lambda(lambda t: t[:, -1, :])(x)

    assert_function_trains(net, (7, 3))


class Recommender(keras.Model):
    def __init__(self):
        super().__init__()
        self.users = L.Embedding(7, 3, embeddings_regularizer=keras.regularizers.l2(1e-2))
        self.items, self.bias = L.Embedding(7, 3), L.Embedding(7, 1)

    def call(self, pairs):
        match = tf.tensordot(self.users(pairs[:, 0]), self.items(pairs[:, 1]), 2)
        return tf.nn.sigmoid(match + self.bias(pairs[:, 0]))


def test_a_recommender():
    model, x = Recommender(), ids(5, 2).astype("int64")
    model(x)
    data = x, np.linspace(0, 1, 5)
    assert_trains_as_keras(shake(model), split(data), tf.keras.losses.BinaryCrossentropy())


@pytest.mark.parametrize("trainable", [False, True])
def test_a_backbone_that_is_called_with_training_off(trainable):
    base = keras.Sequential([keras.Input((4, 4, 3)), L.Conv2D(2, 2), L.BatchNormalization()])
    base.trainable = trainable

    def net(images):
        x = keras.applications.resnet50.preprocess_input(images) / 100
        return L.GlobalAveragePooling2D()(base(x, training=False))

    assert_function_trains(net, (4, 4, 3))


def test_the_image_classification_tutorial_of_tff():
    pixels, labels = floats(5, 2, 2), CLASSES
    clients = [
        tf.data.Dataset.from_tensor_slices(collections.OrderedDict(label=labels, pixels=pixels))
        .batch(3)
        .map(
            lambda element: collections.OrderedDict(
                x=tf.reshape(element["pixels"], [-1, 4]), y=tf.reshape(element["label"], [-1, 1])
            )
        )
        .prefetch(2)
    ]

    def create():
        dense = L.Dense(3, kernel_initializer="zeros")
        return tf.keras.models.Sequential([L.InputLayer(shape=(4,)), dense, L.Softmax()])

    def model_fn():
        return from_keras_model(
            create(),
            input_spec=collections.OrderedDict(
                x=tf.TensorSpec([None, 4], tf.float32), y=tf.TensorSpec([None, 1], tf.int32)
            ),
            loss=tf.keras.losses.SparseCategoricalCrossentropy(),
            metrics=[tf.keras.metrics.SparseCategoricalAccuracy()],
        )

    training = fl.learning.algorithms.build_weighted_fed_avg(
        model_fn,
        client_optimizer_fn=lambda: tf.keras.optimizers.SGD(learning_rate=0.02),
        server_optimizer_fn=lambda: tf.keras.optimizers.SGD(learning_rate=1.0),
    )
    weights = training.get_model_weights(training.next(training.initialize(), clients).state)
    evaluation = fl.learning.algorithms.build_fed_eval(model_fn)
    state = evaluation.set_model_weights(evaluation.initialize(), weights)
    ours = evaluation.next(state, clients).metrics["client_work"]["eval"]["current_round_metrics"]

    model, pairs = create(), clients[0].map(lambda batch: (batch["x"], batch["y"]))
    model.compile(
        keras.optimizers.SGD(0.02),
        "sparse_categorical_crossentropy",
        metrics=["sparse_categorical_accuracy"],
    )
    model.fit(pairs, verbose=0, shuffle=False)
    assert_close(weights.trainable, model.trainable_weights, tolerance=1e-6)
    for name, value in model.evaluate(pairs, verbose=0, return_dict=True).items():
        assert ours[name] == pytest.approx(value, abs=1e-5)

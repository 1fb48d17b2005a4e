"""Keras and torch models in Federated Core, and TensorFlow code that has no place there."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import torch

import fedlane as fl
from core.fed_avg import assert_matches_built_in
from learning import small


def test_a_keras_model_with_statistics_and_a_regularizer():
    layers = [
        keras.Input((small.FEATURES,)),
        keras.layers.Dense(8, kernel_regularizer="l2"),
        keras.layers.BatchNormalization(),
        keras.layers.Dense(small.CLASSES, "softmax"),
    ]
    model = fl.learning.models.from_keras_model(
        keras.Sequential(layers), "sparse_categorical_crossentropy"
    )
    assert_matches_built_in(model, small.clients(10, 7))


def test_a_torch_module_with_statistics():
    nn = torch.nn
    module = nn.Sequential(nn.Linear(small.FEATURES, 20), nn.BatchNorm1d(20), nn.Linear(20, 3))
    model = fl.learning.models.from_torch_module(module, nn.CrossEntropyLoss())
    assert_matches_built_in(model, small.clients(10, 11))


def test_tensorflows_specs_and_datasets_are_taken():
    data = tf.data.Dataset.from_tensor_slices({"x": np.arange(5.0)}).batch(2)

    @fl.tensorflow.computation(fl.SequenceType(fl.tensorflow.to_type(data.element_spec)), tf.int32)
    def total(dataset, times):
        return times * dataset.reduce(0.0, lambda sum, batch: sum + batch["x"].sum())

    assert total(data, 2) == 20


@pytest.mark.parametrize(
    "function",
    [
        lambda x: tf.reduce_sum(x),
        lambda x: tf.add(x, 1.0),
        lambda x: tf.cast(x, tf.int32),
        lambda x: tf.constant(1.0),
        lambda x: tf.GradientTape().watch(x),
        lambda x: tf.Variable(1.0).assign(x),
        lambda x: tf.function(lambda y: y + 1)(x),
    ],
)
def test_raw_tensorflow_is_pointed_to_the_ops(function):
    with pytest.raises(fl.errors.FedlaneError, match=r"test_federated_core\.py:\d+: .*fl\.ops"):
        fl.tf_computation(function, np.float32)

"""A small classifier in each framework, and a batch for it."""

import keras
import torch
from torch import nn

from fedlane.learning import models
from learning import small

BATCH = X, Y = small.rows(12)


def torch_net(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(13, 6), *middle, nn.Tanh(), nn.Linear(6, 3))


def keras_net(*middle):
    keras.utils.set_random_seed(0)
    first = keras.layers.Dense(6, kernel_regularizer="l2", name="first")
    return keras.Sequential([keras.Input((13,)), first, *middle, keras.layers.Dense(3)])


def wrap(net, **arguments):
    if isinstance(net, keras.Model):
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        return models.from_keras_model(net, loss=loss, **arguments)
    return models.from_torch_module(net, nn.CrossEntropyLoss(), **arguments)

"""Reads what a loader returned, and trains on it."""

import numpy as np

import fedlane as fl


def columns(dataset):
    return next(iter(dataset.batch(len(dataset))))


def pairs(data):
    return {name: [(x.tolist(), y.tolist()) for x, y in data[name]] for name in data}


def train(model, clients, learning_rate, rounds):
    """Each round's metrics, and the last weights."""
    process = fl.learning.algorithms.build_weighted_fed_avg(
        model, fl.learning.optimizers.build_sgdm(learning_rate), seed=0
    )
    state, history = process.initialize(), []
    for _ in range(rounds):
        state, metrics = process.next(state, clients)
        history.append(metrics["client_work"]["train"])
    return history, process.get_model_weights(state).trainable


def softmax_regression(features, classes):
    return fl.learning.models.FunctionalModel(
        ([np.zeros((features, classes)), np.zeros(classes)], []),
        lambda weights, x, training: fl.nn.dense(x, *weights[0]),
        fl.learning.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=[fl.learning.metrics.SparseCategoricalAccuracy("accuracy")],
    )

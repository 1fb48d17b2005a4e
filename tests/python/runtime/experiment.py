"""A small seeded training run, for tests in this process and in others."""

import hashlib

import numpy as np

import fedlane as fl

FEATURES, HIDDEN, CLASSES = 19, 37, 5


def _predict(weights, x, training):
    (w1, b1, w2, b2), _ = weights
    return fl.nn.dropout(fl.ops.tanh(x @ w1 + b1), 0.1, training) @ w2 + b2


def build_process():
    rng = np.random.default_rng(0)
    shapes = [(FEATURES, HIDDEN), (HIDDEN,), (HIDDEN, CLASSES), (CLASSES,)]
    model = fl.learning.models.FunctionalModel(
        initial_weights=([rng.normal(0, 0.2, shape).astype(np.float32) for shape in shapes], []),
        predict_on_batch_fn=_predict,
        loss_fn=fl.learning.losses.SparseCategoricalCrossentropy(from_logits=True),
    )
    optimizers = fl.learning.optimizers
    return fl.learning.algorithms.build_weighted_fed_avg(
        model, optimizers.build_sgdm(0.05, 0.9), optimizers.build_adam(0.02), seed=7
    )


def rows(count, seed=0):
    x = np.random.default_rng(seed).normal(size=(count, FEATURES)).astype(np.float32)
    return fl.data.Dataset.from_tensor_slices((x, x[:, :CLASSES].argmax(axis=1)))


def make_clients(sizes=(23, 40, 7, 31, 16, 40, 9, 55, 12, 28, 3), batch=8):
    return [rows(size, seed).shuffle(size).batch(batch) for seed, size in enumerate(sizes)]


def long_clients(passes=10**9):
    """By default, a round that would take days."""
    return [rows(64, seed).repeat(passes).batch(16) for seed in range(2)]


def digest(state):
    weights = state.global_model_weights.trainable
    return hashlib.sha256(b"".join(weight.tobytes() for weight in weights)).hexdigest()


def train(clients=None, rounds=3, between=lambda: None):
    """The digest of the final weights and of every round's loss."""
    process = build_process()
    clients = clients or make_clients()
    state, losses = process.initialize(), []
    for number in range(rounds):
        if number:
            between()
        state, metrics = process.next(state, clients)
        losses.append(float(metrics["client_work"]["train"]["loss"]))
    assert losses[-1] < losses[0]
    return f"{digest(state)}:{','.join(loss.hex() for loss in losses)}"


def run_example(code, **names):
    """Runs a block of the manual that takes a process, its state and clients for granted."""
    process = build_process()
    names |= {"fl": fl, "process": process, "clients": make_clients()}
    names["state"] = process.initialize()
    exec(code, names)
    return names

"""Trains a dense network on Fashion-MNIST with federated averaging.

The 60,000 training images are dealt at random to 100 clients. In each round, 10 of them make one
pass over their images in batches of 10.
"""

import argparse
import itertools
import time
from typing import Any

import numpy as np
from tqdm import tqdm

import fedlane as fl

WIDTHS = (784, 200, 200, 10)
CLIENTS = 100
CLIENTS_PER_ROUND = 10
BATCH_SIZE = 10
LEARNING_RATE = 0.05


def predict(weights: Any, x: fl.ops.Tensor, training: bool) -> fl.ops.Tensor:
    (w1, b1, w2, b2, w3, b3), _ = weights
    x = fl.ops.relu(x @ w1 + b1)
    x = fl.ops.relu(x @ w2 + b2)
    return x @ w3 + b3


def build_model(rng: np.random.Generator) -> fl.learning.models.FunctionalModel:
    weights = []
    for inputs, outputs in itertools.pairwise(WIDTHS):
        weights += [fl.nn.glorot_uniform((inputs, outputs), rng), np.zeros(outputs)]
    return fl.learning.models.FunctionalModel(
        initial_weights=(weights, []),
        predict_on_batch_fn=predict,
        loss_fn=fl.learning.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=[fl.learning.metrics.SparseCategoricalAccuracy(name="accuracy")],
    )


def as_dataset(images: np.ndarray, labels: np.ndarray) -> fl.data.Dataset:
    pixels = images.reshape(len(images), -1).astype(np.float32) / 255
    return fl.data.Dataset.from_tensor_slices((pixels, labels))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=50, help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=0, help="default: %(default)s")
    args = parser.parse_args()
    if args.rounds < 0 or args.seed < 0:
        parser.error("--rounds and --seed cannot be negative")
    rng = np.random.default_rng(args.seed)

    (images, labels), test = fl.simulation.datasets.fashion_mnist.load_arrays()
    clients = [
        as_dataset(images[rows], labels[rows]).shuffle(len(rows)).batch(BATCH_SIZE)
        for rows in np.array_split(rng.permutation(len(images)), CLIENTS)
    ]

    model = build_model(rng)
    training = fl.learning.algorithms.build_weighted_fed_avg(
        model, client_optimizer_fn=fl.learning.optimizers.build_sgdm(LEARNING_RATE), seed=args.seed
    )
    state = training.initialize()
    start = time.perf_counter()
    with tqdm(range(args.rounds), desc="Training", unit="round") as rounds:
        for _ in rounds:
            cohort = {i: clients[i] for i in rng.choice(CLIENTS, CLIENTS_PER_ROUND, replace=False)}
            state, metrics = training.next(state, cohort)
            train = metrics["client_work"]["train"]
            rounds.set_postfix(loss=f"{train['loss']:.3f}", accuracy=f"{train['accuracy']:.1%}")
    seconds = time.perf_counter() - start

    evaluation = fl.learning.algorithms.build_fed_eval(model)
    weights = training.get_model_weights(state)
    evaluation_state = evaluation.set_model_weights(evaluation.initialize(), weights)
    _, metrics = evaluation.next(evaluation_state, [as_dataset(*test).batch(100)])
    result = metrics["client_work"]["eval"]["current_round_metrics"]
    print(
        f"Test accuracy: {result['accuracy']:.2%} on {result['num_examples']:,} images, "
        f"after {args.rounds} rounds in {seconds:.1f} s"
    )


if __name__ == "__main__":
    main()

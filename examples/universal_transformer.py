"""Trains a Universal Transformer across clients to reverse sequences of symbols.

The model (Dehghani et al., "Universal Transformers") applies one block again and again, in a
bounded `scan`. Each position decides when it has had enough, and pays for every step that it takes
(Graves, "Adaptive Computation Time for Recurrent Neural Networks"). Each client uses only some of
the symbols, so none could learn the task alone.
"""

import argparse
import functools
import time
from typing import Any

import numpy as np
from tqdm import tqdm

import fedlane as fl
from fedlane import nn, ops

SYMBOLS = 12
LENGTH = 8
WIDTH = 32
HEADS = 2
HIDDEN = 64
MAX_STEPS = 4
HALTING_THRESHOLD = 0.99
PONDER_COST = 0.01
DROPOUT = 0.1

CLIENTS = 20
CLIENTS_PER_ROUND = 4
SYMBOLS_PER_CLIENT = 6
EXAMPLES_PER_CLIENT = 160
BATCH_SIZE = 16
LEARNING_RATE = 0.005

Weights = dict[str, Any]


def initial_weights(rng: np.random.Generator) -> Weights:
    def dense(inputs: int, outputs: int) -> list[np.ndarray]:
        return [nn.glorot_uniform((inputs, outputs), rng), np.zeros(outputs)]

    def norm() -> list[np.ndarray]:
        return [np.ones(WIDTH), np.zeros(WIDTH)]

    shapes = [(WIDTH, HEADS, -1)] * 3 + [(HEADS, -1, WIDTH)]
    return {
        "embedding": rng.normal(0, 0.5, (SYMBOLS, WIDTH)),
        "attention": [nn.glorot_uniform((WIDTH, WIDTH), rng).reshape(shape) for shape in shapes],
        "attention_norm": norm(),
        "expand": dense(WIDTH, HIDDEN),
        "contract": dense(HIDDEN, WIDTH),
        "transition_norm": norm(),
        "halting": dense(WIDTH, 1),
        "logits": dense(WIDTH, SYMBOLS),
    }


def sinusoids(position: Any) -> ops.Tensor:
    angles = position * LENGTH ** -np.linspace(-0.5, 1, WIDTH // 2)
    return ops.concatenate([ops.sin(angles), ops.cos(angles)], axis=-1)


def block(w: Weights, x: ops.Tensor, dropout: float, training: bool) -> ops.Tensor:
    attended = nn.multi_head_attention(x, x, x, w["attention"])
    x = nn.layer_norm(x + nn.dropout(attended, dropout, training), *w["attention_norm"])
    changed = nn.dense(ops.relu(nn.dense(x, *w["expand"])), *w["contract"])
    return nn.layer_norm(x + nn.dropout(changed, dropout, training), *w["transition_norm"])


def predict(
    weights: Any, symbols: ops.Tensor, training: bool, dropout: float = DROPOUT
) -> dict[str, ops.Tensor]:
    w, _ = weights
    positions = sinusoids(ops.arange(LENGTH)[:, None])

    def ponder(carry: Any, step: ops.Tensor) -> tuple[Any, Any]:
        x, spent, running = carry
        x = ops.where(running, block(w, x + positions + sinusoids(step), dropout, training), x)
        wish = ops.sigmoid(nn.dense(x, *w["halting"]))
        halts = running & ((spent + wish > HALTING_THRESHOLD) | (step == MAX_STEPS - 1))
        # A position's last step gets the remainder, so that its shares sum to 1.
        remainder = ops.where(halts, 1 - spent, 0.0)
        share = ops.where(running & ~halts, wish, remainder)
        return (x, spent + share, running & ~halts), (share * x, running, remainder)

    each = (*symbols.shape, 1)
    start = nn.embedding(symbols, w["embedding"]), ops.zeros(each), ops.ones(each, bool)
    _, (states, ran, remainders) = ops.scan(ponder, start, ops.arange(MAX_STEPS))
    return {
        "logits": nn.dense(states.sum(axis=0), *w["logits"]),
        "steps": ran.sum(axis=(0, -1)),
        "remainder": remainders.sum(axis=(0, -1)),
    }


def loss(output: dict[str, ops.Tensor], label: ops.Tensor) -> ops.Tensor:
    errors = nn.sparse_softmax_cross_entropy(output["logits"], label)
    return (errors + PONDER_COST * (output["steps"] + output["remainder"])).mean()


def build_model(weights: Weights, dropout: float = DROPOUT) -> fl.learning.models.FunctionalModel:
    mean_of = fl.learning.metrics.MeanMetricWrapper
    return fl.learning.models.FunctionalModel(
        initial_weights=(weights, []),
        predict_on_batch_fn=functools.partial(predict, dropout=dropout),
        loss_fn=loss,
        metrics=[
            mean_of(lambda label, output: output["logits"].argmax(-1) == label, name="accuracy"),
            mean_of(lambda label, output: output["steps"], name="steps"),
        ],
    )


def reversals(rng: np.random.Generator, alphabet: np.ndarray, count: int) -> fl.data.Dataset:
    symbols = rng.choice(alphabet, (count, LENGTH))
    return fl.data.Dataset.from_tensor_slices((symbols, symbols[:, ::-1]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=40, help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=0, help="default: %(default)s")
    args = parser.parse_args()
    if args.rounds < 0 or args.seed < 0:
        parser.error("--rounds and --seed cannot be negative")
    rng = np.random.default_rng(args.seed)

    alphabets = [rng.choice(SYMBOLS, SYMBOLS_PER_CLIENT, replace=False) for _ in range(CLIENTS)]
    clients = [
        reversals(rng, alphabet, EXAMPLES_PER_CLIENT).shuffle(EXAMPLES_PER_CLIENT).batch(BATCH_SIZE)
        for alphabet in alphabets
    ]
    test = reversals(rng, np.arange(SYMBOLS), 1000).batch(100)

    model = build_model(initial_weights(rng))
    training = fl.learning.algorithms.build_weighted_fed_avg(
        model, client_optimizer_fn=fl.learning.optimizers.build_adam(LEARNING_RATE), seed=args.seed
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
    _, metrics = evaluation.next(evaluation_state, [test])
    result = metrics["client_work"]["eval"]["current_round_metrics"]
    print(
        f"Test accuracy: {result['accuracy']:.2%} of the symbols, in {result['steps']:.2f} steps "
        f"each, after {args.rounds} rounds in {seconds:.1f} s"
    )


if __name__ == "__main__":
    main()

"""Forecasts hourly load with stacked bidirectional LSTMs, trained across simulated meters.

This is a TensorFlow Federated script. Only the import of `tff` has changed.
"""

import argparse

import numpy as np
import tensorflow as tf

import fedlane as tff

HOURS = 12
BATCH_SIZE = 16


def meter_readings(rng: np.random.Generator, hours: int) -> np.ndarray:
    """A daily cycle with this meter's own size and phase, and some noise."""
    angle = 2 * np.pi * np.arange(hours) / 24 + rng.uniform(0, 2 * np.pi)
    load = rng.uniform(0.7, 1.3) * np.sin(angle) + 0.3 * np.sin(2 * angle)
    return (load + rng.normal(0, 0.05, hours)).astype(np.float32)[:, None]


def windows(readings: np.ndarray) -> tf.data.Dataset:
    """Batches of (some hours' readings, the next reading)."""
    return (
        tf.data.Dataset.from_tensor_slices(readings)
        .window(HOURS + 1, shift=1, drop_remainder=True)
        .flat_map(lambda window: window.batch(HOURS + 1))
        .map(lambda window: (window[:-1], window[-1]))
        .cache()
        .shuffle(len(readings), seed=0)
        .batch(BATCH_SIZE)
    )


def create_keras_model(units: int) -> tf.keras.Model:
    layers = tf.keras.layers
    return tf.keras.Sequential(
        [
            tf.keras.Input((HOURS, 1)),
            layers.Bidirectional(
                layers.LSTM(units, return_sequences=True, dropout=0.1, recurrent_dropout=0.1),
                merge_mode="concat",
            ),
            layers.Bidirectional(
                layers.LSTM(units, dropout=0.1, recurrent_dropout=0.1), merge_mode="sum"
            ),
            layers.Dense(units, activation="relu"),
            layers.Dense(1),
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=100, help="default: %(default)s")
    parser.add_argument("--clients", type=int, default=4, help="default: %(default)s")
    parser.add_argument("--days", type=int, default=7, help="of readings; default: %(default)s")
    parser.add_argument("--units", type=int, default=32, help="default: %(default)s")
    args = parser.parse_args()
    tf.keras.utils.set_random_seed(0)
    rng = np.random.default_rng(0)

    # Each meter's last two days are held out.
    meters = [meter_readings(rng, 24 * (args.days + 2)) for _ in range(args.clients)]
    train_data = [windows(readings[:-48]) for readings in meters]
    test_data = [windows(readings[-48:]) for readings in meters]

    def model_fn():  # noqa: ANN202
        return tff.learning.models.from_keras_model(
            create_keras_model(args.units),
            input_spec=train_data[0].element_spec,
            loss=tf.keras.losses.Huber(),
            metrics=[tf.keras.metrics.MeanAbsoluteError()],
        )

    training = tff.learning.algorithms.build_weighted_fed_avg(
        model_fn,
        client_optimizer_fn=lambda: tf.keras.optimizers.Adam(),
        server_optimizer_fn=lambda: tf.keras.optimizers.Adam(),
    )
    evaluation = tff.learning.algorithms.build_fed_eval(model_fn)

    state = training.initialize()
    for round_number in range(args.rounds + 1):
        if round_number:
            state = training.next(state, train_data).state
        if round_number % 10 == 0 or round_number == args.rounds:
            weights = training.get_model_weights(state)
            evaluation_state = evaluation.set_model_weights(evaluation.initialize(), weights)
            output = evaluation.next(evaluation_state, test_data)
            test = output.metrics["client_work"]["eval"]["current_round_metrics"]
            print(
                f"Round {round_number:3d}: test loss {test['loss']:.4f}, "
                f"mean absolute error {test['mean_absolute_error']:.4f}"
            )


if __name__ == "__main__":
    main()

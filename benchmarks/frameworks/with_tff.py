"""TensorFlow Federated's weighted FedAvg on a channels-last Keras model, in its C++ runtime."""

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff
from job import Job, serve

LAYERS = {
    "Linear": lambda _, width: tf.keras.layers.Dense(width),
    "Conv2d": lambda _, width, size: tf.keras.layers.Conv2D(width, size),
    "MaxPool2d": tf.keras.layers.MaxPooling2D,
    "Flatten": tf.keras.layers.Flatten,
    "ReLU": tf.keras.layers.ReLU,
}


def keras_positions(weights: list[np.ndarray]) -> list[np.ndarray]:
    """For each weight as Keras lays it out, where its elements are in PyTorch's."""
    positions, channels = [], 1
    for weight in weights:
        index = np.arange(weight.size).reshape(weight.shape)
        if weight.ndim == 4:
            index, channels = index.transpose(2, 3, 1, 0), len(weight)
        elif weight.ndim == 2:
            # Keras flattens an image pixel by pixel, and PyTorch channel by channel.
            index = index.reshape(len(weight), channels, -1).T.reshape(-1, len(weight))
            channels = 1
        positions.append(index)
    return positions


def main() -> None:
    job = Job.load()
    shards = [(np.moveaxis(x, 1, -1), y) for x, y in job.shards]
    clients = [tf.data.Dataset.from_tensor_slices(s).batch(job.batch_size) for s in shards]

    def keras_model() -> tf.keras.Model:
        layers = [LAYERS[name](*arguments) for name, *arguments in job.layers]
        return tf.keras.Sequential([tf.keras.Input(shards[0][0].shape[1:]), *layers])

    loss = tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    # On one core, nothing is gained by training clients at the same time.
    tff.backends.native.set_sync_local_cpp_execution_context(max_concurrent_computation_calls=1)
    # A functional model and an iterator are both quicker than the usual choices.
    process = tff.learning.algorithms.build_weighted_fed_avg(
        tff.learning.models.functional_model_from_keras(keras_model, loss, clients[0].element_spec),
        tff.learning.optimizers.build_sgdm(job.learning_rate),
        loop_implementation=tff.learning.LoopImplementation.DATASET_ITERATOR,
    )
    positions = keras_positions(job.weights)
    start = [weight.take(index) for weight, index in zip(job.weights, positions, strict=True)]
    state = process.set_model_weights(
        process.initialize(), tff.learning.models.ModelWeights(tuple(start), ())
    )

    def parameters(output: tff.learning.templates.LearningProcessOutput) -> list[np.ndarray]:
        trained = process.get_model_weights(output.state).trainable
        return [w.take(index.argsort(None)) for w, index in zip(trained, positions, strict=True)]

    serve(lambda: process.next(state, clients), parameters)


if __name__ == "__main__":
    main()

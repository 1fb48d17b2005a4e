"""`process.next`, on a model as a user would hand it over."""

import functools
from typing import Any

import numpy as np
import torch
from workloads import Shard, Workload, cross_entropy

import fedlane as fl
from contenders import Round


def as_keras(model: torch.nn.Sequential, shape: tuple[int, ...]) -> Any:
    """The same function of channels-last images, with the same weights."""
    import keras

    layers = [keras.Input(shape)]
    for layer in model:
        match layer:
            case torch.nn.Linear():
                layers.append(keras.layers.Dense(layer.out_features))
            case torch.nn.Conv2d():
                layers.append(keras.layers.Conv2D(layer.out_channels, layer.kernel_size))
            case torch.nn.Flatten():
                layers += [keras.layers.Permute((3, 1, 2)), keras.layers.Flatten()]
            case torch.nn.MaxPool2d():
                layers.append(keras.layers.MaxPooling2D(layer.kernel_size))
            case torch.nn.ReLU():
                layers.append(keras.layers.ReLU())
            case _:
                raise NotImplementedError(type(layer).__name__)
    twin = keras.Sequential(layers)
    weights = [parameter.detach().numpy() for parameter in model.parameters()]
    twin.set_weights([w.transpose(2, 3, 1, 0) if w.ndim == 4 else w.T for w in weights])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    return fl.learning.models.from_keras_model(twin, loss)


def prepare(workload: Workload, shards: list[Shard]) -> Round:
    if workload.through_keras:
        shards = [(np.moveaxis(x, 1, -1), y) for x, y in shards]
        model = as_keras(workload.model(), shards[0][0].shape[1:])
    else:
        model = fl.learning.models.from_torch_module(workload.model(), cross_entropy)
    optimizer = torch.optim.Adam if workload.adam else torch.optim.SGD
    process = fl.learning.algorithms.build_weighted_fed_avg(
        model, functools.partial(optimizer, lr=workload.learning_rate), seed=0
    )
    clients = [fl.data.Dataset.from_tensor_slices(s).batch(workload.batch_size) for s in shards]
    state = process.initialize()

    def parameters(output: Any) -> list[np.ndarray]:
        weights = process.get_model_weights(output.state).trainable
        if workload.through_keras:
            return [w.transpose(3, 2, 0, 1) if w.ndim == 4 else w.T for w in weights]
        return weights

    return Round(lambda: process.next(state, clients), parameters)

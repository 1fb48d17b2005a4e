"""One round of a workload in each system. A round goes from the initial weights to the next."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from workloads import LEARNING_RATE, Shard, Workload

import fedlane as fl

Round = Callable[[], list[np.ndarray]]


def fedlane_round(workload: Workload, shards: list[Shard], backend: Any) -> Round:
    def predict(weights: Any, x: fl.ops.Tensor, training: bool) -> fl.ops.Tensor:
        trainable, _ = weights
        for i in range(0, len(trainable), 2):
            x = (fl.ops.relu(x) if i else x) @ trainable[i] + trainable[i + 1]
        return x

    model = fl.learning.models.FunctionalModel(
        initial_weights=(workload.initial_weights(), []),
        predict_on_batch_fn=predict,
        loss_fn=fl.learning.losses.SparseCategoricalCrossentropy(from_logits=True),
    )
    process = fl.learning.algorithms.build_weighted_fed_avg(
        model, fl.learning.optimizers.build_sgdm(LEARNING_RATE), seed=0
    )
    clients = [fl.data.Dataset.from_tensor_slices(s).batch(workload.batch_size) for s in shards]
    fl.backends.set_default(backend)
    state = process.initialize()

    def run() -> list[np.ndarray]:
        fl.backends.set_default(backend)
        return process.next(state, clients).state.global_model_weights.trainable

    return run


def torch_round(workload: Workload, shards: list[Shard]) -> Round:
    """A bare loop: no module, optimizer object or loader, and the batches cut beforehand."""
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    start = [torch.from_numpy(weight) for weight in workload.initial_weights()]
    local = [weight.clone().requires_grad_() for weight in start]
    clients = [
        list(zip(*(torch.from_numpy(a).split(workload.batch_size) for a in shard), strict=True))
        for shard in shards
    ]
    examples = sum(len(y) for _, y in shards)

    def run() -> list[np.ndarray]:
        mean = [torch.zeros_like(weight) for weight in start]
        for batches, (_, labels) in zip(clients, shards, strict=True):
            with torch.no_grad():
                torch._foreach_copy_(local, start)
            for x, y in batches:
                for i in range(0, len(local), 2):
                    x = torch.addmm(local[i + 1], x.relu_() if i else x, local[i])
                gradients = torch.autograd.grad(torch.nn.functional.cross_entropy(x, y), local)
                with torch.no_grad():
                    torch._foreach_add_(local, gradients, alpha=-LEARNING_RATE)
            with torch.no_grad():
                torch._foreach_add_(mean, local, alpha=len(labels) / examples)
        return [weight.numpy() for weight in mean]

    return run

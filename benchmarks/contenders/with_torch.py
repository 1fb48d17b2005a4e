"""A bare PyTorch loop: no loader or optimizer object for SGD, and the batches cut beforehand."""

import os

import torch
from workloads import Shard, Workload, cross_entropy

from contenders import Round


def prepare(workload: Workload, shards: list[Shard]) -> Round:
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    torch.set_flush_denormal(True)
    model = workload.model().to(memory_format=torch.channels_last)
    for layer in model.modules():
        if isinstance(layer, torch.nn.ReLU):
            layer.inplace = True
    parameters = list(model.parameters())
    local = parameters + [buffer for buffer in model.buffers() if buffer.is_floating_point()]
    start = [weight.detach().clone() for weight in local]

    def batches(array: object) -> list[torch.Tensor]:
        parts = torch.from_numpy(array).split(workload.batch_size)
        return [x.to(memory_format=torch.channels_last) if x.ndim == 4 else x for x in parts]

    clients = [list(zip(batches(x), batches(y), strict=True)) for x, y in shards]
    shares = [size / sum(workload.client_sizes) for size in workload.client_sizes]

    def train(client: list[tuple[torch.Tensor, torch.Tensor]]) -> None:
        rate = workload.learning_rate
        adam = torch.optim.Adam(parameters, rate, fused=True) if workload.adam else None
        for x, y in client:
            logits = model(x)
            loss = (
                cross_entropy(logits, y)
                if y.ndim > 1
                else torch.nn.functional.cross_entropy(logits, y)
            )
            gradients = torch.autograd.grad(loss, parameters)
            if adam is None:
                with torch.no_grad():
                    torch._foreach_add_(parameters, gradients, alpha=-rate)
                continue
            for parameter, gradient in zip(parameters, gradients, strict=True):
                parameter.grad = gradient
            adam.step()

    def run() -> list[torch.Tensor]:
        mean = [torch.zeros_like(weight) for weight in start]
        for client, share in zip(clients, shares, strict=True):
            with torch.no_grad():
                torch._foreach_copy_(local, start)
            train(client)
            with torch.no_grad():
                torch._foreach_add_(mean, local, alpha=share)
        return mean

    return Round(run, lambda mean: [weight.numpy() for weight in mean[: len(parameters)]])

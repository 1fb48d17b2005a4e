"""The job in PyTorch's terms, tuned as in the bare loop, and made once in each process."""

import functools

import torch
from job import Job


class Classifier(torch.nn.Sequential):
    def loss(self, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.cross_entropy(self(x), y)


def tensor(array: object) -> torch.Tensor:
    x = torch.tensor(array)
    return x.to(memory_format=torch.channels_last) if x.ndim == 4 else x


@functools.cache
def load() -> tuple[Job, Classifier, list[tuple[torch.Tensor, torch.Tensor]]]:
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    job = Job.load()
    model = Classifier(*(getattr(torch.nn, name)(*arguments) for name, *arguments in job.layers))
    for parameter, weight in zip(model.parameters(), job.weights, strict=True):
        parameter.data = tensor(weight)
    for layer in model:
        if isinstance(layer, torch.nn.ReLU):
            layer.inplace = True
    return job, model, [(tensor(x), tensor(y)) for x, y in job.shards]

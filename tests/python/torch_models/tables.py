"""Turns the rows of the tables into a module, a loss and batches."""

import copy
import functools

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from torch_models.harness import Net, flat, floats, integers, parameter, probe_loss, to_torch

SCOPE = {
    "copy": copy,
    "functools": functools,
    "np": np,
    "torch": torch,
    "F": F,
    "nn": nn,
    "prune": prune,
    "pack_padded_sequence": pack_padded_sequence,
    "pad_packed_sequence": pad_packed_sequence,
    "Variable": torch.autograd.Variable,
}
_SHAPES = {
    "a": (3, 4),
    "b": (3, 4),
    "m": (4, 5),
    "v": (4,),
    "t": (2, 3, 4),
    "s": (),
    "im": (2, 4, 5, 6),
}


def run(code, **variables):
    *statements, result = code.split("; ")
    scope = SCOPE | variables
    exec("\n".join(statements), scope)
    return eval(result, scope)


def recording(function, buffers=None, **attributes):
    """A module that keeps its result in a buffer, so that a round shows each of its numbers."""

    def forward(self, *x):
        result = flat(function(self, *x))
        self.result[: len(result)] = result.detach()
        return result

    return Net(forward, {"result": torch.zeros(4000)} | (buffers or {}), **attributes)


def function_case(code):
    def forward(self, i, k):
        return run(code, i=i, k=k, c=self.c, **dict(self.named_parameters()))

    parameters = {
        name: parameter(*shape, seed=n) for n, (name, shape) in enumerate(_SHAPES.items())
    }
    p = nn.Parameter(0.1 + 0.8 * torch.rand(3, 4))
    module = recording(forward, p=p, c=torch.tensor(floats(3, 4, seed=9)), **parameters)
    return module, probe_loss, [((integers(4, 3, 4), floats(3, 4, seed=8) > 0), floats(3))]


def random_case(code):
    module = recording(lambda self, x: run(code, z=self.z), z=nn.Parameter(torch.zeros(4000)))
    return module, lambda output, label: output.sum(), [(floats(1), floats(1))]


def module_case(case):
    def forward(self, x, i):
        # The factor shows the gradient for the module's input.
        return run(case.call, m=self.m, x=x * self.factor, i=i)

    factor = nn.Parameter(1 + 0.1 * torch.randn(case.shape))
    module = Net(forward, m=run(case.module), factor=factor)
    batches = [((floats(n, *case.shape), integers(5, n, 4)), floats(n)) for n in (3, 2)]
    if "Lazy" in case.module:
        module(*to_torch(batches[0][0]))
    return module, probe_loss, batches


def loss_case(text, shape, kind):
    def labels(n):
        real = floats(n, *shape, seed=1)
        return {
            "class": integers(shape[0], n, *shape[1:]),
            "fraction": 1 / (1 + np.exp(real)),
            "real": real,
            "count": integers(4, n, *shape).astype(np.float32),
            "sign": np.sign(real),
            "list": integers(5, n, *shape) - 1,
        }[kind]

    module = nn.Sequential(nn.Linear(3, int(np.prod(shape))), nn.Unflatten(1, shape))
    loss = run(text, w=torch.tensor([0.5, 1.0, 2.0, 0.25]))
    return module, loss, [(floats(n, 3), labels(n)) for n in (5, 4)]

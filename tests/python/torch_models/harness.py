"""Compares one client's round with torch's own training steps."""

import numpy as np
import torch
from torch import nn

import fedlane as fl
from fedlane._src import structure
from fedlane.learning import algorithms, models, optimizers

TOLERANCE = {"rtol": 1e-4, "atol": 1e-4}


def floats(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def integers(limit, *shape, seed=0):
    return np.random.default_rng([seed, *shape]).integers(limit, size=shape)


def to_torch(value):
    if isinstance(value, dict):
        return {key: to_torch(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return tuple(map(to_torch, value))
    return torch.tensor(value)


def spec_of(batch, rows=None):
    return structure.map_leaves(
        lambda array: fl.data.TensorSpec((rows, *array.shape[1:]), array.dtype), batch
    )


def build(model, rate=0.1, seed=0):
    return algorithms.build_weighted_fed_avg(model, optimizers.build_sgdm(rate), seed=seed)


def train(module, loss, *clients, rate=0.1, seed=0, **arguments):
    """The weights and the metrics after one round. A client is a list of batches."""
    process = build(models.from_torch_module(module, loss, **arguments), rate, seed)
    state, results = process.next(process.initialize(), list(clients))
    return process.get_model_weights(state), results["client_work"]["train"]


def evaluate(module, loss, *clients, **arguments):
    process = algorithms.build_fed_eval(models.from_torch_module(module, loss, **arguments))
    results = process.next(process.initialize(), list(clients)).metrics
    return results["client_work"]["eval"]["current_round_metrics"]


def call(module, x):
    if isinstance(x, dict):
        return module(**x)
    return module(*x) if isinstance(x, tuple) else module(x)


def torch_steps(module, loss, batches, rate=0.1, call=call):
    """Trains `module` by plain SGD. Returns the mean loss, weighted by the batches' sizes."""
    total = rows = 0
    for x, *targets in map(to_torch, batches):
        module.zero_grad()
        value = loss(call(module, x), *targets)
        if value.requires_grad:
            value.backward()
        with torch.no_grad():
            for parameter in module.parameters():
                if parameter.grad is not None:
                    parameter.add_(parameter.grad, alpha=-rate)
        size = len(structure.flatten(x)[0][0])
        total, rows = total + value.item() * size, rows + size
    return total / rows


def assert_weights_equal(weights, module):
    named = list(module.named_parameters())
    trainable = [(name, p) for name, p in named if p.requires_grad]
    others = [(name, p) for name, p in named if not p.requires_grad] + list(module.named_buffers())
    for found, expected in zip(weights, (trainable, others), strict=True):
        for array, (name, tensor) in zip(found, expected, strict=True):
            assert np.isfinite(array).all() and array.shape == tensor.shape, name
            np.testing.assert_allclose(array, tensor.detach().numpy(), err_msg=name, **TOLERANCE)


def assert_round_matches(
    module, loss, batches, rate=0.1, *, reference=None, call=call, **arguments
):
    """Trains `module` too. `reference` is the loss as torch's own loop must be given it."""
    weights, metrics = train(module, loss, batches, rate=rate, **arguments)
    expected = torch_steps(module, reference or loss, batches, rate, call)
    np.testing.assert_allclose(metrics["loss"], expected, **TOLERANCE)
    assert_weights_equal(weights, module)
    return weights


def assert_evaluation_matches(module, loss, batches, call=call):
    found = evaluate(module, loss, batches)["loss"]
    expected = torch_steps(module.eval(), loss, batches, 0.0, call)
    np.testing.assert_allclose(found, expected, **TOLERANCE)


def flat(value):
    """All the numbers in a nested result, as one vector of floats."""
    if isinstance(value, tuple | list):
        return torch.cat([flat(item) for item in value if item is not None])
    return value.float().reshape(-1)


def probe_loss(output, label):
    """Gives each element of any output a gradient of its own."""
    values = flat(output)
    return (values * torch.cos(1.7 * torch.arange(len(values)))).sum() / len(values) ** 0.5


class Net(nn.Module):
    """A module from a function `(self, *x)`, and its attributes."""

    def __init__(self, function, buffers=None, **attributes):
        super().__init__()
        self.function = function
        for name, value in attributes.items():
            setattr(self, name, value)
        for name, value in (buffers or {}).items():
            self.register_buffer(name, value)

    def forward(self, *x):
        return self.function(self, *x)


def with_linear(function, **attributes):
    return Net(function, linear=nn.Linear(4, 3), **attributes)


def parameter(*shape, seed=0):
    return nn.Parameter(torch.tensor(floats(*shape, seed=seed)))

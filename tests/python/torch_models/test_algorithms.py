"""The algorithms that must understand a torch module or optimizer, against torch's own training."""

import copy
import functools
from collections import Counter

import numpy as np
import pytest
import torch
from torch import nn

import fedlane as fl
from fedlane._src.learning.personal import personal_positions
from fedlane.errors import ModelError
from fedlane.learning import algorithms, models, optimizers
from learning import papers, small
from learning.adaptive_servers import ETA, TAU, algorithm_2
from learning.known_gradients import constant_rows, slope

SGD = optimizers.build_sgdm(0.1)


def network():
    layers = [nn.Linear(small.FEATURES, 5), nn.BatchNorm1d(5), nn.Tanh(), nn.LayerNorm(5)]
    return nn.Sequential(nn.Sequential(*layers), nn.Linear(5, small.CLASSES))


def wrapped(module):
    return models.from_torch_module(module, nn.CrossEntropyLoss())


def train(module, data, optimizer_fn):
    optimizer = optimizer_fn(module.parameters())
    for x, y in data:
        optimizer.zero_grad()
        nn.functional.cross_entropy(module(torch.tensor(x)), torch.tensor(y).long()).backward()
        optimizer.step()


def assert_same_model(weights, module):
    actual = copy.deepcopy(module)
    weights.assign_weights_to(actual)
    torch.testing.assert_close(actual.state_dict(), module.state_dict(), rtol=1e-4, atol=1e-5)


def test_fed_bn_is_the_papers_loop():
    module = network()
    data = dict(zip("ab", small.clients(12, 8), strict=True))
    process = algorithms.build_fed_bn(wrapped(module), SGD)
    state, own = process.initialize(), {k: copy.deepcopy(module) for k in data}
    for _ in range(3):
        state, _ = process.next(state, data)
        for client, local in own.items():
            train(local, data[client], functools.partial(torch.optim.SGD, lr=0.1))
        for name in ("0.0.weight", "0.0.bias", "1.weight", "1.bias"):
            tensors = [local.state_dict()[name] for local in own.values()]
            mean = torch.stack(tensors).mean(0)
            for tensor in tensors:
                tensor.copy_(mean)
    results = algorithms.build_personal_eval(process)(state, data, per_client=True)["per_client"]
    for client, local in own.items():
        assert_same_model(process.get_client_weights(state, client), local)
        x, y = map(torch.tensor, papers.pooled(data[client]))
        loss = nn.functional.cross_entropy(local.eval()(x), y.long()).item()
        assert results[client]["metrics"]["loss"] == pytest.approx(loss, rel=1e-4)


def test_ways_to_choose_personal_weights():
    module = network()
    model, batch_norm = wrapped(module), (2, 3, 8, 9, 10)
    for personal, positions in [
        ("1", (6, 7)),
        ("0.1", batch_norm),
        (module[0][1], batch_norm),
        (nn.BatchNorm1d, batch_norm),
        ("*.running_*", (8, 9)),
        ([module[1].bias, "0.0.weight"], (0, 7)),
    ]:
        assert personal_positions(small.fed_avg(model, personal=personal)._parts) == positions
    with pytest.raises(ModelError, match="no part of this model"):
        small.fed_avg(model, personal=network()[1])


@pytest.mark.parametrize("options", [{}, {"momentum": 0.9}, {"momentum": 0.5, "nesterov": True}])
def test_fed_nova_knows_how_far_torchs_sgd_goes(options):
    weight = nn.Parameter(torch.zeros(()))
    weight.grad, optimizer = torch.ones(()), torch.optim.SGD([weight], lr=1.0, **options)
    for _ in range(5):
        optimizer.step()
    sgd = functools.partial(torch.optim.SGD, lr=0.1, weight_decay=1e-5, **options)
    process = algorithms.build_fed_nova(slope(0), sgd)
    metrics = process.next(process.initialize(), [constant_rows(2, 1) * 5]).metrics
    np.testing.assert_allclose(metrics["client_work"]["effective_steps"], -weight.item(), rtol=1e-6)


def test_fed_nova_refuses_what_it_cannot_normalise():
    def groups(params):
        return torch.optim.SGD([{"params": params[:2], "momentum": 0.5}, {"params": params[2:]}])

    damped = functools.partial(torch.optim.SGD, momentum=0.9, dampening=0.5)
    for optimizer_fn, message in [
        (torch.optim.Adam, "must be SGD"),
        (damped, "without dampening"),
        (groups, "all parameter groups"),
    ]:
        with pytest.raises(ModelError, match=message):
            papers.run(algorithms.build_fed_nova(small.network, optimizer_fn))


def test_a_schedule_reaches_each_parameter_group():
    def optimizer_fn(rate):
        def make(params):
            first, *rest = params
            groups = [{"params": [first], "lr": rate / 10}, {"params": rest}]
            return torch.optim.SGD(groups, lr=rate, momentum=0.5)

        return make

    module, rates, (data,) = network(), [0.1, 0.03], small.clients(8)
    process = algorithms.build_weighted_fed_avg_with_optimizer_schedule(
        wrapped(module), rates.__getitem__, optimizer_fn
    )
    state = process.initialize()
    for rate in rates:
        state, _ = process.next(state, [data])
        train(module, data, optimizer_fn(rate))
    assert_same_model(process.get_model_weights(state), module)


def test_torchs_adagrad_at_the_server_is_the_papers_fed_adagrad():
    server = functools.partial(
        torch.optim.Adagrad, lr=ETA, initial_accumulator_value=TAU**2, eps=TAU
    )
    state = papers.run(small.fed_avg(server=server))
    papers.assert_close(papers.trainable(state), algorithm_2("adagrad", beta_1=0))


def test_corrections_join_the_steps_kernels_in_the_weights_own_layout():
    # The worker stores the first weight transposed.
    model = wrapped(nn.Sequential(nn.Linear(small.FEATURES, 32), nn.Linear(32, small.CLASSES)))

    def kernels_in_a_step(process):
        state, calls = process.initialize(), Counter()
        for sign, rows in [(-1, 4), (1, 8)]:
            with fl.backends.profile() as profile:
                process.next(state, {"a": small.clients(rows)[0]})
            calls.update({kernel.name: sign * kernel.calls for kernel in profile.kernels})
        return +calls

    plain = kernels_in_a_step(small.fed_avg(model))
    proximal = kernels_in_a_step(algorithms.build_weighted_fed_prox(model, 0.1, SGD))
    assert proximal.total() == plain.total() > 0
    for process in (
        algorithms.build_scaffold(model, SGD, num_clients=1),
        algorithms.build_weighted_mime_lite(model, optimizers.build_sgdm(0.1, 0.9)),
    ):
        assert not [name for name in kernels_in_a_step(process) if name.startswith("transpose")]

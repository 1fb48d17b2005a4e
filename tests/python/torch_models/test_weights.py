"""Which weights a module has, how they change, and how they get back."""

import copy
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fedlane.errors import FedlaneWarning, ModelError
from fedlane.learning import algorithms, models
from torch_models import harness
from torch_models.harness import Net, floats, integers

LOSS = nn.CrossEntropyLoss()


def batches(*sizes, seed=0):
    return [(floats(n, 4, seed=seed), integers(3, n, seed=seed)) for n in sizes]


def normalized(**options):
    return nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5, **options), nn.Tanh(), nn.Linear(5, 3))


def assert_same_state(module, other):
    for (name, a), b in zip(module.state_dict().items(), other.state_dict().values(), strict=True):
        assert a.dtype == b.dtype and torch.equal(a, b), name


def test_weights_have_the_order_and_layout_of_the_module():
    module = normalized()
    module[0].bias.requires_grad = False
    harness.assert_weights_equal(models.from_torch_module(module, LOSS).initial_weights, module)
    harness.assert_weights_equal(models.ModelWeights.from_model(module), module)


def test_neither_the_module_nor_torchs_generator_changes():
    module = nn.Sequential(normalized(), nn.Dropout()).eval()
    before, generator = copy.deepcopy(module), torch.get_rng_state()
    harness.train(module, LOSS, batches(4, 3))
    assert_same_state(module, before)
    assert not any(part.training for part in module.modules())
    assert all(parameter.grad is None for parameter in module.parameters())
    assert torch.equal(generator, torch.get_rng_state())
    assert not torch.jit.is_tracing()


def test_later_edits_do_not_reach_the_model():
    module = Net(lambda self, x: self.inner(x * self.scale) * self.factor, inner=normalized())
    module.scale, module.factor = torch.full((4,), 2.0), 3.0
    loss = nn.CrossEntropyLoss(torch.tensor([1.0, 2.0, 3.0]))
    reference = copy.deepcopy((module, loss))
    model = models.from_torch_module(module, loss)
    module.scale.zero_()
    module.inner[0].weight.data.zero_()
    loss.weight.fill_(1)
    module.factor, module.inner[2] = 0.0, nn.ReLU()
    process = harness.build(model)
    state = process.next(process.initialize(), [batches(4)]).state
    harness.torch_steps(*reference, batches(4))
    harness.assert_weights_equal(process.get_model_weights(state), reference[0])


def test_shared_parameters_are_one_weight():
    module = nn.Sequential(nn.Embedding(3, 4), nn.Tanh(), nn.Linear(4, 3, bias=False))
    module[2].weight = module[0].weight
    weights = harness.assert_round_matches(module, LOSS, [(integers(3, 6), integers(3, 6, seed=1))])
    assert len(weights.trainable) == 1


def test_statistics_are_averaged_and_load_back_strictly():
    module = normalized()
    clients = [batches(4, 4, seed=1), batches(6, 6, seed=2)]
    weights, _ = harness.train(module, LOSS, *clients)
    locals_ = [copy.deepcopy(module) for _ in clients]
    for local, client in zip(locals_, clients, strict=True):
        harness.torch_steps(local, LOSS, client)
    weights.assign_weights_to(module)
    for name, value in module.state_dict().items():
        first, second = (local.state_dict()[name] for local in locals_)
        assert value.dtype == first.dtype
        np.testing.assert_allclose(value, 0.4 * first + 0.6 * second, **harness.TOLERANCE)
    normalized().load_state_dict(module.state_dict(), strict=True)


def test_a_training_batch_of_one_row_uses_the_running_statistics():
    module, data = normalized(), batches(4, 1)
    weights, _ = harness.train(module, LOSS, data)
    harness.torch_steps(module, LOSS, data[:1])
    module[1].eval().num_batches_tracked += 1
    harness.torch_steps(module, LOSS, data[1:])
    harness.assert_weights_equal(weights, module)


def test_buffers_follow_in_place_writes_and_assignments():
    def forward(self, x):
        before = self.total.data
        self.steps += 1
        self.total.data = self.total + x.sum(0)
        self.average = 0.9 * self.average + 0.1 * self.linear(x).detach().mean()
        self.ring[self.steps % 3] = x[0, 0]
        self.seen |= x[0] > 0
        return self.linear(x + before) * self.average + self.ring

    buffers = {
        "steps": torch.tensor(0),
        "total": torch.zeros(4),
        "average": torch.tensor(1.0),
        "ring": torch.zeros(3),
        "seen": torch.zeros(4, dtype=torch.bool),
    }
    harness.assert_round_matches(
        Net(forward, buffers, linear=nn.Linear(4, 3)), LOSS, batches(4, 3, 4)
    )


def test_a_frozen_backbone_in_eval_mode_keeps_its_bits():
    backbone = nn.Sequential(normalized(), nn.Dropout())
    backbone(torch.randn(8, 4))
    module = nn.Sequential(backbone.requires_grad_(False).eval(), nn.Linear(3, 3))
    before = models.ModelWeights.from_model(module).non_trainable
    weights = harness.assert_round_matches(module, LOSS, batches(4, 3))
    assert [w.tobytes() for w in weights.non_trainable] == [w.tobytes() for w in before]


def test_a_module_that_is_wholly_in_eval_mode_trains_in_training_mode():
    module = normalized().eval()
    weights, _ = harness.train(module, LOSS, batches(4))
    harness.torch_steps(module.train(), LOSS, batches(4))
    harness.assert_weights_equal(weights, module)


@pytest.mark.parametrize("is_tuned", [False, True])
def test_a_pretrained_part_leaves_eval_mode_only_if_it_is_tuned(is_tuned):
    class Pretrained(nn.Sequential):
        def save_pretrained(self): ...

    module = nn.Sequential(
        Pretrained(*normalized()).requires_grad_(is_tuned).eval(), nn.Linear(3, 3)
    )
    weights, _ = harness.train(module, LOSS, batches(4))
    assert weights.non_trainable[-1] == is_tuned


def test_an_override_of_train_is_called():
    class FrozenStatistics(nn.Sequential):
        def train(self, mode=True):
            super().train(mode)[1].eval()
            return self

    weights, _ = harness.train(FrozenStatistics(*normalized()), LOSS, batches(4))
    assert weights.non_trainable[-1] == 0


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16])
def test_other_float_dtypes_train_in_float32_and_load_back_as_they_were(dtype):
    module = nn.Sequential(
        nn.Linear(4, 5, dtype=dtype).requires_grad_(False), nn.Linear(5, 3, dtype=dtype)
    )
    frozen, reference = module[0].weight.clone(), copy.deepcopy(module).float()
    weights, _ = harness.train(module, LOSS, batches(4))
    harness.torch_steps(reference, LOSS, batches(4))
    harness.assert_weights_equal(weights, reference)
    weights.assign_weights_to(module)
    assert torch.equal(module[0].weight, frozen)
    assert torch.equal(module[1].weight, torch.tensor(weights.trainable[0]).to(dtype))


def test_weights_that_do_not_fit_change_nothing():
    module, other = normalized(), normalized()
    before = copy.deepcopy(module)
    other[3] = nn.Linear(5, 2)
    with pytest.raises(ModelError, match=r"3\.weight has shape \(3, 5\), but .* \(2, 5\)"):
        models.ModelWeights.from_model(other).assign_weights_to(module)
    with pytest.raises(ModelError, match="6 trainable weights, not 2"):
        models.ModelWeights.from_model(other[0]).assign_weights_to(module)
    assert_same_state(module, before)


def test_lazy_modules_get_their_shapes_from_the_input_spec():
    module = nn.Sequential(nn.LazyLinear(5), nn.LazyBatchNorm1d(), nn.LazyLinear(3))
    with pytest.raises(ModelError, match=r"0\.weight belongs to a lazy module.*input_spec"):
        models.from_torch_module(module, LOSS)
    generator, spec = torch.get_rng_state(), harness.spec_of(batches(4)[0])
    model = models.from_torch_module(module, LOSS, spec)
    assert module[0].has_uninitialized_params() and torch.equal(generator, torch.get_rng_state())
    process = harness.build(model)
    state = process.next(process.initialize(), [batches(4)]).state
    model.initial_weights.assign_weights_to(module)
    harness.torch_steps(module, LOSS, batches(4))
    harness.assert_weights_equal(process.get_model_weights(state), module)


def test_a_module_with_nothing_to_train_can_only_be_evaluated():
    module = normalized().requires_grad_(False)
    with pytest.raises(ModelError, match="no trainable weights"):
        harness.train(module, LOSS, batches(4))
    harness.assert_evaluation_matches(module, LOSS, batches(4))


def test_a_detached_output_is_warned_of():
    module = Net(lambda self, x: self.linear(x).detach(), linear=nn.Linear(4, 3))
    with pytest.warns(FedlaneWarning, match="depends on no trainable weight"):
        harness.train(module, LOSS, batches(4))


def test_a_torch_optimizer_gets_the_modules_parameters():
    module, data = normalized(), batches(4, 3)
    module[0].bias = None  # Its gradient is rounding error, which Adam would magnify.

    def optimizer(_):
        groups = [
            {"params": module[:2].parameters(), "lr": 0.1},
            {"params": module[3].parameters()},
        ]
        return torch.optim.Adam(groups, lr=0.01)

    process = algorithms.build_weighted_fed_avg(models.from_torch_module(module, LOSS), optimizer)
    state = process.next(process.initialize(), [data]).state
    own = optimizer(None)
    for x, y in map(harness.to_torch, data):
        own.zero_grad()
        F.cross_entropy(module(x), y).backward()
        own.step()
    harness.assert_weights_equal(process.get_model_weights(state), module)


def test_another_thread_uses_torch_as_usual_during_a_trace():
    class Double(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 1)
        backward = staticmethod(lambda ctx, gradient: 2 * gradient)

    seen = []

    def elsewhere():
        x = torch.ones((), requires_grad=True)
        Double.apply(x).backward()
        seen.append((x.grad.item(), torch.jit.is_tracing()))

    def forward(self, x):
        thread = threading.Thread(target=elsewhere)
        thread.start()
        thread.join()
        return self.linear(x)

    with torch.inference_mode():
        harness.train(Net(forward, linear=nn.Linear(4, 3)), LOSS, batches(4))
    assert seen == [(2.0, False)]


def test_tracing_imports_none_of_torchs_slow_modules():
    script = """
import sys, numpy as np, fedlane as fl
from fedlane.learning.models import from_torch_module
assert "torch" not in sys.modules
from torch import nn
layers = nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4), nn.TransformerEncoderLayer(6, 2, 8), nn.Flatten()
model = from_torch_module(nn.Sequential(*layers), nn.CrossEntropyLoss())
process = fl.learning.algorithms.build_weighted_fed_avg(model, fl.learning.optimizers.build_sgdm())
process.next(process.initialize(), [[(np.ones((2, 4, 6)), np.arange(2))]])
assert not {"torch._dynamo", "sympy"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)

"""What forward() may be given, may return, and may do."""

import dataclasses

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from fedlane.errors import DataError, ModelError
from fedlane.learning import metrics, models
from torch_models import harness, tables
from torch_models.harness import Net, floats, integers, probe_loss, with_linear

X, Z, Y = floats(5, 4), floats(5, 4, seed=1), integers(3, 5)
LOSS = nn.CrossEntropyLoss()


class TwoArguments(nn.Linear):
    def forward(self, second, first=None):
        return super().forward(second - 2 * first)


class OneArgument(nn.Linear):
    def forward(self, batch):
        keys = ("second", "first") if isinstance(batch, dict) else (0, 1)
        return super().forward(batch[keys[0]] - 2 * batch[keys[1]])


@pytest.mark.parametrize("x", [(X, Z), [X, Z], {"first": X, "second": Z}], ids=type)
def test_several_inputs_are_spread_or_passed_whole_by_the_signature(x):
    harness.assert_round_matches(TwoArguments(4, 3), LOSS, [(x, Y)])
    harness.assert_round_matches(
        OneArgument(4, 3), LOSS, [(x, Y)], call=lambda module, x: module(x)
    )


def test_a_key_that_forward_lacks_is_named():
    class Strict(nn.Linear):
        def forward(self, ids, mask): ...

    with pytest.raises(
        ModelError, match=r"keys \['ids', 'mass'\], but forward takes \(ids, mask\)"
    ):
        harness.train(Strict(4, 3), LOSS, [({"ids": X, "mass": Z}, Y)])


def test_the_loss_gets_outputs_and_labels_as_they_are_nested():
    @dataclasses.dataclass
    class Output:
        heads: dict
        note: str

    def loss(output, label):
        first, (second,) = output.heads["class"], output.heads["rest"]
        return F.cross_entropy(first, label["class"]) + F.mse_loss(second, label["value"])

    module = with_linear(
        lambda self, x: Output({"class": self.linear(x), "rest": [x * self.linear.bias[0]]}, "")
    )
    harness.assert_round_matches(module, loss, [(X, {"class": Y, "value": Z})])


@pytest.mark.parametrize("dtype", [np.float64, np.uint8, np.int64, np.bool_])
def test_inputs_of_any_dtype_reach_a_layer_as_floats(dtype):
    x = integers(256, 5, 1, 4).astype(dtype)
    module = nn.Sequential(nn.Conv1d(1, 1, 1), nn.Flatten(), nn.Linear(4, 3))
    weights, _ = harness.train(module, LOSS, [(x, Y)], rate=1e-3)
    harness.torch_steps(module, LOSS, [(x.astype(np.float32), Y)], 1e-3)
    harness.assert_weights_equal(weights, module)


def test_integers_are_int64_to_the_module_and_a_bad_id_is_named():
    def forward(self, ids):
        assert ids.dtype == torch.int64 and ids.device == torch.device("cpu")
        return self.table(ids)

    with pytest.raises(DataError, match=r"client 0.*embedding id.* 7"):
        harness.train(Net(forward, table=nn.Embedding(3, 3)), LOSS, [(np.uint8([0, 7]), Y[:2])])


def test_a_layer_that_does_not_fit_is_named():
    module = nn.Sequential(nn.Linear(4, 5), nn.Sequential(nn.Linear(6, 3)))
    with pytest.raises(ModelError, match=r"linear in 1\.0: .*\(2, 5\).*\(3, 6\)"):
        harness.build(models.from_torch_module(module, LOSS, harness.spec_of((X, Y))))


def test_python_may_branch_on_shapes_and_constants():
    def forward(self, x):
        if len(x) > 2 and self.switch.sum() > 0:
            x = x[:, self.switch.nonzero()[:, 0]].repeat(1, 2) * self.switch[1].item()
        return self.linear(x + torch.from_numpy(self.switch.numpy()))

    module = with_linear(forward, switch=torch.tensor([0.0, 2.0, 0.0, 1.0]))
    harness.assert_round_matches(module, LOSS, [(X, Y), (X[:2], Y[:2])])


def test_hooks_and_closures_see_the_copy():
    class Hooked(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.linear, self.kept = nn.BatchNorm1d(4), nn.Linear(4, 3), {}
            self.body = lambda x: self.linear(self.norm(x))
            self.norm.register_forward_hook(lambda _, x, y: self.kept.update(y=y))
            self.linear.register_forward_pre_hook(lambda _, x: x[0].tanh())

        def forward(self, x):
            return self.body(x) + self.kept["y"][:, :3]

    module = Hooked()
    harness.assert_round_matches(module, LOSS, [(X, Y), (Z, Y)])
    harness.assert_evaluation_matches(module, LOSS, [(X, Y)])


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_changes_nothing(use_reentrant):
    def forward(self, x):
        return checkpoint(self.linear, self.first(x), use_reentrant=use_reentrant)

    harness.assert_round_matches(with_linear(forward, first=nn.Linear(4, 4)), LOSS, [(X, Y)])


def test_a_compiled_module_is_traced_as_the_plain_one():
    module = TwoArguments(4, 3)
    weights, _ = harness.train(torch.compile(module), LOSS, [((X, Z), Y)])
    harness.torch_steps(module, LOSS, [((X, Z), Y)])
    harness.assert_weights_equal(weights, module)


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return gradient.neg() * ctx.factor, None


class Binarize(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x.sign()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, gradient):
        gradient = gradient.clone()
        gradient[ctx.saved_tensors[0].abs() > 0.5] = 0
        return gradient


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight.T, x.sum(1), x.argmax(1)

    @staticmethod
    def backward(ctx, first, second, _):
        x, weight = ctx.saved_tensors
        return first @ weight.sign() + second[:, None] / 3, first.T @ x


reverse = Reverse.apply


@pytest.mark.parametrize(
    "function",
    [
        lambda self, h: self.linear(reverse(h, 0.5)) + h[:, :3],
        lambda self, h: self.linear(Binarize.apply(h)),
        lambda self, h: Product.apply(h, self.linear.weight),
    ],
    ids=["reversal", "straight-through", "several"],
)
def test_a_custom_backward_is_honoured(function):
    module = with_linear(lambda self, x: function(self, self.first(x)), first=nn.Linear(4, 4))
    harness.assert_round_matches(module, probe_loss, [(X, Y), (Z, Y)])


@pytest.mark.parametrize("layer", [nn.Dropout(0.5), nn.Dropout1d(0.5)])
def test_dropout_uses_one_mask_forwards_and_backwards_and_a_new_one_each_step(layer):
    module = tables.recording(lambda self, x: layer(self.w), w=nn.Parameter(torch.ones(10, 100, 4)))
    batch = (X, Y)
    once, _ = harness.train(module, lambda output, y: output.sum(), [batch], rate=0.125)
    np.testing.assert_array_equal(once.trainable[0].ravel(), 1 - 0.125 * once.non_trainable[0])
    kept = once.non_trainable[0].reshape(1000, 4) != 0
    assert (kept == kept[:, :1]).all() == isinstance(layer, nn.Dropout1d)
    twice, _ = harness.train(module, lambda output, y: output.sum(), [batch] * 2, rate=0.125)
    assert set(twice.trainable[0].ravel()) == {0.5, 0.75, 1.0}


def test_recurrent_dropout_acts_between_layers_and_only_in_training():
    module = tables.recording(
        lambda self, x: self.rnn(x)[0], rnn=nn.RNN(1, 1, 2, "relu", False, dropout=0.25)
    )
    for name, parameter in module.rnn.named_parameters():
        nn.init.constant_(parameter, "ih" in name)
    batch = (np.ones((40, 100, 1), np.float32), floats(40))
    outputs = harness.train(module, probe_loss, [batch])[0].non_trainable[0]
    np.testing.assert_allclose(np.unique(outputs), [0, 4 / 3], rtol=1e-6)
    assert abs((outputs == 0).mean() - 0.25) < 0.03
    harness.assert_evaluation_matches(
        Net(lambda self, x: self.rnn(x), rnn=module.rnn), probe_loss, [batch]
    )


def test_metrics_see_the_output():
    module = nn.Linear(4, 3)
    found = harness.evaluate(module, LOSS, [(X, Y)], metrics=[metrics.SparseCategoricalAccuracy()])
    expected = (module(torch.tensor(X)).argmax(1).numpy() == Y).mean()
    assert found["sparse_categorical_accuracy"] == pytest.approx(expected)


def test_caches_and_stored_outputs_are_harmless():
    def forward(self, x):
        if self.cache is None:
            self.cache = torch.arange(3.0)
        self.last = self.linear(x)
        return self.last + self.cache

    harness.assert_round_matches(with_linear(forward, cache=None), LOSS, [(X, Y), (Z, Y)])


@pytest.mark.parametrize(
    "code",
    [
        "h.new(*h.shape)",
        "h.new(h.shape)",
        "ones.new(*h.shape)",
        "ones.new_empty(h.shape)",
        "torch.empty_like(ones)",
    ],
)
def test_memory_that_torch_leaves_unset_does_not_reach_the_trace(code):
    def forward(self, x):
        return tables.run(code, h=self.linear(x), ones=torch.ones(len(x), 3))

    # In this mode torch fills unset memory with NaN, where it might otherwise hold zeros by luck.
    torch.use_deterministic_algorithms(True)
    try:
        found = harness.evaluate(with_linear(forward), LOSS, [(X, Y)])
    finally:
        torch.use_deterministic_algorithms(False)
    assert found["loss"] == pytest.approx(np.log(3))


def test_the_legacy_constructor_takes_traced_values():
    def forward(self, x):
        h = self.linear(x)
        return h.new(h) * h.new([x[0, 0], 2, 3])

    harness.assert_round_matches(with_linear(forward), LOSS, [(X, Y)])

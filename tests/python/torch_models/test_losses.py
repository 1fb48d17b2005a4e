"""The kinds of loss that a module takes, their labels and their weights."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fedlane.errors import DataError, FedlaneWarning, ModelError
from fedlane.learning import losses, models
from torch_models import harness
from torch_models.harness import Net, floats, integers

X, Y, WEIGHT = floats(6, 4), np.array([0, 1, 2, 2, 1, 0]), np.float32([1, 0, 2, 0.5, 3, 1])
CLASS_WEIGHT = torch.tensor([0.5, 1.0, 2.0])


def each(output, label):
    return F.cross_entropy(output, label, reduction="none")


def weighted(output, label, sample_weight):
    return (each(output, label) * sample_weight).mean()


class Focal(nn.Module):
    def forward(self, output, label):
        return (1 - torch.exp(-each(output, label))) ** 2 * each(output, label)


@pytest.mark.parametrize(
    "loss",
    [
        nn.CrossEntropyLoss(),
        nn.CrossEntropyLoss(reduction="none"),
        F.cross_entropy,
        each,
        weighted,
        losses.SparseCategoricalCrossentropy(from_logits=True),
    ],
)
def test_sample_weights_scale_each_example(loss):
    harness.assert_round_matches(nn.Linear(4, 3), loss, [(X, Y, WEIGHT)], reference=weighted)


def test_sample_weights_leave_torchs_divisor_as_it_is():
    def reference(output, label, weight):
        values = F.cross_entropy(output, label, CLASS_WEIGHT, ignore_index=1, reduction="none")
        return (values * weight).sum() / CLASS_WEIGHT[label[label != 1]].sum()

    loss = nn.CrossEntropyLoss(CLASS_WEIGHT, ignore_index=1)
    harness.assert_round_matches(nn.Linear(4, 3), loss, [(X, Y, WEIGHT)], reference=reference)


@pytest.mark.parametrize(("reduction", "divisor"), [("mean", 24), ("batchmean", 6), ("sum", 1)])
@pytest.mark.filterwarnings("ignore:reduction")
def test_sample_weights_work_with_each_reduction(reduction, divisor):
    def reference(output, label, weight):
        return (F.kl_div(output, label, reduction="none") * weight[:, None]).sum() / divisor

    loss, batches = nn.KLDivLoss(reduction=reduction), [(X, abs(X), WEIGHT)]
    harness.assert_round_matches(nn.Linear(4, 4), loss, batches, reference=reference)


def test_class_weights_are_sample_weights_by_label():
    harness.assert_round_matches(
        nn.Linear(4, 3),
        Focal(),
        [(X, Y)],
        reference=lambda output, label: (Focal()(output, label) * CLASS_WEIGHT[label]).mean(),
        class_weight=dict(enumerate(CLASS_WEIGHT.tolist())),
    )


def test_a_scalar_that_ignores_the_sample_weights_is_refused():
    with pytest.raises(ModelError, match="sample weights, but the loss returns one number"):
        harness.train(nn.Linear(4, 3), lambda out, y: F.cross_entropy(out, y), [(X, Y, WEIGHT)])


@pytest.mark.parametrize(
    "labels", [Y.astype(float), Y[:, None], Y.astype(np.uint8), np.eye(3, dtype=int)[Y]]
)
def test_class_labels_may_have_other_dtypes_and_shapes(labels):
    module = nn.Linear(4, 3)
    weights, _ = harness.train(module, nn.CrossEntropyLoss(), [(X, labels)])
    harness.torch_steps(module, nn.CrossEntropyLoss(), [(X, Y)])
    harness.assert_weights_equal(weights, module)


@pytest.mark.parametrize(
    "loss", [nn.MSELoss(), nn.BCEWithLogitsLoss(), lambda out, y: (out - y).abs().mean()]
)
def test_a_vector_of_labels_never_broadcasts_against_a_column(loss):
    harness.assert_round_matches(
        nn.Linear(4, 1), loss, [(X, Y % 2)], reference=lambda out, y: loss(out, y[:, None].float())
    )


@pytest.mark.parametrize(
    ("labels", "message"),
    [(Y + 1, "label.* 3"), (Y - 1, "label.* -1"), (Y / 2, r"label.* 0\.5"), (X, r"shape \(6, 4\)")],
)
def test_a_bad_label_is_named_with_its_client(labels, message):
    with pytest.raises(DataError, match=f"client 1.*{message}"):
        harness.train(nn.Linear(4, 3), nn.CrossEntropyLoss(), [(X, Y)], [(X, labels)])


def test_a_batch_whose_labels_are_all_ignored_changes_nothing():
    module = nn.Linear(4, 3)
    weights, metrics = harness.train(module, nn.CrossEntropyLoss(), [(X, np.full(6, -100))])
    harness.assert_weights_equal(weights, module)
    assert metrics["loss"] == 0


@pytest.mark.parametrize(
    ("last", "loss", "labels"),
    [
        (nn.Softmax(1), nn.CrossEntropyLoss(), Y),
        (nn.Softmax(1), nn.NLLLoss(), Y),
        (nn.Sigmoid(), nn.BCEWithLogitsLoss(), np.eye(3)[Y]),
    ],
)
def test_probabilities_given_to_a_loss_of_logits_are_warned_of(last, loss, labels):
    with pytest.warns(FedlaneWarning, match=f"comes from .*, but {type(loss).__name__} takes"):
        harness.train(nn.Sequential(nn.Linear(4, 3), last), loss, [(X, labels)])


def test_a_loss_may_use_the_modules_parameters_and_attributes():
    def forward(self, x):
        self.activity = self.linear(x).square().mean()
        return self.linear(x)

    module = Net(forward, linear=nn.Linear(4, 3))

    def penalty():
        return sum(parameter.square().sum() for parameter in module.parameters())

    def loss(output, label):
        return F.cross_entropy(output, label) + module.activity + penalty()

    harness.assert_round_matches(module, loss, [(X, Y), (X, Y)])


def test_parameters_of_the_loss_alone_are_warned_of():
    loss = Net(lambda self, out, y: each(out * self.scale, y), scale=nn.Parameter(torch.ones(())))
    with pytest.warns(FedlaneWarning, match=r"parameters \(scale\).*stay constant"):
        models.from_torch_module(nn.Linear(4, 3), loss)


def test_a_torch_loss_serves_a_functional_model():
    module, loss = (
        nn.Linear(4, 3, bias=False),
        nn.CrossEntropyLoss(CLASS_WEIGHT, label_smoothing=0.1),
    )
    model = models.FunctionalModel(
        models.ModelWeights.from_model(module), lambda w, x, training: x @ w[0][0].T, loss
    )
    process = harness.build(model)
    state = process.next(process.initialize(), [[(X, Y)]]).state
    harness.torch_steps(module, loss, [(X, Y)])
    harness.assert_weights_equal(process.get_model_weights(state), module)


@pytest.mark.parametrize(
    ("module", "loss", "message"),
    [
        (nn.Linear, F.mse_loss, "takes a torch.nn.Module, not a class"),
        (nn.Tanh(), nn.MSELoss, r"write MSELoss\(\.\.\.\)"),
        (nn.Tanh(), "mse", "must be a torch loss.*not a str"),
        (nn.Tanh(), lambda output: output, r"must take \(output, label\)"),
        (nn.Tanh(), nn.TripletMarginLoss(), "takes more than an output and a label"),
    ],
)
def test_bad_arguments_are_refused_at_once(module, loss, message):
    with pytest.raises(ModelError, match=message):
        models.from_torch_module(module, loss)


@pytest.mark.parametrize(
    ("loss", "batch"),
    [
        (nn.CrossEntropyLoss(CLASS_WEIGHT, ignore_index=1), (X, Y[:, None].astype(float), WEIGHT)),
        (nn.MSELoss(), (X, integers(3, 6, 3))),
        (weighted, (X, Y, WEIGHT)),
        (Focal(), (X, Y, WEIGHT)),
        (losses.SparseCategoricalCrossentropy(from_logits=True), (X, Y, WEIGHT)),
    ],
)
def test_check_agrees_with_torch(loss, batch):
    module = nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5, momentum=None), nn.Linear(5, 3))
    assert models.check(models.from_torch_module(module, loss), batch, tolerance=1e-4).ok

"""Every function, module and loss against torch itself."""

import re

import numpy as np
import pytest
import torch

from fedlane._src.torch_models import names, supported
from fedlane._src.torch_models.lowerings import LOWERINGS
from fedlane._src.torch_models.views import VIEWS
from fedlane.learning import algorithms, models
from torch_models import function_cases, harness, module_cases, tables

# torch's own, about the deprecated or slow spellings that the tables include on purpose.
pytestmark = [
    pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning"),
    pytest.mark.filterwarnings("error::fedlane.errors.FedlaneWarning"),
    pytest.mark.filterwarnings("ignore:The loss depends on no trainable weight"),
    pytest.mark.filterwarnings("ignore:.*linear layer, but NLLLoss takes"),
]


@pytest.mark.parametrize("code", function_cases.CASES)
def test_function_has_torchs_values_and_gradients(code):
    harness.assert_round_matches(*tables.function_case(code), rate=1.0)


@pytest.mark.parametrize("case", module_cases.CASES, ids=lambda case: f"{case.module} {case.call}")
def test_module_trains_and_evaluates_as_in_torch(case):
    module, loss, batches = tables.module_case(case)
    harness.assert_round_matches(module, loss, batches)
    harness.assert_evaluation_matches(module, loss, batches[:1])


@pytest.mark.parametrize(("text", "shape", "kind"), module_cases.LOSS_CASES)
def test_loss_trains_as_in_torch(text, shape, kind):
    harness.assert_round_matches(*tables.loss_case(text, shape, kind))


@pytest.mark.parametrize(("code", "mean", "variance"), function_cases.RANDOM_CASES)
def test_random_function_has_its_moments_and_follows_the_seed(code, mean, variance):
    def draws(seed):
        return harness.train(*tables.random_case(code), seed=seed)[0].non_trainable[0]

    first = draws(seed=1)
    # Four standard errors. The exponential has the largest kurtosis here, 9.
    assert abs(first.mean() - mean) < 4 * np.sqrt(variance / first.size)
    assert abs(first.var() / variance - 1) < 4 * np.sqrt(8 / first.size)
    assert np.array_equal(first, draws(seed=1))
    assert not np.array_equal(first, draws(seed=2))


def test_every_entry_of_the_dispatch_tables_has_a_case(monkeypatch):
    used, dispatch_name = set(), names.dispatch_name

    def spy(*arguments):
        name = dispatch_name(*arguments)
        used.add(name if name in LOWERINGS or name in VIEWS else name.removesuffix("_"))
        return name

    monkeypatch.setattr(names, "dispatch_name", spy)
    for module, loss, batches in [
        *map(tables.function_case, function_cases.CASES),
        tables.function_case("a.cuda()"),  # Only traced: torch itself would need a GPU.
        *[tables.random_case(code) for code, _, _ in function_cases.RANDOM_CASES],
        *map(tables.module_case, module_cases.CASES),
        *[tables.loss_case(*case) for case in module_cases.LOSS_CASES],
    ]:
        spec = harness.spec_of(batches[0], rows=len(batches[0][1]))
        model = models.from_torch_module(module, loss, spec)
        harness.build(model)
        if "Transformer" in repr(module):
            algorithms.build_fed_eval(model)
    assert not (unused := {*LOWERINGS, *VIEWS} - used), " ".join(sorted(unused))


def test_every_module_that_is_listed_as_supported_has_a_case():
    rows = (
        module_cases.CASES,
        module_cases.LOSS_CASES,
        function_cases.CASES,
        function_cases.RANDOM_CASES,
    )
    tested = set(re.findall(r"nn\.(\w+)\(", repr(rows)))
    listed = supported.supported()
    assert {*listed["Modules of torch.nn"], *listed["Losses of torch.nn"]} - tested == set()
    assert all(hasattr(torch.nn, name) for name in supported.REFUSED_MODULES)

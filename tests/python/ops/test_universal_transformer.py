"""The example with shared weights, dropout and adaptive halting inside a scan."""

import re
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import fedlane as fl
from fedlane._src import structure
from ops.harness import assert_matches

SCRIPT = Path(__file__).parents[3] / "examples" / "universal_transformer.py"


def run(*arguments):
    """The test accuracy in percent, and the mean number of steps."""
    command = [sys.executable, SCRIPT, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=True, timeout=240)
    return map(float, re.search(r"([\d.]+)% .* in ([\d.]+) steps", done.stdout).groups())


def test_it_learns_to_reverse_and_to_halt_early():
    (accuracy_before, steps_before), (accuracy, steps) = run("--rounds=0"), run()
    assert accuracy_before < 15
    assert accuracy > 98
    assert steps < steps_before


def unrolled_loss(torch, example, w, symbols, labels):
    """One sequence at a time, with each position's halting decided in Python."""
    functional, width, length = torch.nn.functional, example.WIDTH, example.LENGTH
    rates = length ** -torch.linspace(-0.5, 1, width // 2, dtype=torch.float64)

    def signal(n):
        return torch.cat([torch.sin(n * rates), torch.cos(n * rates)])

    def dense(x, name):
        return torch.addmm(w[name][1], x, w[name][0])

    def block(x):
        heads = [torch.einsum("tf,fhd->htd", x, kernel) for kernel in w["attention"][:3]]
        attended = functional.scaled_dot_product_attention(*heads)
        x = x + torch.einsum("htd,hdf->tf", attended, w["attention"][3])
        x = functional.layer_norm(x, [width], *w["attention_norm"])
        x = x + dense(dense(x, "expand").relu(), "contract")
        return functional.layer_norm(x, [width], *w["transition_norm"])

    losses, counts = [], []
    for sequence, label in zip(symbols, labels, strict=True):
        states = list(w["embedding"][sequence])
        history = {position: [] for position in range(length)}
        for step in range(example.MAX_STEPS):
            x = block(torch.stack([s + signal(i) + signal(step) for i, s in enumerate(states)]))
            wishes = dense(x, "halting").sigmoid()[:, 0]
            for i, earlier in list(history.items()):
                states[i], spent = x[i], sum(wish for wish, _ in earlier)
                if spent + wishes[i] <= example.HALTING_THRESHOLD and step < example.MAX_STEPS - 1:
                    earlier.append((wishes[i], x[i]))
                    continue
                mean = sum(wish * state for wish, state in earlier) + (1 - spent) * x[i]
                error = functional.cross_entropy(dense(mean[None], "logits")[0], label[i])
                losses.append(error + example.PONDER_COST * (step + 1 + 1 - spent))
                counts.append(step + 1)
                del history[i]
    return torch.stack(losses).mean(), counts


def test_without_dropout_its_gradient_is_that_of_the_unrolled_torch_model():
    torch = pytest.importorskip("torch")
    example, rng = SimpleNamespace(**runpy.run_path(str(SCRIPT))), np.random.default_rng(0)
    weights = structure.map_leaves(
        lambda w: (w + rng.normal(0, 0.05, w.shape)).astype(np.float32),
        example.initial_weights(rng),
    )
    # Steep, so that positions halt at every possible step.
    weights["halting"][0] *= 4
    symbols = rng.integers(0, example.SYMBOLS, (6, example.LENGTH))
    labels = symbols[:, ::-1].copy()

    parameters = structure.map_leaves(lambda w: torch.tensor(w).double().requires_grad_(), weights)
    loss, counts = unrolled_loss(torch, example, parameters, *map(torch.tensor, (symbols, labels)))
    loss.backward()
    assert set(counts) == set(range(1, example.MAX_STEPS + 1))

    # With a large step, the weights' own rounding does not blur the gradient.
    rate = 1024.0
    process = fl.learning.algorithms.build_weighted_fed_avg(
        example.build_model(weights, dropout=0.0), fl.learning.optimizers.build_sgdm(rate)
    )
    state, metrics = process.next(process.initialize(), [[(symbols, labels)]])
    train = metrics["client_work"]["train"]
    np.testing.assert_allclose(
        [train["loss"], train["steps"]], [loss.item(), np.mean(counts)], 1e-5
    )
    trained = process.get_model_weights(state).trainable
    leaves = [structure.flatten(tree)[0] for tree in (weights, trained, parameters)]
    for before, after, parameter in zip(*leaves, strict=True):
        scale = parameter.grad.abs().max().item()
        assert_matches((before - after) / rate / scale, parameter.grad.numpy() / scale, 1e-4)

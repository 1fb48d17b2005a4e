"""Every op, and a model with every kind of layer, gives the same bits wherever it runs."""

import shlex

import numpy as np
import pytest

import fedlane as fl
from fedlane import nn, ops
from fedlane._src.tracing.evaluate import evaluate
from ops.cases import CASES
from ops.harness import traced_ops
from runtime.experiment import digest
from runtime.marks import needs_emulator
from runtime.processes import WORKER, probe

# No width is a multiple of a vector's, and some exceed the widest.
SHAPES = {
    "stem": (3, 3, 3, 7),
    "second_stem": (3, 3, 7, 3),
    "conv": (3, 3, 3, 18),
    "depthwise": (3, 3, 18, 1),
    "grouped": (2, 2, 9, 22),
    "transposed": (3, 3, 19, 22),
    "scale": (19,),
    "lstm": (19, 4 * 9),
    "lstm_recurrent": (9, 4 * 9),
    "gru": (18, 3 * 17),
    "gru_recurrent": (17, 3 * 17),
    "rnn": (17, 17),
    "heads": (17, 2, 5),
    "merge": (2, 5, 17),
    "logits": (17, 3),
}
NAMES = list(SHAPES)
IMAGE = (45, 41, 3)


def predict(weights, x, training):
    w, (mean, variance) = dict(zip(NAMES, weights[0], strict=True)), weights[1]
    # Before an unpadded max-pool, a convolution's gradients have kernels of their own.
    for name in "stem", "second_stem":
        x = nn.max_pool(nn.relu(nn.conv(x, w[name], padding="same")), 2)
    x = nn.conv(x, w["conv"], padding="same")
    x = nn.gelu(nn.batch_norm(x, None, None, mean, variance, training))
    x = nn.max_pool(nn.depthwise_conv(x, w["depthwise"], padding=1), 3, strides=2, padding="same")
    x = nn.group_norm(nn.conv(x, w["grouped"], dilations=2, groups=2), groups=2)
    x = nn.avg_pool(nn.conv_transpose(x, w["transposed"], strides=2), 3, padding="same")
    x = nn.adaptive_avg_pool(nn.resize(x, 5, "bilinear"), 2) + nn.adaptive_max_pool(x, 2)
    x = nn.rms_norm(x.reshape(len(x), 4, -1), w["scale"])
    dropping = {"dropout": 0.1, "training": training}
    lstm, mask = (w["lstm"], w["lstm_recurrent"]), x[..., 0] > 0
    x, _ = nn.bidirectional(nn.lstm, x, lstm, lstm, mask=mask, recurrent_dropout=0.1, **dropping)
    x, _ = nn.gru(x, w["gru"], w["gru_recurrent"])
    x, _ = nn.simple_rnn(x, w["rnn"], w["rnn"].T)

    def block(x, _):
        kernels = [w["heads"]] * 3 + [w["merge"]]
        return x + nn.multi_head_attention(x, x, x, kernels, causal=True, **dropping), None

    return ops.scan(block, x, length=2)[0].mean(1) @ w["logits"]


def initial_weights():
    rng = np.random.default_rng(0)
    trainable = [rng.uniform(-0.3, 0.3, shape).astype(np.float32) for shape in SHAPES.values()]
    return trainable, [np.zeros(18, np.float32), np.ones(18, np.float32)]


def train(seed=7):
    model = fl.learning.models.FunctionalModel(
        initial_weights=initial_weights(),
        predict_on_batch_fn=predict,
        loss_fn=fl.learning.losses.SparseCategoricalCrossentropy(from_logits=True),
    )
    sgd = fl.learning.optimizers.build_sgdm(0.1)
    process = fl.learning.algorithms.build_weighted_fed_avg(model, sgd, seed=seed)
    rng = np.random.default_rng(1)
    clients = [
        [(rng.normal(size=(size, *IMAGE)), rng.integers(0, 3, size)) for size in sizes]
        for sizes in ([12, 2], [2], [2, 2], [2], [12])
    ]
    state = process.initialize()
    # The second round has fewer clients than threads.
    for cohort in (clients, clients[:1]):
        state, _ = process.next(state, cohort)
    final = process.get_model_weights(state)
    for before, after in zip(initial_weights()[0], final.trainable, strict=True):
        assert np.isfinite(after).all() and not np.array_equal(before, after)
    return digest(state), [weight.tobytes() for weight in final.non_trainable]


@pytest.fixture(scope="module")
def expected():
    with fl.backends.local(threads=1):
        return train()


def test_the_model_reaches_the_ops_and_draws_random_numbers(expected):
    found = traced_ops(lambda x: predict(initial_weights(), x, False), np.zeros((2, *IMAGE), "f"))
    assert {"conv", "conv_transpose", "max_pool", "sum_pool", "scan"} <= set(found)
    with fl.backends.profile() as profile:
        assert train(seed=8) != expected
    kernels = " ".join(kernel.name for kernel in profile.kernels)
    assert "pooled_conv_kernel_gradient" in kernels
    assert "pooled_conv_transpose" in kernels


@pytest.mark.parametrize("threads", [1, 2, 7])
def test_thread_count(expected, threads):
    with fl.backends.local(threads=threads):
        assert train() == expected


@needs_emulator
def test_an_emulated_broadwell(expected, monkeypatch):
    monkeypatch.setenv("FEDLANE_WORKER", shlex.join(["qemu-x86_64", "-cpu", "Broadwell", WORKER]))
    with fl.backends.local() as backend:
        assert train() == expected
        assert backend.workers[0].isa == "avx2"


def on_each_tier(compute):
    if probe()["isa"] != "avx512":
        pytest.skip("this host has no AVX-512, so the two tiers were not compared")
    for isa in ("avx2", "avx512"):
        with fl.backends.local(isa=isa) as backend:
            result = compute()
            assert backend.workers[0].isa == isa
        yield result


def test_avx2_and_avx512(expected):
    assert list(on_each_tier(train)) == [expected, expected]


def test_every_op_and_gradient_on_avx2_and_avx512():
    def bits(case):
        results = [*evaluate(case.traced, *case.arrays)]
        if case.maps_floats_to_floats:
            results += evaluate(case.traced_gradient, *case.arrays)
        # Where two NaNs meet, either may come out.
        return [np.where(y == y, y, np.nan).tobytes() for y in results]

    narrow, wide = on_each_tier(lambda: [bits(case) for case in CASES])
    assert [str(case) for case, a, b in zip(CASES, narrow, wide, strict=True) if a != b] == []

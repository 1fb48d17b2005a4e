"""The built-in optimizers against their papers' formulas in float64, alone and in a round."""

import pickle

import numpy as np
import pytest

import fedlane as fl
import manual
from fedlane.errors import ModelError
from fedlane.learning import algorithms, models, optimizers
from learning import papers, reference, small

SHAPES = [(), (5,), (4, 19), (2, 3, 5)]


def sgd(rate, momentum=0.0, nesterov=False):
    def step(t, w, g, s):
        s["m"] = momentum * s.get("m", 0) + g
        return w - rate * (g + momentum * s["m"] if nesterov else s["m"])

    return step


def adam(rate, b1=0.9, b2=0.999, epsilon=1e-7, shrink=0.0, yogi_from=None):
    def step(t, w, g, s):
        s["m"] = b1 * s.get("m", 0) + (1 - b1) * g
        v = s.get("v", yogi_from or 0)
        s["v"] = v - (1 - b2) * (v - g**2 if yogi_from is None else np.sign(v - g**2) * g**2)
        correction = np.sqrt(1 - b2**t) / (1 - b1**t)
        return w - rate * (correction * s["m"] / (np.sqrt(s["v"]) + epsilon) + shrink * w)

    return step


def adagrad(rate, first=0.1, epsilon=1e-7):
    def step(t, w, g, s):
        s["v"] = s.get("v", first) + g**2
        return w - rate * g / np.sqrt(s["v"] + epsilon)

    return step


def rmsprop(rate, decay=0.9, epsilon=1e-7):
    def step(t, w, g, s):
        s["v"] = decay * s.get("v", 0) + (1 - decay) * g**2
        return w - rate * g / (np.sqrt(s["v"]) + epsilon)

    return step


def adafactor(rate, power=-0.8, e1=1e-30, e2=1e-3, clip=1.0, relative=True):
    def rms(x):
        return np.sqrt(np.mean(x**2))

    def step(t, w, g, s):
        def average(key, value):
            s[key] = (1 - t**power) * s.get(key, 0) + t**power * value
            return s[key]

        if g.ndim < 2:
            v = average("v", g**2 + e1)
        else:
            r = average("r", np.mean(g**2 + e1, -1, keepdims=True))
            v = r / r.mean(-2, keepdims=True) * average("c", np.mean(g**2 + e1, -2, keepdims=True))
        u = g / np.sqrt(v)
        size = max(e2, rms(w)) * min(rate, t**-0.5 if relative else t**0.5)
        return w - size * u / max(1, rms(u) / clip)

    return step


def decayed(step, strength=0.3):
    return lambda t, w, g, s: step(t, w, g + strength * w, s)


o = optimizers
# The large epsilons show where in the formula each one goes.
CASES = {
    "sgd": (o.build_sgdm(), sgd(0.01)),
    "nesterov": (o.build_sgdm(0.1, 0.8, nesterov=True), sgd(0.1, 0.8, True)),
    "sgd-decay": (o.build_sgdm(0.1, weight_decay=0.3), decayed(sgd(0.1))),
    "momentum-decay": (o.build_sgdm(0.1, 0.8, weight_decay=0.3), decayed(sgd(0.1, 0.8))),
    "adam": (o.build_adam(0.1), adam(0.1)),
    "adam-decay": (
        o.build_adam(0.1, 0.8, 0.7, 0.1, weight_decay=0.3),
        decayed(adam(0.1, 0.8, 0.7, 0.1)),
    ),
    "adamw": (o.build_adamw(0.1), adam(0.1, shrink=0.004)),
    "adamw-options": (o.build_adamw(0.1, 0.8, 0.7, 0.1, 0.3), adam(0.1, 0.8, 0.7, 0.1, 0.3)),
    "adagrad": (o.build_adagrad(0.1), adagrad(0.1)),
    "adagrad-options": (
        o.build_adagrad(0.1, 0.5, 0.2, weight_decay=0.3),
        decayed(adagrad(0.1, 0.5, 0.2)),
    ),
    "rmsprop": (o.build_rmsprop(0.1), rmsprop(0.1)),
    "rmsprop-options": (
        o.build_rmsprop(0.1, 0.7, 0.2, weight_decay=0.3),
        decayed(rmsprop(0.1, 0.7, 0.2)),
    ),
    "yogi": (o.build_yogi(0.1), adam(0.1, epsilon=1e-3, yogi_from=1e-6)),
    "yogi-options": (
        o.build_yogi(0.1, 0.8, 0.7, 0.1, 0.5, weight_decay=0.3),
        decayed(adam(0.1, 0.8, 0.7, 0.1, yogi_from=0.5)),
    ),
    "adafactor": (o.build_adafactor(0.6), adafactor(0.6)),
    "adafactor-options": (
        o.build_adafactor(
            0.6,
            beta_2_decay=-0.5,
            epsilon_1=0.1,
            epsilon_2=0.9,
            clip_threshold=0.7,
            relative_step=False,
        ),
        adafactor(0.6, -0.5, 0.1, 0.9, 0.7, False),
    ),
}


def draw(seed):
    rng = np.random.default_rng(seed)
    return [rng.normal(size=shape).astype(np.float32) for shape in SHAPES]


def in_float64(arrays):
    return [np.asarray(array, np.float64) for array in arrays]


def take_steps(optimizer, count=5):
    state, weights = optimizer.initialize(draw(0)), draw(0)
    for t in range(1, count + 1):
        state, weights = optimizer.next(state, weights, draw(t))
    return state, weights


def expected_steps(step, clip=lambda gradients: gradients):
    weights, slots = in_float64(draw(0)), [{} for _ in SHAPES]
    for t in range(1, 6):
        gradients = clip(in_float64(draw(t)))
        weights = [step(t, *each) for each in zip(weights, gradients, slots, strict=True)]
    return weights


def assert_close(actual, expected):
    np.testing.assert_allclose(papers.vector(actual), papers.vector(expected), 1e-5, 1e-6)


@pytest.mark.parametrize("case", CASES)
def test_steps_on_arrays_follow_the_formula(case):
    optimizer, step = CASES[case]
    assert_close(take_steps(optimizer)[1], expected_steps(step))


@pytest.mark.parametrize("case", [name for name in CASES if "-" in name or name == "nesterov"])
def test_clients_start_afresh_and_the_server_keeps_its_state(case):
    optimizer, step = CASES[case]
    weights = in_float64(small.network_weights())
    server_slots = [{} for _ in weights]
    for number in (1, 2, 3):
        local, slots = weights, [{} for _ in weights]
        for t, (x, y) in enumerate(papers.DATA["a"], 1):
            gradients = reference.loss_and_gradients(local, x.astype(np.float64), y)[1]
            local = [step(t, *each) for each in zip(local, gradients, slots, strict=True)]
        pairs = zip(weights, local, server_slots, strict=True)
        weights = [step(number, w, w - end, slot) for w, end, slot in pairs]
    process = algorithms.build_weighted_fed_avg(small.network(), optimizer, optimizer)
    assert_close(papers.run(process, rounds="aaa").global_model_weights.trainable, weights)


def scaled(gradients, limit):
    return [g * min(1, limit / np.linalg.norm(papers.vector(gradients))) for g in gradients]


@pytest.mark.parametrize(
    ("limit", "clip"),
    [
        ({"value": 0.5}, lambda gs: [np.clip(g, -0.5, 0.5) for g in gs]),
        ({"norm": 3}, lambda gs: [scaled([g], 3)[0] for g in gs]),
        ({"global_norm": 3}, lambda gs: scaled(gs, 3)),
    ],
    ids=["value", "norm", "global_norm"],
)
def test_gradients_are_clipped_before_the_weight_decay(limit, clip):
    optimizer, step = CASES["momentum-decay"]
    assert_close(take_steps(o.clip_gradients(optimizer, **limit))[1], expected_steps(step, clip))
    loose = o.clip_gradients(optimizer, **dict.fromkeys(limit, 1000))
    small.assert_same_bits(take_steps(loose)[1], take_steps(optimizer)[1])
    zeros = [np.zeros(3, np.float32)]
    assert not loose.next(loose.initialize(zeros), zeros, zeros)[1][0].any()


@pytest.mark.parametrize(
    ("optimizer", "expected"),
    [
        (o.build_sgdm(0.01), [0.98, 0.96, 0.94, 0.92]),
        (o.build_sgdm(0.01, 0.5), [0.98, 0.95, 0.915, 0.8775]),
        (o.build_adam(0.1, 0.9, 0.999, 0.0), [0.9, 0.8, 0.7, 0.6]),
        (o.build_adagrad(0.01, 0.0, 0.0), [0.99, 0.9829289, 0.9771554, 0.9721554]),
    ],
    ids=repr,
)
def test_the_values_in_tffs_own_tests(optimizer, expected):
    state, weight = optimizer.initialize(np.float32), 1.0
    for value in expected:
        state, weight = optimizer.next(state, weight, 2.0)
        np.testing.assert_allclose(weight, value, 1e-6, 1e-6)


@pytest.mark.parametrize(
    ("optimizer", "expected"),
    [
        (o.build_sgdm(0.01, 0.5), [0.98, 0.95, 0.915, 0.8775]),
        (o.build_adam(0.1, epsilon=0), [0.9, 0.8, 0.7, 0.6]),
    ],
)
def test_tffs_values_beside_a_weight_without_a_gradient(optimizer, expected):
    weights = {"skipped": np.float32(1), "w": np.ones(2, np.float32)}
    state = optimizer.initialize(weights)
    for value in expected:
        state, weights = optimizer.next(state, weights, {"w": [2, 2], "skipped": None})
        np.testing.assert_allclose(weights["w"], value, atol=1e-6)
    assert (weights["skipped"], state["accumulator"][0]) == (1, 0)


@pytest.mark.parametrize(
    ("case", "keys"),
    [
        ("adamw", "beta_1 beta_2 epsilon weight_decay step accumulator preconditioner"),
        ("adagrad", "epsilon preconditioner"),
        ("rmsprop", "decay epsilon preconditioner"),
        ("yogi", "beta_1 beta_2 epsilon step accumulator preconditioner"),
        ("adafactor", "beta_2_decay epsilon_1 epsilon_2 clip_threshold step moments"),
    ],
)
def test_a_weight_without_a_gradient_keeps_its_value_and_its_slots(case, keys):
    optimizer = CASES[case][0]
    state, weights = take_steps(optimizer, 1)
    assert list(state) == ["learning_rate", *keys.split()]
    gradients = draw(2)
    full_state, full = optimizer.next(state, weights, gradients)
    after, moved = optimizer.next(state, weights, [*gradients[:2], None, gradients[3]])
    for actual, before, stepped in [
        (moved, weights, full),
        *[(after[k], state[k], full_state[k]) for k in state if isinstance(state[k], list)],
    ]:
        small.assert_same_bits(actual, [*stepped[:2], before[2], stepped[3]])


@pytest.mark.parametrize(
    "wrap",
    [
        lambda inner: inner,
        lambda inner: o.clip_gradients(inner, norm=9),
        lambda inner: o.schedule_learning_rate(inner, lambda step: 0.1),
    ],
    ids=["plain", "clipped", "scheduled"],
)
def test_a_client_does_not_decay_a_weight_that_the_loss_ignores(wrap):
    model = models.FunctionalModel(
        ([np.float32(1), np.float32(1)], []), lambda w, x, training: w[0][0] * x, lambda out, y: out
    )
    process = algorithms.build_weighted_fed_avg(model, wrap(o.build_sgdm(0.1, weight_decay=0.5)))
    state, _ = process.next(process.initialize(), [[(np.ones(1), np.ones(1))]])
    assert_close(state.global_model_weights.trainable, [0.85, 1])


def test_adafactor_where_a_row_and_a_column_have_no_gradient():
    optimizer, step = CASES["adafactor"]
    weight, gradient = draw(0)[2], draw(1)[2]
    gradient[1] = gradient[:, 2] = 0
    state, moved = optimizer.next(optimizer.initialize(weight), weight, gradient)
    assert_close(moved, step(1, *in_float64([weight, gradient]), {}))
    assert {key: value.shape for key, value in state["moments"][0].items()} == {
        "r": (4,),
        "c": (19,),
    }


def test_hparams_of_an_optimizer_alone():
    optimizer = o.clip_gradients(o.build_rmsprop(0.5, 0.25, 0.125), value=2)
    state = optimizer.initialize(draw(0))
    before = pickle.dumps(state)
    first = {"clip_value": 2, "learning_rate": 0.5, "decay": 0.25, "epsilon": 0.125}
    assert optimizer.get_hparams(state) == first
    edited = optimizer.set_hparams(state, {"learning_rate": 0.1, "clip_value": 0.3})
    assert pickle.dumps(state) == before
    built = o.clip_gradients(o.build_rmsprop(0.1, 0.25, 0.125), value=0.3)
    small.assert_same_bits(optimizer.next(edited, draw(0), draw(1)), take_steps(built, 1))
    for wrong, message in [({"momentum": 0.9}, "'momentum'"), ({"decay": 2}, "between 0 and 1")]:
        with pytest.raises(ModelError, match=message):
            optimizer.set_hparams(state, wrong)
    with pytest.raises(ModelError, match="lacks 'clip_value'"):
        optimizer.get_hparams(o.build_sgdm().initialize(np.float32))


def test_set_hparams_equals_building_so_and_compiles_nothing(monkeypatch):
    def build(decay, limit, beta):
        client = o.clip_gradients(o.build_adamw(0.01, weight_decay=decay), global_norm=limit)
        return algorithms.build_weighted_fed_avg(
            small.network(), client, o.build_yogi(0.1, beta), seed=0
        )

    expected = papers.run(build(0.5, 0.2, 0.5), rounds=["ab"])
    process = build(0.1, 5.0, 0.9)
    papers.run(process, rounds=["ab"])
    hparams = {
        "client_work": {"weight_decay": 0.5, "global_clip_norm": 0.2},
        "finalizer": {"beta_1": 0.5},
    }
    # The worker compiles only what comes to it under a new id.
    monkeypatch.setattr(fl._src.runtime.job.Cached, "__init__", None)
    edited = process.set_hparams(process.initialize(), hparams)
    small.assert_same_bits(papers.run(process, edited, ["ab"]), expected)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: o.build_sgdm(0.1, nesterov=True), "needs a momentum"),
        (lambda: o.build_sgdm(0.1, 0.9, nesterov="yes"), "True or False"),
        (lambda: o.build_adam(0.1, weight_decay=-1), "weight_decay must be at least 0"),
        (lambda: o.build_adagrad(0.1, -1), "initial_preconditioner_value must be at least 0"),
        (lambda: o.build_yogi(0.1, beta_2=1), "less than 1"),
        (lambda: o.build_adafactor(0.1, beta_2_decay=0.8), "beta_2_decay must be"),
        (lambda: o.build_adafactor(0.1, clip_threshold=0), "above 0"),
        (lambda: o.clip_gradients(o.build_sgdm()), "exactly one"),
        (lambda: o.clip_gradients(o.build_sgdm(), value=1, norm=1), "exactly one"),
        (lambda: o.clip_gradients(o.build_sgdm(), norm=0), "above 0"),
        (lambda: o.clip_gradients(o.build_sgdm, norm=1), "not a function"),
        (lambda: o.clip_gradients(o.clip_gradients(o.build_sgdm(), norm=1), norm=2), "already"),
        (lambda: small.fed_avg(server=o.build_yogi), "such as build_sgdm"),
    ],
)
def test_what_makes_no_sense_is_refused(build, message):
    with pytest.raises(ModelError, match=message):
        build()


def test_the_code_of_the_page_runs():
    names = manual.run("optimizers")
    assert_close(names["weights"]["kernel"], 1 - 0.01 * np.eye(2) / np.sqrt(1.1))

"""Federated averaging against float64 NumPy."""

import functools
from collections import OrderedDict

import numpy as np
import pytest

import fedlane as fl
from fedlane.learning import ClientWeighting, LoopImplementation, algorithms, models, optimizers
from learning import reference, small

OPTIMIZERS = {
    "sgd": (optimizers.build_sgdm, reference.Sgd, (0.1,)),
    "sgd_at_1": (optimizers.build_sgdm, reference.Sgd, (1.0,)),
    "momentum": (optimizers.build_sgdm, reference.Sgd, (0.05, 0.9)),
    "adam": (optimizers.build_adam, reference.Adam, (0.01,)),
    # An epsilon this large shows where in the formula it goes.
    "tuned_adam": (optimizers.build_adam, reference.Adam, (0.02, 0.8, 0.95, 1e-2)),
}
BUILDERS = {
    "by_examples": algorithms.build_weighted_fed_avg,
    "uniform": functools.partial(
        algorithms.build_weighted_fed_avg, client_weighting=ClientWeighting.UNIFORM
    ),
    "unweighted": algorithms.build_unweighted_fed_avg,
}


@pytest.mark.parametrize("weighting", BUILDERS)
@pytest.mark.parametrize(
    ("client", "server"),
    [
        ("sgd", "sgd_at_1"),
        ("momentum", "sgd_at_1"),
        ("adam", "sgd_at_1"),
        ("sgd", "momentum"),
        ("sgd", "adam"),
        ("tuned_adam", "momentum"),
        ("momentum", "tuned_adam"),
    ],
)
def test_weights_agree_with_float64_numpy(weighting, client, server):
    counts = [(23, 1, 7, 40, 12), (5, 31), (9,), (2, 18, 11, 3, 26, 6, 14)]
    data = [[small.rows(count, seed) for count in cohort] for seed, cohort in enumerate(counts)]
    batches = [
        [[(x[i : i + 5], y[i : i + 5]) for i in range(0, len(x), 5)] for x, y in cohort]
        for cohort in data
    ]
    chosen = OPTIMIZERS[client], OPTIMIZERS[server]
    expected = reference.fed_avg(
        small.network_weights(),
        batches,
        *[functools.partial(kind, *settings) for _, kind, settings in chosen],
        weighted=weighting == "by_examples",
    )
    process = BUILDERS[weighting](small.network, *[build(*args) for build, _, args in chosen])

    state = process.initialize()
    for cohort, (weights, loss) in zip(data, expected, strict=True):
        state, metrics = process.next(state, [small.dataset(x, y, batch=5) for x, y in cohort])
        for actual, wanted in zip(process.get_model_weights(state).trainable, weights, strict=True):
            np.testing.assert_allclose(actual, wanted, rtol=0, atol=1e-5)
        train = metrics["client_work"]["train"]
        assert train["loss"] == pytest.approx(loss, abs=1e-5)
        assert train["num_examples"] == sum(len(x) for x, _ in cohort)
        assert train["num_batches"] == sum(-(-len(x) // 5) for x, _ in cohort)


@pytest.mark.parametrize(
    ("weighting", "divisor"), [("by_examples", "mean_weight"), ("unweighted", "mean_count")]
)
def test_metrics_have_the_structure_of_tff(weighting, divisor):
    process = BUILDERS[weighting](small.network(), lambda: optimizers.build_sgdm(0.1))
    output = process.next(process.initialize(), small.clients(6, 3))

    assert isinstance(process, fl.learning.templates.LearningProcess)
    assert isinstance(output, fl.learning.templates.LearningProcessOutput)
    train = output.metrics["client_work"]["train"]
    small.assert_same_bits(
        output.metrics,
        OrderedDict(
            distributor=(),
            client_work=OrderedDict(
                train=OrderedDict(
                    sparse_categorical_accuracy=np.float32(train["sparse_categorical_accuracy"]),
                    loss=np.float32(train["loss"]),
                    num_examples=np.int64(9),
                    num_batches=np.int64(3),
                )
            ),
            aggregator=OrderedDict([("mean_value", ()), (divisor, ())]),
            finalizer=OrderedDict(update_non_finite=np.int32(0)),
        ),
    )
    assert all(isinstance(value, np.generic) for value in train.values())


def test_repeats_count_in_a_clients_weight():
    (x, y), other = small.rows(4), small.dataset(*small.rows(4, seed=1))
    repeated, _ = small.train_once(None, [small.dataset(x, y).repeat(3), other])
    copied, _ = small.train_once(None, [small.dataset(np.tile(x, (3, 1)), np.tile(y, 3)), other])
    small.assert_same_bits(repeated, copied)


def test_accepted_options_give_the_same_round():
    expected = small.train_once(None, small.clients(6, 3))
    for options in (
        {"loop_implementation": LoopImplementation.DATASET_ITERATOR},
        {"metrics_aggregator": fl.learning.metrics.sum_then_finalize},
        {"server": lambda: optimizers.build_sgdm(1.0, momentum=0.0)},
    ):
        small.assert_same_bits(small.train_once(None, small.clients(6, 3), **options), expected)


def test_nested_weights_keep_their_structure():
    w1, b1, w2, b2 = small.network_weights()

    def predict(weights, x, training):
        hidden, head = weights.trainable["hidden"], weights.trainable["head"]
        x = x * weights.non_trainable["scale"]
        return small.predict(([hidden["w"], hidden["b"], *head], []), x, training)

    nested = {"hidden": {"w": w1, "b": b1}, "head": (w2, b2)}, {"scale": np.ones(13)}
    model = small.network(initial_weights=nested, predict_on_batch_fn=predict)
    server = optimizers.build_adam(0.1)
    actual, _ = small.train_once(model, small.clients(6, 3), server=server)

    (w1, b1, w2, b2), _ = small.train_once(None, small.clients(6, 3), server=server)[0]
    expected = {"hidden": {"w": w1, "b": b1}, "head": (w2, b2)}, {"scale": np.ones(13, np.float32)}
    small.assert_same_bits(actual, models.ModelWeights(*expected))


def test_an_unused_weight_keeps_its_value():
    model = small.network(
        initial_weights=([*small.network_weights(), np.full(3, 7.0)], []),
        predict_on_batch_fn=lambda w, x, training: small.predict((w[0][:4], []), x, training),
    )
    weights, _ = small.train_once(model, small.clients(6), server=optimizers.build_adam(0.1))
    assert weights.trainable[4].tolist() == [7, 7, 7]
    assert not np.array_equal(weights.trainable[0], small.network_weights()[0])


def test_batch_norm_statistics_are_averaged_past_the_server_optimizer():
    def predict(weights, x, training):
        (scale, offset), (mean, variance, _) = weights
        return fl.nn.batch_norm(x, scale, offset, mean, variance, training, momentum=0.75)

    ones, zeros, constant = np.ones(13), np.zeros(13), np.array([2**30 + 1, 3])
    model = small.network(
        initial_weights=([ones, zeros], [zeros, ones, constant]), predict_on_batch_fn=predict
    )
    data = [small.rows(count) for count in (10, 3)]
    weights, _ = small.train_once(
        model, [small.dataset(x, y) for x, y in data], server=optimizers.build_adam(0.5)
    )

    ends = []
    for x, _ in data:
        statistics = np.stack([zeros, ones])
        for batch in np.split(x.astype(np.float64), range(4, len(x), 4)):
            statistics = 0.75 * statistics + 0.25 * np.stack([batch.mean(0), batch.var(0)])
        ends.append(statistics)
    expected = np.average(ends, axis=0, weights=[10, 3])
    np.testing.assert_allclose(weights.non_trainable[:2], expected, atol=1e-6)
    small.assert_same_bits(weights.non_trainable[2], constant.astype(np.int32))

    x, y = data[0]
    scale, offset = weights.trainable
    log_p = reference.log_softmax((x - expected[0]) / np.sqrt(expected[1] + 1e-3) * scale + offset)
    weights.assign_weights_to(model)
    loss = small.evaluate(model, [small.dataset(x, y)])["loss"]
    assert loss == pytest.approx(-log_p[np.arange(10), y].mean(), abs=1e-5)


def dropout_masks(cohort, rounds=1, seed=0):
    """For each round, the sum over a client's batches of dropout applied to ones."""
    model = models.FunctionalModel(
        ([np.zeros(4000)], []),
        lambda weights, x, training: fl.nn.dropout(weights[0][0] * x, 0.25, training),
        lambda output, label: -fl.ops.sum(output),
    )
    process = small.fed_avg(model, rate=1.0, seed=seed)
    state, masks = process.initialize(), []
    for _ in range(rounds):
        state, _ = process.next(process.set_model_weights(state, model.initial_weights), cohort)
        masks.append(process.get_model_weights(state).trainable[0] * 0.75)
    return masks


ONE_BATCH = [(np.ones((1, 1), np.float32), np.zeros(1))]


def test_dropout_draws_anew_for_each_seed_round_client_and_batch():
    first, second = dropout_masks([ONE_BATCH], rounds=2)
    assert set(np.round(first, 5)) == {0, 1}
    assert first.mean() == pytest.approx(0.75, abs=0.03)
    # Two independent masks differ at 2 * 0.25 * 0.75 of their elements.
    for difference in (
        first != second,
        first != dropout_masks([ONE_BATCH], seed=1)[0],
        np.isclose(dropout_masks([ONE_BATCH, ONE_BATCH])[0], 0.5),
        np.isclose(dropout_masks([ONE_BATCH * 2])[0], 1),
    ):
        assert difference.mean() == pytest.approx(0.375, abs=0.03)
    small.assert_same_bits(dropout_masks([ONE_BATCH])[0], first)

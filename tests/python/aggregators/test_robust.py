"""The robust rules against their papers' formulas in float64."""

import numpy as np
import pytest

from aggregators.alone import bytes_sent, create, normal, once
from fedlane import aggregators
from fedlane.aggregators import (
    GeometricMedianFactory,
    KrumFactory,
    MeanFactory,
    MedianFactory,
    SecureSumFactory,
    TrimmedMeanFactory,
    clipping_factory,
)
from fedlane.errors import FedlaneWarning, ModelError
from fedlane.learning import algorithms, optimizers
from learning import papers, reference, small


def trimmed_mean(x, fraction):
    trim = int(fraction * len(x))
    return np.sort(x, 0)[trim : len(x) - trim].mean(0)


def krum(x, faulty, selected):
    squares = np.sort(((x[:, None] - x) ** 2).sum(2), 1)[:, 1:]
    scores = squares[:, : len(x) - faulty - 2].sum(1)
    return x[np.argsort(scores, kind="stable")[: selected or len(x) - faulty]].mean(0)


def weiszfeld(x, steps, weights=1):
    point = np.median(x, 0)
    for _ in range(steps):
        point = np.average(x, 0, weights / np.maximum(np.linalg.norm(x - point, axis=1), 1e-6))
    return point


RULES = {
    "median": (MedianFactory(), lambda x: np.median(x, 0)),
    "trimmed mean": (TrimmedMeanFactory(0.25), lambda x: trimmed_mean(x, 0.25)),
    "Krum": (KrumFactory(1), lambda x: krum(x, 1, 1)),
    "Multi-Krum": (KrumFactory(1, 3), lambda x: krum(x, 1, 3)),
    "Multi-Krum of n - f": (KrumFactory(1, None), lambda x: krum(x, 1, None)),
    "geometric median": (GeometricMedianFactory(), lambda x: weiszfeld(x, 5)),
}
every_rule = pytest.mark.parametrize(("factory", "formula"), RULES.values(), ids=RULES)


@every_rule
def test_a_rule_follows_its_formula_past_huge_and_non_finite_clients(factory, formula):
    process = create(factory, [np.zeros((2, 3)), np.zeros(0), np.zeros(20)])

    def aggregate(x):
        values = [[row[:6].reshape(2, 3), row[:0], row[6:]] for row in x]
        return papers.vector(process.next(process.initialize(), values).result)

    for size, huge in ((5, 1), (8, 1e25), (13, 3e38), (40, -3e38)):
        # Far from zero, where distances through products would cancel.
        x = normal(size, 26, seed=size) + 1000
        x[0] = huge
        expected = formula(x.astype(np.float64))
        np.testing.assert_allclose(aggregate(x), expected, 1e-3 if abs(huge) > 1e38 else 1e-6)
        assert np.abs(expected - 1000).max() < 5
        with pytest.warns(FedlaneWarning, match="not finite: client 2"):
            with_bad = aggregate(np.insert(x, 2, np.nan, axis=0))
        np.testing.assert_allclose(with_bad, aggregate(x), 1e-6)


@pytest.mark.parametrize("name", RULES)
def test_a_rule_copes_with_few_clients(name):
    factory, x = RULES[name][0], np.float32([[1, -2], [3, -4]])
    assert not np.isfinite(once(factory, [], value_type=x[0])[0]).any()
    np.testing.assert_array_equal(once(factory, x[:1])[0], x[0])
    np.testing.assert_array_equal(once(factory, x)[0], x[0] if "Krum" in name else [2, -3])
    np.testing.assert_allclose(once(factory, np.full((4, 2), 3e38, "f"))[0], 3e38, 1e-6)
    assert bytes_sent(factory, x) == 16


@every_rule
def test_a_weighted_builder_gives_each_client_one_vote(factory, formula):
    process = small.fed_avg(model_aggregator=clipping_factory(100.0, factory))
    state, w = process.initialize(), papers.first_weights()
    for _ in range(3):
        state, _ = process.next(state, papers.DATA)
        ends = [papers.descend(w, data, reference.Sgd(0.1)) for data in papers.DATA.values()]
        w = w - formula(w - np.array(ends))
        papers.assert_close(papers.trainable(state), w)


def test_a_collected_median_follows_the_cohort_and_omits_those_left_out():
    process = MedianFactory().create(np.zeros((2, 3)))
    state, rng = process.initialize(), np.random.default_rng(0)
    for size in (3, 1, 8, *range(2, 22), 3):
        values = rng.normal(size=(size, 2, 3)).astype(np.float32)
        np.testing.assert_allclose(process.next(state, values).result, np.median(values, 0), 1e-6)
    values[1, 0, 0] = -np.inf
    with pytest.warns(FedlaneWarning, match="not finite: client 1"):
        np.testing.assert_allclose(process.next(state, values).result, values[::2].mean(0), 1e-6)
    assert not np.isfinite(process.next(state, []).result).any()


def test_fed_avg_takes_the_median_of_the_clipped_updates():
    cohort = small.clients(5, 9, 14)
    start = small.network_weights()
    factory = clipping_factory(0.3, MedianFactory())
    process = algorithms.build_unweighted_fed_avg(
        small.network, optimizers.build_sgdm(0.1), model_aggregator=factory
    )
    for size in (3, 2):
        state, metrics = process.next(process.initialize(), cohort[:size], per_client="weights")
        deltas = [
            [
                w.astype(np.float64) - first
                for w, first in zip(entry["weights"][0], start, strict=True)
            ]
            for entry in metrics["per_client"].values()
        ]
        norms = np.array([np.sqrt(sum((d**2).sum() for d in delta)) for delta in deltas])
        assert metrics["aggregator"]["clipped_count"] == (norms > 0.3).sum() > 0
        for i, weight in enumerate(state.global_model_weights.trainable):
            clipped = [d[i] * min(1, 0.3 / norm) for d, norm in zip(deltas, norms, strict=True)]
            np.testing.assert_allclose(weight, start[i] + np.median(clipped, 0), atol=1e-6)


def test_a_round_without_clients_takes_no_step():
    process = small.fed_avg(server=optimizers.build_sgdm(1.0, 0.9), model_aggregator=KrumFactory(1))
    before = papers.run(process, rounds=["abc"])
    after, metrics = process.next(before, [])
    small.assert_same_bits(after.global_model_weights, before.global_model_weights)
    assert metrics["aggregator"] == {"num_faulty": 0, "num_selected": 0}


def test_krum_tolerates_what_a_small_round_allows():
    result, measured = once(KrumFactory(2, 4), [9.0, 9.0, 0.0, 1.0, 2.0])
    assert (result, measured) == (pytest.approx(1), {"num_faulty": 1, "num_selected": 3})


def test_the_trimmed_count_is_that_of_exact_arithmetic():
    assert once(TrimmedMeanFactory(0.29), np.arange(100.0))[1] == {"trimmed_per_end": 29}
    assert once(TrimmedMeanFactory(0.0), [1.0, 2.0, 6.0])[0] == pytest.approx(3)


def test_the_geometric_median_is_the_fermat_point_and_may_be_weighted():
    corners = np.float32([[0, 0], [1, 0], [0, 1], [1, 0.2]])
    # Of a convex quadrilateral, it is where the diagonals cross.
    np.testing.assert_allclose(once(GeometricMedianFactory(200), corners)[0], [5 / 6, 1 / 6], 1e-4)
    x, weights = normal(6, 9), np.float32([1, 5, 0, 2, 3, 1])
    result, _ = once(GeometricMedianFactory.weighted(4), x, weights)
    np.testing.assert_allclose(result, weiszfeld(x.astype(np.float64), 4, weights), atol=1e-6)


SECURE_NORM = aggregators.PrivateQuantileEstimationProcess.no_noise(
    1.0, 0.5, 0.2, secure_estimation=True
)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: SecureSumFactory(MedianFactory()), "learns only the total"),
        (lambda: MeanFactory(MedianFactory(), SecureSumFactory(9.0)), "the median is an average"),
        (lambda: MeanFactory(aggregators.HadamardTransformFactory(KrumFactory(1))), "Krum is an"),
        (lambda: clipping_factory(SECURE_NORM, KrumFactory(1)), "Krum needs to see"),
        (lambda: clipping_factory(1.0, MedianFactory(), SecureSumFactory(1)), "needs to see"),
        (lambda: TrimmedMeanFactory(0.5), "less than 0.5"),
        (lambda: KrumFactory(0.2), "num_faulty must be an integer"),
        (lambda: GeometricMedianFactory(smoothing=0), "smoothing must be positive"),
        (lambda: MedianFactory().create(np.int32), "median needs floats"),
    ],
)
def test_mistakes_are_refused(mistake, message):
    with pytest.raises(ModelError, match=message):
        mistake()

"""Sums and means, alone and inside clipping, and what every factory takes and refuses."""

from collections import OrderedDict

import numpy as np
import pytest

from fedlane.aggregators import MeanFactory, SumFactory, UnweightedMeanFactory, clipping_factory
from fedlane.errors import DataError, ModelError
from fedlane.learning import algorithms, optimizers
from learning import small


def first_round(factory, *arguments, value_type=np.float32):
    process = factory.create(value_type)
    return process.next(process.initialize(), *arguments)


def test_tffs_values_for_weighted_means():
    values = [1.0, 2.0, 3.0]
    assert first_round(MeanFactory(), values, [3, 2, 1]).result == pytest.approx(10 / 6)
    assert first_round(MeanFactory(), values, [6, 3, 1]).result == 1.5
    assert not np.isfinite(first_round(MeanFactory(), values, [0, 0, 0]).result)
    assert first_round(MeanFactory(no_nan_division=True), values, [0, 0, 0]).result == 0
    assert first_round(MeanFactory(), {"a": 1.0, "b": 5.0}, {"b": 3, "a": 1}).result == 4


def test_tffs_values_for_clipping_with_nested_measurements():
    values = [1.0, 3.0, 5.0]
    assert first_round(clipping_factory(2.0, SumFactory()), values).result == pytest.approx(5)
    count = clipping_factory(9.0, MeanFactory(clipping_factory(2.0, SumFactory())))
    _, result, measurements = first_round(clipping_factory(2.0, MeanFactory()), values, [1, 2, 1])
    assert result == pytest.approx(7 / 4)

    def clipped(inner, norm, count):
        return OrderedDict(
            clipping=inner, clipping_norm=np.float32(norm), clipped_count=np.int32(count)
        )

    mean = OrderedDict(mean_value=(), mean_weight=())
    small.assert_same_bits(measurements, clipped(mean, 2, 2))
    small.assert_same_bits(
        first_round(count, values, [1, 1, 1]).measurements,
        clipped(mean | {"mean_value": clipped((), 2, 2)}, 9, 0),
    )


def test_values_nest_and_a_norm_spans_them():
    kinds = {"n": np.int32, "v": (np.float32, [2])}
    values = [{"v": [1, 2], "n": 2**30}, {"n": 1, "v": np.ones(2)}]
    _, result, measurements = first_round(SumFactory(), values, value_type=kinds)
    small.assert_same_bits(result, {"n": np.int32(2**30 + 1), "v": np.float32([2, 3])})
    assert measurements == ()
    pair = first_round(clipping_factory(1.0, SumFactory()), [(3.0, 4.0)], value_type=(float, float))
    assert pair.result == pytest.approx((0.6, 0.8))


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda: small.fed_avg(model_aggregator=SumFactory()), ModelError, "is unweighted"),
        (lambda: small.fed_avg(model_aggregator=MeanFactory), ModelError, "not the class"),
        (
            lambda: algorithms.build_unweighted_fed_avg(
                small.network, optimizers.build_sgdm(), model_aggregator=MeanFactory()
            ),
            ModelError,
            "is weighted",
        ),
        (lambda: MeanFactory(MeanFactory()), ModelError, "must be an unweighted factory"),
        (lambda: clipping_factory(0, SumFactory()), ModelError, "clipping_norm must be"),
        (lambda: UnweightedMeanFactory().create(np.int32), ModelError, "needs floats"),
        (lambda: SumFactory().create((np.float32, [None])), ModelError, "known shape"),
        (lambda: first_round(MeanFactory(), [1.0]), ModelError, "needs a weight"),
        (lambda: first_round(MeanFactory(), [1.0], [1, 2]), ModelError, "weight has shape"),
        (lambda: first_round(SumFactory(), [1.0], [1]), ModelError, "takes no weights"),
        (lambda: first_round(SumFactory(), [1.0, [1, 2]]), ModelError, "client 1: value has shape"),
        (lambda: first_round(SumFactory(), 1.0), DataError, "must be a list"),
    ],
)
def test_mistakes_are_refused(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake()

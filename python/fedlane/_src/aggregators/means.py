"""The sum and the means."""

from __future__ import annotations

from fedlane._src.aggregators.factory import (
    SUM,
    UnweightedAggregationFactory,
    WeightedAggregationFactory,
    unweighted_part,
)
from fedlane._src.learning import arguments
from fedlane._src.learning.parts import Part


class SumFactory(UnweightedAggregationFactory):
    """The sum of the clients' values, in float32 or int32."""

    def __init__(self) -> None:
        self._part = SUM


class MeanFactory(WeightedAggregationFactory):
    """The weighted mean. Each client multiplies its values by its weight before they are summed.

    Args:
        value_sum_factory: Sums the weighted values. The default is `SumFactory()`.
        weight_sum_factory: Likewise for the weights.
        no_nan_division: Whether the mean is 0, instead of not finite, if the weights sum to 0.
    """

    def __init__(
        self,
        value_sum_factory: UnweightedAggregationFactory | None = None,
        weight_sum_factory: UnweightedAggregationFactory | None = None,
        no_nan_division: bool = False,
    ) -> None:
        children = (
            unweighted_part("value_sum_factory", value_sum_factory).under("mean_value"),
            unweighted_part("weight_sum_factory", weight_sum_factory).under("mean_weight"),
        )
        no_nan = arguments.flag("no_nan_division", no_nan_division)
        self._part = Part("mean", {"no_nan_division": True} if no_nan else {}, children)


class UnweightedMeanFactory(UnweightedAggregationFactory):
    """The plain mean over the clients that are kept. Both inner factories default to the sum."""

    def __init__(
        self,
        value_sum_factory: UnweightedAggregationFactory | None = None,
        count_sum_factory: UnweightedAggregationFactory | None = None,
    ) -> None:
        children = (
            unweighted_part("value_sum_factory", value_sum_factory).under("mean_value"),
            unweighted_part("count_sum_factory", count_sum_factory).under("mean_count"),
        )
        self._part = Part("unweighted_mean", children=children)

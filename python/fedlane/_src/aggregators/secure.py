"""The arithmetic of secure aggregation. It is simulated: there is no cryptography."""

from __future__ import annotations

import math
from typing import Any

from fedlane._src.aggregators.factory import AggregationFactory, UnweightedAggregationFactory
from fedlane._src.aggregators.quantile import Bound, positive, with_bound
from fedlane._src.learning import arguments
from fedlane._src.learning.parts import Part
from fedlane.errors import ModelError


class SecureSumFactory(UnweightedAggregationFactory):
    """The exact sum of elements that are clipped to two bounds, with no real cryptography.

    Floats are rounded to 2**32 levels between the bounds. A bound is a number, a function of the
    round number or a `PrivateQuantileEstimationProcess`, and for integers a whole number. Without
    `lower_bound_threshold`, the upper one bounds the magnitude.

    It measures `secure_upper_clipped_count` and `secure_lower_clipped_count`, in clients, and
    `secure_upper_threshold` and `secure_lower_threshold`.
    """

    def __init__(
        self, upper_bound_threshold: Bound, lower_bound_threshold: Bound | None = None
    ) -> None:
        _refuse_factories(upper_bound_threshold, lower_bound_threshold)
        check = positive if lower_bound_threshold is None else arguments.real
        part = Part("secure_sum", check=check, protects="secure")
        part = with_bound(part, "upper_bound_threshold", upper_bound_threshold, "upper")
        if lower_bound_threshold is not None:
            part = with_bound(part, "lower_bound_threshold", lower_bound_threshold, "lower")
        if part.options.get("upper", math.inf) <= part.options.get("lower", -math.inf):
            raise ModelError(
                f"upper_bound_threshold, {upper_bound_threshold}, must exceed "
                f"lower_bound_threshold, {lower_bound_threshold}."
            )
        self._part = part


class SecureModularSumFactory(UnweightedAggregationFactory):
    """The exact sum of integers modulo `modulus`, at most 2**31, with no real cryptography.

    The result is in [0, modulus - 1]. With `symmetric_range` the sum is modulo `2 * modulus - 1`,
    and in [-(modulus - 1), modulus - 1].
    """

    def __init__(self, modulus: int, symmetric_range: bool = False) -> None:
        _refuse_factories(modulus, symmetric_range)
        options = {
            "modulus": arguments.integer("modulus", modulus, 1, 2**31),
            "symmetric_range": arguments.flag("symmetric_range", symmetric_range),
        }
        self._part = Part("secure_modular_sum", options, protects="secure")


def _refuse_factories(*given: Any) -> None:
    if any(isinstance(argument, AggregationFactory) for argument in given):
        raise ModelError(
            "A secure sum wraps no other aggregator: the server learns only the total, so no rule "
            "can look at single clients after it. Put what each client does around it, as in "
            "clipping_factory(1.0, MeanFactory(SecureSumFactory(100.0)))."
        )

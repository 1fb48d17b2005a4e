"""Rules that withstand a minority of faulty clients. They hold every client's values at once."""

from __future__ import annotations

from fedlane._src.aggregators.factory import OneVoteFactory, WeightedAggregationFactory
from fedlane._src.aggregators.quantile import positive
from fedlane._src.learning import arguments
from fedlane._src.learning.parts import Part
from fedlane.errors import ModelError


class MedianFactory(OneVoteFactory):
    """The median of each element over the clients (Yin et al., 2018).

    Every client has one vote, whatever its weight, so weighted and unweighted builders take it.
    """

    def __init__(self) -> None:
        self._part = Part("median")


class TrimmedMeanFactory(OneVoteFactory):
    """The mean of each element, without its largest and smallest values (Yin et al., 2018).

    Of n clients, `floor(fraction * n)` are dropped at each end, which it measures as
    `trimmed_per_end`. Every client has one vote, whatever its weight.
    """

    def __init__(self, fraction: float = 0.1) -> None:
        share = arguments.real("fraction", fraction)
        if not 0 <= share < 0.5:
            raise ModelError(
                f"fraction is dropped at each end, so it must be at least 0 and less than 0.5, not "
                f"{share}. MedianFactory drops all but the middle."
            )
        self._part = Part("trimmed_mean", {"fraction": share})


class KrumFactory(OneVoteFactory):
    """Krum and Multi-Krum: the clients that lie closest to the others (Blanchard et al., 2017).

    A client's score is the sum of its squared distances to the `n - num_faulty - 2` closest
    others. Every client has one vote, whatever its weight.

    Args:
        num_faulty: How many of a round's n clients may be faulty. The rule needs
            `n > 2 * num_faulty + 2`; a smaller round allows for as many as it can, and measures
            that as `num_faulty`.
        num_selected: The result is the plain mean of this many clients with the best scores, and
            of at most `n - num_faulty`, which None asks for. It is measured as `num_selected`.
    """

    def __init__(self, num_faulty: int, num_selected: int | None = 1) -> None:
        options = {"num_faulty": arguments.integer("num_faulty", num_faulty, 0)}
        if num_selected is not None:
            options["num_selected"] = arguments.integer("num_selected", num_selected, 1)
        self._part = Part("krum", options)


class GeometricMedianFactory(OneVoteFactory):
    """The point with the least sum of distances to the clients (Pillutla et al., 2022).

    Every client has one vote, whatever its weight; see `weighted` for the other choice.

    Args:
        num_iterations: Weiszfeld's steps, from the median of each element. At most 1000.
        smoothing: Smaller distances count as this one.
    """

    def __init__(self, num_iterations: int = 5, smoothing: float = 1e-6) -> None:
        self._part = _geometric_median(num_iterations, smoothing, weighted=False)

    @classmethod
    def weighted(
        cls, num_iterations: int = 5, smoothing: float = 1e-6
    ) -> WeightedAggregationFactory:
        """Each distance counts by its client's weight, so the faulty must have under half of it."""
        return WeightedAggregationFactory._of(
            _geometric_median(num_iterations, smoothing, weighted=True)
        )


def _geometric_median(num_iterations: int, smoothing: float, weighted: bool) -> Part:
    options = {
        "num_iterations": arguments.integer("num_iterations", num_iterations, 1, 1000),
        "smoothing": positive("smoothing", smoothing),
        "weighted": weighted,
    }
    return Part("geometric_median", options)

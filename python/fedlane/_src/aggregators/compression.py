"""Aggregators that make the clients send fewer bytes. A model's statistics pass them unchanged."""

from __future__ import annotations

from fedlane._src.aggregators.factory import (
    SUM,
    AggregationFactory,
    UnweightedAggregationFactory,
    part_of,
    require_unweighted,
    wrapping,
)
from fedlane._src.learning import arguments
from fedlane._src.learning.parts import Part
from fedlane.errors import ModelError

# What would send a sparse vector in full, by the name of its part.
_DENSE = {
    "hadamard": "HadamardTransformFactory",
    "quantized_sum": "EncodedSumFactory",
    "secure_sum": "SecureSumFactory",
    "top_k": "a second top_k_factory",
}


class EncodedSumFactory(UnweightedAggregationFactory):
    """The sum of values that each client has encoded. Make one with `quantize_above_threshold`."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise TypeError(
            "Make an EncodedSumFactory with its quantize_above_threshold. It takes no encoder_fn "
            "of tensorflow_model_optimization; see HadamardTransformFactory and top_k_factory."
        )

    @classmethod
    def quantize_above_threshold(
        cls, quantization_bits: int = 8, threshold: int = 20000
    ) -> EncodedSumFactory:
        """The sum of values that each client has quantized (Suresh et al., 2017).

        A float array with more than `threshold` elements is rounded, at random and without bias, to
        `2 ** quantization_bits` levels from its least element to its greatest. Others go whole.
        """
        options = {
            "quantization_bits": arguments.integer("quantization_bits", quantization_bits, 1, 16),
            "threshold": arguments.integer("threshold", threshold, 0),
        }
        return cls._of(Part("quantized_sum", options))


class HadamardTransformFactory(UnweightedAggregationFactory):
    """Rotates each array at random, so that quantizing it loses less, and rotates the result back.

    An array is padded with zeros to a power of two, and `num_repeats` times multiplied by random
    signs and by Hadamard's matrix. The signs are new in each round, and the same for all clients.
    It measures `hd`, the measurements of the inner factory, which is `SumFactory()` by default.
    """

    def __init__(
        self, inner_agg_factory: UnweightedAggregationFactory | None = None, num_repeats: int = 1
    ) -> None:
        name = "inner_agg_factory"
        inner = SUM if inner_agg_factory is None else require_unweighted(name, inner_agg_factory)
        options = {"num_repeats": arguments.integer("num_repeats", num_repeats, 1, 100)}
        self._part = Part("hadamard", options, (inner.under("hd"),))


def top_k_factory(
    fraction: float, inner_agg_factory: AggregationFactory, *, error_feedback: bool = True
) -> AggregationFactory:
    """Each client sends only its elements of the largest magnitude (Stich et al., 2018).

    The result is weighted if `inner_agg_factory` is. It measures `top_k`, that one's measurements.

    Args:
        fraction: The share that is sent, of the elements of all arrays together; at least one
            element. The earlier wins a tie.
        inner_agg_factory: Aggregates the values, with zeros for the other elements.
        error_feedback: Whether a client keeps what it did not send, and adds it to its next
            values. The clients then need ids, and the state holds a vector for each of them.
    """
    share = arguments.real("fraction", fraction)
    if not 0 < share <= 1:
        raise ModelError(f"fraction must be more than 0 and at most 1, not {share}.")
    inner = part_of("inner_agg_factory", inner_agg_factory)
    for carrier in inner.carriers():
        if carrier.name in _DENSE:
            raise ModelError(
                f"top_k_factory cannot wrap {_DENSE[carrier.name]}, which takes every element, "
                "zeros too, so the sparse values would save nothing. Use one of the two."
            )
    options = {
        "fraction": share,
        "error_feedback": arguments.flag("error_feedback", error_feedback),
    }
    return wrapping(inner_agg_factory, Part("top_k", options, (inner.under("top_k"),)))

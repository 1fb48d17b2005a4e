"""The two kinds of aggregator: those that take a weight from each client, and those that do not."""

from __future__ import annotations

import inspect
from typing import Any, TypeAlias, TypeVar

import numpy as np

from fedlane._src.aggregators.core_part import factory_part
from fedlane._src.aggregators.process import FactoryProcess
from fedlane._src.learning import arguments
from fedlane._src.learning.parts import Part
from fedlane._src.learning.value_types import ValueTypes
from fedlane.errors import ModelError

F = TypeVar("F", bound="_Factory")

SUM = Part("sum")
# The parts that need every client's own values.
_ROBUST_RULES = {
    "median": "the median",
    "trimmed_mean": "the trimmed mean",
    "krum": "Krum",
    "geometric_median": "the geometric median",
}


class _Factory:
    # A user's subclass has none.
    _part: Part

    @classmethod
    def _of(cls: type[F], part: Part) -> F:
        factory = object.__new__(cls)
        factory._part = part
        return factory

    def _own_part(self) -> Part:
        if not hasattr(self, "_part"):
            raise ModelError(
                f"{type(self).__name__} must define create, which returns an "
                "fl.templates.AggregationProcess."
            )
        return self._part


class UnweightedAggregationFactory(_Factory):
    """An aggregator of the clients' values alone. Those of `fl.aggregators` nest.

    To write one in Federated Core, subclass it and define `create(value_type)`.
    """

    def create(self, value_type: Any, *, seed: int | None = None) -> FactoryProcess:
        """A process that aggregates values of this type: nested `TensorSpec`s, arrays or dtypes."""
        return FactoryProcess(self._own_part(), value_type, False, seed)


class WeightedAggregationFactory(_Factory):
    """An aggregator of the clients' values and weights. Those of `fl.aggregators` nest.

    To write one in Federated Core, subclass it and define `create(value_type, weight_type)`.
    """

    def create(
        self, value_type: Any, weight_type: Any = np.float32, *, seed: int | None = None
    ) -> FactoryProcess:
        """A process that aggregates values of this type: nested `TensorSpec`s, arrays or dtypes."""
        kinds = ValueTypes(weight_type, "weight_type").types
        if [kind.shape for kind in kinds] != [()]:
            raise ModelError(f"weight_type must be that of one number, not {weight_type!r}.")
        return FactoryProcess(self._own_part(), value_type, True, seed, kinds[0].dtype)


class OneVoteFactory(UnweightedAggregationFactory, WeightedAggregationFactory):
    """A rule that gives each client one vote, since a faulty one could claim any weight.

    It serves as either kind.
    """

    def create(
        self, value_type: Any, weight_type: Any = None, *, seed: int | None = None
    ) -> FactoryProcess:
        """A process that aggregates values of this type. With a `weight_type` it takes weights."""
        if weight_type is None:
            return UnweightedAggregationFactory.create(self, value_type, seed=seed)
        return WeightedAggregationFactory.create(self, value_type, weight_type, seed=seed)


AggregationFactory: TypeAlias = UnweightedAggregationFactory | WeightedAggregationFactory


def part_of(argument: str, factory: Any) -> Part:
    if inspect.isroutine(factory):
        raise ModelError(
            f"{argument} must be a factory of fl.aggregators, not a function. Call it if it makes "
            "one; if it aggregates NumPy arrays, pass fl.aggregators.PythonFactory(function)."
        )
    if not isinstance(factory, AggregationFactory):
        is_class = isinstance(factory, type)
        found = (
            f"the class {arguments.type_name(factory)}" if is_class else arguments.a_type(factory)
        )
        raise ModelError(
            f"{argument} must be a factory of fl.aggregators, such as MeanFactory(), not {found}."
        )
    if getattr(factory.create, "__module__", None) == __name__:
        return factory._own_part()
    is_weighted = isinstance(factory, WeightedAggregationFactory)
    return factory_part(type(factory).__name__, factory.create, is_weighted)


def require_unweighted(argument: str, factory: Any) -> Part:
    """The part of an inner factory that gets no weights."""
    part = part_of(argument, factory)
    if not isinstance(factory, UnweightedAggregationFactory):
        raise ModelError(f"{argument} must be an unweighted factory, such as SumFactory().")
    return part


def unweighted_part(argument: str, factory: Any) -> Part:
    """The part of an inner factory that is to sum. None is the plain sum."""
    part = SUM if factory is None else require_unweighted(argument, factory)
    if rule := _robust_rule(part):
        raise ModelError(
            f"{argument} must add the clients' values up, but {rule} is an average that looks at "
            "each of them, so it can be no part of a mean, a count, or a secure or private sum. "
            "Use it in the place of the mean."
        )
    return part


def wrapping(inner: AggregationFactory, part: Part) -> AggregationFactory:
    """The factory of a part that passes the clients' weights on to `inner`, if that takes them."""
    rule = _robust_rule(part)
    if rule and any(each.protects == "secure" for _, each in part.walk("")):
        raise ModelError(
            f"A secure sum hides each client's values from the server, but {rule} needs to see "
            "them. Use plain sums with it, or bound the clients with clipping_factory instead."
        )
    if isinstance(inner, OneVoteFactory):
        return OneVoteFactory._of(part)
    if isinstance(inner, WeightedAggregationFactory):
        return WeightedAggregationFactory._of(part)
    return UnweightedAggregationFactory._of(part)


def _robust_rule(part: Part) -> str | None:
    return next(filter(None, (_ROBUST_RULES.get(each.name) for _, each in part.walk(""))), None)

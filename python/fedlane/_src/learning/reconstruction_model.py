"""A model whose weights are global or local, and the split of a client's data between them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeAlias

from fedlane._src.core.sequences import TracedSequence
from fedlane._src.data.dataset import Dataset
from fedlane._src.learning import arguments, frameworks
from fedlane._src.learning.model import Model, ModelWeights, resolve_model
from fedlane._src.learning.personal import Personal, chosen_positions
from fedlane._src.learning.weight_subset import WeightSubset
from fedlane.errors import ModelError

# From a client's batches to those that reconstruct, and those that then train or evaluate.
SplitFn: TypeAlias = Callable[[Any], tuple[Any, Any]]


@dataclass(frozen=True)
class Split:
    """What `build_dataset_split_fn` returns."""

    alternates: bool
    # The epochs and the most steps, for reconstruction and for after it.
    stages: tuple[tuple[int, int | None], ...]

    def __call__(self, batches: Any) -> tuple[Any, Any]:
        return self._stage(batches, 0), self._stage(batches, 1)

    def _stage(self, batches: Any, number: int) -> Any:
        epochs, steps = self.stages[number]
        batches = _alternate(batches, number) if self.alternates else batches
        batches = batches if epochs == 1 else batches.repeat(epochs)
        return batches if steps is None else batches.take(steps)


class ReconstructionModel:
    """A Keras model for `build_fed_recon`, which gives it its loss and metrics.

    Other models go to that builder as they are, with `local=`.
    """

    _keras_model: Any
    # With a loss of 0.
    _bare: Model
    _local: list[int]

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise TypeError(
            "make a ReconstructionModel with from_keras_model_and_layers, or pass any other model "
            "to build_fed_recon with local="
        )

    @classmethod
    def from_keras_model_and_layers(
        cls,
        keras_model: Any,
        global_layers: Iterable[Any],
        local_layers: Iterable[Any],
        input_spec: Any = None,
    ) -> ReconstructionModel:
        """Each weight must belong to the global layers or to the local ones, and not to both."""

        def variables(name: str, layers: Iterable[Any]) -> Iterable[Any]:
            for layer in _listed(name, layers):
                if not frameworks.is_instance(layer, "keras.layers", "Layer"):
                    kind = arguments.a_type(layer)
                    raise ModelError(f"{name} must hold Keras layers, but one is {kind}.")
                yield from layer.weights

        # The generators run once the model is built.
        shared = variables("global_layers", global_layers)
        return cls._of(keras_model, shared, variables("local_layers", local_layers), input_spec)

    @classmethod
    def from_keras_model_and_variables(
        cls,
        keras_model: Any,
        global_trainable_variables: Iterable[Any],
        global_non_trainable_variables: Iterable[Any],
        local_trainable_variables: Iterable[Any],
        local_non_trainable_variables: Iterable[Any],
        input_spec: Any = None,
    ) -> ReconstructionModel:
        """As `from_keras_model_and_layers`, weight by weight."""

        def variables(side: str, trainable: Any, others: Any) -> Iterable[Any]:
            trained = set(map(id, keras_model.trainable_weights))
            for kind, given in (("trainable", trainable), ("non_trainable", others)):
                for variable in _listed(name := f"{side}_{kind}_variables", given):
                    if (id(variable) in trained) != (kind == "trainable"):
                        raise ModelError(f"{name} has {variable!r:.80}, which is no such weight.")
                    yield variable

        shared = variables("global", global_trainable_variables, global_non_trainable_variables)
        local = variables("local", local_trainable_variables, local_non_trainable_variables)
        return cls._of(keras_model, shared, local, input_spec)

    @property
    def input_spec(self) -> Any:
        """The `input_spec` that the model was given, or None."""
        return self._bare.input_spec

    @classmethod
    def get_global_variables(cls, model: ReconstructionModel) -> ModelWeights:
        """A copy of the first global weights, as a process's `set_model_weights` takes them."""
        return _subsets(model._bare, model._local)[0].initial_weights

    @classmethod
    def get_local_variables(cls, model: ReconstructionModel) -> ModelWeights:
        """A copy of the local weights that every reconstruction starts from."""
        return _subsets(model._bare, model._local)[1].initial_weights

    @classmethod
    def has_only_global_variables(cls, model: ReconstructionModel) -> bool:
        """Whether there is nothing to reconstruct."""
        return not model._local

    @classmethod
    def build_dataset_split_fn(
        cls,
        recon_epochs: int = 1,
        recon_steps_max: int | None = None,
        post_recon_epochs: int = 1,
        post_recon_steps_max: int | None = None,
        split_dataset: bool = False,
    ) -> SplitFn:
        """A function from a client's batches to those for reconstruction, and those for after it.

        With `split_dataset`, the first are batches 0, 2, 4... and the second are the others.
        Otherwise both are all. Each is repeated for its epochs, and cut at its most steps.
        """
        stages = [
            (
                arguments.integer(f"{stage}_epochs", epochs, 0),
                None if steps is None else arguments.integer(f"{stage}_steps_max", steps, 0),
            )
            for stage, epochs, steps in (
                ("recon", recon_epochs, recon_steps_max),
                ("post_recon", post_recon_epochs, post_recon_steps_max),
            )
        ]
        return Split(arguments.flag("split_dataset", split_dataset), tuple(stages))

    @classmethod
    def _of(
        cls, keras_model: Any, shared: Iterable[Any], local: Iterable[Any], input_spec: Any
    ) -> ReconstructionModel:
        model = object.__new__(cls)
        model._keras_model = keras_model
        model._bare = _from_keras(keras_model, lambda y_true, y_pred: 0.0, input_spec, [])
        weights = model._bare._describe_weights()
        sides = [set(map(id, variables)) for variables in (shared, local)]
        if (sides[0] | sides[1]) - {id(weight._variable) for weight in weights}:
            raise ModelError("Some of the global or local weights are no part of keras_model.")
        for weight in weights:
            if (count := sum(id(weight._variable) in side for side in sides)) != 1:
                how = "both global and local" if count else "neither global nor local"
                raise ModelError(f"The weight {weight.name} is {how}. It must be one of the two.")
        model._local = [i for i, weight in enumerate(weights) if id(weight._variable) in sides[1]]
        return model


def resolve_subsets(
    model_fn: Any, loss_fn: Any, metrics_fn: Any, local: Personal
) -> tuple[WeightSubset, WeightSubset]:
    """The global and the local weights, from a builder's arguments."""
    positions: list[int] | None = None

    def build() -> Any:
        nonlocal positions
        is_called = frameworks.model_package(model_fn) is None and arguments.is_factory(model_fn)
        given = model_fn() if is_called else model_fn
        if not isinstance(given, ReconstructionModel):
            return given
        if loss_fn is None or local is not None:
            raise ModelError("A ReconstructionModel needs a loss_fn, and takes no `local`.")
        loss, metrics = (f() if arguments.accepts(f, 0) else f for f in (loss_fn, metrics_fn))
        model = _from_keras(given._keras_model, loss, given.input_spec, metrics or [])
        model._assign(given._bare.initial_weights)
        positions = given._local
        return model

    model = resolve_model(build)
    if positions is not None:
        return _subsets(model, positions)
    if loss_fn is not None or metrics_fn is not None:
        raise ModelError(
            "loss_fn and metrics_fn are for a ReconstructionModel. This model has its own."
        )
    if local is None:
        raise ModelError(
            "Name the weights that each client reconstructs, as in local='user_embedding', or "
            "pass a ReconstructionModel."
        )
    return _subsets(model, chosen_positions(model, local, "local"))


def _subsets(model: Model, local: list[int]) -> tuple[WeightSubset, WeightSubset]:
    return WeightSubset(model, {*range(len(model._weights))} - {*local}), WeightSubset(model, local)


def _from_keras(keras_model: Any, loss: Any, input_spec: Any, metrics: Any) -> Model:
    converters = frameworks.converters("keras", "model")
    model: Model = converters.from_keras_model(keras_model, loss, input_spec, metrics=metrics)
    return model


def _listed(name: str, items: Any) -> list[Any]:
    if not isinstance(items, Iterable) or hasattr(items, "shape"):
        raise ModelError(f"{name} must be a list, not {arguments.a_type(items)}.")
    return list(items)


def _alternate(batches: Any, parity: int) -> Any:
    if isinstance(batches, TracedSequence):
        chosen = batches.enumerate().filter(lambda number, _: number % 2 == parity)
        return chosen.map(lambda _, batch: batch)
    return Dataset.from_batches(itertools.islice(batches, parity, None, 2))

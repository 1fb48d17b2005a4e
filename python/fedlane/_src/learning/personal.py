"""Weights that stay on the clients: which they are, and where a state keeps them."""

from __future__ import annotations

import difflib
import fnmatch
import numbers
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from fedlane._src.learning import arguments, frameworks
from fedlane._src.learning.client_states import ClientStates
from fedlane._src.learning.model import Model
from fedlane._src.learning.parts import Part, Parts
from fedlane._src.learning.weight_info import WeightInfo
from fedlane.errors import DataError, ModelError

# A name, position, layer, class of layers, variable or function of a WeightInfo; or a list of them.
Personal: TypeAlias = Any

_MAX_NAMED = 8


def with_personal(work: Part, model: Model, personal: Personal) -> Part:
    """`work`, whose clients keep the weights that a builder's `personal` argument chooses."""
    if personal is None:
        return work
    return keeping(work, chosen_positions(model, personal, "personal"))


def chosen_positions(model: Model, personal: Personal, argument: str) -> list[int]:
    """Ascending, with the trainable weights counted first."""
    selectors = personal if isinstance(personal, list | tuple | set | range) else [personal]
    if not selectors:
        raise ModelError(f"{argument} is empty. Leave it out to share all weights.")
    weights = model._describe_weights()
    return sorted({i for selector in selectors for i in _select(selector, weights, argument)})


def keeping(work: Part, positions: Sequence[int]) -> Part:
    """The positions are ascending, and count the trainable weights first."""
    return replace(work, options={**work.options, "personal": tuple(positions)})


def personal_positions(parts: Parts) -> tuple[int, ...]:
    return tuple(parts.client_work.options.get("personal", ()))


def personal_weights(parts: Parts, states: ClientStates | None, client: Hashable) -> dict[int, Any]:
    """One client's, by position."""
    positions = personal_positions(parts)
    if not positions or states is None:
        raise ModelError(
            "This algorithm has no personal weights, so all clients have those of "
            'get_model_weights. next(..., per_client="weights") gives the weights that they reach.'
        )
    if client not in states:
        example = f" The ids look like {next(iter(states))!r}." if states else ""
        raise DataError(
            f"Client {client!r} has not trained yet, so it has no weights of its own, and would "
            f"start from those of get_model_weights.{example}"
        )
    own = states[client]["client_work"]["personal"]
    return {position: own[position] for position in positions}


def _select(selector: Any, weights: list[WeightInfo], argument: str) -> list[int]:
    if isinstance(selector, numbers.Integral) and not isinstance(selector, bool):
        count = sum(weight.trainable for weight in weights)
        name = f"A position among the trainable weights in {argument}"
        return [arguments.integer(name, selector, -count, count - 1) % count]
    matches, advice = _matcher(selector, weights, argument)
    positions = [position for position, weight in enumerate(weights) if matches(weight)]
    if not positions:
        shown = repr(selector) if isinstance(selector, str) else arguments.type_name(selector)
        raise ModelError(f"{argument} has {shown}, which chooses no weight. {advice}")
    return positions


def _matcher(
    selector: Any, weights: list[WeightInfo], argument: str
) -> tuple[Callable[[WeightInfo], Any], str]:
    """Whether a weight is chosen, and what to say if none is."""
    names = [weight.name for weight in weights]
    listing = f"The model has {', '.join(names[:_MAX_NAMED])}"
    listing += f" and {len(names) - _MAX_NAMED} more." if len(names) > _MAX_NAMED else "."
    if isinstance(selector, str):
        known = sorted({name for weight in weights for name in weight._names})
        named = {selector} if selector in known else set(fnmatch.filter(known, selector))
        close = difflib.get_close_matches(selector, known, 1)
        advice = f"Did you mean {close[0]!r}? {listing}" if close else listing
        return lambda weight: named & weight._names, advice
    if isinstance(selector, type):
        return lambda weight: any(issubclass(t, selector) for t in weight._layer_types), listing
    if (variables := _variables_of(selector)) is not None:
        ids = set(map(id, variables))
        return lambda weight: id(weight._variable) in ids, (
            "It has no weights, or is no part of this model. A model_fn makes new layers at each "
            "call, so choose those by name."
        )
    if arguments.accepts(selector, 1):
        return selector, listing
    raise ModelError(
        f"{argument} takes names, positions, layers, classes of layers, variables, and functions "
        f"of a WeightInfo, or a list of those, not {arguments.a_type(selector)}."
    )


def _variables_of(selector: Any) -> list[Any] | None:
    # On its torch backend, a Keras layer is a torch module too.
    if frameworks.is_instance(selector, "keras.layers", "Layer"):
        return list(selector.weights)
    if frameworks.is_instance(selector, "torch.nn", "Module"):
        return [*selector.parameters(), *selector.buffers()]
    kinds = [("keras", "Variable"), ("torch", "Tensor")]
    return [selector] if any(frameworks.is_instance(selector, *kind) for kind in kinds) else None

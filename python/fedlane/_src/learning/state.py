"""A learning process's state, and how its parts map to the worker's named tensors."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple
from urllib.parse import unquote

import numpy as np

from fedlane._src import display, structure
from fedlane._src.learning import arguments, arrays
from fedlane._src.learning.client_states import ClientStates
from fedlane._src.learning.model import ModelWeights
from fedlane._src.specs import Array
from fedlane.errors import ModelError


class LearningAlgorithmState(NamedTuple):
    """Everything that a process carries from round to round. Its arrays are read-only."""

    global_model_weights: ModelWeights
    # Holds `round_number`, the number of rounds run so far, and `seed`.
    distributor: Any
    client_work: Any
    aggregator: Any
    finalizer: Any

    def __reduce__(self) -> tuple[Any, ...]:
        # NumPy unpickles arrays as writable. The last item makes pickle call __setstate__.
        return type(self), tuple(self), True

    def __setstate__(self, _: bool) -> None:
        for leaf in structure.flatten(self, _is_client_states)[0]:
            if isinstance(leaf, np.ndarray):
                arrays.frozen(leaf)

    def __copy__(self) -> LearningAlgorithmState:
        return self._replace()

    def __repr__(self) -> str:
        lines = [f"  {name}={display.outline(part)},\n" for name, part in self._asdict().items()]
        return f"LearningAlgorithmState(\n{''.join(lines)})"

    def _repr_html_(self) -> str:
        groups = [list(display.leaf_rows(*item)) for item in self._asdict().items()]
        header = "entry", "type", "values"
        return display.html_table(header, *groups, caption="LearningAlgorithmState")


class LearningProcessOutput(NamedTuple):
    """The result of a round."""

    state: LearningAlgorithmState
    metrics: OrderedDict[str, Any]


def require_state(state: Any) -> None:
    if not isinstance(state, LearningAlgorithmState):
        hint = " Pass its .state." if isinstance(state, LearningProcessOutput) else ""
        raise ModelError(
            "state must be what initialize() returned, or the state from next(), not "
            f"{arguments.a_type(state)}.{hint}"
        )


def foreign_state_error(detail: str) -> ModelError:
    return ModelError(
        f"This state belongs to a process with another algorithm, optimizer or metrics: {detail} "
        "To carry a model over, use process.set_model_weights(process.initialize(), weights)."
    )


class PartLayout:
    """The nesting and types of one part's state, read from names like "finalizer/step".

    The entries named in `own` are Python's: they may hold anything, and are not looked into.
    """

    def __init__(
        self, slot: str, first_state: Mapping[str, Array], own: Iterable[str] = ()
    ) -> None:
        self._slot = slot
        self.types = {
            name: arrays.type_of(array)
            for name, array in first_state.items()
            if name.startswith(f"{slot}/")
        }
        self._own = [name for name in own if name.startswith(f"{slot}/")]
        self._names = dict.fromkeys([*self.types, *self._own])
        # The state's containers, with the names as leaves.
        self.template = _nest_names(list(self._names)).get(slot, ())

    def read(self, state: Any, inputs: dict[str, Array], own: dict[str, Any]) -> None:
        """Checks this part's state, and adds its values to the two dicts under their names."""
        if not self._names and not state:
            return
        found: dict[str, Any] = {}
        self._name_leaves(self._slot, state, found)
        if found.keys() != self._names.keys():
            raise foreign_state_error(
                f"state.{self._slot} holds {_summary(found)}, where this process needs "
                f"{_summary(self._names)}."
            )
        try:
            for name, expected in self.types.items():
                inputs[name] = arrays.conform(found[name], expected, name)
        except ModelError as error:
            raise foreign_state_error(str(error)) from None
        for name in self._own:
            own[name] = found[name]

    def build(self, changed: Mapping[str, Array], kept: Mapping[str, Any]) -> Any:
        """This part's state in fresh containers. It takes over the arrays in `changed`."""
        return _fill(self.template, changed, kept)

    def _name_leaves(self, name: str, value: Any, into: dict[str, Any]) -> None:
        if name in self._names or not isinstance(value, (dict, list, tuple)):
            into[name] = value
            return
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            self._name_leaves(f"{name}/{arrays.escape_key(key)}", child, into)


def _nest_names(names: list[str]) -> OrderedDict[str, Any]:
    """Arranges paths as nested OrderedDicts, with lists for numbered keys, and paths as leaves."""
    root: OrderedDict[str, Any] = OrderedDict()
    for name in names:
        *parents, last = name.split("/")
        node = root
        for key in parents:
            node = node.setdefault(key, OrderedDict())
        node[last] = name
    return OrderedDict((key, _with_lists(node)) for key, node in root.items())


def _with_lists(node: Any) -> Any:
    if isinstance(node, str):
        return node
    if all(key.isdigit() for key in node):
        numbered = OrderedDict((int(key), _with_lists(node[key])) for key in sorted(node, key=int))
        # An optimizer that has only some of the weights keeps their positions.
        return list(numbered.values()) if max(numbered) < len(numbered) else numbered
    return OrderedDict((unquote(key), _with_lists(child)) for key, child in node.items())


def _fill(template: Any, changed: Mapping[str, Array], kept: Mapping[str, Any]) -> Any:
    if isinstance(template, str):
        if template in changed:
            return arrays.stored(changed[template])
        return _unaliased(kept[template])
    if isinstance(template, list):
        return [_fill(child, changed, kept) for child in template]
    if not template:
        return ()
    return OrderedDict([(key, _fill(child, changed, kept)) for key, child in template.items()])


def _unaliased(value: Any) -> Any:
    """A copy of whatever in `value` could be written to."""
    if isinstance(value, np.ndarray):
        return arrays.unaliased(value) if value.ndim else value[()]
    if not isinstance(value, (dict, list, tuple)) and not structure.record_names(value):
        return value
    leaves, nesting = structure.flatten(value, _is_client_states)
    return nesting.unflatten(map(_unaliased, leaves))


def _is_client_states(value: Any) -> bool:
    return isinstance(value, ClientStates)


def _summary(names: Mapping[str, Any]) -> str:
    """The first level of keys: "learning_rate, accumulator (4 arrays)"."""
    counts: dict[str, int] = {}
    for name in names:
        key = name.split("/")[:2][-1]
        counts[key] = counts.get(key, 0) + 1
    items = [key if count == 1 else f"{key} ({count} arrays)" for key, count in counts.items()]
    return f"[{', '.join(items)}]"

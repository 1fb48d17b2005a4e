"""What Python does for a set of parts: hyperparameters, hooks and the clients' states."""

from __future__ import annotations

import functools
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from fedlane._src.data.cohort import Cohort
from fedlane._src.learning import arguments, halves
from fedlane._src.learning.declarations import CLIENT_STATES, Declarations, place
from fedlane._src.learning.hooks import Outcome, Round
from fedlane._src.learning.parts import Part
from fedlane._src.runtime.current import run_job
from fedlane._src.runtime.job import Job, JobResult
from fedlane._src.specs import Array
from fedlane.errors import ModelError


class PythonSide:
    def __init__(self, parts: Iterable[tuple[str, Part]], slots: Iterable[str] = ()) -> None:
        """`parts` have their paths. The hyperparameters list `slots` even where there are none."""
        self.parts = parts = list(parts)
        self._slots = tuple(slots)
        self._hparams = [
            (f"{path}/{key}", key, part) for path, part in parts for key in part.hyperparameters
        ]
        self.schedules = [
            (f"{path}/{key}", key, part) for path, part in parts for key in part.schedules
        ]
        self.hooks = [
            (path, hooks, tuple(hooks.first_state())) for path, p in parts for hooks in p.hooks
        ]
        self.has_halves = any(part.name == halves.PART for _, part in parts)

    def first_state(self) -> dict[str, Any]:
        return {
            f"{path}/{key}": value
            for path, hooks, _ in self.hooks
            for key, value in hooks.first_state().items()
        }

    def get_hparams(self, inputs: Mapping[str, Array]) -> OrderedDict[str, Any]:
        return self._nest((name, inputs[name][()]) for name, _, _ in self._hparams)

    def hparam_edits(self, hparams: Any, slot: str | None = None) -> dict[str, Array]:
        """Checks values that are nested as `get_hparams` nests them, or a `slot`; names them."""
        known = self._nest((entry[0], entry) for entry in self._hparams)
        return dict(_edits("hparams", hparams, known if slot is None else known[slot]))

    def _nest(self, items: Iterable[tuple[str, Any]]) -> OrderedDict[str, Any]:
        nested: OrderedDict[str, Any] = OrderedDict((slot, OrderedDict()) for slot in self._slots)
        for name, value in items:
            place(nested, name.split("/"), value)
        return nested


def _edits(label: str, given: Any, known: Mapping[str, Any]) -> Iterator[tuple[str, Array]]:
    if not isinstance(given, Mapping):
        raise ModelError(f"{label} must be a dict, not {arguments.a_type(given)}.")
    for key, value in given.items():
        if key not in known:
            raise ModelError(f"{label} cannot hold {key!r}. This process has {list(known)} there.")
        if isinstance(known[key], Mapping):
            yield from _edits(f"{label}[{key!r}]", value, known[key])
        else:
            name, own_key, part = known[key]
            yield name, np.array(part.check(own_key, value), np.float32)


class Turn:
    """Python's work around one round. It edits `inputs` and `own` as it goes."""

    def __init__(
        self,
        side: PythonSide,
        number: int,
        seed: int,
        inputs: dict[str, Array],
        own: dict[str, Any],
    ) -> None:
        self._inputs, self._own = inputs, own
        self._has_halves = side.has_halves
        for name, key, part in side.schedules:
            value = part.schedules[key](number)
            try:
                inputs[name] = np.array(part.check(key, value), np.float32)
            except ModelError as error:
                raise ModelError(f"In round {number}, {error}") from None
        self._hooks = []
        for path, hooks, keys in side.hooks:
            state = {key: own[f"{path}/{key}"] for key in keys}
            view = Round(number, seed, path, state, inputs, own.get(CLIENT_STATES), side.parts)
            self._hooks.append((hooks, view))

    def observe(self, client_data: Any) -> None:
        for hooks, view in self._hooks:
            hooks.observe(view, client_data)

    def clients(self, client_data: Any) -> Any:
        for hooks, view in self._hooks:
            client_data = hooks.clients(view, client_data)
        return client_data

    def supply(self, declared: Declarations, cohort: Cohort) -> None:
        """Adds the inputs that depend on the cohort."""
        if declared.clients:
            self._inputs.update(declared.clients.stack(self._own[CLIENT_STATES], cohort))
        for hooks, view in self._hooks:
            for key, value in hooks.inputs(view, cohort).items():
                self._inputs[f"{view.path}/{key}"] = np.asarray(value)
            for key, value in hooks.client_inputs(view, cohort).items():
                self._inputs[f"clients/{view.path}/{key}"] = np.asarray(value)

    def run(self, job: Job, cohort: Cohort) -> JobResult:
        """Only the calls of the worker are ever retried, and no hook runs within one."""
        run: Callable[[Job], JobResult] = run_job
        if self._has_halves:
            run = functools.partial(halves.run, clients=cohort.size, answer=self._answerer(cohort))
        for hooks, view in self._hooks:
            run = functools.partial(hooks.run, view, run=run)
        return run(job)

    def _answerer(self, cohort: Cohort) -> Callable[[JobResult], dict[str, Array]]:
        return lambda result: {
            f"{view.path}/{key}": value
            for hooks, view in self._hooks
            for key, value in hooks.answer(view, cohort, result).items()
        }

    def finish(
        self, declared: Declarations, cohort: Cohort, result: JobResult, metrics: dict[str, Any]
    ) -> dict[str, Any]:
        """Adds the parts' measurements to `metrics`, and returns the next state of each slot."""
        own = self._own
        declared.add_measurements(result.outputs, metrics)
        kept = kept_positions(cohort, result) if self._hooks or declared.clients else []
        if declared.clients:
            states = own[CLIENT_STATES]
            own[CLIENT_STATES] = declared.clients.commit(states, cohort, kept, result.outputs)
        for hooks, view in self._hooks:
            outcome = Outcome(cohort, result, kept, declared.bytes_received, declared.bytes_sent)
            report = hooks.report(view, outcome)
            own.update((f"{view.path}/{key}", value) for key, value in report.state.items())
            for key, value in report.metrics.items():
                name = key[1:] if key.startswith("/") else f"{view.path}/{key}"
                place(metrics, name.split("/"), value)
        return declared.build(result.outputs, self._inputs | own)


def kept_positions(cohort: Cohort, result: JobResult) -> list[int]:
    left_out = {*result.empty_clients, *result.non_finite_clients}
    return [position for position in range(cohort.size) if position not in left_out]

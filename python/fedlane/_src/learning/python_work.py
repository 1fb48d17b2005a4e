"""A PythonModel's client work: Python runs the clients, and the worker replays their updates."""

from __future__ import annotations

import struct
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from fedlane._src import structure
from fedlane._src.data.cohort import (
    Cohort,
    cohort_without_data,
    list_clients,
    require_distinct_ids,
)
from fedlane._src.data.dataset import Dataset
from fedlane._src.data.keys import fold_key
from fedlane._src.data.seeded import with_seeded_passes
from fedlane._src.learning import arguments, arrays, user_code
from fedlane._src.learning.client_states import ClientStates, Record
from fedlane._src.learning.hooks import Hooks, Outcome, Report, Round
from fedlane._src.learning.model import Model, ModelWeights
from fedlane._src.learning.parts import Part, Parts
from fedlane._src.learning.python_model import ClientContext, PythonModel
from fedlane._src.learning.state import foreign_state_error
from fedlane._src.runtime.job import Job, JobResult
from fedlane._src.specs import FLOAT32, Array
from fedlane._src.warn import warn
from fedlane.errors import DataError, ModelError

# In `state.client_work`.
STATES = "client_states"


def training_work(model: PythonModel, is_uniform: bool) -> Part:
    return Part("replay", hooks=(_Training(model, model._train, is_uniform),))


def evaluation_work(model: PythonModel) -> Part:
    if model._evaluate is None:
        raise ModelError("This PythonModel cannot be evaluated, since it has no evaluate_fn.")
    return Part("evaluation", hooks=(_Evaluation(model, model._evaluate),))


class _Reply(NamedTuple):
    """Of a client that had examples."""

    examples: int
    metrics: dict[str, Any]
    state: Any
    # Its last weights, for as long as they are needed.
    weights: Sequence[Array] = ()

    @property
    def is_finite(self) -> bool:
        return bool(np.isfinite(self.metrics.get("loss", 0)).all())


@dataclass(frozen=True)
class _Clients(Hooks):
    model: PythonModel
    function: user_code.UserFunction

    def check(self, parts: Parts, model: Model) -> None:
        if parts.distributor.name != "broadcast":
            raise ModelError(
                "A PythonModel's clients get the server's weights as they are, so it takes no "
                "model_distributor. Change the weights at the start of its functions."
            )

    def first_state(self) -> Mapping[str, Any]:
        return {STATES: ClientStates()}

    def clients(self, this_round: Round, client_data: Any) -> Cohort:
        if not isinstance(this_round.state[STATES], ClientStates):
            raise foreign_state_error(f"its {STATES} are not a ClientStates.")
        ids, sources = list_clients(client_data)
        cohort = cohort_without_data(len(sources) if ids is None else ids)
        round_key = fold_key(this_round.seed, this_round.number)
        keys = struct.unpack_from(f"<{cohort.size}Q", cohort.packed.words, 8)
        for position, source in enumerate(sources):
            if not isinstance(source, Dataset):
                continue
            try:
                sources[position] = with_seeded_passes(source, fold_key(round_key, keys[position]))
            except DataError as error:
                raise DataError(f"{cohort.packed.describe_client(position)}: {error}") from None
        this_round.notes.update(cohort=cohort, sources=sources, keys=keys)
        return cohort

    def _ask(self, this_round: Round, position: int, *fields: str) -> _Reply | None:
        """Calls the function, which is to return `fields`. None if the client is empty."""
        cohort, data = this_round.notes["cohort"], this_round.notes["sources"][position]
        if isinstance(data, Dataset) and not data:
            return None
        layout, number = self.model._layout, this_round.number
        key = this_round.notes["keys"][position]
        context = ClientContext(
            position if cohort.ids is None else cohort.ids[position],
            number,
            user_code.generator(this_round.seed, number, self.function.argument, key),
            user_code.writable_copy(_state_of(this_round, position)),
        )
        copies = [this_round.inputs[name].copy() for name in layout.wire_names]
        place = user_code.place_of(cohort.packed.describe_client(position), number)
        returned = self.function(place, context, ModelWeights(*layout.nest(copies)), data)
        try:
            return self._read_reply(returned, fields, context.state)
        except ModelError as error:
            raise ModelError(f"For {place}: {error}") from None

    def _read_reply(self, returned: Any, fields: Sequence[str], state: Any) -> _Reply | None:
        name = self.function.argument
        if not isinstance(returned, tuple) or len(returned) != len(fields):
            size = f" of {len(returned)}" if isinstance(returned, tuple) else ""
            raise ModelError(
                f"{name} must return ({', '.join(fields)}), not {arguments.a_type(returned)}{size}."
            )
        *weights, count, metrics = returned
        examples = arguments.integer("num_examples", count, 0, 2**53)
        if not examples:
            return None
        return _Reply(
            examples,
            user_code.read_metrics(metrics, "metrics"),
            user_code.stored_copy(state, "context.state"),
            self.model._layout.leaves(weights[0], "The returned weights") if weights else (),
        )

    def _results(self, replies: Sequence[_Reply], sums: Any = None, examples: int = 0) -> Any:
        results = self.model._metrics.finalize(_summed(replies, sums))
        results["num_examples"] = np.int64(examples + sum(reply.examples for reply in replies))
        return results

    def _per_client(self, this_round: Round, outcome: Outcome) -> dict[str, Any]:
        """As `client_results` gives them for a traced model."""
        job, replies, ids = this_round.notes["job"], this_round.notes["replies"], outcome.cohort.ids
        if not job.client_tallies:
            return {}
        draws: dict[Any, list[_Reply]] = {}
        for i in outcome.kept:
            draws.setdefault(i if ids is None else ids[i], []).append(replies[i])
        results = {key: OrderedDict(metrics=self._results(own)) for key, own in draws.items()}
        if job.client_details:
            layout = self.model._layout
            start = [arrays.unaliased(job.inputs[name]) for name in layout.wire_names]
            for key, (first, *_) in draws.items():
                results[key]["weights"] = ModelWeights(*layout.nest(first.weights or start))
        return {"/per_client": results}


@dataclass(frozen=True)
class _Training(_Clients):
    is_uniform: bool

    def check(self, parts: Parts, model: Model) -> None:
        super().check(parts, model)
        names = model._layout.non_trainable.names
        if names and any(part.protects == "private" for _, part in parts.aggregator.walk("")):
            raise ModelError(
                f"A PythonModel's clients send all non-trainable weights, such as {names[0]}, "
                "and a private aggregator cannot average those: they would use up the clip, and "
                "noise can make a variance negative. Leave them out of the weights; a client can "
                "keep its own in context.state."
            )

    def settings(self) -> Mapping[str, Any]:
        weighting = "uniform" if self.is_uniform else "num_examples"
        return {"name": "python", "weighting": weighting, **self.model._settings()}

    def run(self, this_round: Round, job: Job, run: Callable[[Job], JobResult]) -> JobResult:
        size = this_round.notes["cohort"].size
        starts = [job.inputs[name] for name in self.model._layout.wire_names]
        stacks = [np.zeros((size, *start.shape), FLOAT32) for start in starts]
        # The worker leaves out a client whose weight is not finite.
        shares = np.full(size, np.nan, FLOAT32)
        replies: list[_Reply | None] = []
        has_state = False
        for i in range(size):
            reply = self._ask(this_round, i, "weights", "num_examples", "metrics")
            if reply is not None:
                if reply.state is not None and not has_state:
                    has_state = True
                    _require_ids(this_round.notes["cohort"])
                if reply.is_finite:
                    shares[i] = 1 if self.is_uniform else reply.examples
                for stack, start, end in zip(stacks, starts, reply.weights, strict=True):
                    _write_delta(start, end, stack[i, ...])
                ends = reply.weights if job.client_details else ()
                reply = reply._replace(weights=[arrays.frozen(end.copy()) for end in ends])
            replies.append(reply)
        this_round.notes.update(job=job, replies=replies)

        prefix = f"clients/{this_round.path}"
        given = {f"{prefix}/value/{i}": stack for i, stack in enumerate(stacks)}
        inputs = {**job.inputs, **given, f"{prefix}/weight": shares}
        result = run(replace(job, inputs=inputs, client_tallies=False, client_details=False))
        return replace(
            result,
            empty_clients=[i for i, reply in enumerate(replies) if reply is None],
            non_finite_clients=[i for i in result.non_finite_clients if replies[i] is not None],
        )

    def report(self, this_round: Round, outcome: Outcome) -> Report:
        replies, ids = this_round.notes["replies"], outcome.cohort.ids or []
        records = []
        for i in outcome.kept:
            if replies[i].state is not None or _state_of(this_round, i) is not None:
                leaves, nesting = structure.flatten(replies[i].state)
                records.append((ids[i], Record(nesting, tuple(leaves))))
        train = self._results([replies[i] for i in outcome.kept])
        return Report(
            {"train": train, **self._per_client(this_round, outcome)},
            {STATES: this_round.state[STATES]._updated(records)},
        )


class _Evaluation(_Clients):
    """It has nothing for the worker to do, and takes over the totals of EvaluationProcess."""

    def first_state(self) -> Mapping[str, Any]:
        return {**super().first_state(), "metrics": None, "num_examples": np.int64(0)}

    def run(self, this_round: Round, job: Job, run: Callable[[Job], JobResult]) -> JobResult:
        replies: list[_Reply | None] = []
        for i in range(this_round.notes["cohort"].size):
            reply = self._ask(this_round, i, "num_examples", "metrics")
            before = user_code.digest_of(_state_of(this_round, i))
            if reply and user_code.digest_of(reply.state) != before:
                warn("A client changed its state while it was evaluated. Only training keeps that.")
            replies.append(reply and reply._replace(state=None))
        this_round.notes.update(job=job, replies=replies)
        empty = [i for i, reply in enumerate(replies) if reply is None]
        return JobResult({}, {}, empty, [i for i, r in enumerate(replies) if r and not r.is_finite])

    def report(self, this_round: Round, outcome: Outcome) -> Report:
        kept = [this_round.notes["replies"][i] for i in outcome.kept]
        sums, examples = this_round.state["metrics"], this_round.state["num_examples"]
        total = self._results(kept, sums, examples)
        both = OrderedDict(current_round_metrics=self._results(kept), total_rounds_metrics=total)
        return Report(
            {"eval": both, **self._per_client(this_round, outcome)},
            {"metrics": _summed(kept, sums), "num_examples": total["num_examples"]},
        )


def _state_of(this_round: Round, position: int) -> Any:
    ids = this_round.notes["cohort"].ids
    return None if ids is None else this_round.state[STATES].get(ids[position])


def _require_ids(cohort: Cohort) -> None:
    if cohort.ids is None:
        raise DataError(
            "A client keeps a state, so the clients need ids. Pass a dict from client ids to their "
            "data, or datasets that come from a ClientData."
        )
    require_distinct_ids(cohort, "each client keeps one state")


def _write_delta(start: Array, end: Array, out: Array) -> None:
    """Leaves the zeros of `out` where nothing changed, since a mask may hold infinities."""
    dtype = FLOAT32 if start.dtype == FLOAT32 else np.int64
    where = True if np.isfinite(start).all() else start != end
    with np.errstate(over="ignore", invalid="ignore"):
        np.subtract(start, end, out=out, where=where, dtype=dtype, casting="unsafe")


def _summed(replies: Sequence[_Reply], earlier: Mapping[str, Any] | None) -> dict[str, Any]:
    """The sums of ReportedMeans, in float64. A metric counts for the clients that report it."""
    sums = dict(earlier or {})
    for reply in replies:
        for name, value in reply.metrics.items():
            term = np.multiply(value, reply.examples, dtype=np.float64)
            total, count = sums.get(name, (np.zeros_like(term), 0))
            if np.shape(total) != term.shape:
                raise ModelError(
                    f"The metric {name!r} has shape {np.shape(total)} for one client and "
                    f"{term.shape} for another, so it has no mean."
                )
            sums[name] = total + term, count + reply.examples
    return sums

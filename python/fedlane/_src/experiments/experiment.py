"""Plays a run's rounds, and saves them."""

from __future__ import annotations

import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from fedlane._src import structure
from fedlane._src.experiments import configuration, costs, schedules
from fedlane._src.experiments.checkpoint import Checkpoint
from fedlane._src.experiments.early_stopping import EarlyStopping
from fedlane._src.experiments.feeds import Evaluator, TrainingFeed
from fedlane._src.experiments.privacy_columns import PrivacyColumns
from fedlane._src.experiments.progress import ProgressBar
from fedlane._src.experiments.records import Record, training_record
from fedlane._src.experiments.report import RoundReport
from fedlane._src.experiments.rounds import Timed, play_round, timed
from fedlane._src.experiments.run_folder import RunFolder
from fedlane._src.learning.arguments import a_type
from fedlane._src.learning.process import LearningProcess
from fedlane._src.program.awaiter import Awaiter
from fedlane._src.program.flat_metrics import Row, flatten
from fedlane._src.program.release_managers import ReleaseManager
from fedlane._src.warn import warn
from fedlane.errors import ModelError, StorageError


@dataclass(kw_only=True)
class Experiment:
    """`latest` moves on in one assignment when a round is whole, so it is sound at any moment."""

    process: LearningProcess
    feed: TrainingFeed
    evaluator: Evaluator | None
    evaluate_every: int
    early_stopping: EarlyStopping | None
    per_client: bool | Literal["weights"]
    privacy: PrivacyColumns
    callbacks: Sequence[Callable[[RoundReport], object]]
    managers: Sequence[ReleaseManager]
    folder: RunFolder | None
    bar: ProgressBar

    def start(self, saved: Checkpoint | None, rounds: int, seed: int | None, settings: Any) -> None:
        """Sets `latest` to the first checkpoint, or to `saved` if that is of this very run."""
        if seed is None:
            seed = self.process._seed
        if seed is None:
            seed = secrets.randbits(32) if saved is None else saved.configuration["seed"]
        self._seed = seed
        preprocessing = self.feed.data.preprocessing
        asked = Checkpoint(
            configuration.as_json("settings", self._configuration(settings)),
            configuration.current_versions(),
            preprocessing and configuration.as_json("preprocessing", preprocessing.to_json()),
            rounds,
        )
        if saved is None:
            self.latest = replace(asked, state=self._first_state())
        else:
            where = "The history" if self.folder is None else str(self.folder.path)
            configuration.require_same_run(
                saved, asked, where, lambda: schedules.changes(self.process, saved)
            )
            self.latest = replace(saved, rounds=rounds, records=saved.records[: saved.num_records])
        self._stored = saved if saved is None or saved.rounds != rounds else self.latest
        if self.folder is not None:
            self.folder.begin(self.latest)

    def play(self) -> None:
        """Runs to the end. Whatever ends it sooner, the rounds that are done get saved."""
        self.bar.skip(max(self.latest.round, 0))
        try:
            with Awaiter() as wait:
                if not self._is_over():
                    self.bar.start_run()
                while not self._is_over():
                    self._play_round(wait)
                self._close(wait)
            self._save(is_last=True)
        except BaseException as cause:
            try:
                if self.has_results():
                    self._save(is_last=True)
            except StorageError as error:
                if str(error) != str(cause):
                    warn(f"The last rounds could not be saved. {error}")
            raise
        self.bar.skip(self.latest.rounds - self.latest.round)
        if self.early_stopping and self.latest.round and self.latest.best[:3] == (None, None, 0):
            warn(f"Early stopping watches {self.early_stopping.monitor!r}, which no round had.")

    def has_results(self) -> bool:
        """Nothing is saved before round 1, so that a mistaken call does not take the folder."""
        return self.latest.round > 0

    def result(self) -> Checkpoint:
        """`latest`, with the process's weights if they are not simply the state's."""
        state = self.latest.state
        weights = self.process.get_model_weights(state)
        leaves = [structure.flatten(each)[0] for each in (weights, state.global_model_weights)]
        is_plain = len(leaves[0]) == len(leaves[1]) and all(map(np.array_equal, *leaves))
        return replace(self.latest, weights=None if is_plain else weights)

    def _configuration(self, settings: Any) -> dict[str, Any]:
        process = self.process._settings()
        process["seed"] = self.process._seed
        process["model"] = process["model"] | self.feed.describe_model()
        described = {"seed": self._seed, "settings": settings, "process": process}
        described |= self.feed.settings()
        if self.evaluator is not None:
            described |= self.evaluator.settings() | {"evaluate_every": self.evaluate_every}
        described["delta"] = self.privacy.delta
        stopping = self.early_stopping and vars(self.early_stopping)
        return described | {"early_stopping": stopping, "per_client": self.per_client}

    def _first_state(self) -> Any:
        if self.process._seed is None:
            return self.process._initialize_with(self._seed)
        return self.process.initialize()

    def _is_over(self) -> bool:
        return self.latest.stopped is not None or self.latest.round >= self.latest.rounds

    def _train(self, state: Any, number: int) -> tuple[Any, Any]:
        ids, cohort = self.feed.cohort(number, self._seed)
        state, metrics = self.process.next(state, cohort, per_client=self.per_client)
        return state, (ids, costs.with_communication(metrics, self.process, cohort))

    def _evaluate(self, state: Any, number: int) -> Record:
        assert self.evaluator is not None
        return self.evaluator(state, number, self._seed)

    def _play_round(self, wait: Awaiter) -> None:
        before, number = self.latest, self.latest.round + 1
        if number == 0 and self.evaluator is None:
            self.latest = replace(before, round=0)
            return
        evaluate = None if self.evaluator is None else self._evaluate
        played = play_round(before.state, number, self._train, evaluate, self.evaluate_every)
        ids: list[str] = []
        record, client_weights = Record({"round": number}), {}
        totals = costs.first_totals(self.process)
        if number > 1:
            totals = before.records[before.num_records - 1].metrics
        if played.training is None:
            record.metrics.update(totals)
        else:
            (ids, metrics), seconds = played.training
            record = record.joined(training_record(metrics, len(ids)))
            record.metrics.update(costs.next_totals(totals, record.metrics))
            record.metrics.update(schedules.used_values(self.process, played.state))
            record.metrics["train_seconds"] = seconds
            reported = metrics.get("per_client", {}).items()
            client_weights = {key: item["weights"] for key, item in reported if "weights" in item}
        if played.evaluation is not None:
            record = record.joined(_with_seconds(played.evaluation))
        record.metrics.update(self.privacy(played.state))

        state, stopped, best = played.state, None, before.best
        if self.callbacks:
            report = self._call_back(record, state, ids, client_weights)
            record = Record(flatten(report.metrics) | {"round": number}, record.clients)
            state, stopped = report.state, "callback" if report._wants_stop else None
        if self.early_stopping is not None:
            best = self.early_stopping._after(
                best, record.metrics, lambda: self.process.get_model_weights(played.state)
            )
            if best.waited >= self.early_stopping.patience:
                stopped = "early_stopping"
        self._release(record.metrics, wait)

        before.records[before.num_records :] = [record]
        self.latest = replace(
            before,
            round=number,
            state=state,
            num_records=before.num_records + 1,
            closing=None,
            best=best,
            stopped=stopped,
            client_weights=client_weights,
        )
        self.bar.advance(record.metrics)
        if self.folder and number > 0 and not self._is_over() and self.folder.is_due(number):
            self._save(is_last=False)

    def _call_back(
        self, record: Record, state: Any, ids: list[str], client_weights: dict[str, Any]
    ) -> RoundReport:
        report = RoundReport(
            self.process,
            round=record.metrics["round"],
            metrics=_own_copy(record.metrics),
            state=state,
            client_ids=ids,
            client_metrics={key: dict(row) for key, row in record.clients.items()},
            client_weights=client_weights,
        )
        for callback in self.callbacks:
            callback(report)
        if type(report.state) is not type(state):
            raise ModelError(f"A callback set report.state to {a_type(report.state)}.")
        return report

    def _close(self, wait: Awaiter) -> None:
        """Evaluates the last round, if the schedule did not."""
        last = self.latest
        if self.evaluator and last.round % self.evaluate_every and last.closing is None:
            closing = _with_seconds(timed(self._evaluate, last.state, last.round))
            self._release(last.records[last.num_records - 1].metrics | closing.metrics, wait)
            self.latest = replace(last, closing=closing)
            self.bar.show(closing.metrics)

    def _release(self, row: Row, wait: Awaiter) -> None:
        for manager in self.managers:
            wait(manager.release(_own_copy(row), row["round"]))

    def _save(self, *, is_last: bool) -> None:
        if self.folder is None:
            return
        if self.latest is self._stored:
            # The last writer may have been killed between the checkpoint and the other files.
            self.folder.write_results(self.result())
        else:
            self.folder.save(self.result(), is_last=is_last)
            self._stored = self.latest


def _with_seconds(evaluation: Timed) -> Record:
    record: Record = evaluation.value
    return record.joined(Record({"test_seconds": evaluation.seconds}))


def _own_copy(row: Row) -> Row:
    """For users' code, in which an array is an array again."""
    return {name: np.array(value) if type(value) is list else value for name, value in row.items()}

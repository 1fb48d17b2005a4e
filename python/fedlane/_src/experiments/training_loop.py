"""TFF's `run_training_process`."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from fedlane._src.core.templates import IterativeProcess
from fedlane._src.experiments.rounds import Round, play_round
from fedlane._src.learning import arguments
from fedlane._src.program.awaiter import Awaiter
from fedlane._src.program.release_managers import ReleaseManager
from fedlane._src.program.state_managers import ProgramStateManager
from fedlane.errors import ModelError

ROUND_NUMBER_KEY = "round_number"
TRAINING_TIME_KEY = "training_time_in_seconds"
EVALUATION_METRICS_PREFIX = "evaluation/"
EVALUATION_TIME_KEY = "evaluation_time_in_seconds"


def run_training_process(
    training_process: Any,
    training_selection_fn: Callable[[int], Any],
    total_rounds: int,
    evaluation_fn: Callable[[Any, Any], Mapping[str, Any]] | None = None,
    evaluation_selection_fn: Callable[[int], Any] | None = None,
    rounds_per_evaluation: int = 1,
    program_state_manager: ProgramStateManager | None = None,
    rounds_per_saving_program_state: int = 1,
    metrics_managers: Iterable[ReleaseManager] | None = None,
) -> Any:
    """Runs rounds 1 to `total_rounds`, or those after the latest saved state. Returns the state.

    A fresh run first evaluates and saves its initial state, as round 0.

    Args:
        training_process: Has `initialize()`, and `next(state, data)` that returns a state and
            metrics.
        training_selection_fn: Gives a round's clients, from its number.
        total_rounds: The number of the last round.
        evaluation_fn: `(state, data) -> metrics`.
        evaluation_selection_fn: Gives its data, from the round's number.
        rounds_per_evaluation: Rounds whose numbers are multiples of this are evaluated.
        program_state_manager: Saves states, and supplies the one to resume from.
        rounds_per_saving_program_state: Rounds whose numbers are multiples of this are saved.
        metrics_managers: Each gets every round's metrics, with its number as the key.
    """
    total = arguments.integer("total_rounds", total_rounds, 0)
    evaluate_every = arguments.integer("rounds_per_evaluation", rounds_per_evaluation, 1)
    save_every = arguments.integer(
        "rounds_per_saving_program_state", rounds_per_saving_program_state, 1
    )
    if (evaluation_fn is None) != (evaluation_selection_fn is None):
        raise ModelError("Pass both evaluation_fn and evaluation_selection_fn, or neither.")
    managers = list(metrics_managers or ())

    def train(state: Any, number: int) -> tuple[Any, Any]:
        output = training_process.next(state, training_selection_fn(number))
        if isinstance(training_process, IterativeProcess):
            return training_process._state_and_metrics(output)
        state, metrics = output
        return state, metrics

    def evaluate(state: Any, number: int) -> Any:
        assert evaluation_fn is not None and evaluation_selection_fn is not None
        return evaluation_fn(state, evaluation_selection_fn(number))

    state, first = training_process.initialize(), 0
    with Awaiter() as wait:
        if program_state_manager is not None:
            saved, version = wait(program_state_manager.load_latest(state))
            if saved is not None:
                state, first = saved, version + 1
        evaluation = None if evaluation_fn is None else evaluate
        for number in range(first, total + 1):
            played = play_round(state, number, train, evaluation, evaluate_every)
            state = played.state
            # Before the state, so that no saved round lacks its metrics.
            if metrics := _metrics(played):
                for manager in managers:
                    wait(manager.release(metrics, number))
            if program_state_manager is not None and number % save_every == 0:
                wait(program_state_manager.save(state, number))
    return state


def _metrics(played: Round) -> OrderedDict[str, Any]:
    metrics: OrderedDict[str, Any] = OrderedDict()
    if played.training is not None:
        metrics.update(played.training.value)
        metrics[TRAINING_TIME_KEY] = played.training.seconds
        metrics[ROUND_NUMBER_KEY] = played.number
    if played.evaluation is not None:
        results, seconds = played.evaluation
        if not isinstance(results, Mapping):
            raise ModelError(
                f"evaluation_fn must return a dict of metrics, not {arguments.a_type(results)}"
                ". From an evaluation process, return next(...).metrics."
            )
        for key, value in {**results, EVALUATION_TIME_KEY: seconds}.items():
            metrics[f"{EVALUATION_METRICS_PREFIX}{key}"] = value
    return metrics

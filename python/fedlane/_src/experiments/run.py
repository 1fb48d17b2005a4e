"""`fl.simulation.run`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

from fedlane._src.conditions.conditions import Conditions
from fedlane._src.experiments import owned_folder
from fedlane._src.experiments.early_stopping import EarlyStopping, resolve_early_stopping
from fedlane._src.experiments.experiment import Experiment
from fedlane._src.experiments.feeds import (
    Evaluator,
    TrainingFeed,
    as_test_data,
    as_train_data,
    require_same_preprocessing,
)
from fedlane._src.experiments.history import History
from fedlane._src.experiments.privacy_columns import PrivacyColumns
from fedlane._src.experiments.progress import ProgressBar
from fedlane._src.experiments.report import RoundReport
from fedlane._src.experiments.run_folder import RunFolder
from fedlane._src.learning import arguments
from fedlane._src.learning.process import EvaluationProcess, LearningProcess
from fedlane._src.program import durable
from fedlane._src.program.durable import PathLike
from fedlane._src.program.release_managers import ReleaseManager
from fedlane._src.warn import warn
from fedlane.errors import ModelError

MAX_SEED = 2**64 - 1

_unfinished: History | None = None


def run(
    process: LearningProcess,
    train_data: Any,
    rounds: int,
    *,
    sampler: Any = None,
    batch_size: int | None = None,
    epochs: int = 1,
    conditions: Conditions | None = None,
    test_data: Any = None,
    evaluate_every: int = 1,
    test_sampler: Any = None,
    test_batch_size: int | None = None,
    early_stopping: EarlyStopping | int | None = None,
    callbacks: Iterable[Callable[[RoundReport], object]] = (),
    metrics_managers: Iterable[ReleaseManager] = (),
    per_client: bool | Literal["weights"] = False,
    out: PathLike | None = None,
    checkpoint_every: int | None = None,
    keep_checkpoints: int | None = 2,
    save_plots: bool = True,
    resume: History | None = None,
    delta: float | None = None,
    seed: int | None = None,
    settings: Mapping[str, Any] | None = None,
    progress: bool = True,
) -> History:
    """Trains for `rounds` rounds, and returns the history.

    With `out`, the same call goes on from where the last one ended, however that ended, and gives
    the bits of an unbroken run. After Ctrl-C or an error, `unfinished_run()` has the rounds so far.

    Args:
        process: From `fl.learning.algorithms`.
        train_data: A ClientData, a dict from client ids to datasets or `(x, y)`, or a list of them.
        rounds: The number of the last round. A finished run may be asked for more.
        sampler: How many clients a round has, one of `fl.simulation.samplers`, or a function from
            the round's number to client ids. By default, all clients.
        batch_size: Unbatched clients are shuffled, repeated `epochs` times and batched with this.
        epochs: Passes over a client's rows in a round.
        conditions: The training clients' speeds, dropouts, deadline and faults.
        test_data: Clients like `train_data`, or the rows of none: a Dataset or `(x, y)`.
        evaluate_every: Rounds between evaluations. Round 0 and the last are always evaluated.
        test_sampler: Like `sampler`, for the test clients.
        test_batch_size: For unbatched test data; by default 128, or `batch_size` if the clients
            reconstruct.
        early_stopping: An `EarlyStopping`, or the patience for the test loss.
        callbacks: Functions that get a `RoundReport` after each round.
        metrics_managers: Release managers of `fl.program`, which get each round's row.
        per_client: True records each client's metrics by id. "weights" also keeps the weights of
            the last round's clients.
        out: The run's folder.
        checkpoint_every: Rounds between checkpoints. By default there is one about every 10 s.
        keep_checkpoints: How many of the newest are kept. None keeps all.
        save_plots: Whether the folder gets a figure, if matplotlib is installed.
        resume: A history to go on from, for a run without a folder.
        delta: For a private process, the δ at which each round's ε is reported. By default 1e-5.
        seed: Keys the sampling, and the training too if the process has no seed. By default the
            process's seed; if there is none, one is drawn and recorded.
        settings: Your own notes on the run, as JSON. They are stored, and must match on a resume.
        progress: Whether to show a progress bar.
    """
    global _unfinished
    if not isinstance(process, LearningProcess) or isinstance(process, EvaluationProcess):
        raise ModelError(
            "process must be a training process, such as build_weighted_fed_avg returns, not "
            f"{arguments.a_type(process)}."
        )
    rounds = arguments.integer("rounds", rounds, 0)
    seed = None if seed is None else arguments.integer("seed", seed, 0, MAX_SEED)
    arguments.choice("per_client", per_client, (False, True, "weights"))
    if settings is not None and not isinstance(settings, Mapping):
        raise ModelError(f"settings must be a dict, not {arguments.a_type(settings)}.")
    if resume is not None and (out is not None or not isinstance(resume, History)):
        raise ModelError("resume takes a History, and no out: a folder resumes by itself.")
    train_data = as_train_data(train_data)
    if isinstance(conditions, Conditions):
        process = conditions.apply(process, train_data._source.ids)
    elif conditions is not None:
        raise ModelError(
            f"conditions must be fl.simulation.Conditions, not {arguments.a_type(conditions)}."
        )
    test, evaluator = as_test_data(test_data), None
    if test is not None:
        if process._reconstructs and test_batch_size is None:
            # Reconstruction takes a step for each batch, so it must have those of training.
            test_batch_size = batch_size
        evaluator = Evaluator(process, test, test_sampler, test_batch_size, bool(per_client))
    elif test_sampler is not None or test_batch_size is not None:
        raise ModelError("test_sampler and test_batch_size need test_data.")
    elif evaluate_every != 1:
        warn("There is no test_data, so nothing is evaluated, whatever evaluate_every is.")
    # A sweep passes its own bar.
    own_bar = None if isinstance(progress, ProgressBar) else ProgressBar(rounds, bool(progress))
    experiment = Experiment(
        process=process,
        feed=TrainingFeed(process, train_data, sampler, batch_size, epochs),
        evaluator=evaluator,
        evaluate_every=arguments.integer("evaluate_every", evaluate_every, 1),
        early_stopping=resolve_early_stopping(early_stopping, test is not None),
        per_client=per_client if per_client == "weights" else bool(per_client),
        privacy=PrivacyColumns(process, delta, train_data.preprocessing is not None),
        callbacks=_listed("callbacks", callbacks, "__call__", "functions"),
        managers=_listed("metrics_managers", metrics_managers, "release", "release managers"),
        folder=_folder(out, checkpoint_every, keep_checkpoints),
        bar=own_bar or progress,  # type: ignore[arg-type]
    )

    require_same_preprocessing(experiment.feed.data, test)
    folder = experiment.folder
    path = None if folder is None else folder.path
    with contextlib.nullcontext() if path is None else owned_folder.claim(path, "run"):
        saved = None if resume is None else resume._checkpoint
        if folder is not None:
            saved = folder.latest()
        experiment.start(saved, rounds, seed, settings or {})
        try:
            experiment.play()
            history = History._of(experiment.result(), path)
            if folder is not None and save_plots:
                folder.write_figures(history)
        except BaseException as error:
            if experiment.has_results():
                _unfinished = History._of(experiment.result(), path)
                _explain(error, _unfinished)
            raise
        finally:
            if own_bar is not None:
                own_bar.close()
    return history


def unfinished_run() -> History | None:
    """The history so far of the last run that Ctrl-C or an error ended, or None."""
    return _unfinished


def _folder(out: PathLike | None, every: int | None, keep: int | None) -> RunFolder | None:
    if out is None:
        if every is not None:
            raise ModelError("checkpoint_every needs out, the folder for the checkpoints.")
        return None
    return RunFolder(
        durable.as_path("out", out),
        None if every is None else arguments.integer("checkpoint_every", every, 1),
        None if keep is None else arguments.integer("keep_checkpoints", keep, 1),
    )


def _listed(name: str, items: Any, method: str, kind: str) -> list[Any]:
    listed = list(items) if isinstance(items, Iterable) else [] if items is None else [items]
    for item in listed:
        if not hasattr(item, method):
            raise ModelError(f"{name} must be {kind}, but one is {arguments.a_type(item)}.")
    return listed


def _explain(error: BaseException, history: History) -> None:
    if hasattr(error, "add_note"):  # Python 3.11.
        how = "Pass it as resume= to go on." if history.folder is None else "The same call goes on."
        error.add_note(
            f"fl.simulation.unfinished_run() has the history up to round {history.rounds}. {how}"
        )

"""`fl.simulation.sweep`."""

from __future__ import annotations

import contextlib
import hashlib
import inspect
import itertools
import numbers
import urllib.parse
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fedlane._src.conditions.conditions import Conditions
from fedlane._src.experiments import owned_folder
from fedlane._src.experiments.comparison import Comparison
from fedlane._src.experiments.configuration import as_json
from fedlane._src.experiments.feeds import as_test_data, as_train_data
from fedlane._src.experiments.figures import save_figure
from fedlane._src.experiments.grouping import Group
from fedlane._src.experiments.history import History
from fedlane._src.experiments.progress import ProgressBar
from fedlane._src.experiments.run import MAX_SEED, run
from fedlane._src.experiments.run_folder import FIGURES, can_plot
from fedlane._src.learning import arguments, frameworks
from fedlane._src.learning.process import LearningProcess
from fedlane._src.population.samplers import Sampler
from fedlane._src.program import durable
from fedlane._src.program.durable import PathLike
from fedlane.errors import DataError, ModelError

_MAX_RUNS = 100_000
_MAX_NAME = 120
# The arguments of `run` that a grid may vary.
_RUN_SETTINGS = (
    *("sampler", "batch_size", "epochs", "evaluate_every", "early_stopping"),
    *("test_sampler", "test_batch_size", "conditions"),
)
# Each run would overwrite the last one's.
_NOT_FOR_SWEEPS = ("seed", "resume", "metrics_managers")


class _Choice(NamedTuple):
    label: Any
    value: Any


_Point = dict[str, _Choice]


def sweep(
    process_fn: Callable[..., LearningProcess],
    train_data: Any,
    rounds: int,
    grid: Mapping[str, Any] | None = None,
    *,
    seeds: int | Iterable[int] = 3,
    test_data: Any = None,
    out: PathLike | None = None,
    settings: Mapping[str, Any] | None = None,
    progress: bool = True,
    **options: Any,
) -> Comparison:
    """Calls `run` for every combination of settings, with every seed.

    `process_fn`, and `train_data` if it is a function, get by name those settings that they have
    parameters for, `seed` among them. Data is made, and goes to the worker, once for each
    combination of its own settings. With `out`, the same call skips the runs that are finished.

    Args:
        process_fn: Returns a run's process.
        train_data: As for `run`, or a function that returns it or `(train_data, test_data)`.
        rounds: Of each run.
        grid: Each setting's values: a list, or a dict from labels to values of any kind. A setting
            that neither function takes may be an argument of `run`, such as "batch_size".
        seeds: The seeds, or how many, counting from 0.
        test_data: As for `run`.
        out: The sweep's folder, which gets a folder for each run, a table and a figure.
        settings: Your own notes, which every run stores beside its settings from the grid.
        progress: Whether to show one progress bar for all the runs.
        options: Other arguments of `run`.
    """
    if not callable(process_fn):
        raise ModelError(
            "process_fn must be a function that builds a process from a run's settings, such as "
            "lambda learning_rate, seed: build_weighted_fed_avg(...)."
        )
    rounds = arguments.integer("rounds", rounds, 0)
    axes = _read_grid(grid or {})
    keys = list(axes)
    axes["seed"] = _read_seeds(seeds)
    if (count := np.prod([float(len(axis)) for axis in axes.values()])) > _MAX_RUNS:
        raise ModelError(f"This sweep has {count:,.0f} runs, and the limit is {_MAX_RUNS:,}.")
    process_keys = _keys_for("process_fn", process_fn, list(axes))
    data_keys = _keys_for("train_data", train_data, list(axes)) if callable(train_data) else []
    run_keys = [key for key in keys if key not in process_keys and key not in data_keys]
    _check_names(keys, run_keys, options, settings or {})

    points = [dict(zip(axes, each, strict=True)) for each in itertools.product(*axes.values())]
    by_data: dict[str, list[int]] = {}
    for index, point in enumerate(points):
        by_data.setdefault(repr(_labels(point, data_keys)), []).append(index)
    folder = None if out is None else durable.as_path("out", out)
    shared_test = as_test_data(test_data)
    run_options: dict[str, Any] = {"save_plots": False} | options
    histories: dict[int, History] = {}
    with contextlib.ExitStack() as stack:
        bar = stack.enter_context(contextlib.closing(ProgressBar(rounds * len(points), progress)))
        if folder is not None:
            stack.enter_context(owned_folder.claim(folder, "sweep"))
            owned_folder.write_marker(folder, "sweep", {})
        for indices in by_data.values():
            train, test = _make_data(
                train_data, _values(points[indices[0]], data_keys), shared_test
            )
            for index in indices:
                point = points[index]
                bar.label = f"Run {len(histories) + 1}/{len(points)}"
                try:
                    # Or Keras would call each run's metrics something else: auc, auc_1, ...
                    with frameworks.converters("keras", "metric_names").fresh_names():
                        process = process_fn(**_values(point, process_keys))
                    histories[index] = run(
                        process,
                        train,
                        rounds,
                        test_data=test,
                        out=folder and folder / _folder_of(point, keys),
                        seed=point["seed"].value,
                        settings={**(settings or {}), **_labels(point, keys)},
                        progress=bar,  # type: ignore[arg-type]
                        **run_options | _values(point, run_keys),
                    )
                except Exception as error:
                    if hasattr(error, "add_note"):  # Python 3.11.
                        error.add_note(f"In the sweep's run with {_labels(point, list(axes))}.")
                    raise
            del train, test  # Before the next is made.
        repeats = len(axes["seed"])
        comparison = Comparison._of(
            [
                Group(_labels(points[i], keys), [histories[i + j] for j in range(repeats)])
                for i in range(0, len(points), repeats)
            ]
        )
        if folder is not None:
            _write_results(comparison, folder, options.get("save_plots", True))
    return comparison


def _read_grid(grid: Mapping[str, Any]) -> dict[str, list[_Choice]]:
    if not isinstance(grid, Mapping) or not all(isinstance(key, str) for key in grid):
        raise ModelError("grid must be a dict from settings' names to lists of their values.")
    if "seed" in grid:
        raise ModelError("Pass the seeds as seeds=[...], not in the grid.")
    return {key: _read_axis(f"grid[{key!r}]", values) for key, values in grid.items()}


def _read_axis(name: str, values: Any) -> list[_Choice]:
    if isinstance(values, str | bytes | Set) or not isinstance(values, Iterable):
        raise ModelError(f"{name} must be a list of values, not {values!r}.")
    pairs = values.items() if isinstance(values, Mapping) else ((v, v) for v in values)
    choices = []
    for label, value in itertools.islice(pairs, _MAX_RUNS + 1):
        try:
            plain = repr(label) if isinstance(label, Sampler | Conditions) else as_json(name, label)
        except ModelError:
            raise ModelError(
                f"{name} holds {arguments.a_type(label)}, which has no name for tables and "
                "folders. Give its values as a dict: {'a label': value, ...}."
            ) from None
        choices.append(_Choice(plain, value))
    if not choices or len({str(choice.label) for choice in choices}) < len(choices):
        raise ModelError(f"{name} must have at least one value, and none twice.")
    return choices


def _read_seeds(seeds: Any) -> list[_Choice]:
    if isinstance(seeds, numbers.Integral):
        seeds = range(arguments.integer("seeds", seeds, 1))
    listed = [choice.value for choice in _read_axis("seeds", seeds)]
    checked = [arguments.integer("A seed", seed, 0, MAX_SEED) for seed in listed]
    return [_Choice(seed, seed) for seed in checked]


def _keys_for(name: str, function: Callable[..., Any], keys: list[str]) -> list[str]:
    signature = inspect.signature(function)
    has_rest = any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values())
    # `**rest` does not take run's own arguments away from it.
    taken = [k for k in keys if k in signature.parameters or (has_rest and k not in _RUN_SETTINGS)]
    try:
        signature.bind(**dict.fromkeys(taken))
    except TypeError as error:
        raise ModelError(f"{name} cannot be called with the settings {keys}: {error}.") from None
    return taken


def _check_names(
    keys: list[str], run_keys: list[str], options: Mapping[str, Any], settings: Mapping[str, Any]
) -> None:
    for key in run_keys:
        if key not in _RUN_SETTINGS:
            raise ModelError(
                f"Nothing uses the setting {key!r}. It must be a parameter of process_fn or of "
                f"train_data, or one of {list(_RUN_SETTINGS)}."
            )
    for key in keys:
        if key in options or key in settings:
            raise ModelError(f"{key!r} is given twice: in the grid, and outside it.")
    for key in options:
        if key in _NOT_FOR_SWEEPS or key not in inspect.signature(run).parameters:
            raise TypeError(f"sweep() got an unexpected keyword argument {key!r}")


def _labels(point: _Point, keys: Sequence[str]) -> dict[str, Any]:
    return {key: point[key].label for key in keys}


def _values(point: _Point, keys: Sequence[str]) -> dict[str, Any]:
    return {key: point[key].value for key in keys}


def _make_data(source: Any, values: dict[str, Any], test: Any) -> tuple[Any, Any]:
    made = source(**values) if callable(source) else source
    if callable(source) and isinstance(made, tuple) and len(made) == 2:
        if test is not None:
            raise DataError("train_data returned its own test data, so leave out test_data.")
        return as_train_data(made[0]), as_test_data(made[1])
    return as_train_data(made), test


def _folder_of(point: _Point, keys: Sequence[str]) -> Path:
    """Whatever the labels are, it lies inside the sweep's folder, and is no other run's."""

    def quoted(text: object) -> str:
        return urllib.parse.quote(str(text), safe="", errors="backslashreplace")

    name = ",".join(f"{quoted(key)}={quoted(point[key].label)}" for key in sorted(keys))
    if len(name) > _MAX_NAME:
        name = f"{name[:_MAX_NAME]}-{hashlib.sha256(name.encode()).hexdigest()[:16]}"
    return Path(name, f"seed={point['seed'].label}")


def _write_results(comparison: Comparison, folder: Path, save_plots: bool) -> None:
    comparison.to_csv(folder / "summary.csv")
    if save_plots and can_plot() and comparison._metrics(None):
        figure = comparison.plot()
        for name in FIGURES:
            save_figure(figure, folder / name)

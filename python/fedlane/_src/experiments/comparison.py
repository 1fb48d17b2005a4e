"""Several runs side by side: what `compare` and `sweep` return."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fedlane._src import display
from fedlane._src.experiments import figures
from fedlane._src.experiments.figures import Curve, Panel
from fedlane._src.experiments.grouping import Group, group_runs
from fedlane._src.experiments.history import History
from fedlane._src.experiments.run_folder import load_run
from fedlane._src.extras import require
from fedlane._src.learning import arguments
from fedlane._src.program import durable
from fedlane._src.program.durable import PathLike
from fedlane._src.program.flat_metrics import Row, csv_lines
from fedlane._src.warn import warn
from fedlane.errors import DataError, StorageError

# More curves than this in one panel are hard to tell apart.
_MAX_CURVES = 5
_MAX_PANELS = 9
_MAX_DEPTH = 3
# From here on, the mean of a count is shown without decimals.
_LARGE_COUNT = 1000
_LATEX = {
    **{sign: "\\" + sign for sign in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
    "[": "{[}",
    "*": "{*}",  # At the start of a line, they would belong to the line break.
}

Metrics = str | Sequence[str] | None


class Comparison:
    """Runs, grouped so that those in a group differ only in their seeds.

    A table has each group's final metrics as the mean ± the sample standard deviation. Wherever
    `metrics` is left out, they are the test metrics, or else those of training.
    """

    _groups: Sequence[Group]

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise TypeError("A Comparison comes from fl.simulation.compare or fl.simulation.sweep.")

    @staticmethod
    def _of(groups: Sequence[Group]) -> Comparison:
        comparison = object.__new__(Comparison)
        comparison._groups = groups
        return comparison

    @property
    def runs(self) -> list[History]:
        """Every run, in the table's order."""
        return [run for group in self._groups for run in group.runs]

    def summary(self, metrics: Metrics = None) -> list[Row]:
        """A dict for each group: its settings, "runs", and "METRIC mean" and "METRIC std"."""
        names, rows = self._metrics(metrics), []
        for group in self._groups:
            row = group.settings | {self._count_name(): len(group.runs)}
            for name, (mean, deviation) in zip(names, _statistics(group, names), strict=True):
                row |= {f"{name} mean": mean, f"{name} std": deviation}
            rows.append(row)
        return rows

    def to_dataframe(self, metrics: Metrics = None) -> Any:
        """`summary` as a pandas table."""
        return require("pandas", "data").DataFrame(self.summary(metrics))

    def to_csv(self, path: PathLike, metrics: Metrics = None) -> None:
        """Writes `summary` to a file."""
        file, rows = durable.as_path("path", path), self.summary(metrics)
        durable.make_folder(file.parent)
        durable.write_if_changed(file, csv_lines([rows[0], *(row.values() for row in rows)]))

    def table(self, metrics: Metrics = None, *, digits: int = 4) -> str:
        """The table as plain text, which is also what `print` shows."""
        cells = [[_printable(cell) for cell in line] for line in self._cells(metrics, digits)]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in cells)

    def to_latex(self, metrics: Metrics = None, *, digits: int = 4) -> str:
        """The table as a `tabular`, for the booktabs package."""
        cells, escapes = self._cells(metrics, digits), str.maketrans(_LATEX)
        header, *lines = [
            " & ".join(_printable(cell).translate(escapes) for cell in line) + r" \\"
            for line in cells
        ]
        columns = ("l" * len(self._groups[0].settings)).ljust(len(cells[0]), "r")
        top = [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", header, r"\midrule"]
        return "\n".join([*top, *lines, r"\bottomrule", r"\end{tabular}", ""])

    def plot(
        self,
        y: Metrics = None,
        x: str = "round",
        *,
        panels: str | bool = True,
        path: PathLike | None = None,
    ) -> Any:
        """A matplotlib figure with each group's mean curve, in a band of one deviation.

        Args:
            y: Any column, or several; by default the first of the table.
            x: Any column. Runs are matched by round, and their x is averaged too.
            panels: The setting that gets a panel for each of its values. True takes the last
                setting if there are many curves, and False draws them all together.
            path: Where to save the figure. Its extension gives the format.
        """
        names = self._metrics(None)[:1] if y is None else self._metrics(y)
        figures.require_columns([row for run in self.runs for row in run.metrics], [x])
        split = self._panel_setting(panels)
        others = [key for key in self._groups[0].settings if key != split]
        styles: dict[str, int] = {}
        curves: dict[tuple[str, str], list[Curve]] = {}
        for name in names:
            for group in self._groups:
                title = "" if split is None else f"{_words(split)} = {group.settings[split]}"
                label = ", ".join(str(group.settings[key]) for key in others)
                style = styles.setdefault(label, len(styles))
                curve = Curve(label, style, [run.metrics for run in group.runs], name)
                curves.setdefault((title, name), []).append(curve)
        drawn = [Panel(title, figures.axis_label(n), each) for (title, n), each in curves.items()]
        legend = None if others == ["run"] else ", ".join(map(_words, others))
        return figures.saved(figures.draw_panels(drawn, x, legend), path)

    def __repr__(self) -> str:
        return self.table()

    def _repr_html_(self) -> str:
        header, *rows = self._cells(None, 4)
        return display.html_table(header, rows, whole=True)

    def _metrics(self, metrics: Metrics) -> list[str]:
        finals = [run.final for run in self.runs]
        if metrics is None:
            return figures.default_metrics(finals) if any(finals) else []
        names = [metrics] if isinstance(metrics, str) else list(metrics)
        figures.require_columns(finals, names)
        return names

    def _count_name(self) -> str:
        return "number of runs" if "runs" in self._groups[0].settings else "runs"

    def _cells(self, metrics: Metrics, digits: int) -> list[list[str]]:
        names, digits = self._metrics(metrics), arguments.integer("digits", digits, 0, 17)
        finals = [run.final for run in self.runs]
        are_counts = [all(isinstance(row.get(name, 0), int) for row in finals) for name in names]
        lines = [[*self._groups[0].settings, self._count_name(), *names]]
        for group in self._groups:
            pairs = zip(_statistics(group, names), are_counts, strict=True)
            numbers = [_plus_minus(*pair, digits, is_count) for pair, is_count in pairs]
            lines.append([*map(str, group.settings.values()), str(len(group.runs)), *numbers])
        return lines

    def _panel_setting(self, panels: str | bool) -> str | None:
        keys = list(self._groups[0].settings)
        if isinstance(panels, str):
            if panels not in keys:
                raise DataError(f"panels must be one of the settings {keys}, not {panels!r}.")
            return panels
        if not panels or len(keys) < 2 or len(self._groups) <= _MAX_CURVES:
            return None
        count = len({str(group.settings[keys[-1]]) for group in self._groups})
        return keys[-1] if count <= min(_MAX_PANELS, len(self._groups) // 2) else None


def compare(runs: Any, *more_runs: Any) -> Comparison:
    """Tabulates and plots runs. Those that differ only in their seeds are pooled.

    Args:
        runs: Histories, runs' folders, or folders that hold those, such as a sweep's. A dict from
            labels to any of these sets the groups itself.
    """
    if isinstance(runs, Mapping) and runs and not more_runs:
        groups = [Group({"run": str(label)}, _collect(each)) for label, each in runs.items()]
    else:
        groups = group_runs(_collect([runs, *more_runs]))
    comparison = Comparison._of(groups)
    for run in comparison.runs:
        if run.stopped == "unfinished":
            name = "A run" if run.folder is None else f"The run in {run.folder}"
            warn(f"{name} is unfinished: it has {run.rounds} of {run._checkpoint.rounds} rounds.")
    return comparison


def _collect(value: Any) -> list[History]:
    """Each run once, however often it is named."""
    found = _histories(value)
    if not found:
        raise DataError("There are no runs to compare.")
    return list({run.folder.resolve() if run.folder else id(run): run for run in found}.values())


def _histories(value: Any) -> list[History]:
    if isinstance(value, History):
        return [value]
    if isinstance(value, Comparison):
        return value.runs
    if isinstance(value, str | os.PathLike):
        return _load_runs(durable.as_path("A run's folder", value))
    if isinstance(value, Iterable) and not isinstance(value, bytes):
        return [run for item in value for run in _histories(item)]
    raise DataError(f"compare takes histories and folders, not {arguments.a_type(value)}.")


def _load_runs(folder: Path) -> list[History]:
    with durable.explained("read", folder):
        for depth in range(1, _MAX_DEPTH + 1):
            found = list(folder.glob("*/" * depth + "run.json"))
            if found and not (folder / "run.json").exists():
                break
        else:
            return [load_run(folder)]
    runs = []
    for path in sorted(found, key=_natural_order):
        if any(path.parent.glob("checkpoints/*.safetensors")):
            runs.append(load_run(path.parent))
        else:
            warn(f"{path.parent} has no saved round, and is left out.")
    if not runs:
        raise StorageError(f"No run in {folder} has saved a round yet.")
    return runs


def _natural_order(path: Path) -> list[Any]:
    parts = re.split(r"([0-9]+(?:\.[0-9]+)?(?:e-?[0-9]+)?)", str(path))
    return [float(part) if index % 2 else part for index, part in enumerate(parts)]


def _statistics(group: Group, names: Sequence[str]) -> list[tuple[float | None, float | None]]:
    """Each metric's mean and deviation. A run that diverged makes them NaN, rather than vanish."""
    finals = [run.final for run in group.runs]
    pairs: list[tuple[float | None, float | None]] = []
    for name in names:
        values = np.array([final.get(name, math.nan) for final in finals], np.float64)
        with np.errstate(invalid="ignore", over="ignore"):
            deviation = float(values.std(ddof=1)) if len(values) > 1 else None
            is_there = any(name in final for final in finals)
            pairs.append((float(values.mean()), deviation) if is_there else (None, None))
    return pairs


def _plus_minus(mean: float | None, deviation: float | None, digits: int, is_count: bool) -> str:
    if mean is None:
        return ""
    if not math.isfinite(mean):
        return str(mean)
    numbers = [x for x in (mean, deviation) if x is not None]
    if is_count and (abs(mean) >= _LARGE_COUNT or all(map(float.is_integer, numbers))):
        return " ± ".join(f"{x:.0f}" for x in numbers)
    kind = "f" if mean == 0 or 10.0 ** -max(digits - 1, 2) <= abs(mean) < 1e7 else "e"
    return " ± ".join(f"{x:.{digits}{kind}}" for x in numbers)


def _words(setting: str) -> str:
    return setting.replace("/", " ").replace("_", " ")


def _printable(text: str) -> str:
    return "".join(sign if sign.isprintable() else ascii(sign)[1:-1] for sign in text)

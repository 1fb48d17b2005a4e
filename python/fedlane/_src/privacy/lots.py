"""Turns a client's batches into as many Poisson-sampled lots of its examples."""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

import numpy as np

from fedlane._src import structure
from fedlane._src.data import iterables
from fedlane._src.data.dataset import Dataset, make_dataset
from fedlane._src.data.node import INFINITE, Node
from fedlane._src.data.stored import Run, Stored
from fedlane._src.data.table import Table
from fedlane._src.data.transforms import Batch, Concatenate, Repeat, Selection, Skip, Take, Unbatch
from fedlane._src.learning.arguments import a_type
from fedlane._src.specs import Array
from fedlane.errors import DataError

# For one client in one round. A lot takes two of a pipeline's stages, and a row three words.
MAX_STEPS = 32_000
MAX_ROWS = 5_000_000


class Lots(NamedTuple):
    # Each batch is a lot and then a spare row, since a lot may be empty and a batch may not.
    dataset: Dataset
    rate: float
    expected_size: int


def draw_lots(dataset: Any, key: int) -> Lots:
    """Each example is in each lot with the chance `batch size / number of examples`."""
    node = require_known_examples(dataset)
    if node.count == 0:
        return Lots(dataset, 0.0, 0)
    tables = list(dict.fromkeys(node.tables()))
    starts = np.cumsum([0, *(len(table.columns[0]) for table in tables)])
    size = max(size for _, size in node.batch_shapes())
    if node.count > MAX_STEPS or node.count * size > MAX_ROWS:
        raise DataError(
            f"it has {node.count:,} batches of {size:,}, and DP-SGD takes at most {MAX_STEPS:,} "
            f"batches and {MAX_ROWS:,} rows in a round; use fewer epochs and more rounds"
        )
    examples = _examples(node, dict(zip(tables, starts.tolist(), strict=False)))
    size = min(size, len(examples))
    rate = size / len(examples)

    steps, chosen = np.divmod(_successes(node.count * len(examples), rate, key), len(examples))
    numbers = np.append(examples[chosen], examples[0])
    owners = np.searchsorted(starts, numbers, "right") - 1
    pairs = zip(owners.tolist(), (numbers - starts[owners]).tolist(), strict=True)
    *rows, spare = [Run(tables[owner], row, 1) for owner, row in pairs]
    bounds = np.searchsorted(steps, np.arange(node.count + 1)).tolist()
    batches = [
        Batch(Stored([*rows[begin:end], spare], batched=False), end - begin + 1, False)
        for begin, end in itertools.pairwise(bounds)
    ]
    return Lots(make_dataset(Concatenate(batches), 0, False, dataset._client_id), rate, size)


def require_known_examples(dataset: Any) -> Node:
    if not isinstance(dataset, Dataset):
        raise DataError(
            f"DP-SGD samples the examples itself, so it needs an fl.data.Dataset, not "
            f"{a_type(dataset)}. Use Dataset.from_tensor_slices((x, y)).batch(n)"
        )
    node = dataset._node
    if node.count == 0:
        return node
    if node.count == INFINITE:
        raise DataError(iterables.ENDLESS)
    if not node.batched:
        raise DataError("the dataset is not batched. Call batch(n): n is a lot's expected size")
    if len({table.row_signature for table in node.tables()}) > 1:
        raise DataError("DP-SGD may put any examples in one lot, so pad them all to one shape")
    if not node.in_worker or any(table.has_copies for table in node.tables()):
        raise DataError(
            "DP-SGD must know which rows are the same example, and this dataset hides it. Apply "
            "map and filter first, and then shuffle, repeat and batch, once"
        )
    return node


def _examples(node: Node, starts: dict[Table, int]) -> Array:
    """The distinct rows that `node` can yield, numbered on from each table's start."""
    if isinstance(node, Stored):
        parts = [np.arange(begin, begin + size) + starts[table] for table, begin, size in node.runs]
    elif isinstance(node, Take | Skip) and not node.varies and _may_drop_rows(node):
        # Such as a split after a fixed shuffle, whose other side must stay unseen.
        numbers = {
            table: Table(structure.LEAF, [np.arange(len(table.columns[0])) + starts[table]])
            for table in node.tables()
        }
        parts = [np.ravel(leaves[0]) for _, leaves in _over(node, numbers).elements(0)]
    else:
        parts = [_examples(source, starts) for source in node.inputs]
    return np.unique(np.concatenate([np.zeros(0, np.int64), *parts]))


def _may_drop_rows(node: Take | Skip) -> bool:
    source = node.source
    has_whole_pass = isinstance(source, Repeat) and 0 < source.source.count <= node.count
    return node.count != INFINITE and not has_whole_pass


def _over(node: Node, tables: dict[Table, Table]) -> Node:
    """The same pipeline on other tables."""
    if isinstance(node, Stored):
        runs = [run._replace(table=tables[run.table]) for run in node.runs]
        return Stored(runs, batched=node.batched)
    sources = [_over(source, tables) for source in node.inputs]
    if isinstance(node, Selection | Batch):
        return node.over(sources[0])
    return Unbatch(sources[0]) if isinstance(node, Unbatch) else Concatenate(sources)


def _successes(trials: int, chance: float, key: int) -> Array:
    """Which of so many coins come up. The gaps are drawn, so the cost follows the successes."""
    # RandomState's draws stay the same in every version of NumPy.
    random = np.random.RandomState(np.random.PCG64(key))
    found = np.array([-1], np.int64)
    while found[-1] < trials:
        gaps = random.geometric(chance, int(trials * chance * 1.1) + 16)
        found = np.append(found, found[-1] + np.cumsum(gaps))
    return found[1 : np.searchsorted(found, trials)]

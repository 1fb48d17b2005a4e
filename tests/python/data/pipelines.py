"""Random pipelines over row numbers, each beside a naive model of it on Python lists."""

import itertools
import random
from dataclasses import dataclass

import numpy as np

from fedlane.data import Dataset


def numbered(count, first=0):
    """Rows whose x and y are their own number."""
    ids = np.arange(first, first + count)
    return Dataset.from_tensor_slices((ids[:, None].astype(np.float32), ids))


def numbers(dataset):
    return [y.tolist() for _, y in dataset]


@dataclass
class Case:
    dataset: Dataset
    # Row numbers, or lists of them.
    expected: list
    batched: bool
    steps: list


def random_case(seed, depth=0):
    """A batched pipeline whose order never changes."""
    rng = random.Random(seed)
    count = rng.randint(0, 14) if rng.random() < 0.2 else rng.randint(6, 14)
    if rng.random() < 0.25:
        cuts = sorted({0, count, *(rng.randint(0, count) for _ in range(3))} | {count + 1})
        lists = [list(range(a, b)) for a, b in itertools.pairwise(cuts)]
        batches = [(np.float32(ids)[:, None], np.array(ids)) for ids in lists]
        case = Case(Dataset.from_batches(batches), lists, True, [lists])
    else:
        case = Case(numbered(count), list(range(count)), False, [count])
    for _ in range(rng.randint(1, 6)):
        step = rng.choice([_shuffle, _repeat, _cycle, _take, _skip, _regroup, _map, _filter, _join])
        step(case, rng, depth)
        case.steps.append(step.__name__)
    if not case.batched:
        _regroup(case, rng, depth)
    return case


def _shuffle(case, rng, depth):
    size = rng.choice([1, 1, 3, 100])
    # A buffer of one keeps the order, yet later steps must treat it as a shuffle that varies.
    case.dataset = case.dataset.shuffle(size, rng.randint(0, 9), reshuffle_each_iteration=size == 1)
    # The order is the dataset's to choose, as long as a buffer of that size could have given it.
    order, waiting = numbers(case.dataset), list(case.expected)
    for element in order:
        assert element in waiting[:size], case.steps
        waiting.remove(element)
    assert not waiting, case.steps
    case.expected = order


def _repeat(case, rng, depth):
    times = rng.choice([0, 1, 2, 2, 2, 3, 3])
    case.dataset, case.expected = case.dataset.repeat(times), case.expected * times


def _cycle(case, rng, depth):
    count = rng.randint(1, 15)
    case.dataset, case.expected = case.dataset.repeat().take(count), (case.expected * count)[:count]


def _take(case, rng, depth):
    count = rng.randint(len(case.expected) // 2, len(case.expected) + 1)
    case.dataset, case.expected = case.dataset.take(count), case.expected[:count]


def _skip(case, rng, depth):
    count = rng.randint(0, len(case.expected) // 2)
    case.dataset, case.expected = case.dataset.skip(count), case.expected[count:]


def _regroup(case, rng, depth):
    if case.batched:
        case.dataset = case.dataset.unbatch()
        case.expected = [row for batch in case.expected for row in batch]
    else:
        size, drop, rows = rng.randint(1, 5), rng.random() < 0.3, case.expected
        batches = [rows[i : i + size] for i in range(0, len(rows), size)]
        case.dataset = case.dataset.batch(size, drop_remainder=drop)
        case.expected = [batch for batch in batches if len(batch) == size or not drop]
    case.batched = not case.batched


def _map(case, rng, depth):
    if case.batched and rng.random() < 0.5:
        case.dataset = case.dataset.map(lambda x, y: (x[::-1], y[::-1]))
        case.expected = [batch[::-1] for batch in case.expected]
    else:
        case.dataset = case.dataset.map(lambda x, y: (x + np.float32(1), y + 1))
        case.expected = [np.add(element, 1).tolist() for element in case.expected]


def _filter(case, rng, depth):
    case.dataset = case.dataset.filter(lambda x, y: y.sum() % 4 != 0)
    case.expected = [element for element in case.expected if np.sum(element) % 4 != 0]


def _join(case, rng, depth):
    if depth < 2:
        other = random_case(rng.random(), depth + 1)
        if not case.batched:
            _regroup(other, rng, depth)
        case.dataset = case.dataset.concatenate(other.dataset)
        case.expected = case.expected + other.expected

import collections
import functools
import pickle

import numpy as np
import pytest

from data.pipelines import numbered, numbers, random_case
from fedlane._src.data.cohort import read_cohort
from fedlane.data import AUTOTUNE, INFINITE_CARDINALITY, UNKNOWN_CARDINALITY, Dataset, TensorSpec
from fedlane.errors import DataError


def test_random_pipelines_match_a_naive_model():
    for seed in range(400):
        case = random_case(seed)
        assert numbers(case.dataset) == case.expected, (seed, case.steps)
        assert case.dataset.cardinality() in (len(case.expected), UNKNOWN_CARDINALITY), seed
        cohort = read_cohort([case.dataset])
        sizes = {batch_type.types[0].shape[0] for batch_type in cohort.batch_types}
        assert sizes >= set(map(len, case.expected)), (seed, case.steps)
        if "_shuffle" not in case.steps and "_join" not in case.steps:
            examples = np.frombuffer(cohort.packed.words, "<i8")[2]
            assert examples == sum(map(len, case.expected)), (seed, case.steps)


def test_rows_are_copied_in_and_out():
    x = np.zeros((2, 3))
    dataset = Dataset.from_tensor_slices(x)
    x += 1
    next(iter(dataset))[:] = 5

    def add_in_place(row):
        row += 2
        return row

    assert np.sum(list(dataset.map(add_in_place))) == 12
    assert np.sum(list(dataset)) == 0


def test_elements_keep_their_structure_and_dtypes():
    point = collections.namedtuple("point", "b a")
    dataset = Dataset.from_tensor_slices(
        collections.OrderedDict(y=np.int8([1, 2]), x=point([[1.5], [2.5]], ["u", "v"]))
    )
    first = next(dataset.as_numpy_iterator())
    assert list(first) == ["y", "x"]
    assert (first["y"], first["y"].dtype, first["x"].b, first["x"].a) == (1, np.int8, [1.5], "u")
    assert dataset.batch(2).element_spec["x"].b == TensorSpec((None, 1), np.float64)
    assert dataset.batch(2, drop_remainder=True).element_spec["y"] == TensorSpec((2,), np.int8)
    assert dataset.skip(5).element_spec == dataset.batch(2).unbatch().element_spec


def test_foreign_tensors_are_read_by_duck_typing():
    class Torch:
        dtype = "torch.float32"

        def detach(self):
            return self

        cpu = detach

        def numpy(self):
            return np.float32([1, 2])

    class TensorFlow:
        def numpy(self):
            return np.int16([3, 4])

    class MixedFrame:
        iloc = None

        def to_numpy(self):
            return np.array([[True, 0.5], [False, 1.5]], object)

    dataset = Dataset.from_tensor_slices((Torch(), TensorFlow(), MixedFrame()))
    a, b, c = next(iter(dataset.batch(2)))
    assert (a.tolist(), b.tolist(), c.tolist()) == ([1, 2], [3, 4], [[1, 0.5], [0, 1.5]])
    assert c.dtype == np.float64


def test_shuffle_gives_a_new_order_each_pass_unless_told_not_to():
    seeded = numbered(50).shuffle(50, seed=1)
    first, second = numbers(seeded), numbers(seeded)
    assert first != second
    assert sorted(first) == sorted(second) == list(range(50))
    assert numbers(numbered(50).shuffle(50, seed=1)) == first
    assert numbers(numbered(50).shuffle(50)) != numbers(numbered(50).shuffle(50))
    fixed = numbered(50).shuffle(50, reshuffle_each_iteration=False)
    assert numbers(fixed.repeat(2)) == numbers(fixed) * 2 != list(range(50)) * 2


def test_cardinality_length_and_repr():
    dataset = numbered(7).batch(2)
    assert len(dataset.repeat(10**12)) == 4 * 10**12
    assert dataset.repeat().cardinality() == INFINITE_CARDINALITY
    assert list(dataset.take(0).repeat()) == list(dataset.skip(-1)) == []
    assert dataset.take(-1).cache().prefetch(AUTOTUNE) is dataset
    with pytest.raises(TypeError, match="for ever"):
        len(dataset.repeat())
    assert repr(dataset) == (
        "<Dataset cardinality=4, element_spec=(TensorSpec(shape=(None, 1), dtype=float32), "
        "TensorSpec(shape=(None,), dtype=int64))>"
    )


def test_a_pickle_has_the_same_elements_under_fresh_ids():
    dataset = numbered(9).shuffle(9, reshuffle_each_iteration=False).batch(2)
    dataset = dataset.map(lambda x, y: (x, y * 2)).repeat(2)
    ids = set(read_cohort([dataset]).packed.tables())
    copy = pickle.loads(pickle.dumps(dataset))
    assert numbers(copy) == numbers(dataset)
    assert ids.isdisjoint(read_cohort([copy]).packed.tables())


def test_many_datasets_concatenate_one_by_one():
    parts = [numbered(2, 2 * i) for i in range(200)]
    assert numbers(functools.reduce(Dataset.concatenate, parts)) == list(range(400))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Dataset.from_tensor_slices(([1, 2], [1])), r"x has shape \(2,\), y .* \(1,\)"),
        (lambda: Dataset.from_tensor_slices(3), r"shape \(\)"),
        (lambda: Dataset.from_tensor_slices(TensorSpec((2, 2))), "make it a dense array"),
        (lambda: Dataset.from_tensor_slices({}), "holds no array"),
        (lambda: Dataset.from_batches(numbered(2).batch(1).repeat()), "take"),
        (lambda: Dataset.from_batches([([1], [1]), {"x": [1], "y": [1]}]), "differ in structure"),
        (lambda: numbered(3).batch(0), "batch_size must be at least 1"),
        (lambda: numbered(3).shuffle(0), "buffer_size must be at least 1"),
        (lambda: numbered(3).repeat(-2), "count must be at least -1"),
        (lambda: numbered(3).repeat().shuffle(10**9), "limit of 67,108,864"),
        (lambda: numbered(3).unbatch(), r"y has shape \(\)"),
        (lambda: numbered(3).cache("file"), "filename"),
        (lambda: numbered(3).concatenate(numbered(3).batch(1)), "x has shape"),
        (lambda: numbered(3).concatenate(numbered(3).map(lambda x, y: (x, 0.5))), "y is int64"),
        (lambda: numbered(3).batch(2).filter(lambda x, y: y > 0), "filter before batch"),
        (lambda: functools.reduce(Dataset.repeat, [2] * 65, numbered(1)), "64 transforms deep"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(DataError, match=message):
        call()

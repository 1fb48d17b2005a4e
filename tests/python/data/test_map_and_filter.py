import numpy as np
import pytest

from data.pipelines import numbered, numbers
from fedlane._src.data.cohort import read_cohort
from fedlane.data import UNKNOWN_CARDINALITY, Dataset, TensorSpec
from fedlane.errors import DataError


def counted(function):
    def wrapper(*args):
        wrapper.calls += 1
        return function(*args)

    wrapper.calls = 0
    return wrapper


def test_functions_on_rows_run_once_and_earlier_shuffles_go_on():
    double, is_even = counted(lambda x, y: (x, 2 * y)), counted(lambda x, y: y % 2 == 0)
    dataset = numbered(40).repeat().shuffle(40).filter(is_even).map(double).batch(20).take(2)
    first, second = numbers(dataset), numbers(dataset)
    read_cohort([dataset])
    assert first != second
    assert set(first[0]) <= set(range(0, 80, 4))
    assert (is_even.calls, double.calls) == (40, 20)


def test_a_function_sees_the_variables_of_the_moment_it_was_passed():
    dataset = numbered(6).shuffle(6)
    parts = [dataset.filter(lambda x, y: y % 3 == c) for c in range(3)]  # noqa: B023
    assert [sorted(numbers(part)) for part in parts] == [[0, 3], [1, 4], [2, 5]]


def test_a_row_wise_function_after_batch_is_not_called_again():
    source = Dataset.from_tensor_slices({"pixels": np.ones((23, 2, 2)), "label": np.arange(23)})
    flatten = counted(lambda e: (e["pixels"].reshape(-1, 4), e["label"].reshape(-1, 1)))
    dataset = source.repeat(2).shuffle(10).batch(5).map(flatten)
    calls = flatten.calls
    assert numbers(dataset) != numbers(dataset)
    read_cohort([dataset])
    assert flatten.calls == calls
    assert dataset.element_spec[0] == TensorSpec((None, 4), np.float64)


@pytest.mark.parametrize(
    "function",
    [
        lambda y: y - y.mean(),
        lambda y: y[::-1],
        np.sort,
        np.cumsum,
        lambda y: y / len(y),
        lambda y: y * (len(y) != 3),
        lambda y: y[y % 7 != 3],
        lambda y: y + 100 * (y == 11).any(),
        # Nearly every batch holds the largest value.
        lambda y: y + np.minimum(y, 1).max(),
        lambda y: y.reshape(2, -1).T.ravel() if len(y) == 10 else y.squeeze()[:3],
    ],
)
def test_a_function_that_mixes_rows_sees_the_real_batches(function):
    dataset = numbered(23).shuffle(23).batch(10).map(lambda x, y: {"in": y, "out": function(y)})
    for _ in range(3):
        for batch in dataset:
            np.testing.assert_array_equal(batch["out"], function(batch["in"]))


def test_rows_of_concatenated_datasets_are_compared_with_each_other():
    ones, twos = (Dataset.from_tensor_slices(np.full(8, value)) for value in (1, 2))
    dataset = ones.shuffle(8).concatenate(twos.shuffle(8)).batch(16).map(lambda y: y - y.min())
    assert next(iter(dataset)).tolist() == [0] * 8 + [1] * 8


def test_a_filter_after_shuffle_and_take_sees_only_what_was_taken():
    dataset = numbered(40).shuffle(40, seed=0).take(10).filter(lambda x, y: y < 20)
    assert dataset.cardinality() == UNKNOWN_CARDINALITY
    assert len({len(numbers(dataset)) for _ in range(10)}) > 1


def test_a_function_never_sees_skipped_rows():
    dataset = Dataset.from_tensor_slices(["header", "1.5", "2"]).skip(1).map(float)
    assert list(dataset) == [1.5, 2]


def test_text_ragged_and_masked_rows_can_be_converted():
    x = [[1], [2, 3], [4]]
    y = np.ma.masked_invalid([1.0, np.nan, 3.0])
    dataset = Dataset.from_tensor_slices((x, y, ["a", "bb", "c"])).shuffle(3)
    dataset = dataset.map(lambda x, y, s: (np.resize(x, 2), np.ma.filled(y, 0), len(s))).batch(3)
    x, y, weight = next(iter(dataset))
    rows = sorted(zip(x.tolist(), y.tolist(), weight.tolist(), strict=True))
    assert rows == [([1, 1], 1, 1), ([2, 3], 0, 2), ([4, 4], 3, 1)]
    assert read_cohort([dataset]).size == 1


def test_text_is_cut_into_shuffled_windows():
    split = counted(lambda window: (window[:, :-1], window[:, 1:]))
    dataset = (
        Dataset.from_tensor_slices(["abcdefg", "hij", "klmnopq"])
        .map(lambda line: np.frombuffer(line.encode(), np.uint8))
        .unbatch()
        .batch(4, drop_remainder=True)
        .shuffle(9)
        .batch(2)
        .map(split)
    )
    calls = split.calls
    (batch_type,) = read_cohort([dataset]).batch_types
    assert [t.shape for t in batch_type.types] == [(2, 3), (2, 3)]
    assert sorted(y.tobytes() for _, y in dataset.unbatch()) == [b"bcd", b"fgh", b"jkl", b"nop"]
    assert split.calls == calls


def test_a_filter_that_keeps_nothing_of_endless_data_ends():
    assert list(numbered(3).repeat().filter(lambda x, y: False)) == []
    batches = Dataset.from_tensor_slices([1, 2]).repeat().batch(1).filter(lambda y: y[0] > 2)
    with pytest.raises(DataError, match="filter before repeat"):
        next(iter(batches))

import gc
import itertools
import os
import signal
import subprocess
import sys
import threading
import types
import warnings
import weakref

import numpy as np
import pytest

from data.pipelines import numbered
from fedlane._src.data import iterables
from fedlane._src.data.cohort import read_cohort
from fedlane._src.data.input_spec import example_batch_type, normalize_input_spec
from fedlane.data import Dataset, TensorSpec
from fedlane.errors import DataError, FedlaneWarning, ModelError

X, Y = np.ones((6, 3)), np.arange(6)
SPEC = (TensorSpec((None, 3)), TensorSpec((None,), np.int64))


def batched(x=X, y=Y):
    return Dataset.from_tensor_slices((x, y)).batch(4)


def sent_rows(client, spec=None):
    (table,) = read_cohort([client], spec).packed.tables().values()
    return table.content


def shapes(cohort):
    return {tuple(t.shape for t in b.types): first for b, first in cohort.batch_types.items()}


def test_each_batch_type_is_listed_with_its_first_client():
    cohort = read_cohort(iter([batched().take(1), [], batched(), [[X, Y]], batched()]))
    assert cohort.size == 5
    assert shapes(cohort) == {((4, 3), (4,)): 0, ((2, 3), (2,)): 2, ((6, 3), (6,)): 3}
    assert read_cohort([]).size == read_cohort({}).size == 0


def test_nested_fields_are_named_and_split():
    batch = {"sample_weight": Y, "y": [Y, Y], "x": {"b": X, "a": Y}}
    reordered = ({"a": Y, "b": X}, (Y, Y), Y)
    (batch_type,) = read_cohort([[batch], [reordered]]).batch_types
    assert batch_type.field_names == ("x['a']", "x['b']", "y[0]", "y[1]", "weight")
    assert batch_type.split(range(5)) == ({"a": 0, "b": 1}, [2, 3], 4)


def test_keys_follow_ids_and_are_the_same_in_every_process():
    script = (
        "from fedlane._src.data.cohort import read_cohort\n"
        "print(read_cohort({7: [], '7': [], ('a', 1): []}).packed.words.hex())"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    packed = read_cohort({np.int64(7): [], np.str_("7"): [], ("a", 1): []}).packed
    assert printed.strip() == packed.words.hex()
    assert len(set(np.frombuffer(packed.words, "<i8")[1:4])) == 3
    assert [packed.describe_client(i) for i in (0, 1)] == ["client 7", "client '7'"]


def test_derived_datasets_share_rows_that_die_with_them():
    rows = Dataset.from_tensor_slices((X, Y))
    tables = read_cohort([rows.take(3).batch(2), rows.shuffle(6).batch(3)]).packed.tables()
    assert len(tables) == 1
    assert read_cohort([rows.batch(1)], SPEC).packed.tables() == tables
    table = weakref.ref(*tables.values())
    gc.disable()
    try:
        del rows, tables
        assert table() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("given", "sent"),
    [("f8", "f4"), ("f2", "f4"), (">f4", "f4"), ("u8", "i4"), ("i1", "i4"), ("u1", "u1"), "??"],
)
def test_dtypes_are_narrowed_for_the_worker(given, sent):
    x, _ = sent_rows(batched(np.asfortranarray(X.astype(given))))
    assert x.dtype == np.dtype(sent)
    assert x.flags.c_contiguous
    np.testing.assert_array_equal(x, X)


def test_rows_are_converted_to_the_spec():
    x, y = sent_rows(batched(np.full((6, 3), 2**40), Y[:, None].astype(float)), SPEC)
    assert (x.dtype, x[0, 0], y.dtype, y.tolist()) == (np.float32, 2**40, np.int32, Y.tolist())
    _, y = sent_rows(batched(), (TensorSpec((4, None)), TensorSpec((4, 1))))
    assert (y.dtype, y.shape) == (np.float32, (6, 1))


def test_elements_that_are_batches_already_need_a_spec_that_says_so():
    dataset = Dataset.from_tensor_slices((X.reshape(3, 2, 3), Y.reshape(3, 2))).shuffle(3)
    assert shapes(read_cohort([dataset], SPEC)) == {((2, 3), (2,)): 0}
    with pytest.raises(DataError, match="input_spec that says so"):
        read_cohort([dataset])


@pytest.mark.parametrize(
    ("client", "spec", "message"),
    [
        (batched(np.ones((6, 5))), SPEC, r"x has shape \(4, 5\), but input_spec has \(None, 3\)"),
        (batched(), (TensorSpec((3, 3)), SPEC[1]), r"x has shape \(4, 3\), but .* \(3, 3\)"),
        (batched().unbatch(), SPEC, r"x has shape \(3,\), .* \(None, 3\).* not batched"),
        (batched().unbatch(), None, r"not batched: x has shape \(3,\), y has shape \(\)"),
        (list(zip(X, Y, strict=True)), None, r"y has shape \(\).* not batched"),
        (batched().batch(1), SPEC, r"x has shape \(1, 4, 3\), .* \(None, 3\).* batched twice"),
        (batched().batch(2), SPEC, r"x has shapes \(4, 3\) and \(2, 3\).* batched twice"),
        (batched().batch(1), None, r"batched twice: x has shape \(1, 4, 3\)"),
        (batched().batch(2), None, "batched twice"),
        ((X, Y), None, "bare arrays"),
        ({"x": X, "y": Y}, None, "bare arrays"),
        (None, None, "iterable of batches, got None"),
        ([(X, Y[:5])], None, r"x has shape \(6, 3\), y has shape \(5,\)"),
        ([{"x": X, "y": Y, "mask": Y}], None, r"keys \['mask'\]"),
        ([{"image": X, "label": Y}], None, r"keys \['image', 'label'\]"),
        ([(X, Y, Y, Y)], None, "sequence of 4"),
        ([({"a": X}, Y)], SPEC, r"fields x\['a'\], y, but input_spec has x, y"),
        ([({"a": X}, Y)], None, r"fields x\['a'\], y, but those of client 'good'"),
        (batched(y=Y + 2.5), SPEC, "y has the value 2.5, which is not a whole number"),
        (batched(y=Y * np.nan), SPEC, "y has the value nan"),
        (batched(y=Y + 2**31 - 5), None, "y has the value 2147483648, which does not fit int32"),
        (batched(y=list("abcdef")), None, "y holds text"),
        (batched(y=[None] * 6), None, r"y holds objects \(NoneType\)"),
        (batched(X * 1j), None, "x holds complex128"),
        (batched(np.ma.masked_equal(X, 1)), None, "x has masked values"),
        (batched([[1], [1, 2]] * 3), None, "x is ragged"),
        (batched().repeat(10**9).unbatch().batch(5).map(lambda x, y: (x, y[::-1])), None, "limit"),
        (batched().repeat(), None, "for ever.* take"),
        (types.SimpleNamespace(cardinality=lambda: -1, __getitem__=None), None, "for ever.* take"),
    ],
)
def test_bad_data_names_the_client_and_the_cause(client, spec, message):
    with pytest.raises(DataError, match=f"^client 'bad': .*{message}"):
        read_cohort({"good": batched().take(0) if spec else batched(), "bad": client}, spec)


@pytest.mark.parametrize(
    ("clients", "message"),
    [
        (batched(), r"pass \[dataset\]"),
        (types.SimpleNamespace(batch_sampler=None), r"pass \[dataset\]"),
        (list(batched()), r"pass \[dataset\]"),
        (None, "but got NoneType"),
        (X, "but got ndarray"),
        ({object(): []}, "client id"),
        (itertools.repeat([]), "not ended after 1,000,000"),
    ],
)
def test_what_is_not_a_cohort_is_refused(clients, message):
    with pytest.raises(DataError, match=message):
        read_cohort(clients)


def test_an_iterable_is_read_anew_and_each_batch_copied_at_once():
    buffer = np.zeros((1, 1))

    class Source:
        def __iter__(self):
            for _ in range(2):
                buffer[...] += 1
                yield buffer, [0]

    source = Source()
    assert [sent_rows(source)[0].ravel().tolist() for _ in range(2)] == [[1, 2], [3, 4]]


def test_a_source_of_unknown_length_has_a_cap_that_a_list_has_not(monkeypatch):
    with pytest.raises(DataError, match=r"client 0: .* 20,000 batches or 1 GiB.* take"):
        read_cohort([itertools.repeat((X, Y))])
    monkeypatch.setattr(iterables, "MAX_BYTES", 10 * (X.nbytes + Y.nbytes))
    with pytest.raises(DataError, match="not ended after 10 batches"):
        read_cohort([itertools.repeat((X, Y))])
    assert len(sent_rows([(X, Y)] * 20)[0]) == 120


def test_a_stalled_source_is_named_while_it_stalls_and_can_be_interrupted(monkeypatch):
    monkeypatch.setattr(iterables, "STALL_SECONDS", 0.1)
    seen = []

    def stuck():
        yield X, Y
        threading.Event().wait(30)

    def interrupt(message, category, *rest):
        seen.append((category, str(message)))
        os.kill(os.getpid(), signal.SIGINT)

    with warnings.catch_warnings(), pytest.raises(KeyboardInterrupt):
        warnings.simplefilter("always", FedlaneWarning)
        warnings.showwarning = interrupt
        read_cohort({"slow": stuck()})
    ((category, message),) = seen
    assert category is FedlaneWarning
    assert message.startswith("client 'slow': the data source has stalled")
    assert "fedlane-stall-watch" not in [thread.name for thread in threading.enumerate()]


def test_a_slow_source_that_never_ends_is_named(monkeypatch):
    monkeypatch.setattr(iterables, "UNENDING_SECONDS", 0.1)

    def trickle():
        while not threading.Event().wait(0.01):
            yield X, Y

    with warnings.catch_warnings(record=True), pytest.raises(FedlaneWarning, match="not ended"):
        warnings.simplefilter("error", FedlaneWarning)
        read_cohort([trickle()])


def test_tensorflow_specs_are_read_by_duck_typing():
    def leaf(shape, dtype):
        return types.SimpleNamespace(shape=shape, dtype=types.SimpleNamespace(as_numpy_dtype=dtype))

    spec = normalize_input_spec({"y": leaf([None], np.int64), "x": leaf([None, 3], np.float32)})
    assert example_batch_type(spec) in read_cohort([batched()], SPEC).batch_types
    assert example_batch_type(normalize_input_spec((TensorSpec((None, None)), SPEC[1]))) is None


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (SPEC[0], "single array"),
        (numbered(2).element_spec, "no batch dimension for y"),
        ((TensorSpec((784,)), TensorSpec((10,))), "batch dimension first"),
        ((SPEC[0], "int32"), "TensorSpec of known rank for y"),
        ((TensorSpec((-1, 3)), SPEC[1]), "write None"),
        ((SPEC[0], TensorSpec((None,), object)), "object for y"),
    ],
)
def test_a_bad_spec_is_refused(spec, message):
    with pytest.raises(ModelError, match=message):
        normalize_input_spec(spec)


def test_datasets_that_were_read_before_give_the_same_cohort_under_each_spec():
    def summary(cohort):
        return cohort.packed.words, sorted(cohort.packed.tables()), shapes(cohort)

    clients = [batched().take(1), batched().take(0), batched().take(1), batched()]
    as_floats = (SPEC[0], TensorSpec((None,), np.float32))
    first = {spec: summary(read_cohort(clients, spec)) for spec in (None, as_floats)}
    assert first[None][2] == {((4, 3), (4,)): 0, ((2, 3), (2,)): 3}
    assert first[None] != first[as_floats]
    for spec, expected in first.items():
        assert summary(read_cohort(clients, spec)) == expected
    assert shapes(read_cohort(clients[::-1])) == {((4, 3), (4,)): 0, ((2, 3), (2,)): 0}

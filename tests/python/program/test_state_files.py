"""`save_state` and `load_state`."""

import hashlib
import json
import math
import pickle
import random
from collections import OrderedDict

import numpy as np
import pytest
import safetensors

import fedlane as fl
from experiments import stored_values
from experiments.stored_values import assert_identical
from fedlane._src.learning.client_states import ClientStates
from fedlane._src.program import state_tree
from fedlane._src.program.state_file import serialize
from fedlane.errors import StorageError
from fedlane.simulation import load_state, save_state
from learning import small


def test_a_loop_goes_on_from_a_saved_state(tmp_path):
    process = small.fed_avg(server=fl.learning.optimizers.build_adam(0.1), seed=2**64 - 1)
    clients = small.clients(5, 9)
    state = process.next(process.initialize(), clients).state
    save_state(tmp_path / "new/state", state)
    loaded = load_state(tmp_path / "new/state")
    assert_identical(loaded, state)
    assert not loaded.global_model_weights.trainable[0].flags.writeable
    assert_identical(process.next(loaded, clients), process.next(state, clients))


@pytest.mark.parametrize(
    "value",
    [
        stored_values.every_kind(),
        np.arange(12.0).reshape(3, 4).T[::2],
        {
            "a/b": np.ones(1),
            "a": {"b": np.zeros(1)},
            "__metadata__": np.ones(2),
            "0" * 64: np.ones(3),
        },
        {"\udc80": np.ones(1), ("a", 1): None, None: 2.5},
        ClientStates(),
        None,
    ],
)
def test_a_value_comes_back_with_its_types_and_bits(tmp_path, value):
    save_state(tmp_path / "a", value)
    assert_identical(load_state(tmp_path / "a"), value)
    save_state(tmp_path / "b", load_state(tmp_path / "a"))
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()


def random_array(rng):
    """Any bits at all, NaNs among them, and not always contiguous."""
    dtype = np.dtype(rng.choice("?bhilBHILefd"))
    shape = [rng.choice([0, 1, 2, 3, 5]) for _ in range(rng.randrange(4))]
    data = np.frombuffer(rng.randbytes(math.prod(shape) * dtype.itemsize), np.uint8)
    array = (data & 1 if dtype.kind == "b" else data).view(dtype).reshape(shape)
    return array.T if rng.random() < 0.3 else array


def random_value(rng, depth, in_client=False):
    # Few names, so that the paths of tensors collide.
    names = ["", "a", "0", "a/0", "key", "ids", "é\n", "value", "a#1", 0, 1]
    if depth == 0 or rng.random() < 0.2:
        array = random_array(rng)
        if in_client or rng.random() < 0.6:
            return array if rng.random() < 0.8 else array.dtype.type(1)
        numbers = [rng.randint(-(2**70), 2**70), rng.random(), -0.0, math.inf]
        return rng.choice([None, True, *numbers, rng.randbytes(3), rng.choice(names)])
    kinds = [list, tuple, dict, OrderedDict] + [ClientStates] * (not in_client)
    kind, keys = rng.choice(kinds), rng.sample(names, rng.randrange(5))
    if kind is ClientStates:
        forms = [random_value(rng, depth - 1, in_client=True) for _ in range(2)]
        return kind({key: rng.choice(forms) for key in keys})
    items = [random_value(rng, depth - 1, in_client) for _ in keys]
    return kind(items) if kind in (list, tuple) else kind(zip(keys, items, strict=True))


def test_random_states_load_back_equal(tmp_path):
    for seed in range(200):
        rng = random.Random(seed)
        state = fl.learning.templates.LearningAlgorithmState(
            *(random_value(rng, 3) for _ in range(5))
        )
        (tmp_path / "a").write_bytes(b"".join(serialize(state)))
        assert_identical(load_state(tmp_path / "a"), state)


def test_the_file_is_as_the_manual_describes_it(tmp_path):
    rows = {f"c{i}": OrderedDict(w=np.full(2, i, np.float32)) for i in range(1000)}
    save_state(tmp_path / "a", {"clients": ClientStates(rows), "rate": 0.5})
    with safetensors.safe_open(tmp_path / "a", "numpy") as file:
        entry = json.loads(file.metadata()["fedlane"])
        assert len(file.keys()) == 3
        assert file.get_tensor("clients/0/rows/w").tolist() == [[i, i] for i in range(1000)]
    assert entry["version"] == 1
    assert entry["value"]["dict"][1] == ["rate", {"float": "0x1.0000000000000p-1"}]
    blank = (tmp_path / "a").read_bytes().replace(entry["sha256"].encode(), b"0" * 64, 1)
    assert hashlib.sha256(blank).hexdigest() == entry["sha256"]


def clients_holding(rows):
    return {"client_states": {"ids": "ids", "groups": [{"positions": "at", "rows": rows}]}}


@pytest.mark.parametrize(
    ("tree", "message"),
    [
        ({"float": "0x1p99999"}, "too large for a float"),
        (clients_holding({"list": [clients_holding({"array": "at"})]}), "other clients' states"),
    ],
)
def test_what_is_never_written_is_refused_despite_its_checksum(
    tmp_path, monkeypatch, tree, message
):
    tensors = {"ids": np.frombuffer(b'["a", "b"]', np.uint8), "at": np.arange(2)}
    monkeypatch.setattr(state_tree, "encode", lambda _: (tree, tensors))
    save_state(tmp_path / "a", None)
    with pytest.raises(StorageError, match=f"is damaged.*{message}"):
        load_state(tmp_path / "a")


def test_every_changed_byte_and_every_cut_is_noticed(tmp_path):
    path = tmp_path / "a"
    save_state(path, [np.arange(3, dtype=np.int32), 7])
    good = path.read_bytes()
    for i in range(len(good)):
        for bad in good[:i], good[:i] + bytes([good[i] ^ 1]) + good[i + 1 :], good + bytes(i + 1):
            path.write_bytes(bad)
            with pytest.raises(StorageError, match="is damaged"):
                load_state(path)


def test_a_newer_format_a_pickle_and_a_missing_file_are_named(tmp_path):
    path = tmp_path / "a"
    with pytest.raises(StorageError, match=r"Cannot read .*No such file"):
        load_state(path)
    save_state(path, 1)
    path.write_bytes(path.read_bytes().replace(rb"\"version\":1", rb"\"version\":2"))
    with pytest.raises(StorageError, match="format version 2, which a newer Fedlane wrote"):
        load_state(path)
    path.write_bytes(pickle.dumps({"a": 1}))
    with pytest.raises(StorageError, match="not a state that Fedlane saved"):
        load_state(path)


@pytest.mark.parametrize("leaf", [print, np.array([None]), {1}, ClientStates({(1, 2): np.ones(1)})])
def test_what_cannot_be_saved_is_named_and_the_old_file_stays(tmp_path, leaf):
    save_state(tmp_path / "a", 1)
    with pytest.raises(StorageError, match="outer/0 "):
        save_state(tmp_path / "a", {"outer": [leaf]})
    assert load_state(tmp_path / "a") == 1


def test_a_record_whose_name_is_not_text(tmp_path, monkeypatch):
    monkeypatch.setattr(state_tree, "encode", lambda _: ({"record": {"name": 1, "fields": []}}, {}))
    save_state(tmp_path / "a", None)
    with pytest.raises(StorageError, match="not the name of a record"):
        load_state(tmp_path / "a")

"""SCAFFOLD against its paper in float64, and what becomes of its clients' state."""

import pickle

import numpy as np
import pytest

import fedlane as fl
from fedlane.errors import DataError, FedlaneWarning, ModelError
from fedlane.learning import algorithms, optimizers
from fedlane.learning.templates import ClientStates
from learning import reference, small
from learning.papers import DATA, ROUNDS, run


def scaffold(rate=0.1, momentum=None, **arguments):
    arguments = {"num_clients": 5, "seed": 0} | arguments
    client, server = optimizers.build_sgdm(rate, momentum), optimizers.build_sgdm(0.8)
    return algorithms.build_scaffold(small.network, client, server, **arguments)


def in_float64(rate_of_round, momentum):
    x = [w.astype(np.float64) for w in small.network_weights()]
    c = [np.zeros_like(w) for w in x]
    own = dict.fromkeys(DATA, c)
    for number, ids in enumerate(ROUNDS):
        rate, moves, changes = rate_of_round(number), [], []
        for client in ids:
            y, sgd, batches = x, [reference.Sgd(rate, momentum) for _ in x], list(DATA[client])
            for features, labels in batches:
                _, g = reference.loss_and_gradients(y, features.astype(np.float64), labels)
                y = [y[i] - sgd[i].step(g[i]) - rate * (c[i] - own[client][i]) for i in range(4)]
            new = [own[client][i] - c[i] + (x[i] - y[i]) / (len(batches) * rate) for i in range(4)]
            moves.append([y[i] - x[i] for i in range(4)])
            changes.append([new[i] - own[client][i] for i in range(4)])
            own[client] = new
        x = [x[i] + 0.8 * np.mean([move[i] for move in moves], axis=0) for i in range(4)]
        c = [c[i] + sum(change[i] for change in changes) / len(DATA) for i in range(4)]
    return x, c, own


@pytest.mark.parametrize(("rate", "momentum"), [(0.1, 0.0), (lambda r: 0.1 / (1 + r), 0.5)])
def test_it_follows_the_paper(rate, momentum):
    process = scaffold(rate, momentum)
    state = run(process, process.initialize(), ROUNDS)
    x, c, own = in_float64(rate if callable(rate) else lambda _: rate, momentum)
    states = state.client_work["clients"]
    pairs = [(state.global_model_weights.trainable, x), (state.client_work["control"], c)]
    pairs += [(states[client]["client_work"]["control"], own[client]) for client in DATA]
    for actual, expected in pairs:
        for a, b in zip(actual, expected, strict=True):
            np.testing.assert_allclose(a, b, atol=2e-5)


def test_client_state_survives_skipped_rounds_and_checkpoints():
    process = scaffold()
    early = run(process, process.initialize(), ROUNDS[:1])
    saved = pickle.dumps(early)
    later = run(process, early, ROUNDS[1:4])
    first, last = (state.client_work["clients"] for state in (early, later))
    assert (list(first), list(last)) == (list("ab"), list("abcde"))
    assert last["a"]["client_work"]["control"][0] is first["a"]["client_work"]["control"][0]
    leaves = last["b"]["client_work"]["control"]
    assert all(leaf.flags.owndata and not leaf.flags.writeable for leaf in leaves)
    small.assert_same_bits(early, pickle.loads(saved))
    resumed = run(scaffold(), pickle.loads(saved), ROUNDS[1:])
    small.assert_same_bits(resumed, run(process, later, ROUNDS[4:]))


def test_a_client_that_is_left_out_keeps_its_state():
    process = scaffold()
    state = run(process, process.initialize(), ["ab"])
    x, y = small.rows(4)
    cohort = {"a": small.dataset(x * np.nan, y), "b": DATA["b"], "c": small.clients(0)[0]}
    with pytest.warns(FedlaneWarning, match="2 of 3"):
        after, _ = process.next(state, cohort)
    small.assert_same_bits(after, run(process, state, ["b"]))
    small.assert_same_bits(process.next(state, []).state.client_work, state.client_work)


def test_a_rate_of_zero_changes_nothing():
    process = scaffold(0.0)
    state = run(process, process.initialize(), ["ab"])
    small.assert_same_bits(state.global_model_weights.trainable, small.network_weights())
    assert not any(control.any() for control in state.client_work["control"])


def test_mistakes_are_refused():
    process = scaffold(num_clients=2)
    state = run(process, process.initialize(), ["ab"])
    data = fl.simulation.datasets.ClientData.from_arrays({"a": small.rows(4)})
    for cohort, message in [
        (small.clients(4), "must know who they are"),
        ([data.preprocess(lambda rows: rows.batch(2))["a"]] * 2, "'a' is in the cohort 2 times"),
        ({"c": DATA["c"]}, "met 3 clients, but num_clients is 2"),
    ]:
        with pytest.raises(DataError, match=message):
            process.next(state, cohort)
    for clients in (ClientStates({"a": {"client_work": {"control": [np.zeros(3)] * 4}}}), {}):
        foreign = state._replace(client_work=state.client_work | {"clients": clients})
        with pytest.raises(ModelError, match="another algorithm"):
            run(process, foreign, ["a"])

"""The hash trie that holds the clients' state."""

import numpy as np

from fedlane.learning.templates import ClientStates


def test_client_states_behave_as_a_dict_that_never_changes():
    rng = np.random.default_rng(0)
    versions = [({}, ClientStates())]
    for _ in range(30):
        expected, states = versions[rng.integers(len(versions))]
        new = {i if i % 2 else str(i): rng.normal() for i in rng.integers(3000, size=200).tolist()}
        records = ClientStates(new)
        versions.append((expected | new, states._updated((i, records._record(i)) for i in new)))
    for expected, states in versions:
        assert list(states.items()) == list(expected.items())
        assert len(states) == len(expected) and "none" not in states

    source = {"a": [np.ones(2)]}
    states = ClientStates(source)
    source["a"][0] += 1
    states["a"].clear()
    assert states["a"][0].tolist() == [1, 1]

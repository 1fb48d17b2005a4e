"""The promises that every algorithm keeps, checked on each entry of every_algorithm.py."""

import ast
import contextlib
import functools
import inspect
import warnings
from typing import Any, NamedTuple

import numpy as np
import pytest

import fedlane as fl
from fedlane._src import structure
from fedlane._src.program import state_tree
from fedlane._src.program.state_file import serialize
from fedlane._src.runtime.current import current_backend
from fedlane.errors import FedlaneWarning, ModelError
from learning import every_algorithm, papers, small
from learning.every_algorithm import CASES, COHORTS, functional_model, torch_model
from runtime.processes import probe

# The smallest, so that the others are summed in the same order with it as without.
BROKEN = small.dataset(np.full((4, small.FEATURES), np.nan, np.float32), np.zeros(4, np.int64))


class Run(NamedTuple):
    process: Any
    # Before each round, and after the last.
    states: list
    metrics: list
    # The states' bytes, taken before any of them was passed to `next`.
    snapshots: list


def bits(value):
    return b"".join(serialize(value))


def build(name):
    case = CASES[name]
    model = torch_model() if case.needs_torch else functional_model(not case.refuses_batch_norm)
    return case.make(model)


def train(process):
    states, metrics, snapshots = [process.initialize()], [], []
    for cohort in COHORTS:
        snapshots.append(bits(states[-1]))
        state, results = process.next(states[-1], cohort)
        states.append(state)
        metrics.append(results)
    return Run(process, states, metrics, [*snapshots, bits(states[-1])])


def assert_same_run(actual, expected):
    assert actual.snapshots == expected.snapshots
    assert bits(actual.metrics) == bits(expected.metrics)


def weights_of(state):
    return papers.vector(structure.flatten(state.global_model_weights)[0])


def assert_finite(state):
    for name, array in state_tree.encode(state)[1].items():
        assert np.isfinite(array).all(), name


@pytest.fixture(scope="module")
def on():
    """`with on(threads, isa)` uses a worker that all cases share."""
    started = []

    @functools.cache
    def backend(threads, isa):
        started.append(fl.backends.local(threads=threads, isa=isa))
        return started[-1]

    @contextlib.contextmanager
    def use(threads=1, isa=None):
        # A backend's own `with` would close it.
        before = current_backend()
        fl.backends.set_default(backend(threads, isa))
        try:
            yield
        finally:
            fl.backends.set_default(before)

    with use():
        yield use
    for each in started:
        each.close()


@pytest.fixture(scope="module", params=CASES)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def run(name, on):
    return train(build(name))


def test_every_public_builder_has_a_case():
    tree = ast.parse(inspect.getsource(every_algorithm))
    used = {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    public = {name for name in fl.learning.__all__ if name.endswith("_aggregator")}
    for module in (fl.learning.algorithms, fl.learning.optimizers, fl.aggregators):
        public.update(module.__all__)
        for value in map(vars(module).get, module.__all__):
            members = vars(value).items() if isinstance(value, type) else ()
            public.update(k for k, v in members if isinstance(v, classmethod) and k[0] != "_")
    assert public - used <= {
        "AggregationContext",
        "Optimizer",
        "UnweightedAggregationFactory",
        "for_model",
    }


def test_it_trains_and_stays_finite(name, run):
    first, last = (state.global_model_weights.trainable for state in run.states[:: len(COHORTS)])
    moved = np.abs(papers.vector(last) - papers.vector(first)).max()
    assert moved > 0.005 if CASES[name].trains else moved == 0
    assert_finite(run.states[-1])


def test_next_leaves_its_state_unchanged(run):
    assert list(map(bits, run.states)) == run.snapshots
    assert bits(run.process.next(run.states[1], COHORTS[1]).state) == run.snapshots[2]


def test_the_same_bits_on_several_threads(run, on):
    with on(threads=3):
        assert_same_run(train(run.process), run)


@functools.cache
def best_tier():
    return probe()["isa"]


@pytest.mark.skipif(
    "best_tier() != 'avx512'", reason="this host has no AVX-512, so the tiers were not compared"
)
def test_the_same_bits_on_avx2_and_avx512(run, on):
    with on(isa="avx2"):
        narrow = train(run.process)
    with on(isa="avx512"):
        assert_same_run(train(run.process), narrow)


def test_portable_repeats_itself_and_agrees_within_rounding(run, on):
    with on(threads=2, isa="portable"):
        portable = train(run.process)
        assert_same_run(train(run.process), portable)
    np.testing.assert_allclose(
        weights_of(portable.states[-1]), weights_of(run.states[-1]), rtol=1e-5, atol=2e-5
    )


def test_a_rebuilt_process_resumes_from_a_saved_state(name, run, tmp_path):
    fl.simulation.save_state(tmp_path / "state", run.states[2])
    state, metrics = build(name).next(fl.simulation.load_state(tmp_path / "state"), COHORTS[2])
    assert (bits(state), bits(metrics)) == (run.snapshots[3], bits(run.metrics[2]))


@pytest.mark.filterwarnings("ignore::fedlane.errors.FedlaneWarning")
def test_an_empty_cohort(name, run):
    state = run.process.next(run.states[0], {}).state
    assert_finite(state)
    if not CASES[name].moves_without_clients:
        np.testing.assert_array_equal(weights_of(state), weights_of(run.states[0]))
    state = run.process.next(run.states[1], {}).state
    assert_finite(run.process.next(state, COHORTS[1]).state)


def test_a_non_finite_client_is_named_and_left_out(name, run):
    with pytest.warns(FedlaneWarning, match="broken"):
        state = run.process.next(run.states[1], COHORTS[1] | {"broken": BROKEN}).state
    assert_finite(state)
    if CASES[name].drops_non_finite:
        np.testing.assert_allclose(weights_of(state), weights_of(run.states[2]), rtol=0, atol=1e-6)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FedlaneWarning)
        assert_finite(run.process.next(state, {"broken": BROKEN}).state)


@pytest.mark.parametrize("refusing", [name for name in CASES if CASES[name].refuses_batch_norm])
def test_batch_norm_is_refused_where_it_could_not_be_protected(refusing, on):
    with pytest.raises(ModelError, match=r"(?i)batch.norm|statistics"):
        train(CASES[refusing].make(functional_model(batch_norm=True)))

"""An aggregator in plain NumPy, against the built-in ones and float64."""

import pickle
import traceback

import numpy as np
import pytest

import fedlane as fl
from fedlane import aggregators
from fedlane.aggregators import PythonFactory
from fedlane.errors import FedlaneWarning, ModelError
from fedlane.learning import algorithms, optimizers
from learning import small
from learning.own_parts import numpy_median
from runtime.processes import kill_and_wait

COHORT = dict(zip("abcde", small.clients(9, 4, 12, 7, 5), strict=True))
VECTOR = [np.zeros(2, np.float32)]


def mean(updates, weights):
    shares = list(weights.values())
    return [np.average(layer, 0, shares) for layer in zip(*updates.values(), strict=True)]


def total(updates, weights):
    return [np.sum(layer, axis=0) for layer in zip(*updates.values(), strict=True)]


def train(process, rounds=2, cohort=COHORT):
    state = process.initialize()
    for _ in range(rounds):
        state, metrics = process.next(state, cohort)
    return state, metrics


def assert_same_weights(first, second):
    for a, b in zip(*(s.global_model_weights.trainable for s in (first, second)), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-6, rtol=0)


SGD, MOMENTUM = optimizers.build_sgdm(0.1), optimizers.build_sgdm(0.1, 0.5)
FAULTY = fl.simulation.Conditions(faults=fl.simulation.faults.flipped_signs(["b"], 3.0))
BUILDERS = {
    "server_momentum": lambda **k: algorithms.build_weighted_fed_avg(
        small.network(), SGD, optimizers.build_sgdm(1.0, 0.9), **k
    ),
    "personal": lambda **k: small.fed_avg(personal=[1], **k),
    "fed_prox": lambda **k: algorithms.build_unweighted_fed_prox(small.network(), 0.5, SGD, **k),
    "fed_sgd": lambda **k: algorithms.build_fed_sgd(small.network(), **k),
    "fed_nova": lambda **k: algorithms.build_fed_nova(small.network(), MOMENTUM, **k),
    "scaffold": lambda **k: algorithms.build_scaffold(small.network(), SGD, num_clients=8, **k),
    "mime_lite": lambda model_aggregator, seed: algorithms.build_weighted_mime_lite(
        small.network(),
        MOMENTUM,
        model_aggregator=model_aggregator,
        full_gradient_aggregator=model_aggregator,
        seed=seed,
    ),
    "beside_a_collection": lambda **k: algorithms.build_weighted_mime_lite(
        small.network(), MOMENTUM, full_gradient_aggregator=aggregators.MedianFactory(), **k
    ),
    "fed_buff": lambda **k: algorithms.build_fed_buff(
        small.network(), SGD, concurrency=3, buffer_size=5, **k
    ),
    "faults": lambda **k: FAULTY.apply(small.fed_avg(**k)),
}


@pytest.mark.parametrize("name", BUILDERS)
def test_a_numpy_median_trains_as_the_built_in_one_does(name):
    (ours, _), (theirs, _) = (
        train(BUILDERS[name](model_aggregator=factory, seed=0))
        for factory in (PythonFactory(numpy_median), aggregators.MedianFactory())
    )
    assert_same_weights(ours, theirs)
    assert not np.allclose(ours.global_model_weights.trainable[0], small.network_weights()[0])


def adaptive():
    return aggregators.PrivateQuantileEstimationProcess.no_noise(0.05, 0.5, 0.2)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda inner: aggregators.clipping_factory(adaptive(), inner),
        lambda inner: aggregators.zeroing_factory(0.08, aggregators.clipping_factory(0.1, inner)),
        lambda inner: aggregators.top_k_factory(0.2, inner),
        lambda inner: aggregators.traced_factory(
            inner,
            lambda client, update: fl.tree.map(fl.ops.tanh, update),
            lambda server, result: fl.tree.map(lambda array: 2 * array, result),
        ),
    ],
)
def test_it_goes_inside_other_aggregators_and_gets_the_weights(wrap):
    (ours, measured), (theirs, expected) = (
        train(small.fed_avg(model_aggregator=wrap(inner)))
        for inner in (PythonFactory(mean), aggregators.MeanFactory())
    )
    assert_same_weights(ours, theirs)
    assert fl.tree.leaves(measured["aggregator"]) == fl.tree.leaves(expected["aggregator"])


def test_a_wrapper_finishes_its_work_on_the_result():
    rotated = aggregators.HadamardTransformFactory(PythonFactory(total))
    factory = aggregators.UnweightedMeanFactory(rotated, PythonFactory(total))
    process = factory.create([np.zeros(5)], seed=0)
    values = np.random.default_rng(0).normal(size=(3, 5))
    result = process.next(process.initialize(), [[row] for row in values]).result
    np.testing.assert_allclose(result[0], values.mean(0), atol=1e-6)


def test_it_sees_the_kept_clients_by_id_and_is_spared_a_round_of_nobody():
    seen = []
    process = small.fed_avg(
        model_aggregator=PythonFactory(lambda u, w: seen.append((u, w)) or numpy_median(u, w))
    )
    x, y = small.rows(4)
    cohort = {"a": COHORT["a"], "empty": [], "nan": small.dataset(x * np.nan, y), 7: COHORT["b"]}
    first = process.initialize()
    with pytest.warns(FedlaneWarning, match="2 of 4 clients were left out"):
        metrics = process.next(first, cohort, per_client="weights").metrics
    small.assert_same_bits(process.next(first, []).state[0], first[0])
    ((updates, weights),) = seen
    assert weights == {"a": 9.0, 7: 4.0}
    for client, update in updates.items():
        ends = metrics["per_client"][client]["weights"].trainable
        small.assert_same_bits(update, list(map(np.subtract, small.network_weights(), ends)))


def test_a_client_that_is_drawn_twice_is_there_twice():
    seen = []
    data = fl.simulation.datasets.ClientData.from_arrays({"a": small.rows(4)})["a"].batch(2)
    factory = PythonFactory(lambda u, w: seen.extend(u) or numpy_median(u, w))
    train(small.fed_avg(model_aggregator=factory), 1, [data, data])
    assert seen == ["a", ("a", 1)]


def noisy_momentum(updates, weights, context):
    (step,) = mean(updates, weights)
    context.state["velocity"] *= 0.5
    context.state["velocity"] += step
    context.measurements.update(draw=context.rng.random(), number=context.round_number)
    return [context.state["velocity"]]


def test_state_measurements_and_randomness_on_its_own():
    factory = PythonFactory(noisy_momentum, initial_state={"velocity": np.zeros(2)})
    process = factory.create(VECTOR, np.float32, seed=3)
    values, weights = {"a": [[1.0, 2.0]], "b": [[5.0, 6.0]]}, {"a": 3, "b": 1}
    first = process.next(process.initialize(), values, weights)
    second, again = (process.next(first.state, values, weights) for _ in range(2))
    np.testing.assert_array_equal(second.result, [[3.0, 4.5]])
    np.testing.assert_array_equal(first.state["aggregator"]["state"]["velocity"], [2.0, 3.0])
    small.assert_same_bits(second, again)
    assert (first.measurements["number"], second.measurements["number"]) == (0, 1)
    assert first.measurements["draw"] != second.measurements["draw"]


def test_its_state_survives_a_checkpoint(tmp_path):
    def smoothed(updates, weights, context):
        step = [a + context.rng.normal(0, 0.01, a.shape) for a in numpy_median(updates, weights)]
        context.state = list(map(np.add, step, context.state or step))
        return [array / 4 for array in context.state]

    def run(rounds, out):
        process = small.fed_avg(model_aggregator=PythonFactory(smoothed))
        return fl.simulation.run(process, COHORT, rounds, out=out, save_plots=False, progress=False)

    run(2, tmp_path)
    small.assert_same_bits(run(4, tmp_path).state, run(4, None).state)


@pytest.mark.parametrize("when", ["before", "after"])
def test_it_is_called_once_though_the_worker_is_killed(when):
    calls, victims = [], []

    def counted(updates, weights):
        calls.append(list(updates))
        if victims:
            kill_and_wait(victims.pop())
        return numpy_median(updates, weights)

    def batches_that_kill():
        """They are read within the round, before its first call of the worker."""
        kill_and_wait(victims.pop())
        yield from COHORT["a"]

    process = BUILDERS["server_momentum"](model_aggregator=PythonFactory(counted), seed=0)
    with fl.backends.local() as backend:
        state = train(process, 1)[0]
        expected = process.next(state, COHORT)
        calls.clear()
        victims.append(pid := backend.workers[0].pid)
        cohort = COHORT | {"a": batches_that_kill()} if when == "before" else COHORT
        with pytest.warns(FedlaneWarning, match="SIGKILL"):
            actual = process.next(state, cohort)
        assert backend.workers[0].pid != pid
    assert calls == [list(COHORT)]
    small.assert_same_bits(actual, expected)


def test_an_exception_arrives_as_itself_and_harms_nothing():
    error, failing = KeyError("mine"), [True]

    def vandal(updates, weights, context):
        result = numpy_median(updates, weights)
        context.state += 1
        for update in updates.values():
            update[0][...] = np.nan
        if context.round_number == 1 and failing and failing.pop():
            raise error
        return result

    process = small.fed_avg(model_aggregator=PythonFactory(vandal, initial_state=np.zeros(2)))
    state = train(process, 1)[0]
    copy = pickle.loads(pickle.dumps(state))
    with pytest.raises(KeyError) as caught:
        process.next(state, COHORT)
    assert caught.value is error
    names = [frame.name for frame in traceback.extract_tb(error.__traceback__)]
    assert names[-2:] == ["<the aggregator in round 1 (counted from 0)>", "vandal"]
    small.assert_same_bits(state, copy)
    small.assert_same_bits(process.next(state, COHORT).state, train(process, 2)[0])


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (None, "a list of 1 arrays, not a NoneType"),
        (np.zeros((1, 2)), "a list of 1 arrays, not a numpy.ndarray"),
        ([np.zeros(2)] * 2, "a list of 1 arrays, not 2"),
        ([np.zeros(3)], r"array 0 .* has shape \(3,\), but \(2,\) is needed"),
        ([["a", "b"]], "array 0 .* must hold floats"),
        ([[0, np.nan]], "array 0 .* is not finite"),
        ([[0, 1e300]], "array 0 .* is not finite in float32"),
    ],
)
def test_a_wrong_result_is_named(result, message):
    process = PythonFactory(lambda updates, weights: result).create(VECTOR)
    with pytest.raises(ModelError, match=f"For the aggregator in round 0 .*{message}"):
        process.next(process.initialize(), [[np.ones(2)]])


def test_what_it_cannot_go_with_is_refused():
    ours, secure = PythonFactory(total), aggregators.SecureSumFactory(100.0)
    with pytest.raises(ModelError, match="no rule can look at single clients"):
        aggregators.SecureSumFactory(ours)
    beside = aggregators.MeanFactory(ours, secure)
    for use in (lambda: beside.create(VECTOR), lambda: small.fed_avg(model_aggregator=beside)):
        with pytest.raises(ModelError, match=r"is secure, but .* a PythonFactory's function"):
            use()
    with pytest.raises(ModelError, match=r"function of \(updates, weights\).* takes \(updates\)"):
        PythonFactory(lambda updates: None)
    with pytest.raises(ModelError, match=r"initial_state\['a'\] is a str"):
        PythonFactory(total, initial_state={"a": "text"})
    with pytest.raises(ModelError, match=r"fl\.aggregators\.PythonFactory\(function\)"):
        small.fed_avg(model_aggregator=numpy_median)

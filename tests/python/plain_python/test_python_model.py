"""Clients in plain NumPy, against the traced model that they imitate."""

import pickle
import traceback

import numpy as np
import pytest

import fedlane as fl
from fedlane import aggregators
from fedlane.errors import DataError, FedlaneWarning, ModelError
from fedlane.learning import algorithms, optimizers, templates
from fedlane.learning.models import PythonModel
from learning import small
from learning.own_parts import numpy_median
from runtime.processes import kill_and_wait

FIRST = ([np.zeros((small.FEATURES, 1), np.float32), np.float32(0)], [])


def rows(count):
    x = small.rows(count)[0]
    return x, x[:, :1] - 0.5


POPULATION = fl.simulation.datasets.ClientData.from_arrays(
    {name: rows(count) for name, count in zip("abcdef", (9, 4, 12, 7, 5, 10), strict=True)}
)
COHORT = POPULATION.preprocess(lambda data: data.shuffle(16).repeat(2).batch(4))


def sgd(weights, data):
    """In place, as a function may."""
    (a, b), count, loss = weights.trainable, 0, 0.0
    for x, y in data:
        error = x.astype(np.float64) @ a + b - y
        a -= 0.05 * 2 * x.T @ error / len(x)
        b -= 0.05 * 2 * error.mean()
        count, loss = count + len(x), loss + np.sum(error**2)
    return weights, count, {"loss": loss / count}


def score(weights, data):
    a, b = weights.trainable
    errors = np.concatenate([x @ a + b - y for x, y in data])
    return len(errors), {"loss": np.mean(errors**2)}


def remembering(weights, data, context):
    """Each client adds noise, and half of what it added before."""
    context.state = context.state or {"noise": np.zeros(1), "visits": 0}
    context.state["noise"] *= 0.5
    context.state["noise"] += context.rng.normal(0, 0.01)
    context.state["visits"] += 1
    weights.trainable[0] += context.state["noise"]
    return sgd(weights, data)


def both(aggregator=None, server=None):
    """Federated averaging of the Python model, and of the traced one."""
    build = algorithms.build_weighted_fed_avg
    if aggregator and not isinstance(aggregator, aggregators.WeightedAggregationFactory):
        build = algorithms.build_unweighted_fed_avg
    traced = small.linear(features=small.FEATURES), optimizers.build_sgdm(0.05)
    return [
        build(*pair, server, model_aggregator=aggregator, seed=5)
        for pair in ((PythonModel(FIRST, sgd, score), None), traced)
    ]


def fed_avg(train_fn, first=FIRST, evaluate_fn=None, **arguments):
    model = PythonModel(first, train_fn, evaluate_fn)
    return algorithms.build_weighted_fed_avg(model, **{"seed": 0} | arguments)


def run(process, rounds=3, **arguments):
    quiet = {"progress": False, "save_plots": False, "batch_size": 4, "epochs": 2}
    return fl.simulation.run(process, POPULATION, rounds, **quiet | arguments)


def assert_alike(ours, theirs, *columns):
    weights = [history.state.global_model_weights.trainable for history in (ours, theirs)]
    for a, b in zip(*weights, strict=True):
        np.testing.assert_allclose(a, b, atol=2e-6)
    assert np.abs(weights[0][0]).max() > 0.01
    for column in ("train/loss", "train/num_examples", "communication/total_bytes", *columns):
        np.testing.assert_allclose(ours[column], theirs[column], rtol=1e-5)


@pytest.mark.parametrize(
    "aggregator",
    [
        None,
        aggregators.UnweightedMeanFactory(),
        aggregators.KrumFactory(0),
        aggregators.top_k_factory(0.5, aggregators.MeanFactory()),
        aggregators.PythonFactory(numpy_median),
        aggregators.traced_factory(
            aggregators.MeanFactory(), lambda client, update: fl.tree.map(fl.ops.tanh, update)
        ),
        fl.learning.robust_aggregator(),
        fl.learning.secure_aggregator(),
    ],
)
def test_a_run_equals_the_traced_models_with_the_same_shuffles(aggregator):
    processes = both(aggregator, optimizers.build_sgdm(1.0, 0.5))
    assert_alike(*(run(each, sampler=4, test_data=POPULATION) for each in processes), "test/loss")


def test_privacy_has_the_same_noise_and_epsilon():
    private = aggregators.DifferentiallyPrivateFactory.gaussian_fixed(1.1, 3, 0.3)
    sampler = fl.simulation.samplers.poisson(0.5)
    ours, theirs = (run(each, sampler=sampler) for each in both(private))
    assert_alike(ours, theirs, "privacy/epsilon")
    assert 0 < ours["privacy/epsilon"][-1] < np.inf
    with pytest.raises(ModelError, match=r"non_trainable\[0\], and a private aggregator"):
        algorithms.build_unweighted_fed_avg(
            PythonModel((FIRST[0], [np.ones(2)]), sgd), model_aggregator=private
        )


def test_conditions_cut_and_spoil_its_work_as_they_do_a_traced_models():
    conditions = fl.simulation.Conditions(
        dropout=0.2,
        stragglers=0.4,
        partial_work="keep",
        upload=100.0,
        faults=[fl.simulation.faults.flipped_signs(["b"])],
    )
    ours, theirs = (run(each, conditions=conditions) for each in both())
    assert_alike(ours, theirs, "simulated_time/seconds", "participation/partial")
    assert np.nansum(ours["participation/partial"]) > 0


def test_it_fits_compose_learning_process():
    ours = templates.compose_learning_process(
        client_work=templates.build_model_delta_client_work(PythonModel(FIRST, sgd)),
        model_update_aggregator=aggregators.PythonFactory(numpy_median),
        model_finalizer=templates.build_apply_optimizer_finalizer(optimizers.build_sgdm(0.5)),
        seed=5,
    )
    theirs = both(aggregators.PythonFactory(numpy_median), optimizers.build_sgdm(0.5))[1]
    assert_alike(run(ours), run(theirs), "num_clients")


def test_clients_keep_their_state_through_a_checkpoint_and_are_evaluated_with_it(tmp_path):
    def visits(weights, data, context):
        return 1, {"visits": context.state["visits"] if context.state else 0}

    def resumable(rounds, out):
        process = fed_avg(remembering, evaluate_fn=visits)
        return run(process, rounds, sampler=2, test_data=POPULATION, out=out)

    resumable(2, tmp_path)
    resumed, unbroken = resumable(5, tmp_path), resumable(5, None)
    small.assert_same_bits(resumed.state, unbroken.state)
    np.testing.assert_allclose(resumed["test/visits"], np.arange(6) * 2 / 6, rtol=1e-6)
    evaluate = algorithms.build_personal_eval(fed_avg(remembering, evaluate_fn=visits))
    result = evaluate(resumed.state, COHORT, per_client=True)
    states = resumed.state.client_work["client_states"]
    assert set(result["untrained"]) == set(POPULATION) - set(states)
    for client, state in states.items():
        assert result["per_client"][client]["metrics"]["visits"] == state["visits"]
    with pytest.raises(fl.errors.StorageError, match="train_fn: was 'remembering', is now 'sgd'"):
        run(fed_avg(sgd, evaluate_fn=visits), 6, sampler=2, test_data=POPULATION, out=tmp_path)


def test_randomness_follows_the_seed_the_round_and_the_client():
    def draw(weights, data, context):
        passes = [np.concatenate([y for _, y in data]).tobytes() for _ in range(2)]
        draws.append((context.rng.random(), *passes))
        return weights, 1, {}

    draws = []
    for seed, ids in ((0, "ac"), (0, "ca"), (1, "ac")):
        process = fed_avg(draw, seed=seed)
        cohort = [COHORT[client] for client in ids]
        process.next(process.next(process.initialize(), cohort).state, cohort)
    assert draws[:4] == [draws[i] for i in (5, 4, 7, 6)]
    assert len({each for drawn in draws for each in drawn}) == 8 * 3


def test_any_data_and_non_trainable_weights():
    def shift(weights, data):
        weights.trainable["w"] += data
        weights.non_trainable[0] += data
        weights.non_trainable[1] += data
        return weights, data, {"both": [data, 1], **({"only": 7} if data == 1 else {})}

    first = ({"w": np.zeros(2)}, [np.array([1.0, -np.inf]), np.array(2**30 + 1)])
    process = fed_avg(shift, first, server_optimizer_fn=optimizers.build_sgdm(0.5))
    state, metrics = process.next(process.initialize(), [1, 5], per_client="weights")
    weights = process.get_model_weights(state)
    np.testing.assert_allclose(weights.trainable["w"], 0.5 * 26 / 6)
    np.testing.assert_allclose(weights.non_trainable[0], [1 + 26 / 6, -np.inf])
    assert weights.non_trainable[1] == 2**30 + 5
    train = metrics["client_work"]["train"]
    np.testing.assert_allclose(train["both"], [26 / 6, 1])
    assert (train["only"], train["num_examples"]) == (7, 6)
    np.testing.assert_array_equal(metrics["per_client"][1]["weights"].trainable["w"], [5, 5])


def test_empty_and_non_finite_clients_are_named_and_keep_no_state():
    def train(weights, data, context):
        context.state = 1
        weights.trainable[0] += np.nan if data == "weights" else 1
        return weights, int(data != "idle"), {"loss": np.inf if data == "loss" else 2.0}

    process = fed_avg(train)
    cohort = {name: name for name in ("good", "idle", "weights", "loss")}
    named = r"Empty: client 'idle', client 'none'\. .* finite: client 'weights', client 'loss'\."
    with pytest.warns(FedlaneWarning, match=named):
        state, metrics = process.next(process.initialize(), cohort | {"none": COHORT["a"].take(0)})
    assert metrics["client_work"]["train"] == {"loss": 2.0, "num_examples": 1}
    assert list(state.client_work["client_states"]) == ["good"]
    np.testing.assert_array_equal(state.global_model_weights.trainable[0], 1)


def test_an_evaluation_process_keeps_totals():
    ours, theirs = (
        algorithms.build_fed_eval(model, seed=0)
        for model in (PythonModel(FIRST, sgd, score), small.linear(features=small.FEATURES))
    )
    results = []
    for process in (ours, theirs):
        state = process.next(process.initialize(), [COHORT["a"], COHORT["b"]]).state
        results.append(process.next(state, [COHORT["c"]]).metrics["client_work"]["eval"])
    for span, metrics in results[0].items():
        assert metrics == pytest.approx({name: results[1][span][name] for name in metrics})
        assert list(metrics) == ["loss", "num_examples"]


def test_a_state_that_evaluation_changes_is_warned_of():
    def changing(weights, data, context):
        context.state = 1
        return 1, {}

    process = algorithms.build_fed_eval(PythonModel(FIRST, sgd, changing))
    with pytest.warns(FedlaneWarning, match="Only training keeps that"):
        process.next(process.initialize(), COHORT)


def test_an_exception_names_the_client_and_the_round_and_harms_nothing():
    error, failing = StopIteration("mine"), [True]

    def train(weights, data, context):
        result = remembering(weights, data, context)
        if (context.client_id, context.round_number) == ("c", 1) and failing and failing.pop():
            raise error
        return result

    process = fed_avg(train)
    state = process.next(process.initialize(), COHORT).state
    copy = pickle.loads(pickle.dumps(state))
    with pytest.raises(StopIteration) as caught:
        process.next(state, COHORT)
    assert caught.value is error
    names = [frame.name for frame in traceback.extract_tb(error.__traceback__)]
    assert names[-2:] == ["<client 'c' in round 1 (counted from 0)>", "train"]
    small.assert_same_bits(state, copy)
    small.assert_same_bits(process.next(state, COHORT), fed_avg(remembering).next(copy, COHORT))


def test_a_lost_worker_repeats_no_client():
    calls, victims = [], []

    def train(weights, data, context):
        calls.append(context.client_id)
        if victims:
            kill_and_wait(victims.pop())
        return sgd(weights, data)

    process = fed_avg(train)
    with fl.backends.local() as backend:
        state = process.initialize()
        expected = process.next(state, COHORT)
        victims.append(backend.workers[0].pid)
        with pytest.warns(FedlaneWarning, match="SIGKILL"):
            small.assert_same_bits(process.next(state, COHORT), expected)
    assert calls == list(COHORT) * 2


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        (lambda w: w, r"must return \(weights, num_examples, metrics\), not a .* of 2"),
        (lambda w: (([np.zeros(3), 0.0], []), 1, {}), r"trainable\[0\] has shape \(3,\)"),
        (lambda w: (w, 1.5, {}), "num_examples must be an integer"),
        (lambda w: (w, -1, {}), "num_examples must be between 0"),
        (lambda w: (w, 1, None), "metrics must be a dict"),
        (lambda w: (w, 1, {"note": "text"}), r"metrics\['note'\] is a str"),
    ],
)
def test_a_wrong_reply_is_named(reply, message):
    process = fed_avg(lambda weights, data: reply(weights))
    with pytest.raises(ModelError, match=f"For client 'a' in round 0 .*{message}"):
        process.next(process.initialize(), COHORT)


def test_what_it_cannot_go_with_is_refused():
    model, rule = PythonModel(FIRST, sgd), optimizers.build_sgdm(0.1)
    distributor = templates.build_distributor(lambda server, weights: weights)
    for message, build in {
        "takes no client optimizer": lambda: algorithms.build_weighted_fed_avg(model, rule),
        "takes no personal": lambda: fed_avg(sgd, personal=[0]),
        "takes no model_distributor": lambda: fed_avg(sgd, model_distributor=distributor),
        "takes no PythonModel": lambda: algorithms.build_weighted_fed_prox(model, 0.1, rule),
        "has to trace": lambda: algorithms.build_fed_buff(model, rule, concurrency=2),
        "FedBuff takes no PythonModel": lambda: algorithms.build_fed_buff(
            templates.build_model_delta_client_work(model), None, concurrency=2
        ),
        "so it takes no PythonModel": lambda: templates.build_client_work(
            model, rule, lambda client, weights: weights
        ),
        "has no evaluate_fn": lambda: run(fed_avg(sgd), test_data=POPULATION),
        "client_optimizer_fn": lambda: algorithms.build_weighted_fed_avg(small.network()),
    }.items():
        with pytest.raises(ModelError, match=message):
            build()
    process = fed_avg(remembering)
    for message, cohort in {
        "need ids": [small.dataset(*rows(4))],
        "in the cohort 2 times": [COHORT["a"]] * 2,
        "client 'a': the data repeats for ever": [COHORT["a"].repeat()],
    }.items():
        with pytest.raises(DataError, match=message):
            process.next(process.initialize(), cohort)

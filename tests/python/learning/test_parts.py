"""The seams from which algorithms are assembled."""

import json
from dataclasses import replace

import pytest

import fedlane as fl
from fedlane._src.data.cohort import cohort_without_data
from fedlane._src.learning.hooks import Hooks, Report
from fedlane._src.learning.parts import Part
from fedlane._src.learning.process import EvaluationProcess, TrainingProcess
from fedlane.errors import ModelError
from fedlane.learning import algorithms, optimizers
from learning import small


def rebuilt(process, **parts):
    return type(process)(process._model, process._parts._replace(**parts), 0)


def with_personal(process, *positions):
    work = process._parts.client_work
    return rebuilt(
        process, client_work=replace(work, options=work.options | {"personal": positions})
    )


def test_personal_weights_start_as_the_servers_and_stay_with_the_client():
    plain = small.fed_avg(small.counting_network())
    process = with_personal(plain, 2, 5)
    a, b = small.clients(9, 5)
    first = process.initialize()
    state, metrics = process.next(first, {"a": a, "b": b}, per_client="weights")
    expected = plain.next(plain.initialize(), {"a": a, "b": b}, per_client="weights")
    small.assert_same_bits(metrics, expected.metrics)
    shared = expected.state.global_model_weights.trainable
    shared[2] = first.global_model_weights.trainable[2]
    small.assert_same_bits(
        state.global_model_weights, first.global_model_weights._replace(trainable=shared)
    )

    own = metrics["per_client"]["a"]["weights"]
    mixed = ([*shared[:2], own.trainable[2], shared[3]], own.non_trainable)
    alone = plain.set_model_weights(plain.initialize(), mixed)
    results = [
        p.next(s, {"a": a}, per_client="weights") for p, s in [(process, state), (plain, alone)]
    ]
    small.assert_same_bits(*(result.metrics for result in results))
    assert results[0].state.client_work["clients"]["a"]["client_work"]["personal"][5] == 6

    evaluation = with_personal(algorithms.build_fed_eval(small.counting_network()), 2, 5)
    assert isinstance(evaluation, EvaluationProcess)
    start = evaluation.set_model_weights(evaluation.initialize(), state.global_model_weights)
    start.client_work["clients"] = state.client_work["clients"]
    seen = evaluation.next(start, {"a": a}, per_client="weights").metrics["per_client"]["a"]
    small.assert_same_bits(tuple(seen["weights"]), mixed)


def test_updates_that_are_handed_over_replay_to_the_same_bits():
    plain = small.fed_avg(small.counting_network(), server=optimizers.build_adam(0.1))
    cohort = small.clients(14, 9, 5)
    trainer = rebuilt(plain, aggregator=Part("hand_over"), finalizer=Part("keep_weights"))
    outputs = trainer._round(trainer.initialize(), cohort)[1].outputs
    given = {name.replace("aggregator", "client_work"): rows for name, rows in outputs.items()}
    replayer = rebuilt(plain, client_work=Part("replay"))
    replayer._steps.assume_updated(trainer._steps.updated)
    state = replayer._round(replayer.initialize(), cohort_without_data(3), given=given)[0].state
    expected = plain.next(plain.initialize(), cohort).state
    small.assert_same_bits(state._replace(client_work=()), expected._replace(client_work=()))


def test_hooks_choose_clients_keep_state_and_report_traffic():
    class DropsTheLast(Hooks):
        def first_state(self):
            return {"dropped": []}

        def clients(self, this_round, client_data):
            this_round.notes["last"] = list(client_data)[-1]
            return dict(list(client_data.items())[:-1])

        def report(self, this_round, outcome):
            dropped = [*this_round.state["dropped"], this_round.notes["last"]]
            traffic = {"/bytes/down": outcome.bytes_received, "/bytes/up": outcome.bytes_sent}
            return Report({"kept": outcome.kept} | traffic, {"dropped": dropped})

    plain = small.fed_avg(small.counting_network())
    process = rebuilt(plain, distributor=plain._parts.distributor.with_hooks(DropsTheLast()))
    a, b = small.clients(9, 5)
    first, metrics = process.next(process.initialize(), {"a": a, "b": b})
    small.assert_same_bits(first[0], plain.next(plain.initialize(), {"a": a}).state[0])
    size = sum(weight.size for weight in small.network_weights())
    assert metrics["distributor"] == {"kept": [0]}
    assert metrics["bytes"] == {"down": 4 * (size + 4), "up": 4 * (size + 1 + 1)}
    second = process.next(process.set_hparams(first, {}), {"b": b, "a": a}).state
    assert (first.distributor["dropped"], second.distributor["dropped"]) == (["b"], ["b", "a"])


def test_nothing_bypasses_a_protected_aggregator():
    secure = fl.aggregators.UnweightedAggregationFactory._of(Part("sum", protects="secure"))
    with pytest.raises(ModelError, match="is secure, but SCAFFOLD's control variates"):
        algorithms.build_scaffold(
            small.network,
            optimizers.build_sgdm(),
            num_clients=3,
            model_aggregator=fl.aggregators.UnweightedMeanFactory(secure),
        )


def test_hyperparameters_nest_with_their_scopes():
    plain = small.fed_avg()
    finalizer = plain._parts.finalizer
    process = rebuilt(
        plain, finalizer=replace(finalizer, children=(finalizer.children[0].under("inner"),))
    )
    assert isinstance(process, TrainingProcess)
    state = process.set_hparams(
        process.initialize(), {"finalizer": {"inner": {"learning_rate": 0}}}
    )
    assert (
        process.get_hparams(state)["finalizer"]
        == state.finalizer
        == {"inner": {"learning_rate": 0}}
    )
    small.assert_same_bits(process.next(state, small.clients(5)).state[0], state[0])


def test_settings_tell_processes_apart():
    clipping = fl.aggregators.clipping_factory(2.0, fl.aggregators.MeanFactory())
    processes = [
        small.fed_avg(),
        small.fed_avg(rate=0.2),
        small.fed_avg(rate=lambda r: 0.1),
        small.fed_avg(model_aggregator=clipping),
        small.fed_avg(small.network(initial_weights=([-w for w in small.network_weights()], []))),
    ]
    texts = [json.dumps(process._settings()) for process in processes]
    assert len(set(texts)) == len(texts)
    assert json.loads(texts[0]) == small.fed_avg()._settings()
    assert processes[1]._settings()["client_optimizer"] == {"name": "sgdm", "learning_rate": 0.2}

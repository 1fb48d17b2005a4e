"""A state is a value."""

import copy
import os
import pickle
import pickletools
import subprocess
import sys
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from fedlane._src import structure
from fedlane.errors import ModelError
from fedlane.learning import algorithms, metrics, models, optimizers
from learning import small


def random_process(seed=None):
    model = small.network(predict_on_batch_fn=small.predict_with_dropout)
    return small.fed_avg(model, server=optimizers.build_adam(0.01), seed=seed)


def run(process, state, rounds):
    cohort = [client.unbatch().shuffle(20).batch(4) for client in small.clients(11, 6, 17)]
    for _ in range(rounds):
        state, _ = process.next(state, cohort)
    return state


def test_the_first_state_has_the_structure_of_tff():
    process = algorithms.build_weighted_fed_avg(
        small.linear(), optimizers.build_sgdm(0.5, 0.25), optimizers.build_adam(0.125), seed=7
    )
    state, f = process.initialize(), np.float32
    zeros = [np.zeros((2, 1), f), f(0)]
    assert state._fields[1:] == ("distributor", "client_work", "aggregator", "finalizer")
    small.assert_same_bits(
        tuple(state),
        (
            models.ModelWeights(zeros, []),
            OrderedDict(round_number=0, seed=7),
            OrderedDict(learning_rate=f(0.5), momentum=f(0.25)),
            (),
            OrderedDict(
                learning_rate=f(0.125),
                beta_1=f(0.9),
                beta_2=f(0.999),
                epsilon=f(1e-7),
                step=np.int32(0),
                accumulator=zeros,
                preconditioner=zeros,
            ),
        ),
    )


@pytest.fixture(params=["training", "evaluation"])
def process(request):
    class Scores(metrics.Metric):
        def sum_batch(self, y_true, y_pred, sample_weight):
            return y_pred.sum(axis=0)

        def finalize(self, sums):
            sums /= 2
            return sums

    model = small.network(initial_weights=(small.network_weights(), [np.ones(2)]), metrics=[Scores])
    if request.param == "evaluation":
        return algorithms.build_fed_eval(model, seed=0)
    return small.fed_avg(model, server=optimizers.build_adam(0.01))


def wreck(value):
    """Overwrites all that can be written to."""
    for child in value.values() if isinstance(value, dict) else value:
        if isinstance(child, np.ndarray) and child.flags.writeable:
            child[...] = 99
        elif isinstance(child, dict | list | tuple):
            wreck(child)
    if isinstance(value, dict | list):
        value.clear()


def test_no_call_changes_a_state_or_exposes_it(process):
    state = run(process, process.initialize(), 1)
    before = copy.deepcopy(state)
    first = process.next(state, small.clients(5))
    small.assert_same_bits(process.next(state, small.clients(5)), first)
    wreck(first)
    wreck(process.next(state, []))
    wreck(process.get_model_weights(state))
    wreck(process.get_hparams(state))
    wreck(process.set_hparams(state, {}))
    wreck(process.set_model_weights(state, state.global_model_weights))
    wreck(process.initialize())

    small.assert_same_bits(state, before)
    small.assert_same_bits(run(process, process.initialize(), 1)[2:], before[2:])
    leaves, _ = structure.flatten(state)
    assert not any(isinstance(leaf, np.ndarray) and leaf.flags.writeable for leaf in leaves)


def test_a_state_shares_nothing_that_its_maker_can_write_to(process):
    source = copy.deepcopy(run(process, process.initialize(), 1))
    weights = process.get_model_weights(source)
    weights.trainable[0] += 1
    states = process.set_model_weights(source, weights), run(process, source, 1)
    before = copy.deepcopy(states)
    small.assert_same_bits(states[0].global_model_weights, weights)
    wreck([source, weights])
    small.assert_same_bits(states, before)


def test_a_model_and_a_process_take_snapshots():
    weights = [w.astype(np.float64) for w in small.network_weights()]
    model = small.network(initial_weights=(weights, []))
    process = small.fed_avg(model)
    wreck([weights, model.initial_weights])
    original = models.ModelWeights(small.network_weights(), [])
    small.assert_same_bits(models.ModelWeights.from_model(model), original)

    doubled = models.ModelWeights([2 * w for w in original.trainable], [])
    doubled.assign_weights_to(model)
    small.assert_same_bits(model.initial_weights.convert_variables_to_arrays(), doubled)
    small.assert_same_bits(process.initialize().global_model_weights, original)


def test_a_pickled_state_continues_bit_for_bit_in_a_new_interpreter():
    process = random_process()
    halfway = run(process, process.initialize(), 3)
    script = (
        "import pickle, sys; from learning.test_state import random_process, run;"
        "pickle.dump(run(random_process(), pickle.load(sys.stdin.buffer), 3), sys.stdout.buffer)"
    )
    child = subprocess.run(
        [sys.executable, "-c", script],
        input=pickle.dumps(halfway),
        stdout=subprocess.PIPE,
        env=os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])},
        check=True,
    )
    end = pickle.loads(child.stdout)
    assert (end.distributor["round_number"], end.finalizer["step"]) == (6, 6)
    small.assert_same_bits(end, run(process, halfway, 3))


def test_pickles_name_only_public_classes(process):
    data = pickle.dumps(process.next(process.initialize(), small.clients(5)))
    names = {arg for _, arg, _ in pickletools.genops(data) if str(arg).startswith("fedlane")}
    assert names == {"fedlane.learning.models", "fedlane.learning.templates"}


def test_evaluation_totals_continue_in_a_rebuilt_process():
    process = algorithms.build_fed_eval(small.network)
    state, results = process.next(process.initialize(), small.clients(5, 8))
    _, later = algorithms.build_fed_eval(small.network).next(pickle.loads(pickle.dumps(state)), [])
    small.assert_same_bits(
        later["client_work"]["eval"]["total_rounds_metrics"],
        results["client_work"]["eval"]["current_round_metrics"],
    )


def test_a_drawn_seed_is_in_the_state_and_repeats_the_run():
    process = random_process()
    first, second = (run(process, process.initialize(), 1) for _ in range(2))
    assert not np.array_equal(*(s.global_model_weights.trainable[0] for s in (first, second)))
    seeded = random_process(first.distributor["seed"])
    small.assert_same_bits(run(seeded, seeded.initialize(), 1), first)


def test_threads_share_a_process():
    process = random_process(seed=2**64 - 1)
    state = process.initialize()
    cohorts = [[small.dataset(*small.rows(20), batch=size)] for size in range(1, 9)] * 2
    with ThreadPoolExecutor(8) as pool:
        outputs = list(pool.map(lambda cohort: process.next(state, cohort), cohorts))
    alone = random_process()
    small.assert_same_bits(outputs, [alone.next(state, cohort) for cohort in cohorts])


def test_set_hparams_equals_building_with_them():
    def build(rate, beta_1):
        return small.fed_avg(rate=rate, server=optimizers.build_adam(0.01, beta_1))

    process, other = build(0.1, 0.9), build(0.25, 0.5)
    hparams = process.get_hparams(process.initialize())
    assert hparams["client_work"] == {"learning_rate": np.float32(0.1)}
    assert list(hparams["finalizer"]) == ["learning_rate", "beta_1", "beta_2", "epsilon"]
    hparams["client_work"]["learning_rate"] = 0.25
    state = process.set_hparams(process.initialize(), hparams)
    state = process.set_hparams(state, {"finalizer": {"beta_1": 0.5}})
    small.assert_same_bits(run(process, state, 2), run(other, other.initialize(), 2))


@pytest.mark.parametrize(
    ("hparams", "message"),
    [
        ({"server": {}}, "cannot hold 'server'"),
        ({"client_work": {"momentum": 0.9}}, "cannot hold 'momentum'"),
        ({"client_work": {"learning_rate": -1}}, "learning_rate must be at least 0"),
        ({"finalizer": 0.1}, r"hparams\['finalizer'\] must be a dict"),
    ],
)
def test_bad_hparams_are_refused(hparams, message):
    process = small.fed_avg()
    with pytest.raises(ModelError, match=message):
        process.set_hparams(process.initialize(), hparams)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ((small.network_weights(5), []), r"trainable\[0\] has shape \(13, 5\), but \(13, 17\)"),
        ((small.network_weights()[:3], []), "has 4 trainable weights, not 3"),
        (({"w": np.zeros(2)}, []), r"trainable\[0\] is missing"),
        (small.network_weights(), "pair .* not a list of length 4"),
        ((["a"] * 4, []), r"trainable\[0\] must hold floats"),
    ],
)
def test_weights_of_another_model_are_refused(weights, message):
    process = small.fed_avg()
    with pytest.raises(ModelError, match=message):
        process.set_model_weights(process.initialize(), weights)


def test_a_state_of_another_process_is_refused():
    training, evaluation = small.fed_avg(), algorithms.build_fed_eval(small.network)
    other_metrics = algorithms.build_fed_eval(small.network(metrics=[]))
    for process, state, message in [
        (training, small.fed_avg(small.linear()).initialize(), "weights do not fit this model"),
        (training, random_process().initialize(), r"state.finalizer holds \[learning_rate, beta_1"),
        (training, evaluation.initialize(), "another algorithm"),
        (evaluation, training.initialize(), "another algorithm"),
        (evaluation, run(other_metrics, other_metrics.initialize(), 1), "running totals"),
        (training, training.next(training.initialize(), []), r"Pass its \.state"),
    ]:
        with pytest.raises(ModelError, match=message):
            process.next(state, small.clients(4))


def test_an_unpickled_state_is_read_only_too(process):
    state = process.next(process.initialize(), small.clients(5)).state
    for restored in (pickle.loads(pickle.dumps(state, protocol=4)), copy.deepcopy(state)):
        small.assert_same_bits(restored, state)
        found = [leaf for leaf in structure.flatten(restored)[0] if isinstance(leaf, np.ndarray)]
        assert len(found) > 4 and not any(array.flags.writeable for array in found)


def test_pickling_a_process_says_what_to_pickle(process):
    with pytest.raises(TypeError, match="Pickle its state"):
        pickle.dumps(process)

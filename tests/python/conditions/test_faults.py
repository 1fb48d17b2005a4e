"""Clients that flip labels or signs, or send noise."""

import numpy as np
import pytest
import scipy.stats

import fedlane as fl
from fedlane.errors import DataError, ModelError
from fedlane.learning import losses
from fedlane.simulation import Conditions, faults
from learning import papers, reference, small

PLAIN = small.fed_avg()


def after_one_round(fault, cohort, process=PLAIN):
    process = Conditions(faults=fault).apply(process)
    return process.next(process.initialize(), cohort).state


def test_flipped_signs_follow_their_formula():
    process = Conditions(faults=faults.flipped_signs(["b", "d"], 1.5)).apply(PLAIN)
    w = papers.first_weights()
    for ids in papers.ROUNDS:
        deltas = [
            (w - papers.descend(w, papers.DATA[i], reference.Sgd(0.1))) * (-1.5 if i in "bd" else 1)
            for i in ids
        ]
        w = w - papers.mean(deltas, ids)
    papers.assert_close(papers.trainable(papers.run(process)), w)


def test_the_aggregator_gets_the_spoilt_update():
    clipping = fl.aggregators.clipping_factory(2.0, fl.aggregators.MeanFactory())
    process = small.fed_avg(model_aggregator=clipping)
    state = after_one_round(faults.flipped_signs(1.0, 1e6), papers.cohort("a"), process)
    assert np.linalg.norm(papers.trainable(state) - papers.first_weights()) == pytest.approx(2)


def test_statistics_and_sound_clients_are_left_alone():
    process = small.fed_avg(small.counting_network())
    fault = [faults.flipped_signs(["a"]), faults.noisy_updates(["a"], 1)]
    assert after_one_round(fault, papers.cohort("a"), process)[0].non_trainable[1] == 3
    sound = process.next(process.initialize(), papers.cohort("bc")).state
    small.assert_same_bits(after_one_round(fault, papers.cohort("bc"), process), sound)


@pytest.mark.parametrize("replace", [False, True])
def test_noise_is_gaussian_and_new_for_each_client_and_round(replace):
    process = Conditions(faults=faults.noisy_updates(1.0, 0.01, replace=replace)).apply(PLAIN)
    state, draws = process.initialize(), []
    for _ in range(2):
        for cohort in papers.cohort("a"), papers.cohort("b"):
            clean = state if replace else PLAIN.next(state, cohort).state
            noisy = process.next(state, cohort).state
            draws.append(papers.trainable(noisy) - papers.trainable(clean))
        state = noisy
    assert scipy.stats.kstest(np.ravel(draws), scipy.stats.norm(0, 0.01).cdf).pvalue > 0.01
    assert np.abs(np.corrcoef(draws) - np.eye(4)).max() < 0.2


def test_an_update_that_overflows_is_left_out():
    fault = [faults.flipped_signs(["a"], 1e38), faults.noisy_updates(["a"], 3e38)]
    with pytest.warns(fl.errors.FedlaneWarning, match="not finite: client 'a'"):
        state = after_one_round(fault, papers.cohort("ab"))
    small.assert_same_bits(state, PLAIN.next(PLAIN.initialize(), papers.cohort("b")).state)


@pytest.mark.parametrize(("mapping", "classes"), [(None, [2, 1, 0]), ({0: 1}, [1, 1, 2])])
@pytest.mark.parametrize("form", ["numbers", "one-hot", "named"])
def test_flipped_labels_train_as_data_with_those_labels(form, mapping, classes):
    def data(x, y):
        fields = {"numbers": (x, y), "one-hot": (x, np.eye(3)[y]), "named": {"y": y, "x": x}}[form]
        return fl.data.Dataset.from_tensor_slices(fields).shuffle(9).repeat(2).batch(4)

    one_hot = {"loss_fn": losses.CategoricalCrossentropy(from_logits=True), "metrics": []}
    process = small.fed_avg(small.network(**one_hot if form == "one-hot" else {}))
    x, y = small.rows(9)
    fault = faults.flipped_labels([0], 3, mapping)
    state = after_one_round(fault, {0: data(x, y), 1: data(x, y)}, process)
    wrong = {0: data(x, np.array(classes)[y]), 1: data(x, y)}
    small.assert_same_bits(state, process.next(process.initialize(), wrong).state)


def test_shares_of_a_population_are_exact_and_do_not_overlap():
    conditions = Conditions(faults=[faults.flipped_signs(0.2), faults.flipped_labels(0.1, 3)])
    for seed in range(5):
        found = [it["faults"] for it in conditions.describe(range(10), seed).values()]
        assert sorted(found) == [[]] * 7 + [["flipped_labels"]] + [["flipped_signs"]] * 2
    data = {i: small.rows(4, i) for i in range(10)}
    history = fl.simulation.run(PLAIN, data, 2, batch_size=4, conditions=conditions, progress=False)
    assert history["participation/faulty"] == [3, 3]


def test_without_a_population_a_share_is_a_chance_that_a_client_keeps():
    process = Conditions(faults=faults.flipped_signs(0.2)).apply(PLAIN)
    cohort = dict.fromkeys(range(500), papers.DATA["d"])
    state, first = process.next(process.initialize(), cohort)
    count = first["participation"]["faulty"]
    assert process.next(state, cohort).metrics["participation"]["faulty"] == count
    assert scipy.stats.binomtest(count, 500, 0.2).pvalue > 0.01


def test_bad_faults_are_refused():
    for clients in 1, 20.0, "a":
        with pytest.raises(ModelError, match=r"a share from 0\.0 to 1\.0, or a list of ids"):
            faults.flipped_signs(clients)
    with pytest.raises(ModelError, match=r"add up to 1\.2"):
        Conditions(faults=[faults.flipped_signs(0.6)] * 2)
    with pytest.raises(ModelError, match="must come from"):
        Conditions(faults=faults.flipped_signs)
    with pytest.raises(DataError, match="names 'z', which is no client's id"):
        Conditions(faults=faults.flipped_signs(["z"])).apply(PLAIN, np.array(["a", "b"]))
    with pytest.raises(DataError, match=r"client 'a': .* below 2 .* a label is 2"):
        after_one_round(faults.flipped_labels(1.0, 2), papers.cohort("a"))

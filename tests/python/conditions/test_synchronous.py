"""Speeds, deadlines, dropouts and stragglers in rounds that wait for their clients."""

import math
from collections import Counter

import numpy as np
import pytest
import scipy.stats

import fedlane as fl
from fedlane.errors import DataError, ModelError, StorageError
from fedlane.learning import algorithms, optimizers
from fedlane.simulation import Conditions, distributions
from learning import papers, small

DOWN = 4 * len(papers.first_weights())
UP = DOWN + 4
# With 11, 6 and 17 rows, in batches of 4.
ABC = papers.cohort("abc")
PLAIN = small.fed_avg()


def one_round(conditions, cohort=ABC, process=PLAIN, **options):
    process = conditions.apply(process)
    return process.next(process.initialize(), cohort, **options)


def assert_trains_on(state, cohort):
    small.assert_same_bits(state, PLAIN.next(PLAIN.initialize(), cohort).state)


def test_a_round_lasts_as_long_as_its_slowest_client():
    speeds = {"a": 1, "b": 0.25, "c": 2}
    conditions = Conditions(speed=speeds, download=DOWN / 2, upload=lambda _: UP / 3, latency=0.5)
    state, metrics = one_round(conditions)
    assert_trains_on(state, ABC)
    assert metrics["simulated_time"] == {"seconds": pytest.approx(6 / 0.25 + 2 + 3 + 0.5)}
    assert metrics["communication"] == {"bytes_up": 3 * UP, "bytes_down": 3 * DOWN}
    assert metrics["participation"]["complete"] == 3


@pytest.mark.parametrize(
    "source",
    [
        lambda rows: rows.shuffle(9).repeat(2).batch(4),
        lambda rows: rows.shuffle(9).batch(4).filter(lambda x, y: y.sum() > 1),
        lambda rows: rows.batch(4).shuffle(3).take(2),
        lambda rows: list(rows.batch(4)),
    ],
)
def test_conditions_that_hinder_nobody_change_no_bit(source):
    cohort = {i: source(fl.data.Dataset.from_tensor_slices(small.rows(9, i))) for i in range(3)}
    assert_trains_on(one_round(Conditions(deadline=100), cohort).state, cohort)


def test_a_client_that_is_sampled_twice_trains_twice():
    data = fl.simulation.datasets.ClientData.from_arrays({"a": small.rows(9)})
    cohort = [data["a"].shuffle(9).batch(4)] * 2
    state, metrics = one_round(Conditions(), cohort)
    assert_trains_on(state, cohort)
    assert metrics["participation"]["complete"] == 2


def test_a_late_client_is_dropped():
    state, metrics = one_round(Conditions(deadline=11))
    assert_trains_on(state, papers.cohort("ab"))
    assert Counter(metrics["participation"]) == Counter(complete=2, late=1)
    assert metrics["communication"] == {"bytes_up": 2 * UP, "bytes_down": 3 * DOWN}
    assert metrics["simulated_time"]["seconds"] == 11


def test_a_late_client_sends_the_batches_that_leave_it_time_to_upload():
    upload = {"a": math.inf, "b": UP / 8, "c": UP / 4}
    state, metrics = one_round(Conditions(deadline=11, upload=upload, partial_work="keep"))
    assert_trains_on(state, {"a": ABC["a"], "c": ABC["c"].take(1)})
    assert Counter(metrics["participation"]) == Counter(complete=1, partial=1, late=1)


def test_clients_drop_out_at_their_own_rates_without_a_warning(recwarn):
    process = Conditions(dropout={"a": 0, "b": 0.3, "c": 1}).apply(PLAIN)
    state, reports = process.initialize(), Counter()
    for _ in range(100):
        state, metrics = process.next(state, ABC, per_client=True)
        reports.update(list(metrics["per_client"]))
        assert metrics["participation"]["dropped_out"] == 3 - len(metrics["per_client"])
        assert 11 <= metrics["simulated_time"]["seconds"] < 17
    assert (reports["a"], reports["c"]) == (100, 0)
    assert scipy.stats.binomtest(reports["b"], 100, 0.7).pvalue > 0.01
    nobody = one_round(Conditions(dropout=1)).state
    small.assert_same_bits(nobody[0], PLAIN.initialize()[0])
    assert not recwarn


def test_an_empty_client_is_still_named():
    with pytest.warns(fl.errors.FedlaneWarning, match="Empty: client 'none'"):
        _, metrics = one_round(Conditions(stragglers=0.5), {"none": ABC["a"].take(0)} | ABC)
    assert metrics["communication"]["bytes_down"] == 4 * DOWN


@pytest.mark.parametrize("share", [0, 0.5, 0.9])
def test_stragglers_manage_1_to_19_of_20_epochs_as_in_the_fed_prox_paper(share):
    cohort = dict.fromkeys(range(10), small.dataset(*small.rows(7)).repeat(20))
    keeping = Conditions(stragglers=share, partial_work="keep").apply(PLAIN)
    dropping = Conditions(stragglers=share).apply(PLAIN)
    state, seen = keeping.initialize(), set()
    for _ in range(30):
        whole = dropping.next(state, cohort, per_client=True).metrics["per_client"]
        state, metrics = keeping.next(state, cohort, per_client=True)
        epochs = {i: it["metrics"]["num_examples"] / 7 for i, it in metrics["per_client"].items()}
        assert set(whole) == {i for i in range(10) if epochs[i] == 20}
        assert metrics["participation"]["partial"] == 10 - len(whole) == round(10 * share)
        assert metrics["simulated_time"]["seconds"] == 140
        seen.update(epochs.values())
    assert seen == (set(range(1, 21)) if share else {20})


def test_with_one_epoch_a_straggler_manages_some_of_its_batches():
    cohort = dict.fromkeys(range(40), ABC["c"]) | {"short": ABC["c"].take(1)}
    _, metrics = one_round(Conditions(stragglers=1, partial_work="keep"), cohort, per_client=True)
    assert {it["metrics"]["num_batches"] for it in metrics["per_client"].values()} == {1, 2, 3, 4}
    assert metrics["participation"]["late"] == 1


def test_a_client_that_is_dropped_keeps_its_state():
    scaffold = algorithms.build_scaffold(small.network, optimizers.build_sgdm(), num_clients=3)
    state, _ = one_round(Conditions(deadline=11), process=scaffold)
    assert set(state.client_work["clients"]) == {"a", "b"}


def test_the_first_round_knows_the_bytes_of_assigned_weights():
    process = small.fed_avg(small.counting_network())
    _, metrics = one_round(Conditions(speed=math.inf, upload=1), process=process)
    assert metrics["simulated_time"]["seconds"] == UP + 4


@pytest.mark.parametrize(
    ("distribution", "reference"),
    [
        (distributions.lognormal(50, 1.5), scipy.stats.lognorm(1.5, scale=50)),
        (distributions.between(2, 7), scipy.stats.uniform(2, 5)),
    ],
)
def test_distributions_are_scipys_and_independent(distribution, reference):
    conditions = Conditions(speed=distribution, upload=distribution)
    clients = conditions.describe(range(2000), seed=0)
    speeds, uploads = ([it[key] for it in clients.values()] for key in ("speed", "upload"))
    assert scipy.stats.kstest(speeds, reference.cdf).pvalue > 0.01
    assert scipy.stats.spearmanr(speeds, uploads).pvalue > 0.01
    assert conditions.describe(["7"], seed=0)["7"] == clients[7] != conditions.describe([7], 1)[7]


def test_kinds_of_client_have_their_shares():
    clients = Conditions(speed=distributions.one_of([1, 5, 9], [3, 0, 1]), seed=0).describe(
        range(2000)
    )
    counts = Counter(it["speed"] for it in clients.values())
    assert set(counts) == {1, 9} and scipy.stats.binomtest(counts[9], 2000, 0.25).pvalue > 0.01


def test_a_client_keeps_the_speed_that_is_described():
    conditions = Conditions(speed=distributions.lognormal(3, 1), seed=5)
    process = conditions.apply(PLAIN)
    state = process.initialize()
    for client in "abab":
        state, metrics = process.next(state, papers.cohort(client))
        speed = conditions.describe(["a", "b", "c"])[client]["speed"]
        assert metrics["simulated_time"]["seconds"] == papers.ROWS[client] / speed


DATA = {i: small.rows(8 + i, i) for i in range(8)}
OPTIONS = {"sampler": 5, "batch_size": 4, "epochs": 3, "progress": False, "save_plots": False}


def test_a_run_adds_up_time_and_resumes_only_under_the_same_conditions(tmp_path):
    def run(rounds, out=None, latency=lambda client: int(client)):
        conditions = Conditions(
            speed=distributions.lognormal(2, 1),
            latency=latency,
            dropout=0.2,
            deadline=30,
            stragglers=0.3,
            partial_work="keep",
            faults=fl.simulation.faults.noisy_updates(0.25, 0.1),
        )
        process = small.fed_avg()
        return fl.simulation.run(process, DATA, rounds, conditions=conditions, out=out, **OPTIONS)

    run(2, tmp_path)
    resumed, whole = run(6, tmp_path), run(6)
    small.assert_same_bits(resumed.state, whole.state)
    totals = np.cumsum(whole["simulated_time/seconds"]).tolist()
    assert resumed["simulated_time/total_seconds"] == totals
    assert sum(whole["participation/dropped_out"]) > 0
    with pytest.raises(StorageError, match="process/conditions/latency"):
        run(7, tmp_path, latency=lambda client: 2 * int(client))


def test_a_sweep_varies_conditions():
    grid = {"conditions": [None, Conditions(dropout=1)]}
    results = fl.simulation.sweep(small.fed_avg, DATA, 1, grid, seeds=1, **OPTIONS)
    assert [run["communication/bytes_up"] for run in results.runs] == [[5 * UP], [0]]
    assert "Conditions(dropout=1.0)" in str(results)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Conditions(speed=0), "speed must be a number above 0"),
        (lambda: Conditions(speed="fast"), "speed must be a number, one of"),
        (lambda: Conditions(upload={"a": math.nan}), "nan for client 'a'"),
        (lambda: Conditions(dropout=distributions.between(0, 2)), r"in between\(0.0, 2.0\)"),
        (lambda: Conditions(deadline=0), "deadline must be above 0"),
        (lambda: Conditions(stragglers=90), "between 0 and 1"),
        (lambda: Conditions(partial_work=True), "'drop', 'keep'"),
        (lambda: distributions.one_of([1, 2], [1]), "a share for each value"),
        (lambda: one_round(Conditions(speed=lambda _: -1)), "is -1 for client 'a'"),
        (lambda: Conditions().apply(Conditions().apply(PLAIN)), "has conditions already"),
        (lambda: Conditions().apply(algorithms.build_fed_eval(small.network)), "training process"),
        (lambda: Conditions().describe(["a"]), "history.seed"),
        (lambda: fl.simulation.run(PLAIN, DATA, 1, conditions={}), "must be fl.simulation.Cond"),
    ],
)
def test_bad_conditions_are_refused(make, message):
    with pytest.raises(ModelError, match=message):
        make()


def test_clients_need_ids_and_values():
    with pytest.raises(DataError, match="need ids"):
        one_round(Conditions(), small.clients(5))
    with pytest.raises(DataError, match="speed has no value for client '1'"):
        fl.simulation.run(PLAIN, DATA, 0, conditions=Conditions(speed={0: 1}), **OPTIONS)
    with pytest.raises(DataError, match="client 'a': the data repeats for ever"):
        one_round(Conditions(), {"a": ABC["a"].repeat()})

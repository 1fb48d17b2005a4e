"""FedBuff, against an event simulation of Algorithm 1 of Nguyen et al. (2022) in float64."""

import math
import pickle

import numpy as np
import pytest

import fedlane as fl
from fedlane._src import structure
from fedlane._src.learning.parts import Part
from fedlane.errors import ModelError
from fedlane.learning import ClientWeighting, algorithms, optimizers
from fedlane.simulation import Conditions, distributions, faults
from learning import papers, reference, small

# No two clients ever arrive together.
SPEEDS = {"a": 1.01, "b": 7.3, "c": 0.97, "d": 1.9, "e": 3.1}
DOWN = 4 * len(papers.first_weights())


def fed_buff(model=small.network, server=None, **arguments):
    arguments = {"concurrency": 5, "buffer_size": 3, "seed": 0} | arguments
    return algorithms.build_fed_buff(model, optimizers.build_sgdm(0.1), server, **arguments)


def events(steps, server, scale, max_staleness=math.inf, shares=None, sign=lambda client: 1):
    """All five clients work all the time. Yields the weights, time and staleness of each step."""
    w, now, version, buffer, flights = papers.first_weights(), 0.0, 0, [], {}
    while version < steps:
        for client in SPEEDS.keys() - flights.keys():
            delta = w - papers.descend(w, papers.DATA[client], reference.Sgd(0.1))
            flights[client] = (now + papers.ROWS[client] / SPEEDS[client], version, delta)
        client = min(flights, key=lambda client: flights[client][0])
        now, start, delta = flights.pop(client)
        if version - start <= max_staleness:
            buffer.append((client, version - start, sign(client) * scale(version - start) * delta))
        if len(buffer) == 3:
            ids, staleness, deltas = zip(*buffer, strict=True)
            w = w - server.step(papers.mean(deltas, ids, shares))
            version, buffer = version + 1, []
            yield w, now, staleness


def inverse_root(staleness):
    return 1 / math.sqrt(1 + staleness)


@pytest.mark.parametrize(
    ("arguments", "fault", "expected"),
    [
        ({}, (), lambda: events(14, reference.Sgd(1), inverse_root)),
        (
            {"max_staleness": 2, "server": optimizers.build_sgdm(0.5, 0.9)},
            (),
            lambda: events(14, reference.Sgd(0.5, 0.9), inverse_root, 2),
        ),
        (
            {
                "staleness_weighting": lambda s: 0.9**s,
                "client_weighting": ClientWeighting.NUM_EXAMPLES,
            },
            faults.flipped_signs(["b"], 0.5),
            lambda: events(
                14,
                reference.Sgd(1),
                lambda s: 0.9**s,
                shares=papers.ROWS,
                sign=lambda client: -0.5 if client == "b" else 1,
            ),
        ),
    ],
)
def test_it_follows_the_event_simulation(arguments, fault, expected):
    process = Conditions(speed=SPEEDS, faults=fault).apply(fed_buff(**arguments))
    state, seconds, too_stale = process.initialize(), 0, 0
    for w, now, staleness in expected():
        state, metrics = process.next(state, papers.DATA)
        papers.assert_close(papers.trainable(state), w)
        seconds += metrics["simulated_time"]["seconds"]
        too_stale += metrics["buffer"]["too_stale"]
        assert (state.client_work["clock"], seconds) == pytest.approx((now, now))
        assert metrics["buffer"]["mean_staleness"] == pytest.approx(np.mean(staleness))
        assert metrics["buffer"]["max_staleness"] == max(staleness)
    assert (too_stale > 0) == ("max_staleness" in arguments)


def test_with_equal_times_and_a_buffer_of_all_it_is_fed_avg():
    model, adam = small.counting_network, optimizers.build_adam(0.1)
    process = fed_buff(model, adam, concurrency=3, client_weighting=ClientWeighting.NUM_EXAMPLES)
    plain = Conditions().apply(small.fed_avg(model(), server=adam))
    state, expected = process.initialize(), plain.initialize()
    for ids in (0, 1, 2), (4, 1, 3), (2, 0, 4):
        rows = {i: fl.data.Dataset.from_tensor_slices(small.rows(9, i)) for i in ids}
        cohort = {i: data.shuffle(9).batch(4) for i, data in rows.items()}
        state, metrics = process.next(state, cohort, per_client="weights")
        expected, wanted = plain.next(expected, cohort, per_client="weights")
        small.assert_same_bits(state._replace(client_work=()), expected._replace(client_work=()))
        small.assert_same_bits({key: metrics[key] for key in wanted}, dict(wanted))


POPULATION = {i: small.rows(5 + i, i) for i in range(12)}
FIELD = Conditions(
    speed=distributions.lognormal(2, 1),
    upload=500,
    dropout=0.2,
    deadline=25,
    stragglers=0.2,
    partial_work="keep",
    faults=[faults.noisy_updates(0.2, 0.01), faults.flipped_labels(0.1, 3)],
)


def run(rounds, **options):
    process = fed_buff(small.counting_network, optimizers.build_adam(0.01), max_staleness=3)
    options |= {"sampler": 8, "batch_size": 4, "epochs": 2, "progress": False, "save_plots": False}
    return fl.simulation.run(process, POPULATION, rounds, conditions=FIELD, **options)


def test_nobody_is_in_flight_twice_and_every_start_is_accounted_for():
    def check(report):
        flying = [flight["client"] for flight in report.state.client_work["in_flight"]]
        assert len(set(flying)) == len(flying) == report.metrics["buffer/in_flight"] < 5
        kinds = {type(leaf) for leaf in structure.flatten(report.state.client_work)[0]}
        assert kinds <= {np.ndarray, np.float32, str, int, float, bool, type(None)}

    history = run(25, callbacks=[check], per_client=True)
    fates = ("complete", "partial", "dropped_out", "late")
    ended = [sum(history[f"participation/{fate}"]) for fate in fates]
    started = history.final["communication/total_bytes_down"] / (DOWN + 16)
    assert min(ended[:3]) > 0 and started == sum(ended) + history.final["buffer/in_flight"]
    assert history.final["communication/total_bytes_up"] == sum(ended[:2]) * (DOWN + 8)
    assert history["buffer/updates"] == [3] * 25
    assert set(history.client_metrics) == set(map(str, POPULATION))


def test_it_resumes_bit_for_bit_with_clients_in_flight(tmp_path):
    assert run(4, out=tmp_path).state.client_work["in_flight"]
    resumed, whole = run(9, out=tmp_path), run(9)
    small.assert_same_bits(resumed.state, whole.state)
    assert resumed["simulated_time/total_seconds"] == whole["simulated_time/total_seconds"]


def test_empty_offers_drain_it_even_in_a_process_that_has_seen_no_data():
    first = fed_buff(small.counting_network)
    state = first.next(first.initialize(), papers.DATA).state
    before = pickle.dumps(state)
    fresh = fed_buff(small.counting_network)
    other, updates = pickle.loads(before), []
    first.next(state, papers.DATA)
    assert pickle.dumps(state) == before
    for _ in range(3):
        (state, metrics), (other, _) = first.next(state, []), fresh.next(other, [])
        small.assert_same_bits(other, state)
        updates.append(metrics["buffer"]["updates"])
    assert updates == [3, 1, 0]


def test_a_step_ends_even_if_nobody_reports():
    process = Conditions(dropout=1).apply(fed_buff())
    state, metrics = process.next(process.initialize(), papers.DATA)
    assert (metrics["participation"]["dropped_out"], metrics["buffer"]["updates"]) == (5, 0)
    small.assert_same_bits(state[0], process.initialize()[0])


def test_empty_and_non_finite_clients_are_named_and_left_out():
    x, y = small.rows(4)
    cohort = {"a": small.dataset(x, y), "nan": small.dataset(x * np.nan, y)}
    process = fed_buff(concurrency=3, buffer_size=2)
    with pytest.warns(fl.errors.FedlaneWarning, match="Empty: client 'no'.*finite: client 'nan'"):
        state, _ = process.next(process.initialize(), cohort | {"no": cohort["a"].take(0)})
    papers.assert_close(
        papers.trainable(state),
        papers.descend(papers.first_weights(), cohort["a"], reference.Sgd(0.1)),
    )


def test_stale_statistics_stay_among_the_clients_values():
    def predict(weights, x, training):
        if training:
            fl.ops.assign(weights[1][0], 0.1 * weights[1][0] + 0.009)
        return small.predict(weights, x, training)

    weights = (small.network_weights(), [np.float32(1)])
    model = small.network(initial_weights=weights, predict_on_batch_fn=predict)
    process = fed_buff(model, buffer_size=1, staleness_weighting=0)
    state = process.initialize()
    for _ in range(8):
        state, _ = process.next(state, papers.DATA)
        assert 0.0099 < state.global_model_weights.non_trainable[0] < 0.11


def test_hyperparameters_change_without_losing_those_in_flight():
    process = fed_buff()
    state = process.next(process.initialize(), papers.DATA).state
    frozen = process.set_hparams(state, {"finalizer": {"learning_rate": 0}})
    small.assert_same_bits(frozen.client_work, state.client_work)
    small.assert_same_bits(process.next(frozen, papers.DATA).state[0], state[0])


def test_too_small_an_offer_is_warned_of():
    process = fed_buff()
    with pytest.warns(fl.errors.FedlaneWarning, match="fewer clients than its concurrency"):
        process.next(process.initialize(), papers.cohort("ab"))


def test_an_aggregate_that_overshoots_leaves_no_negative_variance():
    def predict(weights, x, training):
        if training:
            fl.ops.assign(weights[1][0], 0.1 * weights[1][0] + 0.01 * fl.ops.mean(fl.ops.square(x)))
        return small.predict(weights, x, training)

    weights = (small.network_weights(), [np.float32(1)])
    model = small.network(initial_weights=weights, predict_on_batch_fn=predict)
    process = fed_buff(model, model_aggregator=fl.aggregators.SumFactory(), staleness_weighting=0)
    state, _ = process.next(process.initialize(), papers.DATA)
    assert state.global_model_weights.non_trainable[0] >= 0


@pytest.mark.parametrize(
    "aggregator",
    [
        fl.aggregators.MedianFactory,
        fl.learning.robust_aggregator,
        fl.learning.secure_aggregator,
        lambda: fl.aggregators.top_k_factory(
            1.0, fl.aggregators.MeanFactory(), error_feedback=False
        ),
    ],
)
def test_aggregators_do_to_a_buffer_what_they_do_to_a_cohort(aggregator):
    cohort = {i: small.dataset(*small.rows(9, i)) for i in range(3)}
    model, weighting = small.counting_network, ClientWeighting.NUM_EXAMPLES
    process = fed_buff(
        model, concurrency=3, client_weighting=weighting, model_aggregator=aggregator()
    )
    plain = small.fed_avg(model(), model_aggregator=aggregator())
    state, expected = process.initialize(), plain.initialize()
    for _ in range(2):
        state, expected = process.next(state, cohort).state, plain.next(expected, cohort).state
    small.assert_same_bits(state._replace(client_work=()), expected._replace(client_work=()))


def test_what_makes_no_sense_is_refused():
    with pytest.raises(ModelError, match="no error feedback"):
        fed_buff(model_aggregator=fl.aggregators.top_k_factory(0.1, fl.aggregators.MeanFactory()))
    private = fl.aggregators.UnweightedAggregationFactory._of(Part("sum", protects="private"))
    with pytest.raises(ModelError, match="in one buffer twice"):
        fed_buff(model_aggregator=private)
    with pytest.raises(ModelError, match="buffer_size must be between 1"):
        fed_buff(buffer_size=0)
    with pytest.raises(ModelError, match="has conditions already"):
        FIELD.apply(FIELD.apply(fed_buff()))
    with pytest.raises(ModelError, match="belongs to a process with another algorithm"):
        fed_buff().next(small.fed_avg().initialize(), [])

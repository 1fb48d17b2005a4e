"""Each client's own metrics and weights, from `next(..., per_client=...)`."""

import numpy as np
import pytest

import fedlane as fl
from fedlane.errors import FedlaneWarning, ModelError
from learning import small

# Not in order of size, so that ranks and positions differ.
COHORT = dict(zip(["007", "7", 7, "big"], small.clients(5, 9, 3, 14), strict=True))


def test_each_client_gets_what_it_would_alone_and_no_bit_changes():
    process = small.fed_avg(small.network(predict_on_batch_fn=small.predict_with_dropout))
    state = process.initialize()
    plain = process.next(state, COHORT)
    for request in (True, "weights"):
        after, metrics = process.next(state, COHORT, per_client=request)
        results = metrics.pop("per_client")
        small.assert_same_bits((after, metrics), tuple(plain))
        assert list(results) == list(COHORT)
        for client, data in COHORT.items():
            alone, own = process.next(state, {client: data})
            small.assert_same_bits(results[client]["metrics"], own["client_work"]["train"])
            assert ("weights" in results[client]) == (request == "weights")
            if request == "weights":
                weights = results[client]["weights"].trainable
                for mine, theirs in zip(weights, alone.global_model_weights.trainable, strict=True):
                    np.testing.assert_allclose(mine, theirs, atol=1e-6)
                    assert mine.flags.owndata


def test_evaluation_reports_by_position_and_omits_those_left_out():
    process = fl.learning.algorithms.build_fed_eval(small.network)
    state = process.initialize()
    x, y = small.rows(4)
    cohort = [*small.clients(3, 0, 8), small.dataset(x * np.nan, y)]
    with pytest.warns(FedlaneWarning, match="2 of 4"):
        results = process.next(state, cohort, per_client="weights").metrics["per_client"]
    assert list(results) == [0, 2]
    for position, entry in results.items():
        small.assert_same_bits(entry["metrics"], small.evaluate(small.network, [cohort[position]]))
        small.assert_same_bits(entry["weights"], state.global_model_weights)
    assert process.next(state, [], per_client=True).metrics["per_client"] == {}


def test_a_client_drawn_twice_has_the_metrics_of_both_draws():
    process = small.fed_avg()
    data = fl.simulation.datasets.ClientData.from_arrays({"a": small.rows(4)})
    twice = [data.preprocess(lambda rows: rows.batch(2))["a"]] * 2
    state = process.initialize()
    once, both = (process.next(state, c, per_client="weights").metrics for c in (twice[:1], twice))
    assert both["per_client"]["a"]["metrics"] == pytest.approx(both["client_work"]["train"])
    assert both["per_client"]["a"]["metrics"]["num_examples"] == 8
    small.assert_same_bits(both["per_client"]["a"]["weights"], once["per_client"]["a"]["weights"])


def test_another_request_is_refused():
    process = small.fed_avg()
    with pytest.raises(ModelError, match="per_client must be"):
        process.next(process.initialize(), COHORT, per_client="metrics")

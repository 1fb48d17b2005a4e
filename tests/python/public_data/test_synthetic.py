import hashlib
import pickle
import tracemalloc

import numpy as np
import pytest

from fedlane.errors import DataError
from fedlane.simulation.datasets import synthetic
from public_data.common import columns, softmax_regression, train


def features(data):
    return [columns(data[name].take(45))[0] for name in data]


def test_sizes_are_lognormal_and_nine_tenths_train():
    data, test = synthetic.load_data(1, 1, num_clients=10_000)
    sizes = np.array([[part.num_examples(name) for name in data] for part in (data, test)])
    total = sizes.sum(0)
    assert total.min() == 50
    np.testing.assert_array_equal(sizes[0], np.floor(0.9 * total))
    # The median, and one deviation above it.
    np.testing.assert_allclose(np.log(np.quantile(total - 50, [0.5, 0.8413])), [4, 6], atol=0.1)
    assert f"{sizes[0].sum():,} examples" in repr(data)
    assert len(data["f_09999"]) == sizes[0, -1]


@pytest.mark.parametrize("beta", [0, 3])
def test_features_follow_the_paper(beta):
    clients = features(synthetic.load_data(1, beta, num_clients=150)[0])
    variances = np.mean([x.var(0, ddof=1) for x in clients], 0)
    np.testing.assert_allclose(variances, np.arange(1, 61) ** -1.2, rtol=0.07)
    centres = np.array([x.mean(0) for x in clients])
    assert centres.std(1, ddof=1).mean() == pytest.approx(1, rel=0.05)
    assert centres.mean(1).std() == pytest.approx(np.sqrt(beta**2 + 1 / 60), rel=0.2)


def test_iid_clients_share_a_linear_model_and_the_others_do_not():
    from sklearn.linear_model import LogisticRegression

    def accuracy_on_other_clients(data):
        parts = [columns(data[name].take(200)) for name in data]
        known, new = (
            list(map(np.concatenate, zip(*p, strict=True))) for p in (parts[5:], parts[:5])
        )
        return LogisticRegression(C=100, tol=1e-3, max_iter=1000).fit(*known).score(*new)

    iid, _ = synthetic.load_iid_data()
    assert abs(np.concatenate(features(iid)).mean(0)).max() < 0.1
    assert accuracy_on_other_clients(iid) > 0.85
    assert accuracy_on_other_clients(synthetic.load_data(1, 1)[0]) < 0.5


def test_the_bits_are_fixed():
    data, test = synthetic.load_data(0.5, 0.5, seed=7)
    rows = *columns(data["f_00003"]), *columns(test["f_00003"])
    assert [column.dtype for column in rows] == ["f4", "i4"] * 2
    # A record of this generator's output, so that no host or NumPy version changes it unseen.
    assert hashlib.sha256(b"".join(map(bytes, rows))).hexdigest()[:16] == "9473c7f36cff9f65"
    assert not np.isin(rows[2][:, 0], rows[0][:, 0]).any()
    larger = pickle.loads(pickle.dumps(synthetic.load_data(0.5, 0.5, 5000, seed=7)[0]))
    np.testing.assert_equal(columns(larger["f_00003"]), rows[:2])
    others = synthetic.load_data(0.5, 0.5, seed=8)[0], synthetic.load_data(0.5, 1, seed=7)[0]
    assert len({part._fingerprint() for part in (data, test, larger, *others)}) == 5


def test_a_million_clients_cost_nothing_up_front():
    tracemalloc.start()
    data, _ = synthetic.load_data(1, 1, num_clients=10**6)
    assert len(data) == 10**6 and data.num_examples("f_999999") >= 45 and data._fingerprint()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**20


def test_it_trains():
    clients = dict(synthetic.load_iid_data(10)[0].preprocess(lambda d: d.take(300).batch(10)))
    history, _ = train(softmax_regression(60, 10), clients, 0.5, 20)
    assert history[-1]["accuracy"] > 0.7


@pytest.mark.parametrize(
    "arguments", [{"alpha": -1}, {"beta": np.nan}, {"num_clients": 0}, {"seed": -1}]
)
def test_bad_arguments(arguments):
    with pytest.raises(DataError, match="at least"):
        synthetic.load_data(**{"alpha": 0, "beta": 0, **arguments})

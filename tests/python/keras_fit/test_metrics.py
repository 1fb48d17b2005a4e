"""Keras metrics, against their value on the pooled data."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
from keras import metrics as km

import fedlane as fl
from fedlane._src.keras_models.training_support import supported
from keras_fit import common
from keras_fit.common import algorithms, assert_all_close, batches, to_numpy
from keras_fit.predictions import (
    BITS,
    CHANCES,
    CLASSES,
    GUESSES,
    LEVELS,
    ONE_HOT,
    REAL,
    ROWS,
    SHARES,
    WEIGHTS,
    X,
    echo,
    uneven_clients,
)

from_keras_model = fl.learning.models.from_keras_model


class Overshoot(km.Metric):
    """A user's own, with a metric inside it, a start that is not 0, and two results."""

    def __init__(self, margin):
        super().__init__(name="overshoot")
        self.margin = margin
        self.mean = km.Mean()
        self.count = self.add_variable((), "ones", dtype="int32")

    def update_state(self, y_true, y_pred, sample_weight=None):
        excess = keras.ops.relu(y_pred - y_true - self.margin)
        self.mean.update_state(excess, sample_weight)
        self.count.assign_add(keras.ops.sum(keras.ops.cast(excess > 0, "int32")))

    def reset_state(self):
        self.mean.reset_state()
        self.count.assign(1)

    def result(self):
        return {"excess": self.mean.result(), "times": self.count * 1}


def cubed(y_true, y_pred):
    return keras.ops.abs(y_true - y_pred) ** 3


# A constructor, the labels and the predictions.
METRICS = {
    "accuracy": (km.Accuracy, CLASSES, GUESSES),
    "binary accuracy": (lambda: km.BinaryAccuracy(threshold=0.4), BITS, CHANCES),
    "categorical accuracy": (km.CategoricalAccuracy, ONE_HOT, X),
    "sparse accuracy": (km.SparseCategoricalAccuracy, CLASSES[:, None], X),
    "top k": (lambda: km.TopKCategoricalAccuracy(2), ONE_HOT, X),
    "sparse top k with ties": (lambda: km.SparseTopKCategoricalAccuracy(2), CLASSES, LEVELS),
    "sorted ids": (
        lambda: km.SparseTopKCategoricalAccuracy(2, from_sorted_ids=True),
        CLASSES,
        np.argsort(X).astype(np.float32),
    ),
    "mse": (km.MeanSquaredError, REAL, X),
    "rmse": (km.RootMeanSquaredError, REAL, X),
    "mae": (km.MeanAbsoluteError, REAL[:, 0], X[:, :1]),
    "mape": (km.MeanAbsolutePercentageError, REAL, X),
    "msle": (km.MeanSquaredLogarithmicError, abs(REAL), CHANCES),
    "log cosh": (km.LogCoshError, REAL, X),
    "cosine": (km.CosineSimilarity, REAL, X),
    "pearson": (km.PearsonCorrelation, REAL, X),
    "concordance": (km.ConcordanceCorrelation, REAL, X),
    "r2": (km.R2Score, REAL[:, 0], X[:, :1]),
    "r2 adjusted": (lambda: km.R2Score("variance_weighted_average", 2), REAL, X),
    "hinge": (km.Hinge, BITS, X),
    "squared hinge": (km.SquaredHinge, BITS, X),
    "categorical hinge": (km.CategoricalHinge, ONE_HOT, X),
    "kld": (km.KLDivergence, ONE_HOT, SHARES),
    "poisson": (km.Poisson, abs(REAL), CHANCES),
    "binary crossentropy": (lambda: km.BinaryCrossentropy(label_smoothing=0.1), BITS, CHANCES),
    "categorical crossentropy": (km.CategoricalCrossentropy, ONE_HOT, SHARES),
    "sparse crossentropy": (lambda: km.SparseCategoricalCrossentropy(from_logits=True), CLASSES, X),
    "true positives": (km.TruePositives, BITS, CHANCES),
    "true negatives": (lambda: km.TrueNegatives([0.2, 0.7]), BITS, CHANCES),
    "false positives": (lambda: km.FalsePositives([0.0, 0.5, 1.0]), BITS, CHANCES),
    "false negatives": (km.FalseNegatives, BITS[:, 0], CHANCES[:, :1]),
    "precision": (km.Precision, BITS[:, 0], CHANCES[:, :1]),
    "precision top k": (lambda: km.Precision(top_k=2, class_id=1), ONE_HOT, SHARES),
    "recall": (lambda: km.Recall([0.3, 0.6]), BITS, CHANCES),
    "precision at recall": (lambda: km.PrecisionAtRecall(0.6), BITS, CHANCES),
    "recall at precision": (lambda: km.RecallAtPrecision(0.8), BITS, CHANCES.round()),
    "sensitivity": (lambda: km.SensitivityAtSpecificity(0.6, class_id=2), BITS, CHANCES),
    "specificity": (lambda: km.SpecificityAtSensitivity(0.6, 20), BITS, CHANCES),
    "auc": (km.AUC, BITS[:, 0], CHANCES[:, :1]),
    "auc pr": (lambda: km.AUC(curve="PR", from_logits=True), BITS, X),
    "auc thresholds": (
        lambda: km.AUC(thresholds=[0.2, 0.3, 0.8], label_weights=[1, 2, 0, 1]),
        BITS,
        CHANCES,
    ),
    "auc multi-label": (lambda: km.AUC(20, multi_label=True), BITS, CHANCES),
    "f1": (km.F1Score, ONE_HOT, SHARES),
    "f1 macro": (lambda: km.F1Score("macro", threshold=0.5), BITS, CHANCES),
    "f1 micro": (lambda: km.F1Score("micro"), ONE_HOT, SHARES),
    "f beta": (lambda: km.FBetaScore("weighted", beta=2.0), ONE_HOT, SHARES),
    "iou": (lambda: km.IoU(4, [0, 2]), CLASSES, GUESSES),
    "mean iou": (lambda: km.MeanIoU(4, ignore_class=1, sparse_y_pred=False), CLASSES, X),
    "binary iou": (km.BinaryIoU, BITS[:, 0], CHANCES[:, :1]),
    "one-hot iou": (lambda: km.OneHotIoU(4, [1, 3]), ONE_HOT, X),
    "one-hot mean iou": (lambda: km.OneHotMeanIoU(4, dtype="float32"), ONE_HOT, X),
    "wrapper": (lambda: km.MeanMetricWrapper(cubed, name="cubed"), REAL, X),
    "subclass": (lambda: Overshoot(0.2), REAL, X),
}
REFUSED = {"Mean", "Sum"}


@pytest.mark.parametrize("weighted", [False, True], ids=["plain", "weighted"])
@pytest.mark.parametrize("name", METRICS)
@pytest.mark.filterwarnings("ignore:You are passing weight as")
def test_equals_its_value_on_the_pooled_data(name, weighted):
    make, labels, predictions = METRICS[name]
    metric, weights = make(), [WEIGHTS] * weighted
    found = common.evaluate(echo([metric]), uneven_clients(predictions, labels, *weights))
    # Had Fedlane touched the instance, this would be off.
    expected = metric(*map(keras.ops.convert_to_tensor, (labels, predictions, *weights)))
    if isinstance(expected, dict):
        found = found[metric.name]
        assert_all_close([found[key] for key in expected], map(to_numpy, expected.values()))
    else:
        assert np.shape(found[metric.name]) == tuple(expected.shape)
        assert_all_close([found[metric.name]], [to_numpy(expected)])


def test_every_built_in_is_in_the_table_or_refused():
    expected = common.built_ins(km, km.Metric) - REFUSED
    assert expected <= {type(make()).__name__ for make, _, _ in METRICS.values()}
    assert expected == set(supported()["Keras metrics"])


def assert_evaluates_as_keras(model, fields, loss, metrics):
    found = common.evaluate(
        from_keras_model(model, loss=loss, metrics=metrics), uneven_clients(*fields)
    )
    model.compile(loss=loss, weighted_metrics=metrics, run_eagerly=True)
    logs = model.test_on_batch(*fields, return_dict=True)
    expected = {key: value for key, value in logs.items() if not key.endswith("loss")}
    assert list(found)[-3:] == ["loss", "num_examples", "num_batches"]
    assert set(list(found)[:-3]) == set(expected)
    assert_all_close([found[key] for key in expected], expected.values())


@pytest.mark.parametrize(
    ("units", "labels", "metrics"),
    [
        (1, BITS[:, 0], ["accuracy", "AUC", "precision", "mse"]),
        (4, CLASSES, ["acc", "sparse_categorical_crossentropy"]),
        (4, ONE_HOT, ["accuracy", cubed, km.MeanSquaredError()]),
    ],
)
def test_names_are_resolved_as_compile_does(units, labels, metrics):
    loss = "bce" if units == 1 else "crossentropy"
    assert_evaluates_as_keras(common.dense(units, "sigmoid"), (X, labels, WEIGHTS), loss, metrics)


@pytest.mark.parametrize("as_dict", [False, True])
@pytest.mark.parametrize(
    "metrics", [{"size": ["mae", "mse"], "kind": "accuracy"}, {"kind": ["accuracy"]}, None], ids=str
)
def test_metrics_for_each_output(as_dict, metrics):
    labels = {"size": REAL[:, :1], "kind": CLASSES % 3}
    metrics = metrics or ([["accuracy"], "mae"] if as_dict else ["mae", ["accuracy"]])
    fields = (X, labels if as_dict else tuple(labels.values()))
    loss = {"size": "mse", "kind": "sparse_categorical_crossentropy"}
    assert_evaluates_as_keras(common.two_heads(as_dict), fields, loss, metrics)


def test_masked_steps_do_not_count():
    rng = np.random.default_rng(0)
    tokens, labels = common.padded_tokens(rng, ROWS), rng.integers(3, size=(ROWS, 5))
    model, own = common.masked_tagger(), fl.learning.metrics.SparseCategoricalAccuracy("own")
    wrapped = from_keras_model(model, loss="crossentropy", metrics=["accuracy", own])
    found = common.evaluate(wrapped, uneven_clients(tokens, labels))
    right = to_numpy(model(tokens)).argmax(axis=-1) == labels
    assert_evaluates_as_keras(model, (tokens, labels), "crossentropy", ["accuracy"])
    assert_all_close([found["own"]], [right[tokens > 0].mean()])


class Tokens(km.Sum):
    def __init__(self):
        super().__init__(name="num_examples", dtype="int64")

    def update_state(self, y_true, y_pred, sample_weight=None):
        super().update_state(keras.ops.size(keras.tree.flatten(y_pred)[-1]))


def test_a_metric_may_replace_a_counter_and_see_all_outputs():
    model = from_keras_model(common.two_heads(), loss="mse", metrics=[Tokens])
    found = common.evaluate(model, uneven_clients(X, (REAL[:, :1], REAL[:, :3])))
    assert found["num_examples"] == 3 * ROWS and found["num_examples"].dtype == np.int64


def test_every_call_of_model_fn_gives_the_same_names():
    def model_fn():
        metrics = [km.Precision(), km.Precision(0.8), km.AUC, km.Recall(name="recall_5")]
        return from_keras_model(common.dense(4, "sigmoid"), loss="bce", metrics=metrics)

    for _ in range(2):
        names = list(common.evaluate(model_fn, [[(X, BITS)]]))
        assert names[:4] == ["precision", "precision_1", "auc", "recall_5"]


def test_totals_run_over_rounds_and_survive_a_restart():
    def build():
        metrics = [km.F1Score("macro"), km.AUC(name="auc")]
        return algorithms.build_fed_eval(echo(metrics), seed=0)

    first, second = batches((SHARES, ONE_HOT), [25, 15])
    process = build()
    state, empty = process.next(process.initialize(), [])
    assert empty["client_work"]["eval"]["current_round_metrics"]["f1_score"] == 0
    state = pickle.loads(pickle.dumps(process.next(state, [[first]]).state))
    totals = build().next(state, [[second]]).metrics["client_work"]["eval"]["total_rounds_metrics"]
    expected = [to_numpy(metric(ONE_HOT, SHARES)) for metric in (km.F1Score("macro"), km.AUC())]
    assert_all_close([totals["f1_score"], totals["auc"]], expected)


def test_one_instance_serves_several_threads_and_keeps_its_own_totals():
    metric = km.MeanAbsoluteError()
    metric.update_state(np.zeros((1, 1)), np.full((1, 1), 7.0))
    model = echo([metric])

    def error(rows):
        return common.evaluate(model, [[(X[:rows], REAL[:rows])]])[metric.name]

    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(error, range(1, 13)))
    assert_all_close(found, [abs(X - REAL)[:rows].mean() for rows in range(1, 13)])
    assert to_numpy(metric.result()) == 7


def stateful(update):
    class Own(km.Metric):
        def __init__(self):
            super().__init__()
            self.value = self.add_variable((), "zeros", name="value")
            self.other = self.add_variable((), "zeros", name="other")
            self.seen = []

        def update_state(self, y_true, y_pred, sample_weight=None):
            update(self, keras.ops.max(y_pred))

        def result(self):
            return self.value

    return Own()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: stateful(lambda m, x: m.value.assign(x)), "Own.*value"),
        (lambda: stateful(lambda m, x: m.value.assign(keras.ops.maximum(m.value, x))), "value"),
        (lambda: stateful(lambda m, x: m.value.assign(0.9 * m.value + x)), "value"),
        (lambda: stateful(lambda m, x: m.value.assign(x - m.value)), "value"),
        (lambda: stateful(lambda m, x: m.value.assign_add(m.value + x)), "value"),
        (lambda: stateful(lambda m, x: m.value.assign_add(m.other * x)), "value"),
        (lambda: stateful(lambda m, x: m.seen.append(x)), "Own.*seen"),
        (km.Mean, "Mean.*MeanMetricWrapper"),
        (km.Sum, "Sum.*MeanMetricWrapper"),
    ],
)
def test_a_state_that_is_not_a_sum_is_refused(make, message):
    with pytest.raises(fl.errors.ModelError, match=message):
        common.evaluate(echo([make()]), [[(X, REAL)]])


def test_flat_labels_meet_a_column_of_predictions():
    found = common.evaluate(echo([km.F1Score(threshold=0.5)]), [[(CHANCES[:, :1], BITS[:, 0])]])
    expected = km.F1Score(threshold=0.5)(BITS[:, :1], CHANCES[:, :1])
    assert_all_close([found["f1_score"]], [to_numpy(expected)])


@pytest.mark.parametrize("make", [km.CategoricalAccuracy, km.Precision, km.F1Score])
def test_class_numbers_in_the_place_of_one_hot_labels_are_named(make):
    with pytest.raises(fl.errors.DataError, match=r"field y has shape \(40,\).*\(40, 4\)"):
        common.evaluate(echo([make()]), [[(SHARES, CLASSES)]])


def test_a_repeated_name_is_numbered():
    model = from_keras_model(common.dense(4), loss="mse", metrics=["mae", "mae"])
    assert list(common.evaluate(model, [[(X, REAL)]]))[:2] == ["mae", "mae_1"]


def test_one_value_for_the_whole_batch_warns():
    def worst(y_true, y_pred):
        return keras.ops.max(y_pred)

    model = from_keras_model(common.dense(4), loss="mse", metrics=[worst])
    with pytest.warns(fl.errors.FedlaneWarning, match="worst.*batches"):
        common.evaluate(model, [[(X, REAL)]])


@pytest.mark.parametrize(
    ("metrics", "message"),
    [(["acuracy"], "acuracy"), ([3], "int"), ({"sise": "mae"}, "sise"), (["mae"], "each output")],
)
def test_bad_metrics_are_named(metrics, message):
    with pytest.raises(fl.errors.ModelError, match=message):
        model = from_keras_model(common.two_heads(), loss="mse", metrics=metrics)
        common.evaluate(model, [[(X, (REAL[:, :1], REAL[:, :3]))]])


def test_a_sweeps_runs_share_their_metrics_names():
    def process_fn():
        model = fl.learning.models.FunctionalModel(
            ([np.zeros((2, 1))], []),
            lambda weights, x, training: fl.nn.sigmoid(x @ weights[0][0]),
            fl.learning.losses.BinaryCrossentropy(),
            metrics=[km.Precision()],
        )
        sgd = fl.learning.optimizers.build_sgdm(0.1)
        return fl.learning.algorithms.build_weighted_fed_avg(model, sgd)

    clients = [(np.eye(2), np.array([[0.0], [1.0]]))]
    results = fl.simulation.sweep(process_fn, clients, 1, seeds=2, batch_size=2, progress=False)
    assert all("train/precision" in run for run in results.runs)
    assert len(fl.simulation.compare(results).summary()) == 1

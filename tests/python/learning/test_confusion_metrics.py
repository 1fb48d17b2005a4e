"""Precision, recall, F-scores and AUC equal their value on the pooled data, however it is split."""

import numpy as np
import pytest

import fedlane as fl
from fedlane.errors import DataError, FedlaneWarning, ModelError
from fedlane.learning import metrics
from learning import reference, small

rng = np.random.default_rng(1)
COUNT, CLASSES = 97, 4
LABELS = rng.integers(CLASSES, size=COUNT)
ONE_HOT = np.eye(CLASSES)[LABELS]
LOGITS = rng.normal(size=(COUNT, CLASSES)) + 1.5 * ONE_HOT
SOFTMAX = np.exp(reference.log_softmax(LOGITS))
TAGS = (LOGITS + rng.normal(size=LOGITS.shape) > 0.5) * 1
SIGMOID = 1 / (1 + np.exp(-LOGITS))
YES, SCORE, P = TAGS[:, 0], LOGITS[:, 0], SIGMOID[:, 0]
WEIGHTS = rng.uniform(0.1, 2, size=COUNT)


def evaluate(given, y, output, weights=None, cuts=(1, 30), batch=8):
    fields = (output, y) if weights is None else (output, y, weights)
    parts = zip(*[np.split(field, cuts) for field in fields], strict=True)
    clients = [small.dataset(*part, batch=batch) for part in parts]
    return small.evaluate(small.echo(lambda out, y, sample_weight: out * 0, metrics=given), clients)


def value(metric, *data, **split):
    return evaluate([metric], *data, **split)[metric.name]


@pytest.fixture(params=[None, WEIGHTS], ids=["plain", "weighted"])
def weights(request):
    return request.param


def or_ones(weights):
    return np.ones(COUNT) if weights is None else weights


def matrix_of(labels, predicted, weights, classes):
    matrix = np.zeros((classes, classes))
    np.add.at(matrix, (labels, predicted * 1), or_ones(weights))
    return matrix


BINARY_FORMS = {
    "probabilities": (YES, P, False),
    "columns": (YES[:, None] > 0, P[:, None], False),
    "one logit": (YES * 1.0, SCORE[:, None], True),
    "two logits": (YES, np.stack([-SCORE / 2 + 3, SCORE / 2 + 3], axis=1), True),
    "two probabilities": (YES[:, None], np.stack([1 - P, P], axis=1), False),
}


@pytest.mark.parametrize("form", BINARY_FORMS)
def test_two_classes_in_every_form(form, weights):
    y, output, from_logits = BINARY_FORMS[form]
    kinds = "TruePositives FalsePositives TrueNegatives FalseNegatives Precision Recall"
    kinds += " F1Score ConfusionMatrix"
    given = [getattr(metrics, kind)(from_logits=from_logits) for kind in kinds.split()]
    given.append(metrics.AUC(5000, from_logits=from_logits))
    found = evaluate(given, y, output, weights)

    matrix = matrix_of(YES, SCORE > 0, weights, 2)
    (tn, fp), (fn, tp) = matrix
    # The chance that a positive example scores above a negative one.
    pairs = np.outer(or_ones(weights) * YES, or_ones(weights) * (1 - YES))
    expected = {
        "true_positives": tp,
        "false_positives": fp,
        "true_negatives": tn,
        "false_negatives": fn,
        "precision": tp / (tp + fp),
        "recall": tp / (tp + fn),
        "confusion_matrix": matrix,
    }
    for name, wanted in expected.items():
        np.testing.assert_allclose(found[name], wanted, rtol=1e-6, err_msg=name)
    assert found["f1_score"][-1] == pytest.approx(2 * tp / (2 * tp + fp + fn), rel=1e-6)
    assert found["auc"] == pytest.approx(pairs[SCORE[:, None] > SCORE].sum() / pairs.sum(), 5e-4)
    assert found["confusion_matrix"].dtype == (np.int64 if weights is None else np.float32)


@pytest.mark.parametrize("y", [LABELS, ONE_HOT], ids=["numbers", "one-hot"])
def test_many_classes_from_logits(y, weights):
    given = [metrics.F1Score(a, name=str(a)) for a in (None, "micro", "macro", "weighted")]
    given += [
        metrics.FBetaScore(beta=2.0),
        metrics.ConfusionMatrix(CLASSES),
        metrics.Precision(top_k=1, class_id=2),
        metrics.Recall(top_k=1, class_id=2),
    ]
    found = evaluate(given, y, LOGITS, weights)

    matrix = matrix_of(LABELS, LOGITS.argmax(axis=1), weights, CLASSES)
    precision, recall = matrix.diagonal() / matrix.sum(0), matrix.diagonal() / matrix.sum(1)
    f1 = 2 / (1 / precision + 1 / recall)
    expected = {
        "None": f1,
        "micro": matrix.trace() / matrix.sum(),
        "macro": f1.mean(),
        "weighted": np.average(f1, weights=matrix.sum(1)),
        "fbeta_score": 5 / (1 / precision + 4 / recall),
        "confusion_matrix": matrix,
        "precision": precision[2],
        "recall": recall[2],
    }
    for name, wanted in expected.items():
        np.testing.assert_allclose(found[name], wanted, rtol=1e-6, err_msg=name)


AS_KERAS = [
    ("TruePositives", {"thresholds": [0.2, 0.7]}),
    ("FalsePositives", {"thresholds": 0.3}),
    ("TrueNegatives", {}),
    ("FalseNegatives", {"thresholds": [0.9, 0.0, 1.0]}),
    ("Precision", {}),
    ("Precision", {"thresholds": [0.1, 0.6, 1.0]}),
    ("Precision", {"top_k": 2}),
    ("Precision", {"top_k": 2, "thresholds": 0.4, "class_id": 1}),
    ("Recall", {"class_id": 3}),
    ("Recall", {"top_k": 1}),
    ("F1Score", {}),
    ("F1Score", {"average": "macro", "threshold": 0.4}),
    ("FBetaScore", {"average": "weighted", "beta": 0.5}),
    ("FBetaScore", {"average": "micro", "beta": 2.0, "threshold": 0.6}),
    ("AUC", {}),
    ("AUC", {"curve": "PR"}),
    ("AUC", {"num_thresholds": 7, "summation_method": "minoring"}),
    ("AUC", {"num_thresholds": 7, "curve": "PR", "summation_method": "majoring"}),
    ("AUC", {"thresholds": [0.7, 0.2, 0.5], "curve": "PR"}),
    ("AUC", {"multi_label": True, "num_labels": CLASSES}),
    ("AUC", {"multi_label": True, "label_weights": [1.0, 2, 3, 4], "curve": "PR"}),
    ("AUC", {"label_weights": [1.0, 2, 3, 4]}),
]


@pytest.mark.parametrize("task", ["tags", "classes"])
def test_every_option_means_what_it_does_in_keras(task, weights):
    keras = pytest.importorskip("keras")
    y, output = (TAGS, SIGMOID) if task == "tags" else (ONE_HOT, SOFTMAX)
    given = [
        getattr(metrics, kind)(name=f"m{i}", **options, from_logits=task == "classes")
        for i, (kind, options) in enumerate(AS_KERAS)
    ]
    # Class numbers with logits are to equal Keras's one-hot labels with probabilities.
    found = evaluate(given, *((y, output) if task == "tags" else (LABELS, LOGITS)), weights)
    for i, (kind, options) in enumerate(AS_KERAS):
        theirs = getattr(keras.metrics, kind)(**options)
        assert getattr(metrics, kind)().name == getattr(keras.metrics, kind)().name.rstrip(
            "_0123456789"
        )
        per_row = weights if weights is None or "Score" in kind else weights[:, None]
        theirs.update_state(y.astype(np.float32), output.astype(np.float32), per_row)
        wanted = keras.ops.convert_to_numpy(theirs.result())
        assert np.shape(found[f"m{i}"]) == wanted.shape
        np.testing.assert_allclose(
            found[f"m{i}"], wanted, rtol=2e-5, atol=1e-6, err_msg=f"{kind}({options})"
        )


def test_the_split_changes_no_bit():
    def results(**split):
        given = [metrics.AUC, metrics.AUC(curve="PR", name="pr"), metrics.F1Score, metrics.Recall]
        found = evaluate(given, YES[order], P[order], **split)
        return [found[name] for name in ("auc", "pr", "f1_score", "recall")]

    # So most clients have only one class, and no AUC of their own.
    order = np.argsort(YES)
    whole = results(cuts=(), batch=COUNT)
    small.assert_same_bits(results(cuts=(5, 20, 80), batch=3), whole)
    small.assert_same_bits(results(cuts=range(1, COUNT), batch=1), whole)


def test_sequences_with_ignored_labels():
    padded = np.where(np.arange(96) % 5, LABELS[:96], -100)
    kept = padded >= 0
    metric = metrics.ConfusionMatrix(ignore_class=-100)
    found = value(metric, padded.reshape(32, 3), LOGITS[:96].reshape(32, 3, CLASSES))
    wanted = matrix_of(LABELS, LOGITS.argmax(axis=1), np.append(kept, 0), CLASSES)
    np.testing.assert_array_equal(found, wanted)

    binary = np.where(kept, YES[:96], -100).reshape(32, 3)
    found = value(metric, binary, P[:96].reshape(32, 3, 1), WEIGHTS[:96].reshape(32, 3))
    wanted = matrix_of(YES, P > 0.5, np.append(kept, 0) * WEIGHTS, 2)
    np.testing.assert_allclose(found, wanted, rtol=1e-6)


def test_without_positives_the_results_are_zero():
    given = [
        metrics.Precision,
        metrics.Recall,
        metrics.F1Score("weighted"),
        metrics.AUC(curve="PR"),
    ]
    found = evaluate(given, 0 * YES, P / 4)
    assert [found[name] for name in ("precision", "recall", "f1_score", "auc")] == [0, 0, 0, 0]


def test_the_counters_ignore_weights():
    given = [metrics.NumExamplesCounter(), metrics.NumBatchesCounter("steps")]
    found = evaluate(given, YES, P, WEIGHTS)
    assert (found["num_examples"], found["steps"]) == (COUNT, 1 + 4 + 9)
    assert found["num_examples"].dtype == found["steps"].dtype == np.int64


def test_logits_taken_for_probabilities_get_a_warning(recwarn):
    clients = [small.dataset(SIGMOID[:, :2], YES)]
    given = [metrics.Recall(from_logits=True), metrics.Precision(thresholds=0)]
    small.evaluate(small.linear(metrics=given), clients)
    assert not recwarn
    with pytest.warns(FedlaneWarning, match="metric auc takes it for probabilities"):
        small.evaluate(small.linear(metrics=[metrics.AUC]), clients)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: metrics.Precision(thresholds=1.5), "between 0 and 1"),
        (lambda: metrics.Precision(thresholds=[]), "empty"),
        (lambda: metrics.F1Score("binary"), "average must be one of"),
        (lambda: metrics.FBetaScore(beta=0), "positive"),
        (lambda: metrics.AUC(curve="PRGAIN"), "curve must be one of"),
        (lambda: metrics.AUC(num_labels=3), "multi_label"),
        (lambda: metrics.AUC(1), "num_thresholds"),
        (lambda: metrics.AUC(label_weights=[1, 2]), "label_weights for 2 classes"),
        (lambda: metrics.Recall(class_id=4), "class_id=4, but the predictions have 4"),
        (lambda: metrics.ConfusionMatrix(3), "num_classes=3, but"),
        (lambda: metrics.ConfusionMatrix(threshold=0.3), "for a single score"),
    ],
)
def test_bad_arguments_are_named(make, message):
    with pytest.raises(ModelError, match=message):
        value(make(), LABELS, SOFTMAX)


def test_a_label_that_is_not_binary_is_named():
    with pytest.raises(DataError, match=r"binary label.*-1"):
        value(metrics.Recall(), 2 * YES - 1, P)


def test_an_evaluation_pools_its_rounds():
    process = fl.learning.algorithms.build_fed_eval(small.echo(metrics=[metrics.AUC]))
    state = process.initialize()
    for rows in (slice(40), slice(40, None)):
        state, results = process.next(state, [small.dataset(P[rows], YES[rows])])
    total = results["client_work"]["eval"]["total_rounds_metrics"]["auc"]
    assert total == value(metrics.AUC(), YES, P)

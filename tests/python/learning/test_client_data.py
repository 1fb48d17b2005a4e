"""What happens when clients' data is unusual or wrong."""

import warnings

import numpy as np
import pytest

import fedlane as fl
from fedlane.data import TensorSpec
from fedlane.errors import DataError, FedlaneWarning
from fedlane.learning import algorithms, models, optimizers
from learning import small

X, Y = small.rows(8)
GOOD = small.dataset(X, Y)
BAD = small.dataset(X * np.nan, Y)
EMPTY = small.dataset(X[:0], Y[:0])
SPEC = (TensorSpec((None, 13)), TensorSpec((None,), np.int64))
with_and_without_spec = pytest.mark.parametrize("spec", [SPEC, None], ids=["spec", "no_spec"])


@with_and_without_spec
@pytest.mark.parametrize("others", ["none", "before", "after"])
@pytest.mark.parametrize("x", [X[:, :12], np.zeros((8, 13, 2))], ids=["narrow", "not_flat"])
def test_a_wrong_width_names_the_client_the_field_and_both_shapes(spec, others, x):
    wrong = {"bob": small.dataset(x, Y)}
    cohort = {"none": wrong, "before": {"ann": GOOD} | wrong, "after": wrong | {"cy": GOOD}}[others]
    process = small.fed_avg(small.network(input_spec=spec))
    state = process.initialize()
    with pytest.raises(DataError) as caught:
        process.next(state, cohort)
    for part in (
        "client 'bob'",
        "x has shape",
        str(x.shape[1:])[1:].replace(",)", ")"),
        "(None, 13)",
    ):
        assert part in str(caught.value)
    assert process.next(state, [GOOD]).metrics["client_work"]["train"]["num_examples"] == 8


def test_the_field_of_a_dict_is_named():
    model = small.network(
        predict_on_batch_fn=lambda w, x, training: small.predict(w, x["b"], training) + x["a"]
    )
    with pytest.raises(DataError, match=r"client 0: field x\['b'\] .*\(4, 5\).*\(None, 13\)"):
        small.train_once(model, [small.dataset({"a": X[:, :3], "b": X[:, :5]}, Y)])


@with_and_without_spec
@pytest.mark.parametrize(
    ("data", "shape", "hint"),
    [
        (GOOD.batch(2), r"\(2, 4, 13\)", "batched twice"),
        ([(X.reshape(2, 4, 13), Y.reshape(2, 4))], r"\(2, 4, 13\)", "batched twice"),
        (GOOD.unbatch(), r"\(13,\)", "not batched"),
        (list(zip(X, Y, strict=True)), r"\(13,\)", "not batched"),
    ],
)
def test_data_batched_twice_or_not_at_all_is_named(spec, data, shape, hint):
    with pytest.raises(DataError, match=f"client 1: .*x has shape {shape}") as caught:
        small.train_once(small.network(input_spec=spec), [GOOD, data])
    assert hint in str(caught.value)


def test_a_model_for_one_batch_size_is_told_of_short_batches():
    model = small.network(
        predict_on_batch_fn=lambda w, x, training: small.predict(w, x.reshape(4, 13), training)
    )
    with pytest.raises(DataError, match=r"client 1: field x has shape \(3, 13\).*drop_remainder"):
        small.train_once(model, small.clients(8, 7))


@with_and_without_spec
def test_dtypes_and_label_shapes_are_converted(spec):
    pixels = np.random.default_rng(0).integers(256, size=(8, 13))
    model = small.network(
        predict_on_batch_fn=lambda w, x, training: small.predict(w, x / 255, training),
        input_spec=spec,
    )
    mixed = [
        small.dataset(pixels.astype(np.float64), Y.astype(np.float64)),
        small.dataset(pixels.astype(np.uint8), Y.astype(np.uint8)),
        small.dataset(pixels.astype(np.int64), Y[:, None]),
        [{"x": pixels[i : i + 4], "y": np.float32(Y[i : i + 4, None])} for i in (0, 4)],
    ]
    plain = [small.dataset(pixels.astype(np.float32), Y.astype(np.int32))] * 4
    small.assert_same_bits(small.train_once(model, mixed), small.train_once(model, plain))


@with_and_without_spec
@pytest.mark.parametrize("label", [2.5, 3, -1])
def test_a_bad_label_is_named_with_its_client(spec, label):
    cohort = {"ann": GOOD, "bob": small.dataset(X, np.where(np.arange(8) == 6, label, Y))}
    with pytest.raises(DataError, match=f"client 'bob'.* {label}"):
        small.train_once(small.network(metrics=[], input_spec=spec), cohort)


@pytest.mark.parametrize(
    "build", [algorithms.build_weighted_fed_avg, algorithms.build_unweighted_fed_avg]
)
def test_empty_and_non_finite_clients_are_named_and_left_out(build):
    process = build(small.network, optimizers.build_sgdm(0.1), optimizers.build_adam(0.1))
    state, (ann, dan) = process.initialize(), small.clients(8, 5)
    with pytest.warns(FedlaneWarning) as caught:
        output = process.next(state, {"ann": ann, "bob": BAD, "cy": EMPTY, "dan": dan, "eve": []})

    (warning,) = caught
    assert warning.filename == __file__
    assert "3 of 5 clients" in str(warning.message)
    assert "Empty: client 'cy', client 'eve'." in str(warning.message)
    assert "not finite: client 'bob'." in str(warning.message)
    small.assert_same_bits(output, process.next(state, {"ann": ann, "dan": dan}))


def test_a_finite_loss_with_a_gradient_that_is_not_is_left_out():
    model = small.linear(lambda output, label: fl.ops.sqrt(output + label), features=13)
    with pytest.warns(FedlaneWarning, match="not finite: client 0\\."):
        actual = small.train_once(model, [[(X, 0.0 * Y)], [(X, 1.0 + Y)]])
    small.assert_same_bits(actual, small.train_once(model, [[(X, 1.0 + Y)]]))


def test_evaluation_leaves_out_a_client_whose_loss_is_not_finite():
    with pytest.warns(FedlaneWarning, match="Loss not finite: client 0"):
        results = small.evaluate(small.network(), [BAD, GOOD])
    small.assert_same_bits(results, small.evaluate(small.network(), [GOOD]))


def test_a_round_without_usable_clients_changes_only_the_round_number():
    process = small.fed_avg(server=optimizers.build_adam(0.1))
    first = process.initialize()
    for state in (first, process.next(first, [GOOD]).state):
        with pytest.warns(FedlaneWarning, match="weights are unchanged"):
            outputs = [process.next(state, cohort) for cohort in ([], [EMPTY], [BAD])]
        for after, metrics in outputs:
            assert after.distributor["round_number"] == state.distributor["round_number"] + 1
            small.assert_same_bits(after._replace(distributor=state.distributor), state)
            assert metrics["finalizer"]["update_non_finite"] == 1
            assert list(metrics["client_work"]["train"].values()) == [0, 0, 0, 0]


def test_a_mean_that_overflows_is_reported_and_not_applied():
    model = models.FunctionalModel(
        ([np.zeros(1)], []), lambda w, x, training: w[0][0] * x, lambda output, label: output
    )
    with pytest.warns(FedlaneWarning, match="server's step is not finite"):
        weights, _ = small.train_once(model, [[(np.full(1, 3e38), np.zeros(1))]] * 2, rate=1.0)
    assert weights.trainable == [0]


def test_the_warning_is_short_and_comes_every_round():
    process = small.fed_avg()
    state, cohort = process.initialize(), {"long" * 500: EMPTY} | dict.fromkeys(range(999), EMPTY)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        for _ in range(3):
            process.next(state, cohort)
    assert len(caught) == 3
    assert "and 992 more" in str(caught[0].message)
    assert len(str(caught[0].message)) < 400


def test_data_that_python_shuffles_is_shuffled_anew_each_round():
    data = fl.data.Dataset.from_tensor_slices((X, Y)).shuffle(8).batch(4).map(lambda x, y: (-x, y))
    process = small.fed_avg()
    start = process.initialize()
    first = process.next(start, [data]).state
    second = process.next(process.set_model_weights(first, start[0]), [data]).state
    assert not np.array_equal(first[0].trainable[0], second[0].trainable[0])
    small.assert_same_bits(process.next(start, [data]).state, first)

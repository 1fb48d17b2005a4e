"""The kinds of model, what surrounds their layers, and their weights."""

import sys
import threading
from collections import OrderedDict

import keras
import numpy as np
import pytest
from keras import layers as L
from keras import ops as K

import fedlane as fl
import manual
from keras_models.harness import (
    BACKEND,
    around,
    assert_close,
    assert_function_trains,
    assert_trains_as_keras,
    evaluation,
    floats,
    from_keras_model,
    ids,
    numpy,
    one_round,
    shake,
    split,
)

ModelWeights = fl.learning.models.ModelWeights
X, Y = floats(5, 4), floats(5, 2, seed=1)
BATCHES = split((X, Y))
SPEC = fl.data.Dataset.from_tensor_slices((X, Y)).batch(3).element_spec
CLASSES = np.array([0, 1, 2, 1, 0], "int32")


def dense(*middle, **options):
    return shake(
        keras.Sequential([keras.Input((4,)), L.Dense(3, "tanh"), *middle, L.Dense(2, **options)])
    )


class Residual(keras.Model):
    def __init__(self):
        super().__init__()
        self.first, self.norm = L.Dense(4), L.BatchNormalization()
        self.heads = {"a": L.Dense(2), "b": [L.Dense(2)]}
        self.gain = 1.0

    def call(self, x, training=False):
        x = L.Add()([x, self.norm(self.first(x), training=training)])
        return self.heads["a"](x) + self.heads["b"][0](x) * self.gain


@pytest.mark.parametrize("make", [Residual, lambda: keras.Sequential([L.Dense(3), L.Dense(2)])])
def test_a_model_without_weights_is_built_from_the_input_spec(make):
    with pytest.raises(fl.errors.ModelError, match=r"not built.*input_spec"):
        from_keras_model(make(), "mse")
    assert_trains_as_keras(make(), BATCHES, input_spec=SPEC)


def test_nested_models_and_shared_layers():
    inner, shared = keras.Sequential([L.Dense(4), L.BatchNormalization()]), L.Dense(4, "tanh")
    assert_function_trains(lambda a, b: inner(shared(a)) * shared(inner(b)) - a, (4,), (4,))


def test_a_call_without_a_training_argument_stays_in_inference_as_in_fit():
    class Untold(Residual):
        def call(self, x):
            return self.heads["a"](self.norm(x))

    assert_trains_as_keras(Untold(), BATCHES, input_spec=SPEC)


@pytest.mark.parametrize("kind", ["list", "tuple", "dict", "ordered dict", "by name"])
def test_several_inputs_and_outputs(kind):
    z, a = keras.Input((4,), name="z"), keras.Input((4,), name="a")
    p, q = L.Dense(2, name="p")(z * 2 + a), L.Dense(2, name="q")(a - z)
    values, targets = (X, floats(5, 4, seed=2)), (Y, floats(5, 2, seed=3))
    x, y = dict(zip("za", values, strict=True)), dict(zip("pq", targets, strict=True))
    loss, factors = {"p": "mse", "q": "mae"}, {"p": 0.3, "q": 2.0}
    if "dict" in kind:
        model = keras.Model({"z": z, "a": a}, {"q": q, "p": p})
    else:
        model = keras.Model([z, a], [p, q])
    if kind in ("list", "tuple"):
        nest = list if kind == "list" else tuple
        x, y, loss, factors = nest(values), nest(targets), ["mse", "mae"], [0.3, 2.0]
    if kind == "ordered dict":
        outputs = from_keras_model(model, loss).predict_on_batch(OrderedDict(x))
        assert_close(outputs, model(x))
    assert_trains_as_keras(model, split((x, y)), loss, loss_weights=factors)


def test_inputs_are_cast_and_reshaped_as_keras_does():
    pixels, extra = keras.Input((4,)), keras.Input((1,), dtype="int64")
    model = keras.Model([pixels, extra], L.Dense(2)(pixels) * L.Embedding(3, 2)(extra)[:, 0])
    x = [ids(5, 4).astype("uint8"), CLASSES.astype("float64") + 0.5]
    assert_trains_as_keras(shake(model), split((x, Y.astype("float64"))))


def test_masks_reach_the_loss_and_the_metrics():
    layers = [L.Embedding(7, 3, mask_zero=True), L.Dense(3, "tanh"), L.Dense(7)]
    model = shake(keras.Sequential([keras.Input((None,), dtype="int32"), *layers]))
    x, y = ids(5, 6), ids(5, 6, seed=1)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    result = evaluation(from_keras_model(model, loss, metrics=["accuracy"]), split((x, y)))
    hits = numpy(model(x)).argmax(-1) == y
    assert result["accuracy"] == pytest.approx(hits[x > 0].mean())
    assert result["accuracy"] != pytest.approx(hits.mean())
    assert_trains_as_keras(model, [(x, y), (x[:2, :4], y[:2, :4])], loss)


class Penalized(L.Layer):
    def call(self, x):
        self.add_loss(K.mean(K.square(x), axis=0))
        return x


def test_regularizers_are_in_the_objective_but_not_in_the_reported_loss():
    frozen = L.Dense(3, kernel_regularizer="l2", trainable=False)
    model = dense(
        Penalized(),
        frozen,
        kernel_regularizer=keras.regularizers.L1L2(0.05, 0.1),
        bias_regularizer=lambda w: K.sum(w**4),
        activity_regularizer=keras.regularizers.L2(0.1),
    )
    plain = np.mean((numpy(model(X)) - Y) ** 2)
    assert fl.learning.models.check(from_keras_model(model, "mse"), (X, Y)).ok
    assert assert_trains_as_keras(model, [(X, Y)])["loss"] == pytest.approx(plain, rel=1e-5)


@pytest.mark.parametrize("name", ["MaxNorm", "MinMaxNorm", "NonNeg", "UnitNorm"])
def test_constraints_follow_each_step(name):
    options = {"max_value": 0.5} if "Max" in name else {}
    constraint = getattr(keras.constraints, name)(**options)
    model = dense(kernel_constraint=constraint, bias_constraint=lambda w: K.clip(w, 0, 0.05))
    assert_trains_as_keras(model, BATCHES)


def test_sample_and_class_weights():
    loss, model = (
        "sparse_categorical_crossentropy",
        keras.Sequential([dense(), L.Dense(3, "softmax")]),
    )
    model.build((None, 4))
    assert_trains_as_keras(model, split((X, CLASSES, np.abs(X[:, 0]))), loss)
    fit = {"class_weight": {0: 0.2, 1: 3.0, 2: 1.0}}
    assert_trains_as_keras(model, split((X, CLASSES)), loss, fit=fit)


@pytest.mark.parametrize(
    "make",
    [
        lambda: L.GRU(3, return_sequences=True),
        lambda: L.LSTM(3, return_sequences=True),
        lambda: L.LSTM(3, go_backwards=True),
        lambda: L.SimpleRNN(3, return_sequences=True, unroll=True),
    ],
)
def test_masked_first_steps_with_an_initial_state(make):
    layer = make()
    tokens = np.array([[0, 0, 1], [0, 2, 0], [0, 0, 0], [3, 0, 4], [0, 5, 6]], "int32")

    def net(tokens, state):
        states = [state, state * 2] if isinstance(layer, L.LSTM) else [state]
        return layer(L.Embedding(7, 2, mask_zero=True)(tokens), initial_state=states)

    assert_function_trains(net, tokens, (3,))


class Cell(L.Layer):
    """A recurrent cell whose output is not its state."""

    state_size, output_size = 3, 2

    def __init__(self, **options):
        super().__init__(**options)
        self.mix, self.out = L.Dense(3, "tanh"), L.Dense(2)

    def build(self, shape):
        self.mix.build((None, shape[-1] + 3))
        self.out.build((None, 3))

    def call(self, x, states):
        state = self.mix(K.concatenate([x, states[0]], -1))
        return self.out(state), [state]


def test_a_custom_cell():
    assert_function_trains(L.RNN(Cell(), return_sequences=True), (4, 2))


@pytest.mark.skipif(BACKEND == "jax", reason="Keras cannot add a loss in a loop of JAX's")
def test_a_cell_that_adds_a_loss_in_each_step():
    model, batches = around(L.RNN(Cell(activity_regularizer="l2"), unroll=True), (4, 2))
    assert fl.learning.models.check(from_keras_model(model, "mse"), batches[0], tolerance=1e-5).ok


def test_the_backend_can_compute_with_weights_and_as_an_activation():
    library = sys.modules[BACKEND]
    functions = library.numpy if BACKEND == "jax" else library

    class Direct(L.Layer):
        def build(self, shape):
            self.w = self.add_weight(shape=(3, 3), initializer="glorot_uniform")

        def call(self, x):
            # JAX's own functions do not take a Keras variable.
            w = self.w.value if BACKEND == "jax" else self.w
            return functions.matmul(x, functions.tanh(w)) + (K.arange(3.0) * w)[0]

    assert_trains_as_keras(
        dense(Direct(), L.Lambda(lambda x: functions.sin(x)), activation=functions.tanh), BATCHES
    )


def test_closures_read_the_weights_being_trained():
    encoder = L.Dense(3)
    model, batches = around(
        lambda x: L.Lambda(lambda h: h @ K.transpose(encoder.kernel), (4,))(encoder(x)), (4,)
    )

    def loss(y_true, y_pred):
        return K.mean(K.square(y_true - y_pred), -1) + K.sum(K.square(encoder.kernel))

    def size(y_true, y_pred):
        return K.sum(encoder.kernel) + 0 * y_pred[:, 0]

    wrapped = from_keras_model(model, loss, metrics=[size])
    assert_trains_as_keras(model, batches, loss)
    ModelWeights.from_model(model).assign_weights_to(wrapped)
    encoder.kernel.assign(encoder.kernel + 1)
    assert evaluation(wrapped, batches)["size"] == pytest.approx(
        numpy(encoder.kernel).sum() - 12, abs=1e-4
    )


class Counting(L.Layer):
    def build(self, shape):
        self.steps = self.add_weight(shape=(), dtype="int32", initializer="zeros", trainable=False)
        self.table = self.add_weight(shape=(2,), dtype="uint8", initializer="ones", trainable=False)

    def call(self, x, training=False):
        if training:
            self.steps.assign_add(1)
        return x / K.cast(self.steps + 1, "float32")


def test_statistics_are_averaged_and_weights_load_back_with_their_dtypes():
    def make():
        return dense(L.BatchNormalization(momentum=0.5), Counting())

    model, clients = make(), [BATCHES, split((X[:3] * 3, Y[:3]), (2, 1))]
    wrapped = from_keras_model(model, "mse")
    alone = [one_round(wrapped, client)[0].non_trainable for client in clients]
    optimizer = fl.learning.optimizers.build_sgdm(0.1)
    process = fl.learning.algorithms.build_weighted_fed_avg(wrapped, optimizer)
    weights = process.get_model_weights(process.next(process.initialize(), clients).state)
    for mean, a, b in zip(weights.non_trainable, *alone, strict=True):
        np.testing.assert_allclose(mean, (5 * a + 3 * b) / 8, rtol=1e-5, atol=1e-6)

    fresh = make()
    weights.assign_weights_to(fresh)
    assert_close(
        weights, ModelWeights(fresh.trainable_weights, fresh.non_trainable_weights), tolerance=0
    )
    steps, table = map(numpy, fresh.non_trainable_weights[2:])
    assert (steps, steps.dtype, table.dtype) == (2, np.int32, np.uint8)
    assert_trains_as_keras(model, BATCHES)


def test_weights_that_do_not_fit_change_nothing():
    model = dense()
    before = ModelWeights.from_model(model)
    wrong = [w + 1 for w in before.trainable[:-1]] + [np.zeros(5)]
    with pytest.raises(fl.errors.ModelError, match=r"bias has shape \(2,\).*\(5,\)"):
        ModelWeights(wrong, []).assign_weights_to(model)
    with pytest.raises(fl.errors.ModelError, match="4 trainable weights, not 3"):
        ModelWeights(wrong[:3], []).assign_weights_to(model)
    assert_close(before.trainable, model.trainable_weights, tolerance=0)


def test_a_normalization_layer_follows_its_weights():
    model = keras.Sequential([keras.Input((4,)), L.Normalization()])
    wrapped = from_keras_model(model, "mse")
    weights = ModelWeights([], [np.ones(4), np.full(4, 4.0), 0])
    for target in (wrapped, model):
        weights.assign_weights_to(target)
    assert_close(wrapped.predict_on_batch(X), (X - 1) / 2)
    assert_close((X - 1) / 2, model(X))


def test_a_frozen_backbone_keeps_its_bits():
    backbone = dense(L.BatchNormalization())
    backbone.trainable = False
    model = keras.Sequential([keras.Input((4,)), backbone, L.Dense(2)])
    wrapped = from_keras_model(model, "mse")
    assert evaluation(wrapped, BATCHES)["loss"] == pytest.approx(
        np.mean((numpy(model(X)) - Y) ** 2)
    )
    weights, _ = one_round(wrapped, BATCHES)
    assert len(weights.trainable) == 2
    assert_close(weights.non_trainable, backbone.weights, tolerance=0)
    assert_trains_as_keras(model, BATCHES)


def test_nothing_trainable_is_refused_and_softmax_as_logits_is_warned_of():
    frozen = dense()
    frozen.trainable = False
    with pytest.raises(fl.errors.ModelError, match="no trainable"):
        one_round(from_keras_model(frozen, "mse"), BATCHES)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    with pytest.warns(fl.errors.FedlaneWarning, match="softmax.*from_logits=True"):
        one_round(from_keras_model(dense(activation="softmax"), loss), [(X, CLASSES % 2)])


def test_a_compiled_model_brings_its_loss_and_metrics():
    model = dense()
    model.compile("sgd", "huber", metrics=["mae"], weighted_metrics=["mae"])
    weight = np.abs(X[:, 0])
    ours = evaluation(from_keras_model(model), [(X, Y, weight)])
    theirs = model.test_on_batch(X, Y, weight, return_dict=True)
    assert {name: ours[name] for name in theirs} == pytest.approx(theirs, rel=1e-5)
    assert list(evaluation(from_keras_model(model, metrics=["mse"]), BATCHES))[:2] == [
        "mse",
        "loss",
    ]
    with pytest.raises(fl.errors.ModelError, match="Pass a loss"):
        from_keras_model(dense())


@pytest.mark.parametrize("kind", ["metrics", "weighted_metrics"])
def test_a_run_does_not_resume_with_another_option_of_a_compiled_metric(kind, tmp_path):
    model = dense()
    clients = {"a": fl.data.Dataset.from_tensor_slices((X, np.float32(Y > 0))).batch(5)}

    def run(beta, rounds):
        metric = keras.metrics.FBetaScore("micro", beta, threshold=0.5)
        model.compile("sgd", "mse", **{kind: [metric]})
        sgd = fl.learning.optimizers.build_sgdm(0.1)
        process = fl.learning.algorithms.build_weighted_fed_avg(from_keras_model(model), sgd)
        fl.simulation.run(process, clients, rounds, out=tmp_path, seed=0, save_plots=False)

    run(1.0, rounds=1)
    run(1.0, rounds=2)
    with pytest.raises(fl.errors.FedlaneError, match="other settings"):
        run(2.0, rounds=3)


def test_the_functional_model_has_the_methods_of_one():
    model = dense()
    wrapped = fl.learning.models.functional_model_from_keras(
        lambda: model,
        keras.losses.MeanSquaredError(),
        SPEC,
        lambda: OrderedDict(error=keras.metrics.MeanAbsoluteError()),
    )
    output = wrapped.predict_on_batch(wrapped.initial_weights, X, training=False)
    assert_close(output, model(X))
    assert wrapped.loss(output, Y) == pytest.approx(np.mean((output - Y) ** 2))
    assert evaluation(wrapped, BATCHES)["error"] == pytest.approx(np.abs(output - Y).mean())


def test_check_works_with_a_loss_that_keras_cannot_run():
    wrapped = from_keras_model(dense(kernel_regularizer="l2"), fl.learning.losses.Huber())
    assert fl.learning.models.check(wrapped, (X, Y), tolerance=1e-5).ok


def test_the_model_is_left_alone_and_later_edits_do_not_count():
    inner = Residual()
    inner(X)
    model = keras.Sequential([keras.Input((4,)), L.Dropout(0.2), inner, Penalized()])
    before = numpy(model.variables), [dict(vars(layer)) for layer in model._flatten_layers()]
    wrapped = from_keras_model(model, "mse")
    expected = one_round(wrapped, BATCHES)[0]
    assert_close(before[0], model.variables, tolerance=0)
    for attributes, layer in zip(before[1], model._flatten_layers(), strict=True):
        assert {k: id(v) for k, v in attributes.items()} == {
            k: id(v) for k, v in vars(layer).items()
        }

    model.layers[0].rate, inner.gain, inner.norm.trainable = 0.9, 5.0, False
    inner.first.activation = keras.activations.relu
    inner.heads["b"][0].use_bias = False
    shake(model)
    assert_close(one_round(wrapped, BATCHES)[0], expected, tolerance=0)


def test_other_threads_and_later_calls_get_the_real_keras():
    bystander, seen = dense(), []
    expected, softmax = numpy(bystander(X)), keras.ops.softmax(X)

    def meanwhile(x):
        thread = threading.Thread(target=lambda: seen.append(numpy(bystander(X))))
        thread.start()
        thread.join()
        return x

    model, call = dense(L.Lambda(meanwhile, (3,))), keras.layers.Layer.__call__
    seen.clear()
    one_round(from_keras_model(model, "mse"), BATCHES)
    assert len(seen) >= 2
    assert_close(seen, [expected] * len(seen), tolerance=0)
    assert keras.layers.Layer.__call__ is call
    assert keras.config.is_traceback_filtering_enabled()
    assert_close(numpy(keras.ops.softmax(X)), softmax, tolerance=0)


def test_the_example_in_the_manual_learns():
    keras.utils.set_random_seed(0)
    names = manual.run("keras")
    x = names["shards"][0]
    assert np.mean((numpy(names["keras_model"](x))[:, 0] > 0.5) == (x[:, 0] > 0)) > 0.9


def test_data_of_the_wrong_shape_names_its_client():
    optimizer = fl.learning.optimizers.build_sgdm(0.1)
    process = fl.learning.algorithms.build_weighted_fed_avg(
        from_keras_model(dense(), "mse"), optimizer
    )
    with pytest.raises(fl.errors.DataError, match=r"odd.*\(5, 3\)"):
        process.next(process.initialize(), {"fine": BATCHES, "odd": [(X[:, :3], Y)]})

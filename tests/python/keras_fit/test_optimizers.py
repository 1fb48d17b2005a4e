"""Keras optimizers on clients and on the server, against their own steps."""

import pickle

import keras
import numpy as np
import pytest
from keras import optimizers as opt
from keras.optimizers import schedules

import fedlane as fl
from fedlane._src.keras_models import optimizers as keras_optimizers
from fedlane._src.keras_models.training_support import supported
from fedlane._src.tracing.trace import current_trace
from keras_fit import common
from keras_fit.common import algorithms, assert_all_close, batches, floats


class SignMomentum(opt.Optimizer):
    """A user's own, without get_config, whose list of slots exists before it is built."""

    def __init__(self, rate, keep):
        super().__init__(learning_rate=rate, name="sign_momentum")
        self.keep = keep
        self.traces = []

    def build(self, variables):
        super().build(variables)
        for variable in variables:
            self.traces.append(self.add_variable_from_reference(variable, "trace", "ones"))

    def update_step(self, gradient, variable, learning_rate):
        trace = self.traces[self._get_variable_index(variable)]
        self.assign(trace, self.keep * trace + keras.ops.tanh(gradient))
        self.assign_sub(variable, learning_rate * trace)


class HalvedAdam(opt.Adam):
    def update_step(self, gradient, variable, learning_rate):
        super().update_step(gradient, variable, learning_rate * 0.5)


class WarmUp(schedules.LearningRateSchedule):
    def __call__(self, step):
        return 0.02 * keras.ops.minimum(keras.ops.cast(step, "float32") + 1.0, 3.0)


OPTIMIZERS = {
    "sgd": lambda: opt.SGD(0.1),
    "sgd momentum": lambda: opt.SGD(0.05, momentum=0.9),
    "sgd nesterov": lambda: opt.SGD(0.05, momentum=0.8, nesterov=True),
    "adam": lambda: opt.Adam(),
    "adam options": lambda: opt.Adam(0.05, beta_1=0.7, beta_2=0.9, epsilon=0.01),
    "adam amsgrad": lambda: opt.Adam(0.1, beta_2=0.5, amsgrad=True),
    "adamw": lambda: opt.AdamW(0.05, weight_decay=0.3),
    "rmsprop": lambda: opt.RMSprop(0.02, epsilon=0.01),
    "rmsprop centered": lambda: opt.RMSprop(0.02, rho=0.8, momentum=0.5, centered=True),
    "adagrad": lambda: opt.Adagrad(0.1, initial_accumulator_value=0.3, epsilon=0.01),
    "adadelta": lambda: opt.Adadelta(1.0, rho=0.8, epsilon=1e-3),
    "adamax": lambda: opt.Adamax(0.05, beta_2=0.8),
    "nadam": lambda: opt.Nadam(0.05),
    "ftrl": lambda: opt.Ftrl(0.1),
    "ftrl options": lambda: opt.Ftrl(0.2, -0.4, 0.2, 0.01, 0.02, 0.03, beta=0.1),
    "lion": lambda: opt.Lion(0.02, beta_1=0.8),
    "lamb": lambda: opt.Lamb(0.05, weight_decay=0.1),
    "adafactor": lambda: opt.Adafactor(0.05),
    "adafactor options": lambda: opt.Adafactor(0.6, -0.5, clip_threshold=0.5, relative_step=False),
    "muon": lambda: opt.Muon(0.02, weight_decay=0.2),
    "schedule free": lambda: opt.ScheduleFreeAdamW(0.05, warmup_steps=2),
    "weight decay": lambda: opt.SGD(0.1, weight_decay=0.5),
    "clipnorm": lambda: opt.SGD(0.1, clipnorm=0.3),
    "global clipnorm": lambda: opt.SGD(0.1, global_clipnorm=0.3),
    "clipvalue": lambda: opt.SGD(0.1, clipvalue=0.1),
    "ema": lambda: opt.SGD(0.1, use_ema=True, ema_momentum=0.6, ema_overwrite_frequency=2),
    "accumulation": lambda: opt.Adam(0.05, gradient_accumulation_steps=2, weight_decay=0.2),
    "loss scale factor": lambda: opt.SGD(0.1, loss_scale_factor=64.0),
    "dynamic loss scale": lambda: opt.LossScaleOptimizer(opt.Adam(0.05), dynamic_growth_steps=2),
    "one for each weight": lambda: opt.MultiOptimizer(
        opt.OptimizerMap(opt.Adam(0.05), {".*bias": opt.SGD(0.2, momentum=0.5)})
    ),
    "subclass": lambda: SignMomentum(0.05, keep=0.5),
    "subclass of adam": lambda: HalvedAdam(0.05),
    "exponential decay": lambda: opt.SGD(schedules.ExponentialDecay(0.1, 2, 0.5, staircase=True)),
    "piecewise": lambda: opt.SGD(schedules.PiecewiseConstantDecay([1, 3], [0.1, 0.05, 0.01]), 0.5),
    "polynomial": lambda: opt.SGD(schedules.PolynomialDecay(0.1, 3, power=2.0, cycle=True)),
    "inverse time": lambda: opt.AdamW(schedules.InverseTimeDecay(0.1, 2, 0.5), weight_decay=0.3),
    "cosine": lambda: opt.SGD(schedules.CosineDecay(0.01, 3, warmup_target=0.1, warmup_steps=2)),
    "cosine restarts": lambda: opt.SGD(schedules.CosineDecayRestarts(0.1, 2, m_mul=0.5)),
    "own schedule": lambda: opt.Adam(WarmUp()),
}
# Elsewhere, Keras's step reads a variable's old value through an alias that it has overwritten.
only_on_jax = pytest.mark.skipif(keras.backend.backend() != "jax", reason="Keras is right on JAX")
every_optimizer = pytest.mark.parametrize(
    "make",
    [
        pytest.param(make, id=name, marks=[only_on_jax] * (name == "schedule free"))
        for name, make in OPTIMIZERS.items()
    ],
)

RNG = np.random.default_rng(0)
DATA = batches((floats(RNG, 29, 4), floats(RNG, 29, 3)), [6, 6, 6, 6, 5])
INITIAL = {"bias": floats(RNG, 3), "kernel": floats(RNG, 4, 3)}


def linear_model():
    def predict(weights, x, training):
        return x @ weights.trainable["kernel"] + weights.trainable["bias"]

    loss = fl.learning.losses.MeanSquaredError()
    return fl.learning.models.FunctionalModel((INITIAL, []), predict, loss)


def keras_model():
    model = common.dense(3)
    model.set_weights([INITIAL["kernel"], INITIAL["bias"]])
    return model


def step_in_keras(optimizer, model, batch):
    """Keras's step for the squared error's gradient, which NumPy works out."""
    (x, y), (kernel, bias) = batch, model.get_weights()
    slope = 2 * (x @ kernel + bias - y) / y.size
    gradients = [keras.ops.convert_to_tensor(g) for g in (x.T @ slope, slope.sum(axis=0))]
    gradients, weights = [optimizer.scale_loss(g) for g in gradients], model.trainable_weights
    if keras.backend.backend() == "jax" and isinstance(optimizer, opt.LossScaleOptimizer):
        # There, it works only in the way that `fit` calls it.
        if not optimizer.built:
            optimizer.build(weights)
        state, values = [v.value for v in optimizer.variables], [w.value for w in weights]
        values, state = optimizer.stateless_apply(state, gradients, values)
        model.set_weights(values)
        for variable, value in zip(optimizer.variables, state, strict=True):
            variable.assign(value)
    else:
        optimizer.apply(gradients, weights)


@every_optimizer
def test_a_clients_round_equals_keras_steps(make):
    model, optimizer = keras_model(), make()
    wrapped = fl.learning.models.from_keras_model(model, loss="mse")
    weights, _ = common.train(wrapped, [DATA], make)
    for batch in DATA:
        step_in_keras(optimizer, model, batch)
    assert_all_close(weights, model.get_weights())


@every_optimizer
def test_the_server_keeps_its_state_over_rounds(make):
    model, optimizer = keras_model(), make()
    # One step at rate 1 makes the client's update the gradient.
    process = algorithms.build_weighted_fed_avg(
        fl.learning.models.from_keras_model(model, loss="mse"),
        fl.learning.optimizers.build_sgdm(1.0),
        make(),
    )
    state = process.initialize()
    for batch in DATA:
        state = pickle.loads(pickle.dumps(process.next(state, [[batch]]).state))
        step_in_keras(optimizer, model, batch)
    assert_all_close(process.get_model_weights(state).trainable, model.get_weights())


def test_every_built_in_is_in_the_table_and_listed():
    optimizers = [make() for make in OPTIMIZERS.values()]
    listed = supported()
    expected = common.built_ins(opt, opt.Optimizer)
    assert expected <= {type(o).__name__ for o in optimizers}
    assert expected == set(listed["Keras optimizers"])
    expected = common.built_ins(schedules, schedules.LearningRateSchedule)
    assert expected <= {type(o._learning_rate).__name__ for o in optimizers}
    assert expected == set(listed["Keras learning-rate schedules"])


def test_plain_sgd_is_the_op_that_the_worker_folds_into_a_product(monkeypatch):
    steps, real = [], keras_optimizers._KerasOptimizer.step

    def step(self, context, hyperparameters, slots, weights, gradients):
        changed, moved = real(self, context, hyperparameters, slots, weights, gradients)
        for new, gradient, weight in zip(moved, gradients, weights, strict=True):
            op, operands = current_trace().producer(new)
            steps.append((op, operands[1] is gradient, operands[-1] is weight))
        return changed, moved

    monkeypatch.setattr(keras_optimizers._KerasOptimizer, "step", step)
    common.train(linear_model(), [DATA], opt.SGD(0.1))
    assert set(steps) == {("multiply_add", True, True)}


def test_works_with_a_model_that_is_not_keras():
    weights, _ = common.train(linear_model(), [DATA], opt.Adam(0.05))
    expected, _ = common.train_in_keras(keras_model(), DATA, opt.Adam(0.05), loss="mse")
    assert_all_close([weights["kernel"], weights["bias"]], expected)


def test_clients_start_afresh_and_the_instance_is_untouched():
    optimizer = SignMomentum(0.05, keep=0.5)
    alone, _ = common.train(linear_model(), [DATA], optimizer)
    twice, _ = common.train(linear_model(), [DATA, DATA], optimizer)
    assert_all_close(twice.values(), alone.values())
    assert not optimizer.built and not optimizer.traces and len(optimizer.variables) == 2
    assert int(optimizer.iterations.numpy()) == 0


def test_an_optimizer_that_has_trained_starts_afresh():
    used = opt.Nadam(0.05)
    step_in_keras(used, keras_model(), DATA[0])
    before = [v.numpy().copy() for v in used.variables]
    weights, _ = common.train(linear_model(), [DATA], used)
    expected, _ = common.train(linear_model(), [DATA], opt.Nadam(0.05))
    assert_all_close(weights.values(), expected.values())
    assert_all_close([v.numpy() for v in used.variables], before)


@pytest.mark.parametrize("by", ["var_names", "var_list"])
def test_exclusions_from_weight_decay(by):
    model, optimizer = keras_model(), opt.AdamW(0.05, weight_decay=2.0)
    optimizer.exclude_from_weight_decay(
        **{by: ["bias"] if by == "var_names" else [model.layers[0].bias]}
    )
    wrapped = fl.learning.models.from_keras_model(model, loss="mse")
    weights, _ = common.train(wrapped, [DATA], optimizer)
    assert_all_close(weights, common.train_in_keras(model, DATA, optimizer, loss="mse")[0])


def test_an_exclusion_of_another_models_variable_is_refused():
    optimizer, other = opt.AdamW(), keras_model()
    optimizer.exclude_from_weight_decay(var_list=other.weights[:1])
    with pytest.raises(fl.errors.ModelError, match="var_names"):
        common.train(linear_model(), [DATA], optimizer)


def test_constraints_follow_each_step():
    model = common.dense(
        3, kernel_constraint=keras.constraints.MaxNorm(0.6), bias_constraint="non_neg"
    )
    wrapped = fl.learning.models.from_keras_model(model, loss="mse")
    weights, _ = common.train(wrapped, [DATA], opt.Adam(0.1))
    assert_all_close(weights, common.train_in_keras(model, DATA, opt.Adam(0.1), loss="mse")[0])


def test_the_state_has_readable_names():
    def finalizer(optimizer):
        process = algorithms.build_weighted_fed_avg(linear_model(), opt.SGD(), optimizer)
        return process.initialize().finalizer

    state = finalizer(opt.Adam(0.5, amsgrad=True))
    assert set(state) == {"learning_rate", "iterations", "momentums", "velocities", "velocity_hats"}
    assert state["learning_rate"] == 0.5 and state["iterations"] == 0
    assert [m.shape for m in state["momentums"]] == [(3,), (4, 3)]
    assert set(finalizer(opt.Nadam())) >= {"u_product"}
    assert set(finalizer(opt.Adafactor())) == {"learning_rate", "iterations", "r", "c", "v"}


def test_the_learning_rate_is_a_hyperparameter():
    process = algorithms.build_weighted_fed_avg(linear_model(), opt.Adam(0.5), opt.SGD(0.1))
    rates = {"client_work": {"learning_rate": 0.05}, "finalizer": {"learning_rate": 1.0}}
    state, _ = process.next(process.set_hparams(process.initialize(), rates), [DATA])
    expected, _ = common.train(linear_model(), [DATA], opt.Adam(0.05))
    assert_all_close(process.get_model_weights(state).trainable.values(), expected.values())


class RandomStart(SignMomentum):
    def build(self, variables):
        opt.Optimizer.build(self, variables)
        self.traces = self.add_optimizer_variables(variables, "trace", "random_normal")


class CountsInPython(opt.Optimizer):
    def __init__(self):
        super().__init__(learning_rate=0.1)
        self.calls = 0

    def update_step(self, gradient, variable, learning_rate):
        self.calls += 1
        self.assign_sub(variable, gradient * learning_rate / self.calls)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: opt.Adam(use_ema=True), "ema_overwrite_frequency"),
        (lambda: opt.SGD(lambda: 0.1), "set_hparams"),
        (lambda: RandomStart(0.1, 0.5), "RandomStart.*trace"),
        (lambda: opt.SGD(-0.1), "learning_rate"),
        (CountsInPython, "CountsInPython.*calls"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(make, message):
    with pytest.raises(fl.errors.ModelError, match=message):
        common.train(linear_model(), [DATA], make())


def test_an_optimizer_of_keras_2_is_refused_with_the_way_on():
    old = type("Adam", (), {"__module__": "tf_keras.src.optimizers.legacy.adam"})
    with pytest.raises(fl.errors.ModelError, match=r"keras\.optimizers\.Adam"):
        common.train(linear_model(), [DATA], old())

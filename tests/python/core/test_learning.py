"""Models and optimizers inside computations, and FedAvg written with them."""

import numpy as np
import pytest

import fedlane as fl
from core.common import floats
from core.fed_avg import assert_matches_built_in
from fedlane.learning import optimizers
from learning import small

OPTIMIZERS = [
    optimizers.build_sgdm(0.1),
    optimizers.build_sgdm(0.05, 0.9, weight_decay=0.01),
    optimizers.clip_gradients(optimizers.build_adam(0.01), global_norm=0.5),
]


@pytest.mark.parametrize("optimizer", OPTIMIZERS, ids=repr)
def test_fed_avg_is_one_round_that_matches_the_built_in(optimizer, jobs):
    cohort = [small.rows(count, seed) for seed, count in enumerate((9, 21, 4))]
    cohort = [fl.data.Dataset.from_tensor_slices(rows).shuffle(8).batch(4) for rows in cohort]
    assert_matches_built_in(
        small.network(predict_on_batch_fn=small.predict_with_dropout), cohort, optimizer
    )
    rounds = [result for job, result in jobs if job.cohort is not None]
    assert len(rounds) == 3
    assert not [name for result in rounds for name in result.outputs if "clients" in name]


@pytest.mark.parametrize("optimizer", OPTIMIZERS, ids=repr)
def test_a_traced_optimizer_gives_the_bits_of_an_eager_one(optimizer):
    rng = np.random.default_rng(0)
    weights, gradients = ({"b": rng.normal(size=3), "a": [rng.normal(size=2)]} for _ in range(2))

    def two_steps(weights, gradients):
        state = optimizer.initialize(weights)
        state, weights = optimizer.next(state, weights, gradients)
        return optimizer.next(state, weights, {**gradients, "b": None})

    small.assert_same_bits(
        fl.computation(two_steps)(weights, gradients), two_steps(weights, gradients)
    )


def test_the_sums_of_a_forward_pass_give_the_metrics_of_evaluation():
    model, cohort = small.network(), small.clients(9, 5)
    data_type = fl.SequenceType(cohort[0].element_spec)

    @fl.federated_computation(fl.FederatedType(data_type, fl.CLIENTS))
    def evaluate(data):
        def sums(batch):
            return model.forward_pass(model.initial_weights, batch, training=False).metric_sums

        return fl.federated_sum(fl.sequence_sum(fl.sequence_map(sums, data)))

    assert model.finalize_metrics(evaluate(cohort)) == pytest.approx(small.evaluate(model, cohort))


def test_a_forward_pass_runs_on_arrays():
    weights = [np.array([[1.0], [2.0]]), np.array(1.0)], []
    output = small.linear().forward_pass(weights, ([[1.0, 1.0]], [[2.0]]))
    assert (output.loss, output.predictions, output.num_examples) == (4, 4, 1)


def test_a_forward_pass_returns_what_it_assigns_even_inside_a_scan():
    def predict(weights, x, training):
        fl.ops.assign(weights[1][0], weights[1][0] + x.sum())
        return x

    model = fl.learning.models.FunctionalModel(([], [1.0]), predict, lambda output, label: 0.0)

    @fl.computation
    def run(xs):
        def step(others, x):
            model.forward_pass(([], others), (x, x))
            return model.forward_pass(([], others), (x, x)).non_trainable, None

        return fl.ops.scan(step, model.initial_weights.non_trainable, xs)[0]

    assert run(np.ones((3, 2))) == [7]


def test_weights_of_another_type_are_refused():
    model, batch = small.network(), small.rows(2)
    with pytest.raises(TypeError, match=r"must be <trainable=<float32\[13,17\].*is float32\[2\]"):
        fl.computation(lambda weights: model.forward_pass(weights, batch), floats(2))

"""The algorithms that must understand a Keras model or optimizer."""

import keras
import numpy as np
import pytest
from keras import layers

from fedlane._src.learning.personal import personal_positions
from fedlane.errors import ModelError
from fedlane.learning import algorithms, models, optimizers
from learning import papers, small
from learning.known_gradients import constant_rows, slope


def wrapped(network):
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    return models.from_keras_model(network, loss)


def test_ways_to_choose_personal_weights():
    norm = layers.BatchNormalization(name="norm")
    body = keras.Sequential([layers.Dense(4), norm, layers.LayerNormalization()], name="body")
    head = layers.Dense(small.CLASSES, name="head")
    network = keras.Sequential([keras.Input([small.FEATURES]), body, head])
    model = wrapped(network)
    for personal, positions in [
        ("head", (6, 7)),
        ("norm", (2, 3, 8, 9)),
        (norm, (2, 3, 8, 9)),
        ("body", (0, 1, 2, 3, 4, 5, 8, 9)),
        (layers.Dense, (0, 1, 6, 7)),
        (["*/moving_mean", head.bias], (7, 8)),
    ]:
        assert personal_positions(small.fed_avg(model, personal=personal)._parts) == positions

    fed_bn = algorithms.build_fed_bn(model, optimizers.build_sgdm(0.1))
    assert personal_positions(fed_bn._parts) == (2, 3, 4, 5, 8, 9)
    state = papers.run(fed_bn, rounds=["ab"])
    fed_bn.get_client_weights(state, "a").assign_weights_to(network)
    assert norm.moving_mean.numpy().all() and not state.global_model_weights.non_trainable[0].any()


@pytest.mark.parametrize("options", [{}, {"momentum": 0.9}, {"momentum": 0.5, "nesterov": True}])
def test_fed_nova_knows_how_far_kerass_sgd_goes(options):
    weight, optimizer = keras.Variable(0.0), keras.optimizers.SGD(1.0, **options)
    for _ in range(5):
        optimizer.apply([keras.ops.ones(())], [weight])
    process = algorithms.build_fed_nova(slope(0), keras.optimizers.SGD(0.1, **options))
    metrics = process.next(process.initialize(), [constant_rows(2, 1) * 5]).metrics
    np.testing.assert_allclose(metrics["client_work"]["effective_steps"], -weight.numpy(), 1e-6)


def test_what_makes_no_sense_is_refused():
    decay = keras.optimizers.schedules.ExponentialDecay(0.1, 1, 0.5)
    for optimizer in (keras.optimizers.Adam(), keras.optimizers.SGD(decay)):
        with pytest.raises(ModelError, match="must be SGD"):
            algorithms.build_fed_nova(small.network, optimizer)
    network = keras.Sequential([keras.Input([2]), layers.Dense(3, kernel_constraint="non_neg")])
    with pytest.raises(ModelError, match="FedSGD's clients take none"):
        algorithms.build_fed_sgd(wrapped(network))


def test_a_keras_schedule_gives_each_rounds_rate():
    build = algorithms.build_weighted_fed_avg_with_optimizer_schedule
    decay = keras.optimizers.schedules.ExponentialDecay(0.1, 1, 0.5)
    papers.assert_close(
        papers.trainable(papers.run(build(small.network, decay, keras.optimizers.SGD))),
        papers.trainable(papers.run(small.fed_avg(rate=lambda number: 0.1 * 0.5**number))),
    )

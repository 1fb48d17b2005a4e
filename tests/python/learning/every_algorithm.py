"""Every algorithm, optimizer and aggregator, for the checks of test_every_algorithm.py.

A new one needs a line here. The model has batch norm and dropout, and the cohorts are dicts of five
clients, from a population of `POPULATION`.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest

import fedlane as fl
from fedlane import aggregators
from fedlane.learning import algorithms, optimizers, templates
from learning import own_parts, small

POPULATION = 8
SEED = 7

# One client ends in a short batch, and the first is the largest.
DATA = {
    client: fl.data.Dataset.from_tensor_slices(small.rows(count, seed)).shuffle(count).batch(4)
    for seed, (client, count) in enumerate(zip("abcdefg", (16, 8, 11, 12, 8, 12, 8), strict=True))
}
COHORTS = [{client: DATA[client] for client in ids} for ids in ("abcde", "gfedc", "bgace")]


class Case(NamedTuple):
    # A function from a model to a process. In OPTIMIZERS and AGGREGATORS, the thing itself.
    make: Callable
    # The checks then assert that, and go on with a model without batch norm.
    refuses_batch_norm: bool = False
    # For what finds the model's layers by their class.
    needs_torch: bool = False
    trains: bool = True
    # As noise does, or updates that were already under way.
    moves_without_clients: bool = False
    # Whether a round with a non-finite client gives the weights of a round without that client.
    drops_non_finite: bool = True


def functional_model(batch_norm):
    def predict(weights, x, training):
        (w1, offset, w2, b2, scale), statistics = weights
        hidden = x @ w1
        if batch_norm:
            hidden = fl.nn.batch_norm(hidden, scale, offset, *statistics, training, momentum=0.5)
        else:
            hidden = hidden * scale + offset
        return fl.nn.dropout(fl.ops.tanh(hidden), 0.25, training) @ w2 + b2

    zeros, ones = np.zeros(small.HIDDEN), np.ones(small.HIDDEN)
    weights = ([*small.network_weights(), ones], [zeros, ones] if batch_norm else [])
    return small.network(initial_weights=weights, predict_on_batch_fn=predict)


def torch_model():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    module = torch.nn.Sequential(
        torch.nn.Linear(small.FEATURES, small.HIDDEN, bias=False),
        torch.nn.BatchNorm1d(small.HIDDEN),
        torch.nn.Tanh(),
        torch.nn.Dropout(0.25),
        torch.nn.Linear(small.HIDDEN, small.CLASSES),
    )
    return fl.learning.models.from_torch_module(module, torch.nn.CrossEntropyLoss())


def sgd():
    return optimizers.build_sgdm(0.1)


def fed_avg(model, client=None, server=None, aggregator=None):
    """Weighted, unless the aggregator cannot be."""
    build = algorithms.build_weighted_fed_avg
    if aggregator and not isinstance(aggregator, aggregators.WeightedAggregationFactory):
        build = algorithms.build_unweighted_fed_avg
    return build(model, client or sgd(), server, model_aggregator=aggregator, seed=SEED)


class Evaluated:
    """A training process whose metrics are `evaluate(state, cohort)`, after each round."""

    def __init__(self, training, evaluate):
        self.initialize, self._next, self._evaluate = training.initialize, training.next, evaluate

    def next(self, state, cohort):
        output = self._next(state, cohort)
        return output._replace(metrics=self._evaluate(output.state, cohort))


def personal_eval(model):
    training = algorithms.build_weighted_fed_avg(model, sgd(), personal=[2, 3], seed=SEED)
    return Evaluated(training, algorithms.build_personal_eval(training))


def fine_tuning_eval(model):
    evaluate = algorithms.build_fine_tuning_eval(model, sgd(), seed=SEED)
    # It refuses to evaluate no clients.
    return Evaluated(fed_avg(model), lambda s, c: c and evaluate(s.global_model_weights, c, c))


def recon_eval(model):
    training = algorithms.build_fed_recon(model, local=3, seed=SEED)
    process = algorithms.build_fed_recon_eval(model, local=3, seed=SEED)

    def evaluate(state, cohort):
        first = process.set_model_weights(process.initialize(), state.global_model_weights)
        return process.next(first, cohort).metrics

    return Evaluated(training, evaluate)


def personalization_eval(model):
    def baseline(model, test):
        return model.evaluate(test.batch(4))

    def tune(model, train, test):
        return baseline(model.train(train.batch(4), sgd()), test)

    evaluate = algorithms.build_personalization_eval_computation(
        model, {"tuned": lambda: tune}, baseline, seed=SEED
    )

    def on_rows(state, cohort):
        keys = ("train_data", "test_data")
        clients = {name: dict.fromkeys(keys, data.unbatch()) for name, data in cohort.items()}
        return dict(evaluate(state.global_model_weights, clients))

    return Evaluated(fed_avg(model), on_rows)


def kmeans(model):
    """It has no model, so its rounds stand in the place of an evaluation."""
    process = algorithms.build_fed_kmeans(3, (small.FEATURES,), SEED)

    def cluster(_, cohort):
        points = {name: data.map(lambda x, y: x) for name, data in cohort.items()}
        return tuple(process.next(process.initialize(), points))

    return Evaluated(fed_avg(model), cluster)


def momentum():
    return optimizers.build_sgdm(0.1, 0.5)


def falling(round_number):
    return 0.2 / (1 + round_number)


FIELD = fl.simulation.Conditions(
    speed=fl.simulation.distributions.lognormal(1, 0.5),
    dropout={"a": 0.5, "g": 0.5} | dict.fromkeys([*"bcdef", "broken"], 0),
    stragglers=0.4,
    partial_work="keep",
    faults=[
        fl.simulation.faults.flipped_signs(["b"]),
        fl.simulation.faults.noisy_updates(["c"], 0.01),
    ],
)

ALGORITHMS = {
    "fed_avg": Case(fed_avg),
    "unweighted_fed_avg": Case(lambda m: algorithms.build_unweighted_fed_avg(m, sgd(), seed=SEED)),
    "fed_eval": Case(lambda m: algorithms.build_fed_eval(m, seed=SEED), trains=False),
    "scaffold": Case(
        lambda m: algorithms.build_scaffold(m, sgd(), num_clients=POPULATION, seed=SEED)
    ),
    "fed_prox": Case(lambda m: algorithms.build_weighted_fed_prox(m, 0.5, sgd(), seed=SEED)),
    "unweighted_fed_prox": Case(
        lambda m: algorithms.build_unweighted_fed_prox(m, 0.5, sgd(), seed=SEED)
    ),
    "fed_nova": Case(lambda m: algorithms.build_fed_nova(m, momentum(), seed=SEED)),
    "fed_sgd": Case(lambda m: algorithms.build_fed_sgd(m, seed=SEED)),
    "scheduled_fed_avg": Case(
        lambda m: algorithms.build_weighted_fed_avg_with_optimizer_schedule(
            m, falling, optimizers.build_sgdm, seed=SEED
        )
    ),
    "mime_lite": Case(lambda m: algorithms.build_weighted_mime_lite(m, momentum(), seed=SEED)),
    "unweighted_mime_lite": Case(
        lambda m: algorithms.build_unweighted_mime_lite(m, momentum(), seed=SEED)
    ),
    "scheduled_mime_lite": Case(
        lambda m: algorithms.build_mime_lite_with_optimizer_schedule(
            m, falling, momentum(), seed=SEED
        )
    ),
    "fed_bn": Case(lambda m: algorithms.build_fed_bn(m, sgd(), seed=SEED), needs_torch=True),
    "personal_eval": Case(personal_eval),
    "fine_tuning_eval": Case(fine_tuning_eval),
    "fed_recon_and_its_eval": Case(recon_eval),
    "personalization_eval": Case(personalization_eval),
    "kmeans": Case(kmeans),
    "dp_sgd": Case(
        lambda m: algorithms.build_fed_avg_with_dp_sgd(
            m, sgd(), noise_multiplier=0.5, l2_norm_clip=1.0, seed=SEED
        ),
        refuses_batch_norm=True,
    ),
    "fed_dyn": Case(lambda m: own_parts.build_fed_dyn(m, sgd(), POPULATION, seed=SEED)),
    "ditto": Case(lambda m: own_parts.build_ditto(m, sgd(), seed=SEED)),
    "q_fed_avg": Case(lambda m: own_parts.build_q_fed_avg(m, sgd(), seed=SEED)),
    "own_parts": Case(
        lambda m: templates.compose_learning_process(
            None,
            templates.build_distributor(own_parts.noisy_weights),
            templates.build_client_work(m, sgd(), own_parts.sharpness_aware),
            None,
            templates.build_finalizer(own_parts.server_momentum, server_state=own_parts.zeros),
            seed=SEED,
        )
    ),
    # A sixth client changes who is drawn to start, to straggle or to be faulty.
    "fed_buff": Case(
        lambda m: algorithms.build_fed_buff(m, sgd(), concurrency=5, buffer_size=4, seed=SEED),
        drops_non_finite=False,
    ),
    "conditions": Case(lambda m: FIELD.apply(fed_avg(m)), drops_non_finite=False),
}

# Each is the optimizer of both the clients and the server.
OPTIMIZERS = {
    "nesterov": Case(optimizers.build_sgdm(0.1, 0.9, nesterov=True, weight_decay=0.01)),
    "adam": Case(optimizers.build_adam(0.02, epsilon=1e-4)),
    "adamw": Case(optimizers.build_adamw(0.02, epsilon=1e-4, weight_decay=0.1)),
    "adagrad": Case(optimizers.build_adagrad(0.2)),
    "rmsprop": Case(optimizers.build_rmsprop(0.01, epsilon=1e-4)),
    "yogi": Case(optimizers.build_yogi(0.05)),
    "adafactor": Case(optimizers.build_adafactor(0.05)),
    "clipped_gradients": Case(
        optimizers.clip_gradients(optimizers.build_sgdm(0.5), global_norm=0.3)
    ),
    "own": Case(
        optimizers.build_optimizer(
            own_parts.lookahead, state=lambda weights: weights, hparams={"learning_rate": 0.5}
        )
    ),
    "rate_by_round": Case(optimizers.build_sgdm(falling)),
    "rate_by_step": Case(
        optimizers.schedule_learning_rate(sgd(), lambda n: 0.5 * fl.ops.exp(-n / 2))
    ),
}

MEAN = aggregators.MeanFactory()
QUANTILE = aggregators.PrivateQuantileEstimationProcess.no_noise(0.2, 0.5, 0.5)
QUANTIZED = aggregators.EncodedSumFactory.quantize_above_threshold(8, threshold=20)
SECURE = aggregators.SecureSumFactory(10.0)
PRIVATE = aggregators.DifferentiallyPrivateFactory


def private(factory):
    return Case(factory, refuses_batch_norm=True, moves_without_clients=True)


# Each is the aggregator of federated averaging.
AGGREGATORS = {
    "sum": Case(aggregators.SumFactory()),
    "mean": Case(aggregators.MeanFactory(no_nan_division=True)),
    "unweighted_mean": Case(aggregators.UnweightedMeanFactory()),
    "clipping": Case(aggregators.clipping_factory(0.1, MEAN)),
    "adaptive_clipping": Case(aggregators.clipping_factory(QUANTILE, MEAN)),
    "zeroing": Case(aggregators.zeroing_factory(1.0, MEAN)),
    "quantized": Case(aggregators.MeanFactory(QUANTIZED)),
    "hadamard": Case(aggregators.MeanFactory(aggregators.HadamardTransformFactory(QUANTIZED))),
    "top_k": Case(aggregators.top_k_factory(0.3, MEAN)),
    "own": Case(
        aggregators.traced_factory(MEAN, own_parts.random_half, client_state=own_parts.zeros)
    ),
    "secure_sums": Case(
        aggregators.UnweightedMeanFactory(SECURE, aggregators.SecureModularSumFactory(256))
    ),
    "median": Case(aggregators.MedianFactory()),
    "trimmed_mean": Case(aggregators.TrimmedMeanFactory(0.2)),
    "krum": Case(aggregators.KrumFactory(1)),
    "multi_krum": Case(aggregators.KrumFactory(1, num_selected=2)),
    "geometric_median": Case(aggregators.GeometricMedianFactory()),
    "weighted_geometric_median": Case(aggregators.GeometricMedianFactory.weighted()),
    "python": Case(aggregators.PythonFactory(own_parts.numpy_median)),
    "robust_preset": Case(fl.learning.robust_aggregator()),
    "compression_preset": Case(fl.learning.compression_aggregator()),
    "secure_preset": Case(fl.learning.secure_aggregator()),
    "dp_preset": private(fl.learning.dp_aggregator(0.1, 5)),
    "dp_fixed": private(PRIVATE.gaussian_fixed(0.1, 5, 0.2)),
    "dp_adaptive": private(PRIVATE.gaussian_adaptive(0.1, 5)),
    "dp_tree": private(PRIVATE.tree_aggregation(0.1, 5, 0.2)),
    "dp_tree_adaptive": private(PRIVATE.tree_adaptive(0.1, 5, restart_warmup=2)),
}


def _on_both_sides(case):
    return case._replace(make=lambda model: fed_avg(model, case.make, case.make))


def _aggregating(case):
    return case._replace(make=lambda model: fed_avg(model, aggregator=case.make))


CASES = (
    ALGORITHMS
    | {f"optimizer-{name}": _on_both_sides(case) for name, case in OPTIMIZERS.items()}
    | {f"aggregator-{name}": _aggregating(case) for name, case in AGGREGATORS.items()}
)

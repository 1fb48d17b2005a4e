"""Parts that users write with fl.ops, alone and nested with the built-in ones."""

import numpy as np
import pytest

import fedlane as fl
from fedlane import aggregators, ops, tree
from fedlane.learning import algorithms, optimizers, templates
from fedlane.learning.templates import compose_learning_process as compose
from learning import own_parts, papers, reference, small
from learning.every_algorithm import COHORTS, functional_model
from learning.own_parts import plain, zeros
from learning.papers import DATA, ROUNDS

SGD = optimizers.build_sgdm(0.1)
MEAN = aggregators.MeanFactory()


def process_of(client_fn, server_fn=None, optimizer=SGD, network=None, **options):
    work = templates.build_client_work(
        network or small.network(), optimizer, client_fn, server_fn, **options
    )
    return compose(client_work=work, seed=0)


def weights_after(process, cohorts=None):
    state = process.initialize()
    for cohort in cohorts or map(papers.cohort, ROUNDS):
        state, _ = process.next(state, cohort)
    return papers.vector(tree.leaves(state.global_model_weights))


def assert_same_training(process, built_in, cohorts=None):
    papers.assert_close(weights_after(process, cohorts), weights_after(built_in, cohorts))


def momentum_step(optimizer, weights, gradients):
    rate = optimizer.hparams["learning_rate"]
    optimizer.state = tree.map(lambda m, g: g + 0.5 * m, optimizer.state, gradients)
    return tree.map(lambda w, m: w - rate * m, weights, optimizer.state)


def momentum(rate=0.1):
    return optimizers.build_optimizer(momentum_step, state=zeros, hparams={"learning_rate": rate})


def test_built_in_parts_compose_into_fed_avg():
    network, server = small.network(), optimizers.build_adam(0.1)
    first = fl.computation(lambda: network.initial_weights)
    kind = first.type_signature.result
    process = compose(
        first,
        templates.build_broadcast_process(kind),
        templates.build_model_delta_client_work(network, SGD),
        MEAN.create(kind.trainable, fl.TensorType(np.float32)),
        templates.build_apply_optimizer_finalizer(server, kind),
        seed=0,
    )
    built_in = small.fed_avg(network, server=server)
    assert process._settings() == built_in._settings()
    small.assert_same_bits(papers.run(process), papers.run(built_in))


def test_a_state_starts_from_the_initial_weights():
    first = tree.map(lambda w: w + 1, small.network().initial_weights)
    state = compose(
        lambda: first,
        client_work=templates.build_functional_model_delta_client_work(
            model=small.network(), optimizer=SGD
        ),
        model_finalizer=templates.build_finalizer(
            lambda server, w, u: w, server_state=lambda w: {"twice": w[1] * 2, "n": 2**30 + 1}
        ),
    ).initialize()
    small.assert_same_bits(state.global_model_weights, first)
    np.testing.assert_array_equal(state.finalizer["state"]["twice"], first.trainable[1] * 2)
    assert state.finalizer["state"]["n"] == 2**30 + 1


def test_four_own_parts_give_the_bits_of_fed_avg_with_batch_norm_and_dropout():
    network = functional_model(batch_norm=True)
    own = compose(
        None,
        templates.build_distributor(lambda server, weights: weights),
        templates.build_client_work(network, momentum(), plain),
        aggregators.traced_factory(MEAN, lambda client, value: value),
        templates.build_finalizer(lambda server, w, u: tree.map(ops.subtract, w, u)),
        seed=0,
    )
    built_in = algorithms.build_weighted_fed_avg(network, optimizers.build_sgdm(0.1, 0.5), seed=0)
    ours, theirs = (
        it.next(it.initialize(), COHORTS[0], per_client="weights") for it in (own, built_in)
    )
    small.assert_same_bits(ours.state.global_model_weights, theirs.state.global_model_weights)
    for key in "client_work", "per_client":
        small.assert_same_bits(ours.metrics[key], theirs.metrics[key])
    assert own._bytes_per_client() == built_in._bytes_per_client()


def test_a_gradient_alone_is_fed_sgd():
    process = process_of(lambda c, w: tree.map(lambda g: 0.1 * g, c.gradient(w)), optimizer=None)
    assert_same_training(process, algorithms.build_fed_sgd(small.network()))


def test_gradients_elsewhere_give_sharpness_aware_steps():
    w = papers.first_weights()
    for batch in DATA["a"]:
        gradient = papers.gradient(w, batch)
        w = w - 0.1 * papers.gradient(w + 0.05 * gradient / np.linalg.norm(gradient), batch)
    papers.assert_close(weights_after(process_of(own_parts.sharpness_aware), [[DATA["a"]]]), w)


def test_a_step_s_state_sums_and_measurements():
    def at_client(client, start):
        def noting(step):
            step.state["losses"] += step.loss
            step.state["last"] = step.number
            return step.gradients

        end, notes = client.train(start, gradient_fn=noting, step_state={"losses": 0.0, "last": -1})
        client.send(notes=notes, examples=client.num_examples)
        return tree.map(ops.subtract, start, end)

    def at_server(server, aggregate):
        server.measure(**server.sums, clients=server.num_clients, round=server.round_number)
        return aggregate

    process = process_of(at_client, at_server, optimizers.build_sgdm(0.0))
    metrics = process.next(papers.run(process), papers.cohort("ac")).metrics["client_work"]
    batches = [*DATA["a"], *DATA["c"]]
    losses = sum(papers.loss_and_gradient(papers.first_weights(), it)[0] for it in batches)
    assert metrics["notes"] == {"losses": pytest.approx(losses), "last": 2 + 4}
    assert (metrics["examples"], metrics["clients"], metrics["round"]) == (28, 2, len(ROUNDS))


def test_a_client_s_own_weight():
    def at_client(client, start):
        update = plain(client, start)
        client.weight = client.weight**2
        return update

    ends = [papers.descend(papers.first_weights(), DATA[k], reference.Sgd(0.1)) for k in "ab"]
    expected = np.average(ends, axis=0, weights=[11**2, 6**2])
    papers.assert_close(weights_after(process_of(at_client), [papers.cohort("ab")]), expected)

    def squaring(client, value):
        client.weight = client.weight**2
        return value

    process = small.fed_avg(model_aggregator=aggregators.traced_factory(MEAN, squaring))
    papers.assert_close(weights_after(process, [papers.cohort("ab")]), expected)


def test_only_the_state_that_clients_read_counts_as_received():
    def at_client(client, start):
        client.send(x=client.server_state["read"][:3])
        return plain(client, start)

    def at_server(server, aggregate):
        server.measure(x=server.sums["x"])
        return aggregate

    first = {"read": np.ones(5), "unread": np.ones(100)}
    own = process_of(at_client, at_server, server_state=first)._bytes_per_client()
    assert np.subtract(own, small.fed_avg()._bytes_per_client()).tolist() == [20, 12]


def test_random_numbers_differ_by_client_round_pass_step_and_seed():
    def at_client(client, start):
        def drawing(step):
            step.state = ops.stack([step.state[1], ops.random.uniform()])
            return step.gradients

        draws = [client.train(start, gradient_fn=drawing, step_state=np.zeros(2))[1] for _ in "12"]
        client.state = ops.concatenate([*draws, ops.random.uniform(size=1)])
        return start

    def draws(seed):
        work = templates.build_client_work(small.network(), SGD, at_client, client_state=np.ones(5))
        process = compose(client_work=work, seed=seed)
        states = [papers.run(process, rounds=["ab"] * count) for count in (1, 2)]
        return [s.client_work["clients"][k]["client_work"]["state"] for s in states for k in "ab"]

    assert len(np.unique([draws(0), draws(0), draws(1)])) == 2 * 4 * 5


def test_hyperparameters_change_and_follow_the_round():
    def scaled(server, weights, aggregate):
        rate = server.hparams["a"] * server.hparams["b"]
        return tree.map(lambda w, u: w - rate * u, weights, aggregate)

    process = compose(
        client_work=templates.build_client_work(small.network(), momentum(), plain),
        model_finalizer=templates.build_finalizer(
            scaled, hparams={"a": 9, "b": lambda r: 1 / (r + 1)}
        ),
    )
    edits = {"client_work": {"learning_rate": 0.25}, "finalizer": {"a": 0.5}}
    state = process.set_hparams(process.initialize(), edits)
    assert process.get_hparams(state) == edits
    built_in = algorithms.build_weighted_fed_avg(
        small.network(),
        optimizers.build_sgdm(0.25, 0.5),
        optimizers.build_sgdm(lambda r: 0.5 / (r + 1)),
    )
    papers.assert_close(papers.trainable(papers.run(process, state)), weights_after(built_in))


BUILDERS = {
    "both sides": lambda m, make: algorithms.build_weighted_fed_avg(m, make(0.1), make(1.0)),
    "fed_prox": lambda m, make: algorithms.build_weighted_fed_prox(m, 0.5, make(0.1)),
    "scaffold": lambda m, make: algorithms.build_scaffold(m, make(0.1), num_clients=5),
    "mime_lite": lambda m, make: algorithms.build_weighted_mime_lite(m, make(0.1)),
    "by round": lambda m, make: algorithms.build_weighted_fed_avg_with_optimizer_schedule(
        m, lambda r: 0.2 / (1 + r), make
    ),
    "wrapped": lambda m, make: algorithms.build_weighted_fed_avg(
        m,
        optimizers.schedule_learning_rate(
            optimizers.clip_gradients(make(1.0), global_norm=0.5), lambda n: 0.2 * ops.exp(-n / 2)
        ),
    ),
    "dp_sgd": lambda m, make: algorithms.build_fed_avg_with_dp_sgd(
        m, make(0.1), noise_multiplier=0.5, l2_norm_clip=1.0, seed=0
    ),
}


@pytest.mark.parametrize("name", BUILDERS)
def test_an_own_optimizer_stands_in_for_a_built_in_one(name):
    makers = momentum, lambda rate: optimizers.build_sgdm(rate, 0.5)
    assert_same_training(*(BUILDERS[name](small.network(), make) for make in makers))


def test_an_optimizer_alone_with_a_state_that_starts_from_the_weights():
    optimizer = optimizers.build_optimizer(
        own_parts.lookahead, state=lambda weights: weights, hparams={"learning_rate": 0.5}
    )
    weights = {"w": np.float32([4, 8])}
    state = optimizer.initialize(weights)
    for expected in [3.5, 7], [2.75, 5.5]:
        state, weights = optimizer.next(state, weights, {"w": np.float32([2, 4])})
        assert weights["w"].tolist() == expected


@pytest.mark.parametrize("optimizer", [momentum(1.0), optimizers.build_adam(0.1, epsilon=1e-3)])
def test_a_finalizer_may_step_an_optimizer(optimizer):
    def stepping(server, weights, aggregate):
        server.state, weights = optimizer.next(server.state, weights, aggregate)
        return weights

    process = compose(
        client_work=templates.build_model_delta_client_work(small.network(), SGD),
        model_finalizer=templates.build_finalizer(stepping, server_state=optimizer.initialize),
    )
    assert_same_training(process, small.fed_avg(server=optimizer))


@pytest.mark.parametrize(
    "edit",
    [
        lambda g, w, s: 2 * g - 0.5 * (w - s) + 0.1 * w,
        lambda g, w, s: (0.3 * w + g) - s * 0.2 - (g + w) * 0.25,
        lambda g, w, s: 0.1 * w - g * -1.5,
        lambda g, w, s: g * w + g + 0.01,
        lambda g, w, s: (w * 0 + 2) * (g + g) + (s - 3 * g),
    ],
)
def test_a_step_that_is_regrouped_for_speed_is_the_same_step(edit):
    def at_client(client, start):
        end = client.train(
            start, gradient_fn=lambda it: tree.map(edit, it.gradients, it.weights, start)
        )
        return tree.map(ops.subtract, start, end)

    w = start = papers.first_weights()
    for batch in DATA["a"]:
        w = w - 0.1 * edit(papers.gradient(w, batch), w, start)
    papers.assert_close(weights_after(process_of(at_client), [[DATA["a"]]]), w)


def test_an_aggregator_alone_may_change_the_type_in_between():
    def encode(client, value):
        client.state += 1
        return ops.round(value["x"] * client.server_state).astype(np.int32), client.state

    def decode(server, total):
        server.measure(turns=total[1])
        result = {"x": total[0] / server.state}
        server.state *= 10
        return result

    factory = aggregators.traced_factory(
        aggregators.SumFactory(), encode, decode, client_state=0, server_state=1.0
    )
    process = factory.create({"x": np.float32})
    first = process.next(process.initialize(), {"a": {"x": 1.26}, "b": {"x": 2.0}})
    second = process.next(first.state, {"a": {"x": 1.26}, "c": {"x": 2.0}})
    assert (first.result["x"], second.result["x"]) == (3, pytest.approx(3.3))
    assert (first.measurements["turns"], second.measurements["turns"]) == (2, 3)


def times(factor, inner):
    return aggregators.traced_factory(
        inner,
        lambda client, value: tree.map(lambda v: v * factor, value),
        lambda server, value: tree.map(lambda v: v / factor, value),
    )


def test_aggregators_nest_both_ways():
    clip = aggregators.clipping_factory
    expected = small.fed_avg(model_aggregator=clip(0.1, MEAN))
    summing = aggregators.MeanFactory(times(2, times(2, aggregators.SumFactory())))
    for factory in clip(0.1, times(4, MEAN)), times(4, clip(0.4, MEAN)), clip(0.1, summing):
        assert_same_training(small.fed_avg(model_aggregator=factory), expected)


def test_functions_see_the_model_s_structure_and_states_keep_it(tmp_path):
    network = fl.learning.models.FunctionalModel(
        ({"dense/kernel": np.zeros((13, 3)), "dense": {"50%2F": np.zeros(3)}}, []),
        lambda w, x, training: x @ w[0]["dense/kernel"] + w[0]["dense"]["50%2F"],
        fl.learning.losses.SparseCategoricalCrossentropy(from_logits=True),
    )

    def remembering(server, aggregate):
        assert aggregate["dense"] == {"50%2F": None}
        server.state = aggregate
        return aggregate

    factory = aggregators.traced_factory(MEAN, server_fn=remembering, server_state=zeros)
    process = small.fed_avg(network, model_aggregator=factory, personal=0)
    fl.simulation.save_state(tmp_path / "s", papers.run(process, rounds=["ab"]))
    state = fl.simulation.load_state(tmp_path / "s")
    kernel = state.global_model_weights.trainable["dense/kernel"]
    np.testing.assert_array_equal(state.aggregator["state"]["dense/kernel"], -kernel)
    small.assert_same_bits(
        papers.run(process, state, ["c"]), papers.run(process, rounds=["ab", "c"])
    )


def test_a_state_that_overflows_stays_and_says_so():
    def growing(server, aggregate):
        server.state *= 1e30
        return aggregate

    process = process_of(plain, growing, server_state=1.0)
    state, metrics = process.next(process.initialize(), papers.cohort("a"))
    assert metrics["client_work"]["state_non_finite"] == 0
    state, metrics = process.next(state, papers.cohort("a"))
    assert metrics["client_work"]["state_non_finite"] == 1
    assert state.client_work["state"] == np.float32(1e30)


def test_a_finalizer_cannot_hide_that_nobody_came():
    def signs(server, weights, aggregate):
        return tree.map(lambda w, u: w - ops.where(u > 0, 1.0, -1.0), weights, aggregate)

    work = templates.build_model_delta_client_work(small.network(), SGD)
    process = compose(client_work=work, model_finalizer=templates.build_finalizer(signs))
    np.testing.assert_array_equal(weights_after(process, [[]]), papers.first_weights())


@pytest.mark.parametrize(
    "build",
    [
        lambda m, **k: algorithms.build_weighted_fed_avg(m, SGD, **k),
        lambda m, **k: algorithms.build_unweighted_fed_avg(m, SGD, **k),
        lambda m, **k: algorithms.build_weighted_fed_prox(m, 0.1, SGD, **k),
        lambda m, **k: algorithms.build_unweighted_fed_prox(m, 0.1, SGD, **k),
        lambda m, **k: algorithms.build_weighted_mime_lite(m, SGD, **k),
        lambda m, **k: algorithms.build_unweighted_mime_lite(m, SGD, **k),
        lambda m, **k: algorithms.build_mime_lite_with_optimizer_schedule(m, lambda r: 1, SGD, **k),
        lambda m, **k: algorithms.build_weighted_fed_avg_with_optimizer_schedule(
            m, lambda r: 0.1, optimizers.build_sgdm, **k
        ),
        algorithms.build_fed_sgd,
        algorithms.build_fed_eval,
    ],
)
def test_every_model_distributor_is_used(build):
    def blank(server, weights):
        server.state += 1
        return zeros(weights)

    distributor = templates.build_distributor(blank, server_state=0)
    process = build(small.network(), model_distributor=distributor)
    state, metrics = process.next(process.initialize(), [DATA["d"]])
    work = metrics["client_work"]
    loss = (work.get("train") or work["eval"]["current_round_metrics"])["loss"]
    assert (loss, state.distributor["state"]) == (pytest.approx(np.log(3)), 1)


@pytest.mark.filterwarnings("ignore::fedlane.errors.FedlaneWarning")
def test_own_client_work_under_privacy_conditions_and_fed_buff():
    network = small.network()
    uniform = fl.learning.ClientWeighting.UNIFORM
    works = (
        templates.build_client_work(network, SGD, plain),
        templates.build_model_delta_client_work(network, SGD, uniform),
    )
    private = aggregators.DifferentiallyPrivateFactory.gaussian_fixed(0.5, 2, 0.1)
    field = fl.simulation.Conditions(stragglers=0.5, partial_work="keep")
    assert_same_training(*(field.apply(compose(None, None, w, private, seed=0)) for w in works))

    options = {"concurrency": 2, "buffer_size": 1, "seed": 0}
    by_examples = fl.learning.ClientWeighting.NUM_EXAMPLES
    assert_same_training(
        algorithms.build_fed_buff(works[0], None, model_aggregator=times(2, MEAN), **options),
        algorithms.build_fed_buff(network, SGD, client_weighting=by_examples, **options),
    )


def test_own_parts_go_with_a_python_aggregator():
    def mean(updates, weights):
        return [np.mean(leaves, axis=0) for leaves in zip(*updates.values(), strict=True)]

    def process(inner):
        work = templates.build_client_work(
            small.network(), SGD, plain, lambda s, u: tree.map(lambda v: v / s.num_clients, u)
        )
        return compose(None, None, work, times(2, inner))

    unweighted = aggregators.UnweightedMeanFactory()
    assert_same_training(process(aggregators.PythonFactory(mean)), process(unweighted))


def test_a_wrapper_keeps_the_privacy_guarantee():
    pytest.importorskip("dp_accounting")
    private = aggregators.DifferentiallyPrivateFactory.gaussian_fixed(2.0, 2, 0.1)
    bare, wrapped = (
        fl.privacy.client_guarantee(
            papers.run(algorithms.build_unweighted_fed_avg(small.network(), SGD, None, None, it)),
            delta=1e-3,
        ).epsilon
        for it in (private, times(2, private))
    )
    assert bare == wrapped < np.inf


def test_a_part_is_identified_by_what_it_computes():
    def settings(factor=1.0, first=0.0, rate=0.5):
        def at_server(server, aggregate):
            return tree.map(lambda u: u * factor + server.state, aggregate)

        return process_of(plain, at_server, server_state=first, hparams={"rate": rate})._settings()

    assert settings()["client_work"]["rate"] == 0.5
    assert settings() == settings()
    assert settings() not in (settings(factor=2.0), settings(first=1.0), settings(rate=1.0))
    assert process_of(plain)._settings() == process_of(lambda c, w: plain(c, w))._settings()


def proximal(client, start):
    def penalty(weights):
        return 0.25 * sum(tree.leaves(tree.map(lambda w, s: ((w - s) ** 2).sum(), weights, start)))

    return tree.map(ops.subtract, start, client.train(start, penalty_fn=penalty))


def torch_parts():
    torch = pytest.importorskip("torch")
    nn = torch.nn
    module = nn.Sequential(nn.Linear(13, 40), nn.ReLU(), nn.Linear(40, 3))
    network = fl.learning.models.from_torch_module(module, nn.CrossEntropyLoss())
    return network, lambda parameters: torch.optim.SGD(parameters, lr=0.1)


def keras_parts():
    keras = pytest.importorskip("keras")
    keras.utils.set_random_seed(0)
    dense = keras.layers.Dense(3, "softmax", kernel_constraint=keras.constraints.MaxNorm(0.5))
    network = fl.learning.models.from_keras_model(
        keras.Sequential([keras.Input((13,)), dense]), loss="sparse_categorical_crossentropy"
    )
    return network, keras.optimizers.SGD(0.1, momentum=0.5)


@pytest.mark.parametrize("parts", [lambda: (small.network(), SGD), torch_parts, keras_parts])
def test_a_penalty_gives_fed_prox(parts):
    network, optimizer = parts()
    assert_same_training(
        process_of(proximal, optimizer=optimizer, network=network),
        algorithms.build_weighted_fed_prox(network, 0.5, optimizer),
    )

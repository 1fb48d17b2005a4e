"""torch's optimizers, on clients and on the server, against torch itself."""

import functools
import pickle
import subprocess
import sys

import numpy as np
import pytest

from fedlane._src.torch_models.optimizers import supported
from fedlane.errors import ModelError
from fedlane.learning import algorithms, models, optimizers
from learning import small

torch = pytest.importorskip("torch")
optim, F = torch.optim, torch.nn.functional

DECAY = {"weight_decay": 0.1}
BETAS = {"lr": 0.02, "betas": (0.8, 0.9), "eps": 1e-3}
CASES = [
    ("SGD", {"lr": 0.1}),
    ("SGD", {"lr": 0.01, "maximize": True, **DECAY}),
    ("SGD", {"lr": torch.tensor(0.1), "momentum": 0.9, "foreach": False}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "dampening": 0.3, **DECAY}),
    ("SGD", {"lr": 0.1, "momentum": 0.5, "nesterov": True, **DECAY}),
    ("Adam", {"lr": 0.01}),
    ("Adam", {"amsgrad": True, "maximize": True, **BETAS, **DECAY}),
    ("Adam", {"lr": 0.01, "betas": (0.0, 0.0), "eps": 0.01, "fused": True}),
    ("AdamW", {"lr": 0.01}),
    ("AdamW", {"amsgrad": True, **BETAS, **DECAY}),
    ("Adamax", {}),
    ("Adamax", {**BETAS, **DECAY}),
    ("NAdam", {}),
    ("NAdam", {"momentum_decay": 0.5, **BETAS, **DECAY}),
    ("NAdam", {"decoupled_weight_decay": True, **BETAS, **DECAY}),
    ("RAdam", {"lr": 0.1}),
    ("RAdam", {"lr": 0.1, "betas": (0.9, 0.99999), **DECAY}),
    ("RAdam", {"decoupled_weight_decay": True, **BETAS, **DECAY}),
    ("RMSprop", {"lr": 0.003}),
    ("RMSprop", {"alpha": 0.9, "eps": 1e-3, "momentum": 0.5, "centered": True, **DECAY}),
    ("Adagrad", {}),
    ("Adagrad", {"lr": 0.1, "lr_decay": 0.2, "initial_accumulator_value": 0.1, **DECAY}),
    ("Adadelta", {}),
    ("Adadelta", {"lr": 0.5, "rho": 0.5, "eps": 1e-3, **DECAY}),
    ("ASGD", {"lr": 0.1, "lambd": 0.1, "alpha": 0.5, "t0": 3, **DECAY}),
    ("Rprop", {"etas": (0.4, 1.5), "step_sizes": (2e-3, 0.02)}),
]
each_case = pytest.mark.parametrize(
    "make",
    [functools.partial(getattr(optim, name), **options) for name, options in CASES],
    ids=[f"{name}({','.join(options)})" for name, options in CASES],
)

CLIENTS = small.clients(38, 9)
# The last one is never used, so it gets no gradient.
WEIGHTS = [*small.network_weights(), np.ones(3, np.float32)]


def model():
    def predict(weights, x, training):
        return small.predict((weights.trainable[:4], []), x, training)

    return small.network(initial_weights=(WEIGHTS, []), predict_on_batch_fn=predict)


def as_parameters(weights):
    return [torch.nn.Parameter(torch.tensor(np.array(weight))) for weight in weights]


def train_client(weights, make, client):
    parameters = as_parameters(weights)
    w1, b1, w2, b2, _ = parameters
    optimizer = make(parameters)
    for x, y in client:
        optimizer.zero_grad()
        F.cross_entropy(torch.tanh(torch.tensor(x) @ w1 + b1) @ w2 + b2, torch.tensor(y)).backward()
        optimizer.step()
    return [parameter.detach().numpy() for parameter in parameters]


def run(process, rounds, clients=CLIENTS, state=None):
    state = state or process.initialize()
    for _ in range(rounds):
        state = process.next(state, clients).state
    return state


def assert_close(state, expected):
    found = state.global_model_weights.trainable
    assert np.abs(expected[0] - WEIGHTS[0]).max() > 3e-3
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=2e-5)


def test_the_table_covers_every_supported_optimizer():
    assert {name for name, _ in CASES} == set(supported())


@each_case
def test_a_client_takes_the_steps_of_torch(make):
    expected = WEIGHTS
    for _ in range(2):
        expected = train_client(expected, make, CLIENTS[0])
    state = run(algorithms.build_weighted_fed_avg(model(), make), 2, CLIENTS[:1])
    assert_close(state, expected)
    small.assert_same_bits(state.global_model_weights.trainable[4], WEIGHTS[4])


@each_case
def test_the_server_takes_the_steps_of_torch(make):
    process = small.fed_avg(model(), server=make)
    averaging = small.fed_avg(model())
    parameters = as_parameters(WEIGHTS)
    optimizer, state = make(parameters), process.initialize()
    for _ in range(8):
        # From the same weights, since a sign-like step would magnify any difference in them.
        start = state.global_model_weights
        mean = run(averaging, 1, state=averaging.set_model_weights(averaging.initialize(), start))
        ends = mean.global_model_weights.trainable
        for parameter, before, after in zip(parameters, start.trainable, ends, strict=True):
            parameter.grad = torch.tensor(before - after)
        optimizer.step()
        state = run(process, 1, state=state)
    assert_close(state, [parameter.detach().numpy() for parameter in parameters])
    for name, theirs in optimizer.state[parameters[2]].items():
        if theirs.ndim:
            np.testing.assert_allclose(state.finalizer[name][2], theirs, 1e-3, 2e-6, err_msg=name)


def grouped(params):
    groups = [{"params": params[:1], "lr": 0.03, "weight_decay": 0}, {"params": params[2:]}]
    return optim.AdamW(groups, lr=0.01, weight_decay=0.5)


def test_groups_have_their_own_options_and_other_weights_stay():
    process = algorithms.build_weighted_fed_avg(model(), grouped)
    state = run(process, 1, CLIENTS[:1])
    assert_close(state, train_client(WEIGHTS, grouped, CLIENTS[0]))
    small.assert_same_bits(state.global_model_weights.trainable[1], WEIGHTS[1])
    hparams = process.get_hparams(state)["client_work"]
    assert hparams["group_0_learning_rate"] == np.float32(0.03)
    assert "group_1_weight_decay" in hparams and "group_0_weight_decay" not in hparams


def test_the_state_is_readable_and_continues_bit_for_bit_from_a_pickle():
    def build(server):
        return algorithms.build_weighted_fed_avg(model(), optim.NAdam, server, seed=0)

    for server, positions in ((optim.Adam, range(5)), (grouped, [0, 2, 3, 4])):
        state = run(build(server), 2)
        assert state.finalizer["step"] == 2
        assert len(state.finalizer["exp_avg"]) == len(positions)
        for i in positions:
            assert state.finalizer["exp_avg"][i].shape == WEIGHTS[i].shape
        resumed = run(build(server), 2, state=pickle.loads(pickle.dumps(state)))
        small.assert_same_bits(resumed, run(build(server), 4))


def test_set_hparams_equals_building_with_them():
    def build(rate, momentum, beta):
        return algorithms.build_weighted_fed_avg(
            model(),
            lambda params: optim.SGD(params, rate, momentum),
            lambda params: optim.Adam(params, betas=(beta, 0.99)),
            seed=0,
        )

    process = build(0.1, 0.9, 0.9)
    hparams = {
        "client_work": {"learning_rate": 0.02, "momentum": 0.5},
        "finalizer": {"beta_1": 0.3},
    }
    state = process.set_hparams(process.initialize(), hparams)
    small.assert_same_bits(run(process, 2, state=state), run(build(0.02, 0.5, 0.3), 2))
    with pytest.raises(ModelError, match="beta_2 must be less than 1"):
        process.set_hparams(state, {"finalizer": {"beta_2": 1.0}})
    with pytest.raises(ModelError, match=r"cannot hold 'lr'.*'learning_rate'"):
        process.set_hparams(state, {"client_work": {"lr": 1.0}})


def test_plain_sgd_has_the_bits_of_the_built_in_one():
    ours = algorithms.build_weighted_fed_avg(model(), optimizers.build_sgdm(0.1), seed=0)
    theirs = algorithms.build_weighted_fed_avg(model(), lambda p: optim.SGD(p, 0.1), seed=0)
    small.assert_same_bits(run(theirs, 2), run(ours, 2))


def test_a_weight_that_only_some_batches_use_is_refused_where_that_matters():
    def predict(weights, x, training):
        logits = small.predict((weights.trainable[:4], []), x, training)
        return logits * weights.trainable[4] if len(x) > 1 else logits

    def train(**options):
        uneven = small.network(initial_weights=(WEIGHTS, []), predict_on_batch_fn=predict)
        process = algorithms.build_weighted_fed_avg(uneven, lambda p: optim.SGD(p, 0.1, **options))
        return run(process, 1, small.clients(1, 8)).global_model_weights.trainable[4]

    assert np.all(train() != 1)
    with pytest.raises(ModelError, match=r"trainable\[4\] has a gradient with x float32\[4, 13\]"):
        train(momentum=0.9)


def module():
    torch.manual_seed(0)
    net = torch.nn.Sequential(
        torch.nn.Linear(small.FEATURES, 5), torch.nn.Tanh(), torch.nn.Linear(5, small.CLASSES)
    )
    net[0].bias.requires_grad_(False)
    return net


@pytest.mark.parametrize("form", ["instance", "no arguments", "closure"])
def test_an_optimizer_may_name_the_parameters_of_the_module(form):
    def make():
        groups = [{"params": net[0].parameters()}, {"params": [net[2].weight], "lr": 0.3}]
        return optim.SGD(groups, lr=0.1, momentum=0.5, weight_decay=0.1)

    net = module()
    given = {"instance": make(), "no arguments": make, "closure": lambda params: make()}[form]
    process = algorithms.build_weighted_fed_avg(
        models.from_torch_module(net, F.cross_entropy), given
    )
    trained = module()
    process.get_model_weights(run(process, 1, CLIENTS[:1])).assign_weights_to(trained)

    optimizer = make()
    for x, y in CLIENTS[0]:
        optimizer.zero_grad()
        F.cross_entropy(net(torch.tensor(x)), torch.tensor(y)).backward()
        optimizer.step()
    torch.testing.assert_close(trained.state_dict(), net.state_dict(), rtol=0, atol=1e-5)


class Preset(optim.SGD):
    def __init__(self, params):
        super().__init__(params, lr=0.1, momentum=0.5)


class Clipping(optim.SGD):
    def step(self, closure=None):
        torch.nn.utils.clip_grad_norm_(self.param_groups[0]["params"], 1.0)
        return super().step(closure)


def test_a_subclass_that_keeps_the_step_is_its_base():
    state = run(algorithms.build_weighted_fed_avg(model(), Preset), 1, CLIENTS[:1])
    assert_close(state, train_client(WEIGHTS, Preset, CLIENTS[0]))


def after(change):
    def make(params):
        optimizer = optim.Adam(params)
        change(optimizer)
        return optimizer

    return make


def take_a_step(optimizer):
    for parameter in optimizer.param_groups[0]["params"]:
        parameter.grad = torch.ones_like(parameter)
    optimizer.step()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (Clipping, "Clipping overrides the step of torch.optim.SGD"),
        (optim.LBFGS, "LBFGS is not supported.*AdamW"),
        (lambda p: optim.SGD(p, differentiable=True), r"SGD\(differentiable=True\)"),
        (after(lambda o: optim.lr_scheduler.StepLR(o, 1)), "scheduler.*set_hparams"),
        (after(lambda o: o.register_step_post_hook(print)), "step hook"),
        (after(take_a_step), "already taken steps"),
        (lambda: optim.SGD(module().parameters()), r"shape \(5, 13\) that is not one of"),
        (lambda params: optimizers.build_sgdm(), "must return a torch optimizer"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(make, message):
    with pytest.raises(ModelError, match=message):
        algorithms.build_weighted_fed_avg(model(), make)


def test_torchs_compiler_is_not_imported_and_torch_is_left_as_it_was():
    code = """if True:
        import sys, numpy as np, torch
        from fedlane.learning import algorithms, losses, models
        method = torch.optim.Optimizer.add_param_group
        model = models.FunctionalModel(([np.ones(1)], []), max, losses.Huber())
        algorithms.build_weighted_fed_avg(model, torch.optim.Adam)
        print("torch._dynamo" in sys.modules, torch.optim.Optimizer.add_param_group is method)
    """
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.stdout.split() == ["False", "True"], result.stderr

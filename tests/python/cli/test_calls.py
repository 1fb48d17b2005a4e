"""Calls written as text, and the names that they reach."""

import enum
import inspect
import types

import pytest

import fedlane as fl
from cli.common import PATIENTS
from fedlane._src.cli import catalog, messages
from fedlane._src.recipes import calls


def value(text, kind="optimizers"):
    return catalog.interpreter(kind, text).value(text)


def test_a_call_gives_what_python_would():
    adam = fl.learning.optimizers.build_adam
    assert repr(value("adam(1e-3, beta_1=1/2)")) == repr(adam(1e-3, beta_1=0.5))
    assert repr(value("build_adam(0.1)")) == repr(adam(0.1))
    assert repr(value("sgdm")) == repr(fl.learning.optimizers.build_sgdm())
    assert value("ClientWeighting.UNIFORM", "others") is fl.learning.ClientWeighting.UNIFORM
    assert value("[1, -2.5, ('a', None), {0: True}]", "others") == [1, -2.5, ("a", None), {0: True}]
    schedule = value("lambda r: 0.1 * 0.5 ** (r // 2) if r < 9 else max(0, -1)", "others")
    assert [schedule(r) for r in (0, 1, 2, 9)] == [0.1, 0.1, 0.05, 0]


@pytest.mark.parametrize(
    "text",
    [
        "__import__('os')",
        "sgdm(open('file', 'w'))",
        "sgdm(sgdm.__globals__)",
        "sgdm(Optimizer.__init__)",
        "sgdm(sgdm().hparams)",
        "sgdm((lambda x: x)(1))",
        "sgdm([x for x in (1, 2)])",
        "sgdm(f'{1}')",
        "sgdm(*[1])",
        "sgdm(**{'learning_rate': 1})",
        "sgdm('a' * 10)",
        "sgdm(9**9**9**9)",
        "sgdm(1/0)",
        "sgdm(run)",
        "sgdm(1",
        "sgdm(" + "-" * 3000 + "1)",
    ],
    ids=lambda text: text[:30],
)
def test_all_else_is_refused(text):
    with pytest.raises(calls.CallError):
        value(text)


def test_every_public_builder_is_listed(fedlane):
    listed = fedlane("list").out
    for module in fl.learning.optimizers, fl.simulation.samplers, fl.simulation.partitioners:
        for name in module.__all__:
            # That one takes a user's function.
            if inspect.isfunction(getattr(module, name)) and name != "build_optimizer":
                assert f"\n  {name.removeprefix('build_')}(" in listed
    assert "weighted_fed_avg(" in listed
    assert "fed_eval" not in listed
    assert "dirichlet(num_clients, alpha=0.5" in fedlane("list partitioners").out
    assert "NIID-Bench" in fedlane("list dirichlet").out
    assert "did you mean 'samplers'" in fedlane("list sampler", 2).err


@pytest.fixture
def added_names(monkeypatch):
    """Exports names with signatures of their own. The builders record what they are given."""
    seen = {}
    fed_avg = fl.learning.algorithms.build_weighted_fed_avg
    sgdm = fl.learning.optimizers.build_sgdm

    def build_with_strength(
        model_fn, strength, client_optimizer_fn, server_optimizer_fn=None, model_aggregator=None
    ):
        seen.update(strength=strength, aggregator=model_aggregator, server=server_optimizer_fn)
        return fed_avg(model_fn, client_optimizer_fn)

    def build_server_only(model_fn, server_optimizer_fn=None, *, seed=None):
        seen.update(seed=seed)
        return fed_avg(model_fn, sgdm(), server_optimizer_fn, seed=seed)

    def build_with_base(model_fn, base_optimizer, server_optimizer):
        seen.update(base=repr(base_optimizer), server=repr(server_optimizer))
        return fed_avg(model_fn, base_optimizer, server_optimizer)

    def build_with_rates(model_fn, client_learning_rate_fn, client_optimizer_fn):
        seen.update(third=repr(client_optimizer_fn(client_learning_rate_fn(3))))
        return fed_avg(model_fn, sgdm())

    class Factory(str):
        @classmethod
        def fixed(cls, noise):
            return cls(f"noise {noise}")

    def export(module, **names):
        for name, item in names.items():
            monkeypatch.setattr(module, name, item, raising=False)
        monkeypatch.setattr(module, "__all__", list({*module.__all__, *names}))

    builders = build_with_strength, build_server_only, build_with_base, build_with_rates
    export(fl.learning.algorithms, **{builder.__name__: builder for builder in builders})
    aggregators = types.ModuleType("aggregators")
    aggregators.__all__ = []
    export(aggregators, Factory=Factory, wrapping_factory=lambda norm, inner: (norm, inner))
    export(fl, aggregators=aggregators)
    export(fl.learning, preset_aggregator=lambda zeroing=True: f"preset {zeroing}")
    export(fl.simulation, Pace=enum.Enum("Pace", "SLOW"))
    return seen


def test_any_public_name_is_reachable_without_being_listed(fedlane, added_names):
    def run(name, flags):
        added_names.clear()
        fedlane(f"{PATIENTS} --rounds 1 --out {name} {flags}")
        return added_names

    nested = "--aggregator 'wrapping_factory(1.0, Factory.fixed(noise=2))'"
    assert run("a", f"--algorithm 'with_strength(0.1)' {nested}") == {
        "strength": 0.1,
        "aggregator": (1.0, "noise 2"),
        "server": None,
    }
    seen = run(
        "b", "--algorithm 'with_strength(strength=Pace.SLOW)' --aggregator preset_aggregator"
    )
    assert (seen["strength"].name, seen["aggregator"]) == ("SLOW", "preset True")
    assert run("c", "--algorithm server_only --seed 4") == {"seed": 4}
    sgdm = fl.learning.optimizers.build_sgdm
    assert run("d", "--algorithm with_base --learning-rate 0.25") == {
        "base": repr(sgdm(0.25)),
        "server": repr(sgdm(1.0)),
    }
    assert run("e", "--algorithm 'with_rates(lambda r: 0.5 ** r)'") == {"third": repr(sgdm(0.125))}
    assert "Factory.fixed(noise)" in fedlane("list aggregators").out

    error = fedlane(f"{PATIENTS} --out f --algorithm server_only --learning-rate 1", 2).err
    assert "server_only takes no --client-optimizer" in error
    error = fedlane(f"{PATIENTS} --out f --algorithm with_strength", 2).err
    assert "'strength'" in error


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("pass label_column, a name", "pass --label-column, a name"),
        ("no header; pass header=False.", "no header; pass --no-header."),
        ('pass task="regression", or decimal=","', 'pass --task "regression", or --decimal ","'),
        ("decimal= must be", "--decimal must be"),
        ("pass drop_columns=['a', 'b']", "pass --drop-columns 'a' 'b'"),
        ("the client's column 'label_column'", "the client's column 'label_column'"),
        ("a/label_column, label_column.csv", "a/label_column, label_column.csv"),
        ("use read(x, header=True)", "use read(x, header=True)"),
    ],
)
def test_keywords_become_flags(message, expected):
    keys = "label_column", "header", "task", "decimal", "drop_columns"
    assert messages.with_flags(message, {key: messages.flag(key) for key in keys}) == expected

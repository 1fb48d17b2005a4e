"""Damaged copies of valid requests for every op and part. The worker refuses them or runs them.

FEDLANE_DAMAGE_SCALE multiplies the number of copies, for a longer search under a sanitizer.
"""

import math
import os
import random

import numpy as np
import pytest

import fedlane as fl
from core.common import at_clients, build_fed_avg
from fedlane._native import fedlane_pb2 as pb
from learning.every_algorithm import CASES
from runtime import damage, raw
from runtime.processes import probe, standalone, wait_until
from runtime.raw import floats, node
from runtime.samples import CALLS, SGD, round_of, small_cohort, small_model

SCALE = int(os.environ.get("FEDLANE_DAMAGE_SCALE", "1"))


@pytest.fixture(scope="module")
def worker():
    with standalone("--memory-limit", "256M", "--threads", "2") as worker:
        yield worker


@pytest.fixture
def caller(worker):
    with raw.Caller(worker.address) as caller:
        yield caller
        wait_until(lambda: caller.describe().claimed_bytes == 0)


@pytest.fixture(scope="module")
def words():
    report = probe()
    return {kind: ["", "/", *report[kind]] for kind in ("ops", "parts")}


def resize(graph, old, new):
    """Changes a size wherever it stands, so that the shapes may still agree."""
    lists = [type.shape for type in graph.inputs]
    for each in graph.nodes:
        for name, attribute in each.attributes.items():
            if attribute.HasField("graph"):
                resize(attribute.graph, old, new)
            elif name.endswith(("shape", "sizes", "window")):
                lists.append(attribute.ints.values)
            elif name in ("length", "extent", "groups") and attribute.integer == old:
                attribute.integer = new
    for values in lists:
        values[:] = [new if value == old else value for value in values]


def differentiate(graph, op, result, rank):
    """Has it give the gradient of its result's sum, by its first input."""
    has_two_outputs = op in ("max_pool", "optimizer_step", "scan") or op.endswith("cross_entropy")
    total = result + 1 + has_two_outputs
    graph.nodes.extend([node("reduce_sum", result, axes=range(rank)), node("gradient", total, 0)])
    graph.outputs.append(total + 1)


def test_every_op_has_a_call(words):
    assert {op for op, _, _ in CALLS} == set(words["ops"][2:])


@pytest.mark.parametrize("number", range(len(CALLS)), ids=[op for op, _, _ in CALLS])
def test_damaged_call_of_an_op(caller, words, number):
    op, inputs, attributes = CALLS[number]
    rng, result = random.Random(number), len(inputs)
    call = node(op, *range(result), **attributes)
    if op == "optimizer_step":
        call.attributes["optimizer"].part.CopyFrom(SGD)
    valid = pb.Graph(inputs=inputs, nodes=[call], outputs=[result])
    answer = caller.converse(round_of(valid, rng, False))[-1].result
    assert answer.outputs

    refusals = []
    for _ in range((30 if attributes else 10) * SCALE):
        graph = pb.Graph.FromString(valid.SerializeToString())
        if inputs and rng.random() < 0.6:
            old = rng.choice([*rng.choice(inputs).shape, 1])
            resize(graph, old, rng.choice([0, 0, 1, 1, 2, 7, 33, 2**15, 2**30]))
        if rng.random() < 0.6:
            damage.change_a_field(graph, rng, words["ops"])
        if inputs and rng.random() < 0.5:
            differentiate(graph, op, result, len(answer.outputs[0].type.shape))
        refusals.append(damage.is_refused(caller, round_of(graph, rng, rng.random() < 0.5)))
    assert any(refusals)


def check_damaged_copies(caller, streams, seed, count, words):
    rng, refused = random.Random(seed), 0
    for requests in streams:
        caller.rename()
        assert not any(reply.HasField("failure") for reply in caller.converse(requests))
        for _ in range(count * SCALE):
            refused += damage.is_refused(caller, damage.damaged(requests, rng, words["parts"]))
    assert refused > 0


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if not case.needs_torch])
def test_damaged_round_of_an_algorithm(worker, caller, words, name):
    with damage.recording() as streams, fl.backends.remote(worker.address):
        process = CASES[name].make(small_model())
        process.next(process.initialize(), small_cohort())
    check_damaged_copies(caller, streams, name, 15, words)


def test_damaged_federated_computations(worker, caller, words):
    @fl.federated_computation(at_clients(fl.TensorType(np.float32, (2, 2))))
    def merges(x):
        matmul = fl.computation(lambda a, b: a @ b)
        product = fl.federated_aggregate(x, np.eye(2), matmul, matmul, lambda m: m.T)
        return product, fl.federated_max(x), fl.federated_map(fl.computation(lambda m: -m), x)

    cohort = list(small_cohort().values())
    optimizer = fl.learning.optimizers.build_adam(0.1)
    fed_avg = build_fed_avg(small_model(), cohort[0].element_spec, optimizer)
    with damage.recording() as streams, fl.backends.remote(worker.address):
        merges(np.ones((5, 2, 2), np.float32))
        fed_avg.next(fed_avg.initialize(), cohort)
    check_damaged_copies(caller, streams, 0, 400, words)


@pytest.mark.parametrize("name", ["fed_avg", "aggregator-median"])
def test_damaged_split_round(worker, caller, words, name):
    process = CASES[name].make(small_model())
    state = process.initialize()
    with damage.recording() as streams, fl.backends.remote(worker.address):
        process.next(state, small_cohort())
    (whole, payload), *code, rows = next(iter(streams))
    start, cut = whole.start, whole.start.cohort_words * 8
    requests = [
        (raw.start(program=start.program, steps=start.steps, split_clients=5), b""),
        *code,
        (pb.Request(inputs=pb.Inputs(inputs=start.inputs)), payload[cut:]),
        (pb.Request(work=pb.Work(cohort_words=start.cohort_words)), payload[:cut]),
        rows,
        (pb.Request(hand_over=pb.HandOver(max_bytes=1)), b""),
    ]
    handed = next(reply for reply in caller.converse(requests) if reply.HasField("subtrees"))
    requests += [
        (pb.Request(subtrees=handed.subtrees), handed.chunk),
        (pb.Request(finish=pb.Finish()), b""),
    ]
    check_damaged_copies(caller, [requests], name, 200, words)


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("initial_estimate", 0.0),
        ("initial_estimate", math.inf),
        ("target_quantile", 1.5),
        ("target_quantile", math.nan),
        ("learning_rate", -1.0),
        ("multiplier", 0.0),
        ("increment", math.nan),
    ],
)
def test_quantile_option_out_of_range(caller, option, value):
    options = {"initial_estimate": 1.0, "target_quantile": 0.5, "learning_rate": 0.2}
    options |= {"multiplier": 1.0, "increment": 0.0, "geometric_update": 1, option: value}
    quantile = pb.Part(
        name="quantile",
        scope="quantile",
        options=node("", **options).attributes,
        children=[pb.Part(name="sum")],
    )
    part = pb.PartProgram(aggregator=pb.Part(name="estimate", children=[quantile]))
    part.values.append(floats())
    assert option in caller.complaint(raw.start(), pb.Request(program=pb.Program(part=part)))

"""The graph that a trace records."""

import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from fedlane import nn, ops
from fedlane._src.tracing import trace as trace_module
from fedlane._src.tracing.evaluate import evaluate
from fedlane._src.tracing.trace import Trace, is_tracing
from fedlane.errors import ModelError
from ops.harness import assert_matches, floats, inputs_like, ints, traced_ops


def test_inputs_come_first_in_call_order_and_dead_nodes_are_dropped():
    with Trace() as trace:
        (x,) = inputs_like(trace, floats(2))
        unused, y = ops.sin(x), ops.exp(x)
        (late,) = inputs_like(trace, floats(3, 2))
        z = late * y
    graph = trace.graph([z, x])
    assert [list(value.shape) for value in graph.inputs] == [[2], [3, 2]]
    assert [(n.op, list(n.inputs)) for n in graph.nodes] == [("exp", [0]), ("multiply", [1, 2])]
    assert list(graph.outputs) == [3, 0]
    assert [node.op for node in trace.graph([unused]).nodes] == ["sin"]


def test_dependence_and_producers():
    with Trace() as trace:
        x, other = inputs_like(trace, floats(2), floats(2))
        y = ops.softmax(x)
        assert trace.depends_on(y.argmax(), x)
        assert trace.depends_on(x, x)
        assert not trace.depends_on(y, other)
        op, (operand,) = trace.producer(y)
        assert op == "softmax" and operand is x
        assert trace.producer(x) is None


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: x.reshape(x.shape)[...].astype(float).transpose(0, 1, 2), []),
        (lambda x: x.reshape(-1).reshape(6, 4)[None], ["reshape"]),
        (lambda x: x[:, 1:, ::-2], ["slice"]),
        (lambda x: x[:, [2, -1]], ["gather"]),
        (lambda x: x.ravel()[x.argmax()], ["reshape", "reshape", "argmax", "gather"]),
        (lambda x: x**2, ["multiply"]),
        (lambda x: x**4, ["multiply", "multiply"]),
        (lambda x: x / 255, ["divide"]),
        (lambda x: ops.pad(x, 1), ["unslice"]),
        (lambda x: x @ floats(4, 5), ["reshape", "matmul", "reshape"]),
        (lambda x: ops.einsum("bqd,bkd->bqk", x, x), ["matmul"]),
        (
            lambda x: nn.relu(nn.dense(floats(2, 3), floats(3, 4), floats(4))),
            ["matmul", "add", "relu"],
        ),
    ],
)
def test_common_code_takes_few_ops(function, expected):
    assert traced_ops(function, floats(2, 3, 4)) == expected


def test_constants_are_snapshots():
    def function(x):
        array = np.float32([1, 2])
        before = x * array
        array[:] = 7
        return before, x * array

    before, after = evaluate(function, 1.0)
    assert_matches(before, [1.0, 2.0])
    assert_matches(after, [7.0, 7.0])


def test_negative_zero_is_a_constant_of_its_own():
    assert evaluate(lambda x: (x / 0.0, x / -0.0), 1.0) == (np.inf, -np.inf)


def test_fills_and_repeated_constants_take_no_room():
    table = ints(1000)
    with Trace() as trace:
        outputs = [ops.zeros((10_000, 10_000)), ops.asarray(np.full((500, 500), 2.5))]
        outputs += [ops.asarray(table.copy()) for _ in range(10)]
    assert table.nbytes < trace.graph(outputs).ByteSize() < table.nbytes + 300


def test_a_constant_that_is_almost_a_fill_keeps_its_values():
    for position in (0, 50, 99):
        array = np.ones(100)
        array[position] = 2
        assert_matches(ops.asarray(array), array)


def test_a_huge_constant_is_refused_before_it_is_copied():
    huge = np.broadcast_to(np.arange(2**15), (2**15, 2**15))
    with Trace(), pytest.raises(ModelError, match=r"1 GiB.*non-trainable weights"):
        ops.asarray(huge)


def test_the_limit_is_on_all_constants_together(monkeypatch):
    monkeypatch.setattr(trace_module, "MAX_CONSTANT_BYTES", 1000)
    with Trace():
        ops.asarray(floats(200))
        with pytest.raises(ModelError, match="1,600 bytes"):
            ops.asarray(floats(200, seed=1))


def test_a_trace_is_freed_without_waiting_for_the_garbage_collector():
    with Trace() as trace:
        ops.exp(ops.asarray(floats(9)))
    watcher = weakref.ref(trace)
    del trace
    assert watcher() is None


def test_traces_nest_and_an_error_closes_them():
    def outer(x):
        inner = evaluate(lambda y: y + 1, 2)
        with pytest.raises(ModelError, match="another trace, which is still open"):
            evaluate(lambda y: y + x, 2)
        return x * inner

    assert evaluate(outer, 5) == 15
    assert not is_tracing()


def test_a_trace_belongs_to_its_thread():
    with Trace() as trace, ThreadPoolExecutor(1) as pool:
        (x,) = inputs_like(trace, floats(2))
        assert_matches(pool.submit(ops.add, 1, 2).result(), 3)
        with pytest.raises(ModelError, match="another thread"):
            pool.submit(ops.exp, x).result()


@pytest.mark.parametrize(
    "use", [lambda x: x + 1, ops.asarray, lambda x: x[...], lambda x: evaluate(lambda: x)]
)
def test_a_leaked_tensor_is_refused(use):
    with Trace() as trace:
        (leaked,) = inputs_like(trace, floats(2))
    with pytest.raises(ModelError, match=r"leaked.*non-trainable weight"):
        use(leaked)
    with Trace(), pytest.raises(ModelError, match="leaked"):
        use(leaked)


def test_a_long_unrolled_loop_runs():
    def count(x):
        for _ in range(3000):
            x = x * x.max() / x.min()
        return x.sum()

    assert evaluate(ops.value_and_grad(count), np.ones(1))[0] == 1

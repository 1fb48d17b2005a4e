"""A tensor's operators, methods and dtypes, and NumPy's functions on it."""

import copy
import operator

import numpy as np
import pytest

from fedlane import ops
from fedlane._src.tracing.evaluate import evaluate
from ops.harness import Case, assert_matches, bools, floats, ints, positive

ARITHMETIC = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow"]
COMPARISONS = ["lt", "le", "gt", "ge", "eq", "ne"]


def check(function, *args):
    """The same code must mean the same on tensors as on arrays."""
    Case(function, function, args).check_value()


@pytest.mark.parametrize("name", ARITHMETIC + COMPARISONS)
@pytest.mark.parametrize("x", [positive(2, 3), ints(2, 3, low=1, high=4)], ids=["float", "int"])
def test_an_operator_takes_any_kind_of_operand_on_either_side(name, x):
    apply = getattr(operator, name)
    others = [2, 1.5, True, np.float64(1.5), np.int64(2), np.uint8([1, 2, 3]), positive(3, seed=1)]
    others += [[1, 2, 3], np.array(2.0)]
    check(lambda x: [(apply(x, other), apply(other, x)) for other in others], x)
    check(apply, x, ints(3, low=1, high=4))


@pytest.mark.parametrize("apply", [operator.and_, operator.or_, operator.xor])
def test_bitwise_operators(apply):
    others = [True, 6, bools(5, seed=1), ints(5, seed=1)]
    for x in (bools(5), ints(5)):
        check(lambda x: [(apply(x, other), apply(other, x), ~x) for other in others], x)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (-x, +x, abs(x), divmod(x, 0.7), divmod(5, x)),
        lambda x: (x @ np.ones((4, 2)), np.ones((2, 3), np.int64) @ x),
        lambda x: (x.T, x.transpose(), x.transpose(1, 0, 2), x.transpose((2, 0, 1))),
        lambda x: (x.reshape(-1), x.reshape(4, 6), x.reshape((4, -1)), x.ravel(), x.flatten()),
        lambda x: (x.sum(), x.mean(1), x.max(axis=(0, 1)), x.min(0, keepdims=True), x.prod(2)),
        lambda x: (x.var(), x.std(0), x.argmax(1), x.argmin(), x.cumsum(1), x.argsort()),
        lambda x: ((x > 0).any(0), (x > 0).all(), (x > 0).sum(), (x > 0).mean(), 1 - (x > 0)),
        lambda x: (x.astype(int), x.clip(-1, 1), x.clip(min=0), x.round(1), x.copy()),
        lambda x: (x[:1].squeeze(), x.swapaxes(0, 2), x.repeat(2, 0), x.take([1], 2)),
        lambda x: (x.diagonal(), x.dot(x[0, 0])),
        lambda x: (list(x), sum(x), list(reversed(x)), len(x), x.size, x.ndim, x.shape),
        lambda x: (np.exp(x), np.abs(x), np.maximum(0, x), np.rint(x), np.isnan(x)),
        lambda x: (np.sum(x, axis=1), np.mean(x), np.amax(x, 0), np.linalg.norm(x, axis=1)),
        lambda x: (np.where(x > 0, x, 0), np.clip(x, 0, 1), np.stack([x, x]), np.zeros_like(x)),
        lambda x: (np.einsum("abc,abd->cd", x, x), np.shape(x), np.ndim(x), np.size(x, 1)),
        lambda x: (x[np.arange(2), x.sum(2).argmax(1)], copy.deepcopy([x])),
    ],
)
def test_numpy_code_runs_unchanged(function):
    check(function, floats(2, 3, 4))


def test_matrix_transpose_and_the_builtin_round():
    x = floats(2, 3, 4)
    transposed, rounded = evaluate(lambda x: (x.mT, round(x, 1)), x)
    assert_matches(transposed, x.swapaxes(1, 2))
    assert_matches(rounded, x.round(1))


def test_augmented_assignment_rebinds_and_leaves_the_tensor_alone():
    def function(x):
        y = x
        y += 1
        return x, y

    assert evaluate(function, 2) == (2, 3)


@pytest.mark.parametrize("dtype", ["f2", "f8", ">f4", "i1", "i8", "u1", "u4", "u8", "?"])
def test_every_real_dtype_narrows_as_input_and_as_constant(dtype):
    x = np.array([[0, 1, 100], [3, 0, 1]], dtype).T
    for result in evaluate(lambda traced: (traced, ops.asarray(x)), x):
        assert_matches(result, x)


def test_pixels_do_not_wrap_around():
    assert_matches(evaluate(lambda x: x + x, np.uint8([200])), [400])


def test_a_wide_integer_may_meet_a_float():
    assert_matches(evaluate(lambda x: x * 2**40 + np.int64([2**41]), 1.0), [3.0 * 2**40])


def test_a_tensor_is_hashable_and_is_not_none():
    def function(x):
        assert {x: 1}[x] == 1
        assert x not in (None, "auto")
        assert f"{x}" == "Tensor(shape=(2,), dtype=float32)"
        return x

    evaluate(function, floats(2))


def test_outside_a_trace_ops_compute_at_once():
    large = floats(300, 301)
    assert_matches(ops.matmul(large, large.T), large.astype(float) @ large.T, tolerance=1e-4)
    assert_matches(ops.add(1, [2, 3]), [3, 4])
    values, positions = ops.top_k([1, np.nan, 3, 3], 3)
    assert_matches(values, [np.nan, 3, 3])
    assert_matches(positions, [1, 2, 3])

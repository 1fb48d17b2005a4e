"""Seeded random indexing keys, einsums and whole programs, against NumPy."""

import numpy as np
import pytest

from fedlane import ops
from ops.harness import Case, floats


def pick(generator, options):
    return options[generator.integers(len(options))]


def random_key(generator, shape):
    """Any mixture of integers, slices, index arrays, None and Ellipsis."""
    index_shape = pick(generator, [(3,), (2, 3), (0,)])

    def item(size):
        kind = generator.integers(3) if size else 0
        if kind == 0:
            start, stop = (pick(generator, [None, None, *range(-6, 7)]) for _ in range(2))
            return slice(start, stop, pick(generator, [None, None, 2, 3, -1, -2]))
        if kind == 1:
            return int(generator.integers(-size, size))
        own_shape = pick(generator, [index_shape, index_shape[-1:], (1,), ()])
        return np.asarray(generator.integers(-size, size, own_shape), np.int32)

    key = [item(size) for size in shape]
    start, end = sorted(generator.integers(len(shape) + 1, size=2))
    key = pick(generator, [key, key[:end], [*key[:start], ..., *key[end:]]])
    for _ in range(generator.integers(3)):
        key.insert(generator.integers(len(key) + 1), None)
    return tuple(key)


@pytest.mark.parametrize("seed", range(30))
def test_indexing_follows_numpy(seed):
    generator = np.random.default_rng(seed)
    for _ in range(10):
        shape = generator.choice([0, 1, 2, 3, 3, 4, 4, 5], generator.integers(1, 5))
        x, key = floats(*shape), random_key(generator, shape)

        def with_traced_arrays(x, key):
            return x[key]

        def with_constant_arrays(x, key=key):
            return x[key]

        for function, args in ((with_traced_arrays, (x, key)), (with_constant_arrays, (x,))):
            case = Case(function, function, args)
            case.check_value()
            case.check_gradient()


@pytest.mark.parametrize(
    "key",
    [
        np.array([True, False, True]),
        (slice(None), floats(4, 5) > 0),
        ([0, 2], slice(None), [True, False, False, True, False]),
        (0, slice(None), [1, 2]),
        (slice(None), [1, 2], ..., [0, 4]),
        (np.int64(-1), np.uint8([3, 0])),
        (range(3), [[0], [1]]),
        [],
        (),
        slice(None, None, 10**30),
    ],
    ids=lambda key: " ".join(str(key).split())[:40],
)
def test_constant_masks_lists_and_other_keys(key):
    case = Case(lambda x: x[key], lambda x: x[key], (floats(3, 4, 5),))
    case.check_value()
    case.check_gradient()


def random_einsum(generator):
    sizes = dict(zip("abcdE", generator.integers(1, 4, 5), strict=True))
    unnamed = pick(generator, [None, None, (2,), (2, 3)])
    terms, operands = [], []
    for seed in range(generator.integers(1, 5)):
        labels = list(generator.choice(list(sizes), generator.integers(4)))
        own = {label: 1 if generator.random() < 0.1 else sizes[label] for label in sizes}
        shape = [own[label] for label in labels]
        if unnamed:
            at = generator.integers(len(labels) + 1)
            labels.insert(at, "...")
            shape[at:at] = [pick(generator, [1, n, n]) for n in unnamed[generator.integers(3) :]]
        terms.append("".join(labels))
        operands.append(floats(*shape, low=-1, high=1, seed=seed))
    subscripts = ",".join(terms)
    if generator.random() < 0.7:
        output = [label for label in sizes if label in subscripts and generator.random() < 0.5]
        subscripts += "->" + "".join(generator.permutation(output + ["..."] * bool(unnamed)))
    return subscripts, *operands


@pytest.mark.parametrize("seed", range(30))
def test_einsum_follows_numpy(seed):
    generator = np.random.default_rng(seed)
    for _ in range(5):
        case = Case(ops.einsum, np.einsum, random_einsum(generator))
        case.check_value()
        case.check_gradient()


# Each maps matrices of one shape to another, and keeps them of moderate size.
STEPS = [
    lambda a, b: a + b,
    lambda a, b: np.tanh(a * b),
    lambda a, b: np.sin(a) - 0.5 * b,
    lambda a, b: a / (1 + b * b),
    lambda a, b: a - b.mean(0),
    lambda a, b: a * np.cos(b.mean(1, keepdims=True)),
    lambda a, b: a + b.mean(),
    lambda a, b: np.tanh((a @ b.T) @ a / a.size + b[0]),
    lambda a, b: np.tanh(b @ (a.T @ b) / a.size),
    lambda a, b: a[::-1] * np.sin(b[:, :1]),
    lambda a, b: np.concatenate([a[1:], b[:1]]),
    lambda a, b: a.T.reshape(a.shape) + 0.25 * b,
    lambda a, b: np.cumsum(a, 1) / a.shape[1] - b,
    lambda a, b: np.where(np.arange(a.shape[1]) % 3 == 0, a, b),
    lambda a, b: np.broadcast_to(a[-1], b.shape),
    lambda a, b: a,
]


@pytest.mark.parametrize("seed", range(60))
def test_a_program_that_reuses_its_values_survives_fusion_and_memory_planning(seed):
    generator = np.random.default_rng(seed)
    shape = pick(generator, [(1, 1), (3, 5), (4, 4), (2, 17), (9, 1), (37, 67), (3, 1500)])
    plan = [(pick(generator, STEPS), *generator.integers(n, size=2)) for n in range(2, 16)]
    outputs = [15, *generator.integers(16, size=3)]

    def program(*inputs):
        values = list(inputs)
        for step, i, j in plan:
            values.append(step(values[i], values[j]))
        return [values[i] for i in outputs]

    inputs = tuple(floats(*shape, low=-1, high=1, seed=i) for i in range(2))
    case = Case(program, program, inputs)
    case.check_value()
    if inputs[0].size < 50:
        case.check_gradient()

"""Compares a traced function, run in the worker, with a float64 NumPy version of it."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from fedlane import ops
from fedlane._src import structure
from fedlane._src.specs import TensorType
from fedlane._src.tracing.evaluate import evaluate
from fedlane._src.tracing.trace import Trace

NARROWED = {"f": np.float32, "i": np.int32, "u": np.int32, "b": np.bool_}


def floats(*shape, low=-2.0, high=2.0, seed=0):
    """Shuffled values that keep their distance from each other, so that no step crosses a tie."""
    generator = np.random.default_rng([seed, *shape])
    count = int(np.prod(shape))
    spread = (generator.permutation(count) + generator.uniform(0.2, 0.8, count)) / max(count, 1)
    return np.asarray((low + (high - low) * spread).reshape(shape), np.float32)


def positive(*shape, seed=0):
    return floats(*shape, low=0.3, high=2.5, seed=seed)


def ints(*shape, low=-9, high=10, seed=0):
    return np.asarray(np.random.default_rng([seed, *shape]).integers(low, high, shape), np.int32)


def bools(*shape, seed=0):
    return np.asarray(ints(*shape, seed=seed) > 0)


def inputs_like(trace, *arrays):
    return [trace.input(TensorType(array.dtype, array.shape)) for array in arrays]


def traced_ops(function, *arrays):
    """The worker's ops that `function` turns into, constants aside."""
    with Trace() as trace:
        (trace.random_key,) = inputs_like(trace, np.zeros(2, np.int32))
        outputs, _ = structure.flatten(function(*inputs_like(trace, *arrays)))
    return [node.op for node in trace.graph(outputs).nodes if node.op != "constant"]


def assert_matches(actual, expected, tolerance=1e-5):
    """Same shape, NumPy's dtype once narrowed, and the same values within float32's rounding."""
    expected = np.asarray(expected)
    assert isinstance(actual, np.ndarray)
    assert (actual.shape, actual.dtype) == (expected.shape, NARROWED[expected.dtype.kind])
    if expected.dtype.kind != "f":
        np.testing.assert_array_equal(actual, expected)
        return
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=1.0)
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=0.1 * tolerance * scale)


@dataclass
class Case:
    """A call. The arrays among `args` are traced inputs, and everything else is static."""

    function: Callable
    reference: Callable
    args: tuple
    kwargs: dict = field(default_factory=dict)
    # False for inputs at a kink, a tie or a special value, where differences mean nothing.
    smooth: bool = True
    # Keyword arguments that are traced like `args`.
    traced_kwargs: dict = field(default_factory=dict)

    def __str__(self):
        def brief(x):
            if isinstance(x, np.ndarray):
                return f"{x.dtype.kind}{list(x.shape)}"
            return getattr(x, "__name__", x)

        words = [str(arg) for arg in structure.map_leaves(brief, self.args)]
        keywords = structure.map_leaves(brief, self.traced_kwargs | self.kwargs)
        words += [f"{name}={value}" for name, value in keywords.items()]
        return f"{self.function.__name__}({','.join(words)})".replace(" ", "").replace("'", "")

    @property
    def arrays(self):
        leaves, _ = structure.flatten((self.args, self.traced_kwargs))
        return [x for x in leaves if isinstance(x, np.ndarray)]

    @property
    def maps_floats_to_floats(self):
        return bool(self._variables() and _floats_in(self._expected()))

    @property
    def differentiable(self):
        return self.smooth and self.maps_floats_to_floats

    def traced(self, *arrays):
        return self._call(self.function, arrays)

    def check_value(self):
        actual, expected = evaluate(self.traced, *self.arrays), self._expected()
        assert len(actual) == len(expected)
        for got, wanted in zip(actual, expected, strict=True):
            assert_matches(got, wanted)

    def traced_gradient(self, *arrays):
        return ops.grad(self._traced_loss, self._variables())(*arrays)

    def check_gradient(self):
        actual = evaluate(self.traced_gradient, *self.arrays)
        self._compare(actual, self._reference_loss, step=1e-6, tolerance=1e-4)

    def check_second_derivative(self):
        """Checks the gradient of the derivative along one direction: a Hessian-vector product."""
        variables, step = self._variables(), 1e-4
        direction = {
            i: floats(*self.arrays[i].shape, low=-1, high=1, seed=i + 7) for i in variables
        }

        def traced_slope(*arrays):
            gradients = self.traced_gradient(*arrays)
            return sum((g * direction[i]).sum() for i, g in zip(variables, gradients, strict=True))

        def reference_slope(*arrays):
            def moved(by):
                return [
                    x + by * direction[i].astype(np.float64) if i in direction else x
                    for i, x in enumerate(arrays)
                ]

            rise = self._reference_loss(*moved(step)) - self._reference_loss(*moved(-step))
            return rise / (2 * step)

        actual = evaluate(ops.grad(traced_slope, variables), *self.arrays)
        self._compare(actual, reference_slope, step, tolerance=2e-4)

    def _compare(self, gradients, function, step, tolerance):
        for i, gradient in zip(self._variables(), gradients, strict=True):
            assert_matches(gradient, _differences(function, self._widened(), i, step), tolerance)

    def _variables(self):
        return [i for i, x in enumerate(self.arrays) if x.dtype.kind == "f"]

    def _widened(self):
        return [x.astype(np.float64) if x.dtype.kind == "f" else x for x in self.arrays]

    def _expected(self):
        with np.errstate(all="ignore"):
            return [np.asarray(y) for y in self._call(self.reference, self._widened())]

    def _call(self, function, arrays):
        leaves, layout = structure.flatten((self.args, self.traced_kwargs))
        remaining = iter(arrays)
        leaves = [next(remaining) if isinstance(x, np.ndarray) else x for x in leaves]
        args, kwargs = layout.unflatten(leaves)
        return structure.flatten(function(*args, **kwargs, **self.kwargs))[0]

    def _traced_loss(self, *arrays):
        return _loss(self.traced(*arrays))

    def _reference_loss(self, *arrays):
        return _loss([np.asarray(y) for y in self._call(self.reference, arrays)])


def _floats_in(outputs):
    return [y for y in outputs if y.dtype.kind == "f"]


def _loss(outputs):
    """Weighs every element differently, and is curved, so that linear ops have a Hessian too."""
    total = 0.0
    for i, y in enumerate(_floats_in(outputs)):
        weights = np.cos(np.arange(y.size) * 1.7 + i).reshape(y.shape)
        total = total + (weights * (y + 0.125 * y * y)).sum()
    return total


def _differences(function, arrays, position, step):
    """Central differences of a scalar function, by each element of one argument."""
    x = arrays[position]
    result = np.zeros(x.shape)
    for element in np.ndindex(x.shape):
        centre = x[element]
        for side in (1, -1):
            x[element] = centre + side * step
            result[element] += side * function(*arrays) / (2 * step)
        x[element] = centre
    return result

"""The traced value that Keras code sees, and conversions to and from it."""

from __future__ import annotations

import functools
import importlib
import math
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, NoReturn

import numpy as np

from fedlane import ops
from fedlane._src.keras_models import session
from fedlane._src.keras_models.session import Refusal
from fedlane._src.specs import Array
from fedlane._src.tracing import dtypes
from fedlane._src.tracing.tensor import Tensor
from fedlane._src.tracing.trace import current_trace
from fedlane.errors import ModelError

_LITERALS = (int, float, str, type(None))
_NARROW_FLOATS = ("float16", "bfloat16", "float8", "complex", "string")


class Backend(NamedTuple):
    """The backend that Keras runs on."""

    name: str
    keras: Any
    variable_type: type
    tensor_types: tuple[type, ...]
    dtypes: Mapping[str, Any]


@functools.cache
def backend() -> Backend:
    keras = importlib.import_module("keras")
    name, names = keras.backend.backend(), ("float32", "int32", "bool")
    if name not in ("jax", "tensorflow", "torch"):
        raise ModelError(
            f"Keras runs on its {name} backend. Set KERAS_BACKEND to tensorflow, jax or torch."
        )
    library = sys.modules[name]
    tensor_types: tuple[type, ...]
    if name in ("tensorflow", "torch"):
        own = {dtype: getattr(library, dtype) for dtype in names}
        tensor_types = (library.Tensor,)
        if name == "tensorflow":
            tensor_types += (library.Variable,)
    else:
        own = {dtype: np.dtype(dtype) for dtype in names}
        tensor_types = (library.Array,)
    # Not every variable is a keras.Variable: that is a subclass of the backend's own class.
    root = next(c for c in reversed(keras.Variable.__mro__) if "regularizer" in vars(c))
    return Backend(name, keras, root, tensor_types, own)


class StaticShape(tuple[int, ...]):
    """A shape that also answers as TensorFlow's and torch's do."""

    @property
    def rank(self) -> int:
        return len(self)

    ndims = rank

    def as_list(self) -> list[int]:
        return list(self)

    def num_elements(self) -> int:
        return math.prod(self)

    numel = num_elements

    def __getitem__(self, key: Any) -> Any:
        item = super().__getitem__(key)
        return StaticShape(item) if isinstance(key, slice) else item

    def __add__(self, other: Any) -> StaticShape:
        return StaticShape((*self, *other))

    concatenate = __add__

    def __radd__(self, other: Any) -> StaticShape:
        return StaticShape((*other, *self))

    def __eq__(self, other: object) -> bool:
        return tuple(self) == (tuple(other) if isinstance(other, list | tuple) else other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = tuple.__hash__


def _operator(name: str) -> Callable[..., Any]:
    def method(self: Traced, *others: Any) -> Any:
        result = getattr(self.tensor, name)(*unwrap(others))
        return result if result is NotImplemented else Traced(result)

    return method


def _needs_value(what: str) -> Callable[..., NoReturn]:
    def method(self: Traced, *args: Any, **kwargs: Any) -> NoReturn:
        raise Refusal(what)

    return method


_BINARY = "add sub mul truediv floordiv mod pow matmul and or xor".split()  # noqa: SIM905
_OTHER = "lt gt le ge eq ne neg pos abs invert round".split()  # noqa: SIM905
OPERATORS = [f"__{name}__" for name in (*_BINARY, *[f"r{name}" for name in _BINARY], *_OTHER)]
_READS = "reading a tensor's value in Python"


class Traced:
    """A `Tensor` in the guise of a backend tensor. Keras hangs masks on it, so each is new."""

    # NumPy then leaves `array + traced` to this class.
    __array_priority__ = 1000

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self.shape = StaticShape(tensor.shape)
        self.ndim = tensor.ndim
        self.dtype = backend().dtypes[tensor.dtype.name]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        from fedlane._src.keras_models import foreign  # It is built on this module.

        return foreign.tensor_attribute(self, name)

    def __fedlane_tensor__(self) -> Tensor:
        return self.tensor

    def __getitem__(self, key: Any) -> Traced:
        return Traced(_index(self.tensor, unwrap(key)))

    def __len__(self) -> int:
        return len(self.tensor)

    def __iter__(self) -> Iterator[Traced]:
        return map(Traced, self.tensor)

    def __repr__(self) -> str:
        return f"<traced {self.tensor}>"

    def __deepcopy__(self, memo: dict[int, Any]) -> Traced:
        return self

    __hash__ = object.__hash__
    __bool__ = _needs_value(
        "Python control flow that depends on a tensor's value (write keras.ops.where or cond)"
    )
    __float__ = __int__ = __index__ = _needs_value(f"{_READS}, as int() and float() do")
    item = numpy = tolist = _needs_value(f"{_READS}, as .numpy() and .item() do")
    __array__ = __tf_tensor__ = _needs_value(f"{_READS}, as np.asarray() does")
    __setitem__ = _needs_value("changing a tensor in place (write keras.ops.slice_update)")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        return wrap(self.tensor.__array_ufunc__(ufunc, method, *unwrap(args), **unwrap(kwargs)))

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return wrap(self.tensor.__array_function__(function, types, unwrap(args), unwrap(kwargs)))

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        from fedlane._src.keras_models.foreign import torch_calls

        return torch_calls.answer(function, args, kwargs or {})


for _name in OPERATORS:
    setattr(Traced, _name, _operator(_name))


def _index(x: Tensor, key: Any) -> Tensor:
    """`x[key]`, where a slice may also be `start : start + size` with a traced start."""
    items = list(key) if isinstance(key, tuple) else [key]
    if all(isinstance(item, slice) for item in items):
        for axis, item in enumerate(items):
            if (size := _window_size(item)) is not None:
                x, items[axis] = ops.take(x, item.start + np.arange(size), axis), slice(None)
        return x[tuple(items)]
    return x[key]


def _window_size(item: slice) -> int | None:
    if isinstance(item.start, Tensor) and isinstance(item.stop, Tensor) and item.step is None:
        trace = current_trace()
        op, operands = trace.producer(item.stop) or ("", ())
        if op == "add" and operands[0] is item.start:
            size = trace.constant_value(operands[1])
            return None if size is None else int(size)
    return None


def map_nested(function: Callable[[Any], Any], value: Any) -> Any:
    """Like `structure.map_leaves`, but quick, and for the containers that Keras tracks too."""
    if isinstance(value, _LITERALS):
        return value
    if isinstance(value, tuple | list):
        items = [map_nested(function, item) for item in value]
        if hasattr(value, "_fields"):
            kind: Any = type(value)
            return kind(*items)
        return tuple(items) if isinstance(value, tuple) else items
    if isinstance(value, dict):
        entries = {key: map_nested(function, item) for key, item in value.items()}
        return OrderedDict(entries) if isinstance(value, OrderedDict) else entries
    if isinstance(value, slice):
        return slice(*map_nested(function, (value.start, value.stop, value.step)))
    return function(value)


def wrap(value: Any) -> Any:
    """`value` as Keras code takes it: with a `Traced` in the place of each `Tensor`."""
    return map_nested(lambda leaf: Traced(leaf) if isinstance(leaf, Tensor) else leaf, value)


def unwrap(value: Any) -> Any:
    """`value` as `fl.ops` takes it: with `Tensor`s, and NumPy for the backend's constants."""
    return map_nested(_unwrap_leaf, value)


def is_traced(value: Any) -> bool:
    """Whether `value` holds anything that is not known until the worker runs."""
    if isinstance(value, _LITERALS):
        return False
    if isinstance(value, Traced | Tensor | backend().variable_type):
        return True
    if isinstance(value, tuple | list):
        return any(map(is_traced, value))
    if isinstance(value, dict):
        return any(map(is_traced, value.values()))
    return session.current().stored_in(value) is not None


def to_numpy(value: Any) -> Array:
    """The values of a real tensor or variable."""
    with session.suspended():
        return np.asarray(backend().keras.ops.convert_to_numpy(value))


def graph_dtype(dtype: Any) -> dtypes.DType | None:
    """The graph's dtype for one of Keras's or its backend's."""
    if dtype is None:
        return None
    name = backend().keras.backend.standardize_dtype(dtype)
    if name.startswith(_NARROW_FLOATS):
        raise Refusal(f"dtype {name}")
    return dtypes.narrow(name)


def as_tensor(value: Any, dtype: Any = None) -> Tensor:
    """One value that Keras code made, traced or not, as a `Tensor`."""
    return ops.asarray(unwrap(value), graph_dtype(dtype))


class _Masked(Tensor):
    """The same tensor of the trace, with the mask that Keras had attached to it."""

    __slots__ = ("_keras_mask",)
    _keras_mask: Tensor


def with_its_mask(output: Any) -> Tensor:
    """A model's output as a `Tensor` that metrics can still read the mask from."""
    tensor, mask = as_tensor(output), getattr(output, "_keras_mask", None)
    if mask is None:
        return tensor
    masked = object.__new__(_Masked)
    for slot in Tensor.__slots__:
        setattr(masked, slot, getattr(tensor, slot))
    masked._keras_mask = as_tensor(mask, "bool")
    return masked


def _unwrap_leaf(leaf: Any) -> Any:
    if isinstance(leaf, Traced):
        return leaf.tensor
    own = backend()
    if isinstance(leaf, own.variable_type):
        return session.current().value(leaf)
    if isinstance(leaf, own.tensor_types):
        variable = session.current().stored_in(leaf)
        if variable is not None:
            return session.current().value(variable)
        if getattr(leaf, "trainable", False) or getattr(leaf, "requires_grad", False):
            raise Refusal(f"a trainable {own.name} variable that is not a Keras weight")
        return to_numpy(leaf)
    if type(leaf).__name__ == "TensorShape":
        return tuple(leaf)
    return leaf

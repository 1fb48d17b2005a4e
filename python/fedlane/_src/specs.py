"""The types of arrays."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt

Array: TypeAlias = npt.NDArray[Any]

FLOAT32 = np.dtype(np.float32)
INT32 = np.dtype(np.int32)
BOOL = np.dtype(np.bool_)


class TensorType(NamedTuple):
    """A tensor as a graph holds it: float32, int32 or bool, with every dimension known."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]


@dataclass(frozen=True, init=False)
class TensorSpec:
    """The shape and dtype of an array. A dimension of `None` may have any size."""

    shape: tuple[int | None, ...]
    dtype: np.dtype[Any]
    name: str | None

    def __init__(
        self, shape: Iterable[int | None], dtype: Any = np.float32, name: str | None = None
    ) -> None:
        object.__setattr__(self, "shape", tuple(None if n is None else int(n) for n in shape))
        # TensorFlow's dtypes say which of NumPy's they are.
        object.__setattr__(self, "dtype", np.dtype(getattr(dtype, "as_numpy_dtype", dtype)))
        object.__setattr__(self, "name", name)

    def __repr__(self) -> str:
        return f"TensorSpec(shape={self.shape}, dtype={self.dtype})"

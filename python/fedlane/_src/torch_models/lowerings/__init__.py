"""torch's functions, written with `fl.ops`. Importing a module here fills the table."""

from fedlane._src.torch_models.lowerings import (  # noqa: F401
    activations,
    arithmetic,
    conversions,
    convolution,
    ctc,
    indexing,
    interpolation,
    joining,
    losses,
    normalization,
    pooling,
    products,
    random,
    recurrent,
    reductions,
    sorting,
)
from fedlane._src.torch_models.lowerings.table import LOWERINGS, Lowering

__all__ = ["LOWERINGS", "Lowering"]

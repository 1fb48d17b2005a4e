"""What the tracer knows of torch, for the documentation."""

from __future__ import annotations

import torch

from fedlane._src.torch_models import optimizers
from fedlane._src.torch_models.lowerings import LOWERINGS
from fedlane._src.torch_models.views import VIEWS

# Each needs a function that has no lowering.
REFUSED_MODULES = frozenset(
    """
    AdaptiveLogSoftmaxWithLoss CrossMapLRN2d FractionalMaxPool2d FractionalMaxPool3d
    """.split()  # noqa: SIM905
)
# Bases, and names that torch has deprecated.
_NOT_LAYERS = frozenset(["Container", "Module", "NLLLoss2d", "RNNBase", "RNNCellBase"])


def supported() -> dict[str, list[str]]:
    """Names under headings. Modules are not looked up: they work if the functions they call do."""
    modules = {
        name
        for name, value in vars(torch.nn).items()
        if isinstance(value, type) and issubclass(value, torch.nn.Module)
    }
    modules -= REFUSED_MODULES | _NOT_LAYERS
    losses = {name for name in modules if "Loss" in name}
    return {
        "Modules of torch.nn": sorted(modules - losses),
        "Losses of torch.nn": sorted(losses),
        "Optimizers of torch.optim": optimizers.supported(),
        "Functions and tensor methods": sorted(
            filter(None, map(_public_name, {*LOWERINGS, *VIEWS}))
        ),
    }


def _public_name(key: str) -> str | None:
    """None for operators, and for what only torch's own code calls."""
    if key.startswith(("_", "Tensor.")) or key.endswith(("=", "_with_indices")):
        return None
    for package in ("linalg", "special"):
        if key.startswith(f"{package}_"):
            return key.replace("_", ".", 1)
    return {"im2col": "F.unfold", "col2im": "F.fold"}.get(key, key.removeprefix("torch."))

"""Public datasets, and readers of their formats."""

from fedlane._src.datasets.idx import read_idx
from fedlane.simulation.datasets import fashion_mnist

__all__ = ["fashion_mnist", "read_idx"]

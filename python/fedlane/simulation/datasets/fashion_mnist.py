"""Fashion-MNIST: 70,000 grey images of clothing in ten classes."""

from fedlane._src.datasets.fashion_mnist import load_arrays

__all__ = ["load_arrays"]

"""Optimizers for clients and for the server."""

from fedlane._src.learning.optimizers import Optimizer, build_adam, build_sgdm

__all__ = ["Optimizer", "build_adam", "build_sgdm"]

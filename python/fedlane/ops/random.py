"""Random tensors, with the arguments of NumPy's generators.

Inside a model, each call draws anew for every round, client and batch, from the algorithm's seed.
Anywhere else the draws are unseeded.
"""

from fedlane._src.ops.random import bernoulli, normal, uniform

__all__ = ["bernoulli", "normal", "uniform"]

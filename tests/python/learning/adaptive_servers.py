"""Algorithm 2 of Reddi et al. (2021) in float64, on the clients of papers.py."""

import numpy as np

from learning import papers, reference

ETA, BETA_1, BETA_2, TAU = 0.02, 0.9, 0.99, 1e-3

SECOND_MOMENTS = {
    "adagrad": lambda v, square: v + square,
    "yogi": lambda v, square: v - (1 - BETA_2) * square * np.sign(v - square),
    "adam": lambda v, square: BETA_2 * v + (1 - BETA_2) * square,
}


def mean_change(x, ids):
    ends = [papers.descend(x, papers.DATA[k], reference.Sgd(0.1)) for k in ids]
    return papers.mean(ends, ids) - x


def algorithm_2(name, beta_1=BETA_1, v=TAU**2, tau=TAU):
    x, m = papers.first_weights(), 0
    for ids in papers.ROUNDS:
        change = mean_change(x, ids)
        m = beta_1 * m + (1 - beta_1) * change
        v = SECOND_MOMENTS[name](v, change**2)
        x = x + ETA * m / (np.sqrt(v) + tau)
    return x

"""The manual's server optimizers against Algorithm 2 of Reddi et al. (2021), in float64."""

import pytest

from fedlane.learning import optimizers
from learning import papers, small
from learning.adaptive_servers import BETA_1, BETA_2, ETA, TAU, algorithm_2, mean_change


def uncorrected(number):
    return ETA * (1 - BETA_1 ** (number + 1)) / (1 - BETA_2 ** (number + 1)) ** 0.5


@pytest.mark.parametrize(
    ("name", "server", "differences"),
    [
        ("yogi", optimizers.build_yogi(uncorrected, BETA_1, BETA_2, TAU, TAU**2), {}),
        ("adam", optimizers.build_adam(uncorrected, BETA_1, BETA_2, TAU), {"v": 0}),
        ("adagrad", optimizers.build_adagrad(ETA, TAU**2, 0), {"beta_1": 0, "tau": 0}),
    ],
)
def test_adaptive_servers(name, server, differences):
    state = papers.run(small.fed_avg(server=server))
    papers.assert_close(papers.trainable(state), algorithm_2(name, **differences))


def test_fed_avg_m():
    # Hsu et al. (2019).
    x, velocity = papers.first_weights(), 0
    for ids in papers.ROUNDS:
        velocity = 0.9 * velocity + mean_change(x, ids)
        x = x + velocity
    state = papers.run(small.fed_avg(server=optimizers.build_sgdm(1.0, momentum=0.9)))
    papers.assert_close(papers.trainable(state), x)

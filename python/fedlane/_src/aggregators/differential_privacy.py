"""Means that are differentially private for each client."""

from __future__ import annotations

from typing import Any

from fedlane._src.aggregators.factory import UnweightedAggregationFactory
from fedlane._src.learning import arguments
from fedlane._src.learning.hooks import Hooks
from fedlane._src.learning.parts import Part
from fedlane._src.learning.value_types import ValueTypes
from fedlane._src.privacy.client_ledger import ClientLedger
from fedlane._src.privacy.tree_noise import TreeNoise, Trees
from fedlane.errors import ModelError

# As in algorithms/aggregators/private_mean.cc.
CLIP_RANGE = (1e-12, 1e18)


class DifferentiallyPrivateFactory(UnweightedAggregationFactory):
    """(The sum of the clients' clipped values + Gaussian noise) / `clients_per_round`.

    Make one with a class method. The divisor is the expected number of clients, whoever comes, and
    a round without clients gives noise. The state records what was spent, for
    `fl.privacy.client_guarantee`. The noise follows from the seed, so it is for simulation.
    """

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise TypeError(
            "Make a DifferentiallyPrivateFactory with its gaussian_fixed, gaussian_adaptive, "
            "tree_aggregation or tree_adaptive. It takes no TensorFlow Privacy query."
        )

    @classmethod
    def gaussian_fixed(
        cls, noise_multiplier: float, clients_per_round: float, clip: float
    ) -> DifferentiallyPrivateFactory:
        """Clips to an L2 norm of `clip`, and adds noise of deviation `noise_multiplier * clip`."""
        options = _options(noise_multiplier, clients_per_round, "clip", clip)
        return cls._gaussian(options, {}, None)

    @classmethod
    def gaussian_adaptive(
        cls,
        noise_multiplier: float,
        clients_per_round: float,
        initial_l2_norm_clip: float = 0.1,
        target_unclipped_quantile: float = 0.5,
        learning_rate: float = 0.2,
        clipped_count_stddev: float | None = None,
        *,
        geometric_update: bool = True,
    ) -> DifferentiallyPrivateFactory:
        """As `gaussian_fixed`, with a clip that follows a quantile of the norms, privately.

        The values get a little more noise, so that they and the count of unclipped clients together
        cost what `noise_multiplier` would (Andrew et al., 2021). It measures the next `clip`.

        Args:
            noise_multiplier: Of both together. It must be below twice `clipped_count_stddev`.
            clients_per_round: The expected number, which is the divisor.
            initial_l2_norm_clip: The first round's clip.
            target_unclipped_quantile: The share of clients that should not be clipped.
            learning_rate: A round multiplies the clip by `exp(learning_rate * (target - share))`.
            clipped_count_stddev: The count's noise. By default `clients_per_round / 20`.
            geometric_update: If False, the exponent is added to the clip instead.
        """
        options = _options(
            noise_multiplier, clients_per_round, "initial_l2_norm_clip", initial_l2_norm_clip
        )
        rate = arguments.real("learning_rate", learning_rate, 0.0)
        adaptive = _adaptive(options, target_unclipped_quantile, rate, clipped_count_stddev)
        adaptive["geometric_update"] = arguments.flag("geometric_update", geometric_update)
        return cls._gaussian(options, adaptive, None)

    @classmethod
    def tree_aggregation(
        cls,
        noise_multiplier: float,
        clients_per_round: float,
        l2_norm_clip: float,
        record_specs: Any = None,
        noise_seed: int | None = None,
        use_efficient: bool = True,
    ) -> DifferentiallyPrivateFactory:
        """DP-FTRL (Kairouz et al., 2021): the total of T rounds has the noise of log T of them.

        It needs no sampling, and suits runs in which each client is in few rounds.

        Args:
            noise_multiplier: The deviation at each node of the tree, over the clip.
            clients_per_round: The expected number, which is the divisor.
            l2_norm_clip: The greatest L2 norm of a client's values.
            record_specs: The values' types. They are not needed, and are checked if given.
            noise_seed: Keys the noise, instead of the process's seed.
            use_efficient: Whether to lower the variance with Honaker's estimator.
        """
        options = _options(noise_multiplier, clients_per_round, "l2_norm_clip", l2_norm_clip)
        trees = Trees(arguments.flag("use_efficient", use_efficient))
        return cls._gaussian(options, _tree_options(record_specs, noise_seed), trees)

    @classmethod
    def tree_adaptive(
        cls,
        noise_multiplier: float,
        clients_per_round: float,
        record_specs: Any = None,
        initial_l2_norm_clip: float = 0.1,
        restart_warmup: int = 128,
        restart_frequency: int = 1024,
        target_unclipped_quantile: float = 0.5,
        clip_learning_rate: float = 0.2,
        clipped_count_stddev: float | None = None,
        noise_seed: int | None = None,
    ) -> DifferentiallyPrivateFactory:
        """Efficient `tree_aggregation` that estimates its clip as `gaussian_adaptive` does.

        The clip takes the estimate's value, and a new tree begins, after `restart_warmup` rounds
        and then after every `restart_frequency`. It measures `current_clip` and `estimate_clip`.
        """
        options = _options(
            noise_multiplier, clients_per_round, "initial_l2_norm_clip", initial_l2_norm_clip
        )
        lengths = (
            arguments.integer("restart_warmup", restart_warmup, 1),
            arguments.integer("restart_frequency", restart_frequency, 1),
        )
        rate = arguments.real("clip_learning_rate", clip_learning_rate, 0.0)
        adaptive = _adaptive(options, target_unclipped_quantile, rate, clipped_count_stddev)
        more = adaptive | _tree_options(record_specs, noise_seed)
        return cls._gaussian(options, more, Trees(True, lengths))

    @classmethod
    def _gaussian(
        cls, options: dict[str, Any], more: dict[str, Any], trees: Trees | None
    ) -> DifferentiallyPrivateFactory:
        name = "gaussian"
        hooks: tuple[Hooks, ...] = (ClientLedger(options["noise_multiplier"], trees),)
        if trees is not None:
            name = "efficient_tree_aggregation" if trees.is_efficient else "tree_aggregation"
            hooks += (TreeNoise(trees),)
        return cls._of(Part(name, options | more, hooks=hooks, protects="private"))


def _options(noise_multiplier: Any, clients: Any, clip_name: str, clip: Any) -> dict[str, Any]:
    if not arguments.real("clients_per_round", clients) > 0:
        raise ModelError(f"clients_per_round must be positive, not {clients}.")
    return {
        "noise_multiplier": arguments.real("noise_multiplier", noise_multiplier, 0.0),
        "clients_per_round": float(clients),
        "clip": arguments.real(clip_name, clip, *CLIP_RANGE),
    }


def _adaptive(options: dict[str, Any], quantile: Any, rate: float, stddev: Any) -> dict[str, Any]:
    """Its noise multiplier is that of the values alone."""
    noise = options["noise_multiplier"]
    if stddev is None:
        stddev = options["clients_per_round"] / 20 if noise else 0.0
    stddev = arguments.real("clipped_count_stddev", stddev, 0.0)
    if noise and noise >= 2 * stddev:
        raise ModelError(
            f"The count of clipped clients, with noise of {stddev:g}, would alone cost more "
            f"privacy than a noise multiplier of {noise:g} allows. clipped_count_stddev must be "
            f"above {noise / 2:g}, and by default is clients_per_round / 20. Raise one of them, or "
            "use a fixed clip."
        )
    return {
        "noise_multiplier": noise and (noise**-2 - (2 * stddev) ** -2) ** -0.5,
        "target_quantile": arguments.real("target_unclipped_quantile", quantile, 0.0, 1.0),
        "clip_learning_rate": rate,
        "clipped_count_stddev": stddev,
        "geometric_update": True,
    }


def _tree_options(record_specs: Any, noise_seed: Any) -> dict[str, Any]:
    options: dict[str, Any] = {}
    if record_specs is not None:
        types = ValueTypes(record_specs, "record_specs").types
        options["record_shapes"] = [n for kind in types for n in (len(kind.shape), *kind.shape)]
    if noise_seed is not None:
        options["noise_seed"] = arguments.integer("noise_seed", noise_seed, 0, 2**63 - 1)
    return options

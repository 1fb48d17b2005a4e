"""Times what an algorithm adds to a round, beside the time that its arithmetic takes alone.

The round is `2nn`'s, on one core. The arithmetic is written in JAX and compiled by XLA, with no
model around it. Everything is interleaved, and an added time is the median of paired differences.
"""

import argparse
import functools
from typing import Any

import numpy as np
from timing import Clock, Task, interleave, median_with_interval, one_core

import fedlane as fl
from fedlane import ops, tree
from fedlane.learning import algorithms, optimizers, templates

PLAIN = "FedAvg"
STRENGTH, CLIP, NOISE = 0.01, 1.0, 0.5
POPULATIONS = (100, 1_000, 10_000, 100_000)
COHORT = 50


def processes(model: Any, rate: float, clients: int) -> dict[str, Any]:
    sgd = optimizers.build_sgdm(rate)
    weighted = functools.partial(algorithms.build_weighted_fed_avg, model, seed=0)
    clipping = fl.aggregators.clipping_factory(CLIP, fl.aggregators.MeanFactory())
    private = fl.aggregators.DifferentiallyPrivateFactory.gaussian_fixed(NOISE, clients, CLIP)
    return {
        PLAIN: weighted(sgd),
        "Adam": weighted(optimizers.build_adam(0.001)),
        "FedProx": algorithms.build_weighted_fed_prox(model, STRENGTH, sgd, seed=0),
        "clipping": weighted(sgd, model_aggregator=clipping),
        "privacy": algorithms.build_unweighted_fed_avg(
            model, sgd, model_aggregator=private, seed=0
        ),
    }


def own_processes(model: Any, rate: float) -> dict[str, Any]:
    """Three of those, as a user would write them."""

    def sgd_step(optimizer: Any, weights: Any, gradients: Any) -> Any:
        return tree.map(lambda w, g: w - optimizer.hparams["rate"] * g, weights, gradients)

    def adam_step(optimizer: Any, weights: Any, gradients: Any) -> Any:
        t, m, v = optimizer.state
        m = tree.map(lambda m, g: m + 0.1 * (g - m), m, gradients)
        v = tree.map(lambda v, g: v + 0.001 * (g * g - v), v, gradients)
        optimizer.state = t + 1, m, v
        size = 0.001 * ops.sqrt(1 - 0.999**t) / (1 - 0.9**t)
        return tree.map(lambda w, m, v: w - size * (m / (ops.sqrt(v) + 1e-7)), weights, m, v)

    def moments(weights: Any) -> Any:
        return 1.0, tree.map(ops.zeros_like, weights), tree.map(ops.zeros_like, weights)

    def plain(client: templates.Client, start: Any) -> Any:
        return tree.map(ops.subtract, start, client.train(start))

    def proximal(client: templates.Client, start: Any) -> Any:
        def penalty(weights: Any) -> Any:
            squares = tree.map(lambda w, w0: ops.sum(ops.square(w - w0)), weights, start)
            return STRENGTH / 2 * sum(tree.leaves(squares))

        return tree.map(ops.subtract, start, client.train(start, penalty_fn=penalty))

    def composed(optimizer: Any, client_fn: Any) -> Any:
        work = templates.build_client_work(model, optimizer, client_fn)
        return templates.compose_learning_process(client_work=work, seed=0)

    sgd = optimizers.build_optimizer(sgd_step, hparams={"rate": rate})
    return {
        PLAIN: composed(sgd, plain),
        "Adam": composed(optimizers.build_optimizer(adam_step, state=moments), plain),
        "FedProx": composed(sgd, proximal),
    }


def arithmetic(size: int, steps: int, clients: int) -> dict[str, Task]:
    """What each algorithm computes in a round that FedAvg does not, on `size` weights."""
    import jax
    from jax import numpy as jnp

    rng = np.random.default_rng(0)
    w, other = jnp.asarray(rng.normal(size=(2, size)), jnp.float32)
    deltas = list(jnp.asarray(rng.normal(size=(clients, size)), jnp.float32))

    @jax.jit
    def adam(w: Any, g: Any) -> Any:
        def step(_: Any, state: Any) -> Any:
            w, m, v = state
            m, v = m + 0.1 * (g - m), v + 0.001 * (g * g - v)
            return w - 0.001 * m / (jnp.sqrt(v) + 1e-7), m, v

        return jax.lax.fori_loop(0, steps, step, (w, jnp.zeros(size), jnp.zeros(size)))

    @jax.jit
    def pull(w: Any, start: Any) -> Any:
        return jax.lax.fori_loop(0, steps, lambda _, w: w - 0.01 * STRENGTH * (w - start), w)

    @jax.jit
    def clip(delta: Any) -> Any:
        return delta * (CLIP / jnp.maximum(jnp.linalg.norm(delta), CLIP))

    @jax.jit
    def add_noise(total: Any) -> Any:
        return total + NOISE * CLIP * jax.random.normal(jax.random.key(total[0].astype(int)), size)

    tasks: dict[str, Task] = {
        "Adam": lambda: adam(w, other),
        "FedProx": lambda: pull(w, other),
        "clipping": lambda: [clip(delta) for delta in deltas],
        "privacy": lambda: [*map(clip, deltas), add_noise(w)],
    }
    return {name: lambda task=task: jax.block_until_ready(task()) for name, task in tasks.items()}


def added_costs(repeats: int, clock: Clock, profile: bool) -> None:
    from workloads import WORKLOADS, cross_entropy

    workload = WORKLOADS["2nn"]
    module = workload.model()
    model = fl.learning.models.from_torch_module(module, cross_entropy)
    batch, shards = workload.batch_size, workload.shards()
    data = {i: fl.data.Dataset.from_tensor_slices(s).batch(batch) for i, s in enumerate(shards)}
    size, steps = sum(p.numel() for p in module.parameters()), sum(workload.client_sizes) // batch
    written = own_processes(model, workload.learning_rate)
    built = processes(model, workload.learning_rate, len(data))
    built |= {f"own {name}": process for name, process in written.items()}
    rounds = {
        name: functools.partial(process.next, process.initialize(), data)
        for name, process in built.items()
    }
    alone = arithmetic(size, steps, len(data))
    tasks = rounds | {f"{name} alone": task for name, task in alone.items()}
    times = interleave(tasks, repeats, clock)

    print(f"2nn: {size:,} weights, {len(data)} clients, {steps} steps a round")
    print(f"{'':10}{'round ms':>10}{'added ms (95% interval)':>28}{'arithmetic alone':>18}")
    print(f"{PLAIN:10}{np.median(times[PLAIN]):10.2f}")
    for name in alone:
        added = median_with_interval(times[name] - times[PLAIN])
        own = np.median(times[f"{name} alone"])
        print(f"{name:10}{np.median(times[name]):10.2f}{added:>28}{own:18.2f}", flush=True)
    print("\nWritten with fl.ops: times the built-in one's round (95% interval)")
    for name in written:
        print(f"{name:10}{median_with_interval(times[f'own {name}'] / times[name]):>24}")
    for name, task in rounds.items() if profile else ():
        with fl.backends.profile() as kernels:
            task()
        print(f"\n{name}\n{kernels}")


def client_state_costs(repeats: int, clock: Clock) -> None:
    """On softmax regression, since 100,000 control variates of `2nn` would take 80 GB."""
    rng = np.random.default_rng(0)
    model = fl.learning.models.FunctionalModel(
        ([np.zeros((60, 10)), np.zeros(10)], []),
        lambda weights, x, training: x @ weights[0][0] + weights[0][1],
        fl.learning.losses.SparseCategoricalCrossentropy(from_logits=True),
    )
    rows = rng.normal(size=(20, 60)).astype(np.float32), rng.integers(10, size=20)
    data = fl.data.Dataset.from_tensor_slices(rows).batch(10)
    process = algorithms.build_scaffold(
        model, optimizers.build_sgdm(0.01), num_clients=POPULATIONS[-1], seed=0
    )

    def one_round(state: Any, known: int) -> None:
        process.next(state, dict.fromkeys(rng.choice(known, COHORT, replace=False).tolist(), data))

    state, tasks = process.initialize(), {}
    for known in POPULATIONS:
        while (met := len(state.client_work["clients"])) < known:
            state, _ = process.next(state, dict.fromkeys(range(met, min(met + 1000, known)), data))
        tasks[known] = functools.partial(one_round, state, known)
    times = interleave(tasks, repeats, clock)

    print(f"\nSCAFFOLD: 610 weights, {COHORT} clients a round, drawn from those that hold state")
    print(f"{'holding state':>14}{'round ms':>10}{'times the first (95% interval)':>34}")
    for known, own in times.items():
        ratio = median_with_interval(own / times[POPULATIONS[0]])
        print(f"{known:14,}{np.median(own):10.2f}{ratio:>34}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=60, help="default: %(default)s")
    parser.add_argument("--profile", action="store_true", help="list each round's kernels too")
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that is not idle")
    args = parser.parse_args()
    if args.repeats < 2:
        parser.error("--repeats must be at least 2")
    with one_core(args.cpu_time) as clock:
        added_costs(args.repeats, clock, args.profile)
        client_state_costs(5 * args.repeats, clock)


if __name__ == "__main__":
    main()

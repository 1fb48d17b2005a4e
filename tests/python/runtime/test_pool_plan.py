"""How a cohort is shared out, on a clock that the tests set."""

import itertools
import struct
from types import SimpleNamespace

import numpy as np
import pytest

from fedlane._src.runtime.job import PackedCohort
from fedlane._src.runtime.pools import plan
from fedlane._src.runtime.pools.plan import Capacity
from fedlane._src.runtime.pools.ranking import Ranking
from fedlane._src.runtime.pools.roster import Worker
from fedlane._src.runtime.pools.schedule import Schedule
from fedlane._src.runtime.pools.speeds import Speeds


def ranking(costs, tables=None):
    """Each client reads one table of 1,000 bytes, whose id is by default its position."""
    words = [len(costs), *range(len(costs))]
    for cost, table in zip(costs, tables or range(len(costs)), strict=True):
        words += [cost - 1, 1, 0, table, 1000]
    return Ranking(PackedCohort(struct.pack(f"<{len(words)}q", *words), dict, str))


def sizes(shares):
    return {worker: len(ranks) for worker, ranks in shares.items()}


class FakeConnection:
    def __init__(self):
        self.description, self.releaser = SimpleNamespace(threads=1), set()


class Simulation:
    """Single-threaded workers, each of which gets through a cost of `rates[seat]` a second."""

    def __init__(self, monkeypatch, rates):
        self.rates, self.now, self.speeds = rates, 0.0, Speeds()
        self.workers = [Worker(seat, FakeConnection()) for seat in range(len(rates))]
        clock = SimpleNamespace(monotonic=lambda: self.now)
        for module in ("schedule", "speeds"):
            monkeypatch.setattr(f"fedlane._src.runtime.pools.{module}.time", clock)

    def round(self, cohort):
        """How long it takes, and the ranks that each worker does."""
        schedule, start = Schedule(cohort, self.speeds, self.workers), self.now
        running, done = {}, [[] for _ in self.workers]
        while True:
            schedule.balance(self.workers)
            for worker in self.workers:
                if worker not in running and schedule.has_work(worker):
                    piece = schedule.take(worker)
                    seconds = cohort.cost(piece) / self.rates[worker.seat]
                    running[worker] = self.now + seconds, seconds
                    done[worker.seat] += piece
                    worker.connection.releaser.update(cohort.positions[piece].tolist())
            if not running:
                assert sorted(itertools.chain(*done)) == list(range(cohort.size))
                return self.now - start, done
            self.now = min(self.now + 0.05, *(end for end, _ in running.values()))
            for worker in [w for w, (end, _) in running.items() if end <= self.now]:
                schedule.complete(worker, running.pop(worker)[1])


@pytest.mark.parametrize("seed", range(5))
def test_shares_are_ranges_that_cover_the_cohort(seed):
    rng = np.random.default_rng(seed)
    for _ in range(100):
        cohort = ranking((1 + rng.pareto(1, rng.integers(2, 200)) * 10).astype(int).tolist())
        workers = range(rng.integers(1, 12))
        capacities = {w: Capacity(int(rng.integers(1, 65)), rng.lognormal(0, 2)) for w in workers}
        shares = plan.cut(cohort, capacities)
        assert all(shares.values())
        assert list(itertools.chain(*shares.values())) == list(range(cohort.size))


def test_shares_follow_threads_and_speed():
    capacities = {"a": Capacity(1, 1.0), "b": Capacity(4, 1.0), "c": Capacity(1, 3.0)}
    assert sizes(plan.cut(ranking([10] * 64), capacities)) == {"a": 8, "b": 32, "c": 24}


def test_idle_threads_are_no_reason_to_crowd_one_worker():
    capacities = dict.fromkeys("ab", Capacity(64, 1.0))
    assert sizes(plan.cut(ranking([10] * 10), capacities)) == {"a": 5, "b": 5}


def test_a_slow_worker_gets_only_what_it_can_finish_in_time():
    capacities = {"slow": Capacity(1, 0.02), "fast": Capacity(1, 1.0)}
    assert sizes(plan.cut(ranking([10] * 10), capacities)) == {"fast": 10}
    assert plan.cut(ranking([1000, 10, 10]), capacities)["slow"].start > 0


def test_boundaries_fall_between_large_subtrees():
    shares = plan.cut(ranking([10] * 1000), dict.fromkeys("ab", Capacity(1, 1.0)))
    assert shares == {"a": range(512), "b": range(512, 1000)}


def test_subtrees_are_counted_as_a_tree_breaks():
    def count(first, stop, low, high, size):
        if first <= low and min(high, size) <= stop:
            return int(low < size)
        if high <= first or stop <= low:
            return 0
        middle = (low + high) // 2
        return count(first, stop, low, middle, size) + count(first, stop, middle, high, size)

    for size in range(2, 33):
        for first, stop in itertools.combinations(range(size + 1), 2):
            assert plan.subtrees(range(first, stop), size) == count(first, stop, 0, 32, size)


def test_clients_go_where_their_rows_are():
    capacities = dict.fromkeys("ab", Capacity(1, 1.0))
    held = {"a": set(range(4)), "b": set(range(4, 8))}
    backwards = ranking([10] * 8, tables=range(7, -1, -1))
    assert plan.cut_near_rows(backwards, capacities, held) == {"b": range(4), "a": range(4, 8)}


def test_a_slow_worker_does_not_hold_up_even_the_first_round(monkeypatch):
    simulation, cohort = Simulation(monkeypatch, [1000, 100, 1000]), ranking([100] * 210)
    for _ in range(3):
        assert simulation.round(cohort)[0] < 1.05 * 10


def test_noise_moves_no_client(monkeypatch):
    simulation, cohort = Simulation(monkeypatch, [1e5] * 3), ranking([100] * 96)
    first, rng = simulation.round(cohort)[1], np.random.default_rng(0)
    for _ in range(20):
        simulation.rates = rng.uniform(0.8e5, 1.2e5, 3)
        assert simulation.round(cohort)[1] == first


def test_a_worker_that_was_slow_for_a_while_gets_its_share_back(monkeypatch):
    simulation, cohort = Simulation(monkeypatch, [1000, 50]), ranking([100] * 10)
    simulation.round(cohort)
    simulation.rates = [1000, 1000]
    shares = [len(simulation.round(cohort)[1][1]) for _ in range(60)]
    assert (shares[0], shares[-1]) == (0, 5)

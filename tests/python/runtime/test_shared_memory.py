"""Bulk bytes reach a local worker through shared memory, or in chunks where that cannot be."""

import fcntl
import os
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest

import fedlane as fl
from fedlane._native import fedlane_pb2 as pb
from fedlane._src.runtime import carrier
from fedlane._src.runtime.region import map_region
from fedlane._src.runtime.stream import RunStream
from fedlane._src.tracing.evaluate import evaluate
from runtime import experiment, raw
from runtime.marks import needs_emulator
from runtime.processes import (
    PATIENCE,
    WORKER,
    in_thread,
    kill_and_wait,
    python,
    run,
    standalone,
)

MIB = 2**20
REGION = 8 * MIB


@pytest.fixture
def inline_bytes(monkeypatch):
    """The size of each chunk that has travelled inside a message, either way."""
    sizes, send, receive = [], RunStream.send, RunStream.receive

    def counted_send(self, request, payload=()):
        sizes.append(sum(map(len, payload)))
        send(self, request, payload)

    def counted_receive(self, seconds):
        if received := receive(self, seconds):
            sizes.append(len(received[1]))
        return received

    monkeypatch.setattr(RunStream, "send", counted_send)
    monkeypatch.setattr(RunStream, "receive", counted_receive)
    return sizes


def check_echo(size, seed=0):
    sent = np.random.default_rng(seed).integers(2**31, size=size // 4, dtype=np.int32)
    returned = evaluate(lambda x: x, sent)
    assert np.array_equal(returned, sent)
    return returned


def regions(pid):
    return Path(f"/proc/{pid}/maps").read_text().count("memfd:fedlane-")


@pytest.mark.parametrize("size", [MIB, REGION - 4, REGION, REGION + 4, 3 * REGION])
def test_large_tensors_stay_out_of_messages(inline_bytes, size):
    check_echo(size)
    assert sum(inline_bytes) == 0


def test_small_tensors_stay_in_messages(inline_bytes):
    check_echo(400)
    assert sum(inline_bytes) >= 800


def test_a_result_is_not_a_view_of_the_region():
    first = check_echo(MIB, seed=1)
    copy = first.copy()
    check_echo(MIB, seed=2)
    assert np.array_equal(first, copy)


def test_both_carriers_give_the_same_bits():
    # Several messages of tables: a large one, one larger than the region, and a small one.
    sizes = [120_000] + [3] * 2048
    clients = experiment.make_clients(sizes, batch=1000)
    shared = experiment.train(clients)
    with standalone() as worker, fl.backends.remote(worker.address):
        assert experiment.train(clients) == shared
        check_echo(REGION + 4)
        assert regions(worker.pid) == 0


def test_threads_do_not_mix_their_bytes(inline_bytes):
    def echo_often(seed):
        for size in (MIB, REGION + MIB) * 3:
            check_echo(size, seed)

    for future in [in_thread(echo_often, seed) for seed in range(4)]:
        future.result(PATIENCE)
    assert sum(inline_bytes) == 0


def test_interrupted_transfers_corrupt_nothing_and_leave_no_region():
    code = """
    import gc, random, warnings
    from fedlane._src.tracing.evaluate import evaluate
    from runtime.processes import wait_until
    warnings.simplefilter('error', fl.errors.FedlaneWarning)
    random.seed(0)
    sent = [np.full(2_500_000, value, np.int32) for value in range(3)]
    with fl.backends.local() as backend:
        start = time.monotonic()
        evaluate(lambda x: x, sent[0])
        seconds = time.monotonic() - start
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        interrupted = 0
        for _ in range(30):
            try:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, seconds / 2))
                while signal.getitimer(signal.ITIMER_REAL)[0]:
                    evaluate(lambda x: x, sent[1])
            except KeyboardInterrupt:
                interrupted += 1
            assert (evaluate(lambda x: x, sent[2]) == 2).all()
        gc.collect()
        for pid in (os.getpid(), backend.workers[0].pid):
            wait_until(lambda: open(f'/proc/{pid}/maps').read().count('memfd:fedlane-') <= 3)
    print(interrupted > 10)
    """
    result = run(*python(code))
    assert result.stdout.strip() == "True", result.stderr


def test_a_restarted_worker_shares_memory_again(backend, inline_bytes):
    check_echo(MIB)
    kill_and_wait(backend.workers[0].pid)
    with pytest.warns(fl.errors.FedlaneWarning, match="SIGKILL"):
        check_echo(REGION + MIB)
    assert sum(inline_bytes) == 0


def test_a_failure_in_the_middle_of_an_upload_is_raised(wrap_worker):
    wrap_worker('exec "$WORKER" --memory-limit 16M "$@"')
    with pytest.raises(fl.errors.WorkerError, match="inputs take 24 MiB"):
        check_echo(3 * REGION)
    check_echo(MIB)


def test_a_wrapper_need_not_pass_descriptors(wrap_worker, inline_bytes):
    closing = "import subprocess, sys; subprocess.run(sys.argv[1:], close_fds=True)"
    wrap_worker(f'{shlex.join([sys.executable, "-c", closing])} "$WORKER" "$@"')
    check_echo(MIB)
    assert sum(inline_bytes) == 0


def test_a_worker_that_cannot_make_a_region_uses_chunks(wrap_worker, inline_bytes):
    wrap_worker('ulimit -f 8; exec "$WORKER" "$@"')
    check_echo(3 * MIB)
    assert sum(inline_bytes) >= 6 * MIB


def test_a_region_out_of_reach_means_chunks(monkeypatch, inline_bytes):
    def map_from_another_namespace(offer):
        offer.pid = os.getpid()
        return map_region(offer)

    monkeypatch.setattr(carrier, "map_region", map_from_another_namespace)
    check_echo(3 * MIB)
    assert sum(inline_bytes) >= 6 * MIB


@needs_emulator
def test_an_emulated_worker(monkeypatch):
    monkeypatch.setenv("FEDLANE_WORKER", shlex.join(["qemu-x86_64", "-cpu", "Broadwell", WORKER]))
    check_echo(REGION + MIB)


def test_a_region_cannot_be_truncated(backend):
    check_echo(MIB)
    descriptors = Path(f"/proc/{backend.workers[0].pid}/fd").iterdir()
    (path,) = [path for path in descriptors if "memfd:fedlane-" in os.readlink(path)]
    with pytest.raises(PermissionError):
        os.truncate(path, 0)
    check_echo(MIB)


@pytest.mark.parametrize(
    ("name", "size", "seals", "is_mapped"),
    [
        ("ours", 4096, fcntl.F_SEAL_SHRINK, True),
        ("other", 4096, fcntl.F_SEAL_SHRINK, False),
        ("ours", 8192, fcntl.F_SEAL_SHRINK, False),
        ("ours", 4096, 0, False),
    ],
    ids=["sound", "another_file", "too_short", "may_shrink"],
)
def test_only_a_sound_region_is_mapped(name, size, seals, is_mapped):
    with open(os.memfd_create("ours", os.MFD_ALLOW_SEALING), "r+b") as file:
        file.truncate(4096)
        fcntl.fcntl(file, fcntl.F_ADD_SEALS, seals)
        offer = pb.Region(pid=os.getpid(), file_descriptor=file.fileno(), name=name, size=size)
        assert (map_region(offer) is not None) == is_mapped


ASK, MAPPED = pb.Request(share=pb.Share()), pb.Request(share=pb.Share(mapped=True))
MISUSES = {
    "no region to map": [MAPPED],
    "region of 0": [ASK, pb.Request(start=pb.Start(), shared_bytes=8)],
    f"region of {REGION}": [ASK, MAPPED, pb.Request(start=pb.Start(), shared_bytes=REGION + 1)],
    "both a chunk": [ASK, MAPPED, pb.Request(start=pb.Start(), shared_bytes=8, chunk=b"x")],
}


@pytest.mark.parametrize("complaint", MISUSES)
def test_misuse_of_a_region_is_a_failure(backend, complaint):
    with raw.Caller(backend.workers[0].address) as caller:
        assert complaint in caller.complaint(*MISUSES[complaint])

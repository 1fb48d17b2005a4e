"""Runs the fuzzers, one a core. Each keeps its corpus, log and findings in build/fuzz/NAME."""

import argparse
import hashlib
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

HERE = Path(__file__).parent
BUILD = HERE.parents[1] / "build"
HELPERS = HERE.parent / "python"
WORKER_FUZZERS = ("requests", "graphs")
LIBFUZZER_FLAGS = [
    "-timeout=60",
    "-max_len=32768",
    "-len_control=0",
    "-rss_limit_mb=4096",
    "-print_final_stats=1",
]
SETTINGS = {
    "PYTHONPATH": str(HELPERS),
    # A request may ask for more memory than there is, and the worker must refuse it.
    "ASAN_OPTIONS": "allocator_may_return_null=1",
    "UBSAN_OPTIONS": "print_stacktrace=1",
}
is_ending = threading.Event()


def prepare(name):
    """Returns its command."""
    folder = BUILD / "fuzz" / name
    shutil.rmtree(folder / "findings", ignore_errors=True)
    for part in "corpus", "findings":
        (folder / part).mkdir(parents=True, exist_ok=True)
    flags = [*LIBFUZZER_FLAGS, f"-artifact_prefix={folder}/findings/"]
    if name not in WORKER_FUZZERS:
        return [sys.executable, HERE / "fuzz_parser.py", name, folder, *flags]
    if not any((folder / "corpus").iterdir()):
        import traffic

        for data in getattr(traffic, name)():
            (folder / "corpus" / hashlib.sha1(data).hexdigest()).write_bytes(data)
    return [BUILD / f"address/tests/fuzz/fuzz_{name}", folder / "corpus", *flags]


def cpu_seconds(pid):
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def fuzz(name, command, seconds):
    """Counts CPU time, so that a busy machine fuzzes no less. Returns whether all went well."""
    with open(BUILD / "fuzz" / name / "log", "w") as log:
        child = subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | SETTINGS)
    used = 0
    while True:
        try:
            return report(name, child.wait(timeout=1), used)
        except subprocess.TimeoutExpired:
            used = cpu_seconds(child.pid)
        if is_ending.is_set():
            child.kill()
        # Until libFuzzer has begun, the signal would kill it.
        if used >= seconds and "INITED" in read_log(name):
            child.send_signal(signal.SIGUSR1)


def read_log(name):
    return (BUILD / "fuzz" / name / "log").read_text(errors="replace")


def report(name, status, cpu):
    folder, log = BUILD / "fuzz" / name, read_log(name)
    runs = re.findall(r"number_of_executed_units: (\d+)", log) or [0]
    edges = re.findall(r"cov: (\d+)", log) or [0]
    lines = [f"{name}: {int(runs[-1]):,} inputs in {cpu:.0f} s of CPU, {edges[-1]} edges"]
    findings = [path for path in (folder / "findings").iterdir() if "slow-unit" not in path.name]
    lines += [f"  found {path}" for path in sorted(findings)]
    has_failed = status or not int(edges[-1])
    if has_failed:
        lines.append(f"  it failed, or saw no coverage: see {folder / 'log'}")
    print("\n".join(lines), flush=True)
    return not has_failed and not findings


def main():
    sys.path.insert(0, str(HELPERS))
    from parsers import TARGETS

    known = [*WORKER_FUZZERS, *TARGETS]
    parser = argparse.ArgumentParser(prog="./dev fuzz", description=__doc__)
    parser.add_argument("--seconds", type=int, default=600, help="of CPU time, for each fuzzer")
    choices = f"any of {', '.join(known)}; by default all"
    parser.add_argument("names", nargs="*", default=known, metavar="NAME", help=choices)
    flags = parser.parse_args()
    if unknown := [name for name in flags.names if name not in known]:
        parser.error(f"there is no fuzzer {unknown[0]}; choose {choices}")
    commands = {name: prepare(name) for name in flags.names}
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)))
    try:
        runs = [pool.submit(fuzz, *pair, flags.seconds) for pair in commands.items()]
        failures = [run for run in runs if not run.result()]
    finally:
        is_ending.set()
        pool.shutdown(cancel_futures=True)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())

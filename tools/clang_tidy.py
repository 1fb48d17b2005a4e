"""Runs clang-tidy on each C++ file whose sources have changed since it last passed."""

import hashlib
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BUILD = ROOT / "build"
CLANG_TIDY = "clang-tidy-19"
# Outside the checkout, so that a fresh clone gains from it too.
PASSED = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "fedlane" / "clang-tidy"


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def fingerprint(entry: dict[str, str], settings: str) -> str:
    """A hash of the compile command and of every file that the compiler read for it."""
    digest = hashlib.sha256((settings + entry["command"].replace(str(ROOT), "")).encode())
    target = os.path.relpath(BUILD / entry["output"], BUILD)
    listing = output_of("ninja", "-C", BUILD, "-t", "deps", target)
    sources = [BUILD / line.strip() for line in listing.splitlines() if line.startswith(" ")]
    if not sources:
        raise SystemExit(f"{entry['file']} has not been built: run ./dev build all")
    for source in sources:
        digest.update(source.read_bytes())
    return digest.hexdigest()


def check(entry: dict[str, str], settings: str) -> bool:
    name = fingerprint(entry, settings)
    if (PASSED / name).exists():
        return True
    # A file is compiled once for each tier, so each command gets a database of its own.
    database = BUILD / "tidy" / name
    database.mkdir(parents=True, exist_ok=True)
    (database / "compile_commands.json").write_text(json.dumps([entry]))
    command = [CLANG_TIDY, "--quiet", "--extra-arg=-Wno-unknown-warning-option", "-p", database]
    result = subprocess.run([*command, entry["file"]], capture_output=True, text=True)
    if result.returncode == 0:
        (PASSED / name).touch()
    else:
        print(result.stdout or result.stderr, flush=True)
    return result.returncode == 0


def main() -> int:
    PASSED.mkdir(parents=True, exist_ok=True)
    settings = output_of(CLANG_TIDY, "--version") + (ROOT / ".clang-tidy").read_text()
    entries = json.loads((BUILD / "compile_commands.json").read_text())
    entries = [entry for entry in entries if not Path(entry["file"]).is_relative_to(BUILD)]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        failures = sum(not ok for ok in pool.map(lambda entry: check(entry, settings), entries))
    print(f"clang-tidy: {len(entries)} compile commands, {failures} with findings")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())

"""Runs one target of parsers.py under Atheris.

Usage: fuzz_parser.py TARGET FOLDER [-LIBFUZZER_FLAG...]

It goes on after a finding, and keeps in FOLDER/findings one input for each place that raised.
"""

import json
import math
import random
import resource
import shutil
import sys
import traceback
import warnings
from pathlib import Path

import atheris

# Atheris records no coverage in modules that come through the editable install's own loader.
sys.meta_path[:] = [finder for finder in sys.meta_path if "ScikitBuild" not in repr(finder)]
sys.path.insert(0, str(Path(__file__).parents[2] / "python"))

with atheris.instrument_imports(include=["fedlane"], exclude=["fedlane._native"]):
    from parsers import TARGETS

    from fedlane._src.readers import leaf, plays, sources, tff_hdf5, tff_sqlite  # noqa: F401
    from fedlane._src.tables import assembly, matching  # noqa: F401
    from fedlane.errors import FedlaneError

ODD_NUMBERS = [0, -1, 2**63, 10**400, 0.5, math.nan, math.inf]
ODD_VALUES = [*ODD_NUMBERS, None, True, "", "\udc80", [], {}, [[]]]
TARGET, FOLDER, FLAGS = TARGETS[sys.argv[1]], Path(sys.argv[2]), sys.argv[3:]


def empty_folder():
    shutil.rmtree(FOLDER / "scratch", ignore_errors=True)
    (FOLDER / "scratch").mkdir()
    return FOLDER / "scratch"


def test_one(data):
    try:
        TARGET.parse(data, empty_folder())
    except FedlaneError:
        pass
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if "/_src/" in frame.filename] or frames
        place = f"{type(error).__name__}-{Path(own[-1].filename).stem}-{own[-1].lineno}"
        if not (path := FOLDER / "findings" / place).exists():
            path.write_bytes(data)
            path.with_suffix(".txt").write_text(traceback.format_exc(), errors="replace")


def places(value):
    """Each (container, key) in a JSON value."""
    keys = value if isinstance(value, dict) else range(len(value) * isinstance(value, list))
    for key in keys:
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


def changed_json(text, rng):
    value = json.loads(text)
    (owner, key), (donor, donor_key) = rng.choices(list(places(value)), k=2)
    if rng.random() < 0.2:
        del owner[key]
    else:
        owner[key] = rng.choice([json.loads(json.dumps(donor[donor_key])), rng.choice(ODD_VALUES)])
    return json.dumps(value).encode()


def mutate(data, max_size, seed):
    """Mostly keeps JSON well formed."""
    rng = random.Random(seed)
    keeps_json = data.startswith(b"{") and rng.random() < 0.7
    for _ in range(rng.choice([1, 1, 2, 4])):
        try:
            data = changed_json(data, rng) if keeps_json else atheris.Mutate(data, len(data) + 64)
        except (ValueError, IndexError, RecursionError):
            keeps_json = False
    return data[:max_size]


def main():
    corpus = FOLDER / "corpus"
    for number, sample in enumerate(TARGET.samples(empty_folder())):
        (corpus / f"sample-{number}").write_bytes(sample)
    warnings.simplefilter("ignore")
    # A file that makes a reader ask for more is a finding, and must not take the machine with it.
    resource.setrlimit(resource.RLIMIT_DATA, (4 << 30, 4 << 30))
    atheris.Setup(
        [sys.argv[0], *FLAGS, "-mutate_depth=1", str(corpus)], test_one, custom_mutator=mutate
    )
    atheris.Fuzz()


if __name__ == "__main__":
    main()

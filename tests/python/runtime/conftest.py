import os
import shlex

import pytest

import fedlane as fl
from runtime import experiment, processes

# What the `no_downloads` fixture sets.
NO_DOWNLOADS = ("FEDLANE_DATA_MIRROR", "FEDLANE_CACHE_DIR")


def _clear_environment(patch):
    for name in list(os.environ):
        if name.startswith("FEDLANE_") and name not in NO_DOWNLOADS:
            patch.delenv(name)
    if processes.SANITIZER:
        patch.setenv("FEDLANE_WORKER", shlex.quote(processes.WORKER))


@pytest.fixture(autouse=True)
def backend(monkeypatch):
    """A default backend of this test's own, not yet started."""
    _clear_environment(monkeypatch)
    backend = fl.backends.local()
    fl.backends.set_default(backend)
    yield backend
    backend.close()
    fl.backends.set_default(None)


@pytest.fixture(scope="module")
def local():
    """One worker with one thread, to compare a pool with."""
    backend = fl.backends.local(threads=1)
    yield backend
    backend.close()


@pytest.fixture(scope="session")
def expected():
    """What `experiment.train()` gives when nothing goes wrong."""
    with pytest.MonkeyPatch.context() as patch:
        _clear_environment(patch)
        with fl.backends.local(threads=1):
            return experiment.train()


@pytest.fixture
def wrap_worker(tmp_path, monkeypatch):
    """Makes a shell script the worker's command. $WORKER is the real one, and dumps no core."""

    def wrap(script):
        path = tmp_path / "a wrapper.sh"
        path.write_text(f"ulimit -c 0\nWORKER={shlex.quote(processes.WORKER)}\n{script}\n")
        monkeypatch.setenv("FEDLANE_WORKER", shlex.join(["sh", str(path)]))

    return wrap

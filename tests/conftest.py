import os
import random
import signal
import sys

import numpy as np
import pytest

# TensorFlow turns oneDNN on for some CPUs only, and has then aborted in a convolution's gradient.
os.environ["TF_ENABLE_ONEDNN_OPTS"] = "0"
os.environ.setdefault("KERAS_BACKEND", "tensorflow")


def seed_everything():
    """Keras draws its initializers' seeds from `random`."""
    random.seed(0)
    np.random.seed(0)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(0)


def pytest_collectstart():
    """Tables of cases make their layers while their module is imported."""
    seed_everything()


def pytest_runtest_setup():
    """A test sees the same first weights on every run, whatever ran before it."""
    seed_everything()


@pytest.fixture(autouse=True, scope="session")
def no_downloads(tmp_path_factory):
    """No test, and no process that one starts, reaches a dataset's home or the user's cache."""
    os.environ["FEDLANE_DATA_MIRROR"] = tmp_path_factory.mktemp("empty_mirror").as_uri()
    os.environ["FEDLANE_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True, scope="session")
def ctrl_c_works():
    """A shell's background job ignores SIGINT, and so would the processes that tests start."""
    if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)

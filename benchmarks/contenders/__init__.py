"""One module for each system, with a function `prepare(workload, shards) -> Round`."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class Round(NamedTuple):
    # Goes from the initial weights to the next, and returns when they are ready. This is timed.
    run: Callable[[], object]
    # What `run` returned, as the torch model's parameters.
    parameters: Callable[[object], list[np.ndarray]]

"""Keeps the names that Keras makes up for metrics the same in each call of a `model_fn`."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def fresh_names() -> Iterator[None]:
    """Makes Keras call the block's first unnamed `Precision` "precision", not "precision_1".

    In TFF, each call of a `model_fn` gives the same names, and scripts count on that.
    """
    keras = sys.modules.get("keras")
    if keras is None or not hasattr(keras, "Operation"):  # Without Keras 3, there are none.
        yield
        return
    from keras.src.backend.common import global_state
    from keras.src.utils.naming import to_snake_case

    counts = global_state.get_global_attribute("object_name_uids") or {}
    names = {to_snake_case(kind.__name__) for kind in _subclasses(keras.metrics.Metric)}
    # Layers share these counts, and theirs must stay unique.
    names -= {to_snake_case(kind.__name__) for kind in _subclasses(keras.Operation)}
    before = {name: counts.pop(name) for name in names if name in counts}
    try:
        yield
    finally:
        counts.update({name: max(count, counts.get(name, 0)) for name, count in before.items()})


def _subclasses(kind: type) -> Iterator[type]:
    subclass: type
    for subclass in type.__subclasses__(kind):
        yield subclass
        yield from _subclasses(subclass)

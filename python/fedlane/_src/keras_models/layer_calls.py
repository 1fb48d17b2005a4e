"""Watches each call of a layer: which copy runs, where the trace is, and what went wrong."""

from __future__ import annotations

import functools
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from fedlane._src.keras_models import routing, session
from fedlane._src.keras_models.session import Refusal, package_of
from fedlane._src.keras_models.values import as_tensor, backend

_IN_THE_DATASET = "apply it to the data beforehand"

# Layers whose code could be run in part, but must not be.
REFUSED = {
    "FeatureSpace": _IN_THE_DATASET,
    "HashedCrossing": _IN_THE_DATASET,
    "Hashing": _IN_THE_DATASET,
    "IntegerLookup": _IN_THE_DATASET,
    "StringLookup": _IN_THE_DATASET,
    "TextVectorization": _IN_THE_DATASET,
    "FlaxLayer": "it hides a JAX model",
    "JaxLayer": "it hides a JAX model",
    "TFSMLayer": "it hides a TensorFlow graph",
    "TorchModuleWrapper": "pass the module to from_torch_module",
    "SpectralNormalization": "it rewrites a trainable weight in call()",
}


def patches() -> Iterator[tuple[Any, str, Any]]:
    layer = backend().keras.layers.Layer
    yield layer, "__call__", _watched(vars(layer)["__call__"])
    yield layer, "add_loss", _collected(vars(layer)["add_loss"])


def objection(layer: Any) -> str | None:
    """Why `layer` cannot be traced, if that shows without calling it."""
    for kind in type(layer).__mro__:
        if kind.__name__ in REFUSED and kind.__module__.startswith("keras."):
            return f"the layer {kind.__name__} ({REFUSED[kind.__name__]})"
    if getattr(layer, "stateful", False):
        return "stateful=True (a state would pass from one client's rows to another's)"
    policy = layer.dtype_policy.name
    # A layer such as Embedding or CategoryEncoding may have an integer policy.
    if policy != "float32" and not policy.startswith(("int32", "int64", "bool")):
        return f"the dtype policy {policy} (Fedlane computes in float32)"
    return None


def note_failure(error: Exception) -> None:
    """Adds `error` to the list of what is unsupported, by the name of the call that raised it."""
    if routing.is_settled(error):
        return
    routing.settle(error)
    frames = list(traceback.walk_tb(error.__traceback__))
    what = str(error) if isinstance(error, Refusal) else f"{type(error).__name__}: {error}"
    what = vars(error).get("_function") or what.splitlines()[0]
    if not vars(error).get("_function"):
        library = [f for f, _ in frames if package_of(f) in ("tensorflow", "jax")]
        if library and "tensor's value" not in what.partition(":")[0][:40]:
            what = f"a call into {package_of(library[0])} ({what[:160]})"
    session.current().refuse(what, session.user_line(reversed(frames)))


def _watched(real: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(real)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        layer = (session.state.twins or {}).get(id(self), self)
        active = session.state.session
        if active is None:
            return real(layer, *args, **kwargs)
        active.layers.append(layer)
        try:
            if what := objection(layer):
                raise Refusal(what)
            return real(layer, *args, **kwargs)
        except Exception as error:
            return _recover(error, functools.partial(real, layer), args, kwargs)
        finally:
            active.layers.pop()

    return call


def _recover(error: Exception, real: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Goes on with a stand-in if the layer works in Keras. If not, the fault is its input's."""
    if routing.is_settled(error):
        raise error
    try:
        result = routing.stand_in(real, args, kwargs)
    except Exception:
        if isinstance(error, Refusal):
            note_failure(error)
        routing.settle(error)
        raise error from None
    note_failure(error)
    return result


def _collected(real: Callable[..., None]) -> Callable[..., None]:
    def add_loss(self: Any, loss: Any) -> None:
        active = session.state.session
        if active is None:
            return real(self, loss)
        active.note_side_effect()
        active.losses.extend(map(as_tensor, backend().keras.tree.flatten(loss)))

    return add_loss

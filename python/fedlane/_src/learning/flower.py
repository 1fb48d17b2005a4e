"""Runs Flower's clients as a PythonModel."""

from __future__ import annotations

import contextlib
import inspect
import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from fedlane._src.data.arrays import copy_array
from fedlane._src.data.dataset import Dataset
from fedlane._src.learning import arguments, flower_context, flower_messages, user_code
from fedlane._src.learning.model import ModelWeights
from fedlane._src.learning.python_model import ClientContext, PythonModel
from fedlane._src.population.client_data import ClientData
from fedlane._src.specs import Array
from fedlane._src.warn import warn
from fedlane.errors import DataError, ModelError

ConfigFn = Callable[[int], Mapping[str, Any]]

# What stands for a client's data in a cohort.
_PLACEHOLDER = Dataset.from_tensor_slices((np.zeros(1), np.zeros(1))).batch(1)


class FlowerModel(PythonModel):
    """Flower's `NumPyClient`s or `ClientApp`, as a `PythonModel`. They load their own data.

    Float parameters are the trainable weights, in float32. The others, such as batch norm's
    counters, are non-trainable. Clients get each back in its own dtype.

    Args:
        client_fn: Takes Flower's `Context`, or the id as text if its parameter is `cid`. It
            returns a `NumPyClient` or its `to_client()`, for each `fit` and `evaluate` anew.
            `context.node_config` has "partition-id", "num-partitions", and a "seed" that follows
            from the process's seed, the round and the client. `context.state` is kept.
            Or a `ClientApp` with an `@app.train()` function, which gets the messages of Flower's
            `FedAvg`: "arrays", and a "config" that has "server-round".
        num_partitions: How many clients there are.
        initial_parameters: A list of arrays, Flower's `Parameters` or `ArrayRecord`, or a
            `state_dict`. By default, a `NumPyClient`'s `get_parameters` is asked now.
        on_fit_config_fn: From Flower's `server_round`, which starts at 1, to the `config` of `fit`.
        on_evaluate_config_fn: Likewise for `evaluate`, from the number of rounds trained.
        run_config: The clients' `context.run_config`.
    """

    _loads_own_data = True

    def __init__(
        self,
        client_fn: Callable[[Any], Any],
        num_partitions: int,
        *,
        initial_parameters: Any = None,
        on_fit_config_fn: ConfigFn | None = None,
        on_evaluate_config_fn: ConfigFn | None = None,
        run_config: Mapping[str, Any] | None = None,
    ) -> None:
        self._is_app = any(kind.__name__ == "ClientApp" for kind in type(client_fn).__mro__)
        if not self._is_app:
            _require_function("client_fn", client_fn, "a Context")
        elif getattr(client_fn, "_call", None) is not None:
            raise ModelError("Pass the client_fn that this ClientApp was made from.")
        elif initial_parameters is None:
            raise ModelError("A ClientApp needs initial_parameters: the server's first arrays.")
        for name, function in (("fit", on_fit_config_fn), ("evaluate", on_evaluate_config_fn)):
            if function is not None:
                _require_function(f"on_{name}_config_fn", function, "the round")
        if not isinstance(run_config, Mapping | None):
            raise ModelError(f"run_config must be a dict, not {arguments.a_type(run_config)}.")
        self._client_fn, self._run_config = client_fn, dict(run_config or {})
        self._fit_config, self._evaluate_config = on_fit_config_fn, on_evaluate_config_fn
        self._count = arguments.integer("num_partitions", num_partitions, 1)
        first, *_ = inspect.signature(client_fn).parameters.values()
        self._takes_text = first.name == "cid" or first.annotation in (str, "str")

        if initial_parameters is None:
            initial_parameters = user_code.call_at("client '0' at the start", self._ask_parameters)
        parameters = _read_parameters(initial_parameters)
        is_named = isinstance(initial_parameters, Mapping)
        self._names = list(map(str, initial_parameters if is_named else range(len(parameters))))
        self._dtypes = [parameter.dtype for parameter in parameters]
        super().__init__(self.from_ndarrays(parameters), self._fit, self._test)

    @property
    def clients(self) -> ClientData:
        """The clients "0", "1" and so on, to pass wherever their data would go."""
        return ClientData.from_arrays({str(i): _PLACEHOLDER for i in range(self._count)})

    def to_ndarrays(self, weights: ModelWeights) -> list[Array]:
        """A copy of `weights` as the clients' list of parameters."""
        floats, others = (iter(group) for group in weights)
        return [np.array(next(floats if t.kind == "f" else others), t) for t in self._dtypes]

    def from_ndarrays(self, parameters: Sequence[Array]) -> ModelWeights:
        """The inverse of `to_ndarrays`, as `set_model_weights` takes it."""
        is_list = isinstance(parameters, list | tuple)
        if not is_list or len(parameters) != len(self._dtypes):
            found = len(parameters) if is_list else arguments.a_type(parameters)
            raise ModelError(
                f"The parameters must be a list of {len(self._dtypes)} arrays, not {found}."
            )
        weights = ModelWeights([], [])
        for parameter, dtype in zip(parameters, self._dtypes, strict=True):
            weights[dtype.kind != "f"].append(parameter)
        return weights

    def _settings(self) -> dict[str, Any]:
        name = user_code.name_of_function(self._client_fn)
        return {"client_fn": name, "run_config": self._run_config}

    def _ask_parameters(self) -> Any:
        context = ClientContext("0", 0, np.random.default_rng(0), None)
        return self._call(context, _PLACEHOLDER, "get_parameters", config={})

    def _fit(self, weights: ModelWeights, data: Any, context: ClientContext) -> Any:
        config = dict(self._fit_config(context.round_number + 1)) if self._fit_config else {}
        if self._is_app:
            reply = self._send(context, data, "train", weights, config, context.round_number + 1)
            parameters = flower_messages.read_arrays(reply, self._names)
            count, metrics = flower_messages.read_metrics(reply)
        else:
            reply = self._call(context, data, "fit", self.to_ndarrays(weights), config)
            parameters, count, metrics = _three(reply, "fit", "parameters")
        return self.from_ndarrays(parameters) if count else weights, count, metrics

    def _test(self, weights: ModelWeights, data: Any, context: ClientContext) -> Any:
        make = self._evaluate_config
        config = dict(make(context.round_number)) if make else {}
        if self._is_app:
            content = self._send(context, data, "evaluate", weights, config, context.round_number)
            return flower_messages.read_metrics(content)
        reply = self._call(context, data, "evaluate", self.to_ndarrays(weights), config)
        loss, count, metrics = _three(reply, "evaluate", "loss")
        return count, metrics | {"loss": loss}

    def _call(self, own: ClientContext, data: Any, method: str, *values: Any, **named: Any) -> Any:
        with self._context(own, data) as context:
            client = _numpy_client(self._client_fn(context), method)
            return getattr(client, method)(*values, **named)

    def _send(
        self,
        own: ClientContext,
        data: Any,
        kind: str,
        weights: ModelWeights,
        config: dict[str, Any],
        server_round: int,
    ) -> Any:
        arrays = dict(zip(self._names, self.to_ndarrays(weights), strict=True))
        config = config | {"server-round": server_round}
        with self._context(own, data) as context:
            return flower_messages.exchange(self._client_fn, context, kind, arrays, config)

    @contextlib.contextmanager
    def _context(self, own: ClientContext, data: Any) -> Iterator[Any]:
        """Flower's Context, whose state is then kept; or the id as text."""
        partition = self._partition(own.client_id, data)
        context: Any = str(partition)
        if not self._takes_text:
            node = {"partition-id": partition, "num-partitions": self._count}
            node["seed"] = int(own.rng.integers(2**31))
            context = flower_context.make(node, self._run_config, own.state)
        yield context
        if not self._takes_text:
            own.state = flower_context.stored_state(context)

    def _partition(self, client: Any, data: Any) -> int:
        is_ours = isinstance(data, Dataset) and data._node is _PLACEHOLDER._node
        if not is_ours or not str(client).isdecimal() or int(client) >= self._count:
            raise DataError(
                "Flower's clients load their own data, so a cohort must be the model's `clients`, "
                "or some of them under their own ids."
            )
        return int(client)


def _require_function(name: str, function: Any, of: str) -> None:
    if not arguments.accepts(function, 1):
        raise ModelError(f"{name} must be a function of {of}, not {function!r}.")


def _numpy_client(made: Any, method: str) -> Any:
    client = getattr(made, "numpy_client", made)
    bases = {kind.__name__: kind for kind in type(client).__mro__ if _is_flowers(kind)}
    if "Client" in bases or not hasattr(client, method):
        raise ModelError(
            f"client_fn must return a NumPyClient that has {method}, or its to_client(), not "
            f"{arguments.a_type(made)}."
        )
    if getattr(type(client), method, None) is getattr(bases.get("NumPyClient"), method, False):
        advice = " Pass initial_parameters." * (method == "get_parameters")
        raise ModelError(f"{type(client).__name__} does not define {method}.{advice}")
    return client


def _is_flowers(kind: type) -> bool:
    return kind.__module__.partition(".")[0] == "flwr"


def _read_parameters(given: Any) -> list[Array]:
    if getattr(given, "tensor_type", None) == "numpy.ndarray":
        given = [np.load(io.BytesIO(tensor), allow_pickle=False) for tensor in given.tensors]
    if isinstance(given, Mapping):
        given = list(given.values())
    if not isinstance(given, list | tuple):
        raise ModelError(
            f"The initial parameters must be a list of arrays, not {arguments.a_type(given)}."
        )
    return list(map(copy_array, given))


def _three(reply: Any, method: str, first: str) -> tuple[Any, Any, dict[str, Any]]:
    """With only those metrics that have a mean."""
    if not isinstance(reply, tuple | list) or len(reply) != 3 or not isinstance(reply[2], Mapping):
        raise ModelError(f"{method} must return ({first}, num_examples, metrics).")
    metrics = {}
    for name, value in reply[2].items():
        if isinstance(value, str | bytes):
            warn(f"The metric {name!r} of {method} is no number, so it is not reported.")
        else:
            metrics[name] = value
    return reply[0], reply[1], metrics

"""Builds the learning process that the settings name, whatever arguments its builder takes."""

from __future__ import annotations

import functools
from typing import Any

from fedlane._src.cli import catalog
from fedlane._src.cli.messages import UsageError, blaming, flag
from fedlane._src.learning import arguments
from fedlane._src.learning.model import Model
from fedlane._src.learning.process import LearningProcess
from fedlane._src.recipes import calls
from fedlane._src.recipes.user_file import UserFile

# For each setting: the kind of its value, and what builders call their parameter for it.
ROLES = {
    "client_optimizer": ("optimizers", ("client_optimizer_fn", "base_optimizer")),
    "server_optimizer": ("optimizers", ("server_optimizer_fn", "server_optimizer")),
    "aggregator": ("aggregators", ("model_aggregator", "model_aggregator_factory")),
}
PARAMETERS = {parameter: key for key, (_, names) in ROLES.items() for parameter in names}


def build_process(
    settings: dict[str, Any], model: Model, learning_rate: float, own_optimizer: Any
) -> LearningProcess:
    """Also writes the optimizers that it had to choose into `settings`.

    `learning_rate` is for the clients' SGD, if neither the settings nor the model name another.
    """
    text, seed = settings["algorithm"], settings["seed"]
    with blaming("algorithm"):
        file = UserFile.parse(text, "algorithm")
        if file is None:
            call = catalog.interpreter("algorithms", text, seed=seed).call(text)
        else:
            call = _call_from(file, seed)
    parameters = calls.parameters_of(call.function)
    if not parameters:
        raise UsageError(f"--algorithm: {call.name} must take the model as its first argument.")
    given: dict[str, Any] = {next(iter(parameters)): model}
    if "seed" in parameters:
        given["seed"] = seed
    for key, (kind, names) in ROLES.items():
        name = next((name for name in names if name in parameters), None)
        if name is None:
            if key in settings:
                raise UsageError(_not_taken(call.name, key, list(parameters)))
            continue
        if name in call.kwargs:
            if key in settings:
                raise UsageError(f"--algorithm sets {name!r}, so leave out {flag(key)}.")
            continue
        if key == "client_optimizer" and key not in settings and own_optimizer is not None:
            given[name] = own_optimizer
            continue
        # A built-in algorithm can do without a client optimizer only for a PythonModel.
        is_needed = key == "client_optimizer" and file is None
        if key not in settings and (
            is_needed or parameters[name].default is parameters[name].empty
        ):
            if key == "client_optimizer":
                # Such a builder makes each round's optimizer from that round's rate.
                is_scheduled = "client_learning_rate_fn" in parameters
                settings[key] = (
                    "lambda rate: sgdm(rate)" if is_scheduled else f"sgdm({learning_rate})"
                )
            elif key == "server_optimizer":
                settings[key] = "sgdm(1.0)"
        if key in settings:
            with blaming(key):
                interpreter = catalog.interpreter(kind, settings[key], seed=seed)
                given[name] = interpreter.value(settings[key])
    with blaming("algorithm"):
        process = call.invoke(given)
    if not isinstance(process, LearningProcess):
        raise UsageError(
            f"--algorithm: {call.name} must return a learning process, as "
            f"compose_learning_process does, not {arguments.a_type(process)}."
        )
    return process


def _call_from(file: UserFile, seed: int) -> calls.Call:
    """The user's builder. Its arguments may name the file's things, and Fedlane's."""
    if not file.call:
        raise UsageError(f"--algorithm: name the function after a colon, as in {file.path}:NAME.")

    def read(own: dict[str, Any]) -> calls.Call:
        calls.lookup_in(own, f"name in {file.path.name} like")(calls.first_name(file.call))
        return catalog.interpreter("others", file.call, own, seed=seed).call(file.call)

    call = file.run(seed, read)

    @functools.wraps(call.function)
    def build(*args: Any, **kwargs: Any) -> Any:
        with file.blamed():
            return call.function(*args, **kwargs)

    return call._replace(function=build)


def _not_taken(algorithm: str, key: str, parameters: list[str]) -> str:
    taken = [flag(PARAMETERS[name]) for name in parameters if name in PARAMETERS]
    flags = "--client-optimizer or --learning-rate" if key == "client_optimizer" else flag(key)
    return f"{algorithm} takes no {flags}." + (f" It takes {' and '.join(taken)}." if taken else "")

"""Tells whether a failed trace is the fault of a client's data or of the model."""

from __future__ import annotations

import itertools
import math
import traceback
from collections.abc import Iterator, Sequence

from fedlane._src.data.batch_type import BatchType
from fedlane._src.data.cohort import Cohort
from fedlane._src.learning.model import Model
from fedlane._src.learning.step import Split, trace_step
from fedlane._src.specs import TensorType
from fedlane._src.warn import is_own_file
from fedlane.errors import DataError, FedlaneError, ModelError

# Each costs a trace, on the way to an error.
_MAX_PROBES = 24

_BATCHED_TWICE = " Was the data batched twice?"
_NOT_BATCHED = " Is the data batched? Each element must be a batch, as Dataset.batch makes them."


def describe_batch(batch_type: BatchType) -> str:
    fields = zip(batch_type.field_names, batch_type.types, strict=True)
    return ", ".join(f"{name} {kind.dtype}{list(kind.shape)}" for name, kind in fields)


def require_one_level_of_batching(cohort: Cohort) -> None:
    """Refuses a client with an extra axis in every field, which most models would take quietly."""
    if len(cohort.batch_types) < 2:
        return
    low = min(cohort.batch_types, key=lambda batch_type: len(batch_type.types[0].shape))
    for batch_type, position in cohort.batch_types.items():
        pairs = zip(batch_type.types, low.types, strict=False)
        if all(
            len(kind.shape) > len(other.shape) and kind.shape[2:] == other.shape[1:]
            for kind, other in pairs
        ):
            describe = cohort.packed.describe_client
            raise DataError(
                f"{describe(position)}: field {low.field_names[0]} has shape "
                f"{batch_type.types[0].shape}, but {low.types[0].shape} at "
                f"{describe(cohort.batch_types[low])}.{_BATCHED_TWICE}"
            )


def explain_spec_failure(error: Exception, example: BatchType) -> ModelError:
    return ModelError(
        f"The model failed on a batch that fits its input_spec ({describe_batch(example)}): "
        f"{_describe_error(error)}"
    )


def explain_client_failure(
    error: Exception,
    failed: BatchType,
    cohort: Cohort,
    known_good: BatchType | None,
    model: Model,
    training: bool,
) -> FedlaneError:
    """Blames the data if the model works on a batch of other shapes, and else the model."""
    client = cohort.packed.describe_client(cohort.batch_types[failed])
    cause = _describe_error(error)
    if isinstance(error, DataError):
        return DataError(f"{client}: {error}")

    def works(types: Sequence[TensorType], split: Split) -> bool:
        try:
            trace_step(model, types, split, training)
        except Exception:
            return False
        return True

    others = (other for other in cohort.batch_types if other != failed)
    good = known_good or next(
        (
            other
            for other in itertools.islice(others, _MAX_PROBES)
            if works(other.types, other.split)
        ),
        None,
    )
    if good is not None and good.field_names != failed.field_names:
        return DataError(
            f"{client}: its batches are ({describe_batch(failed)}), but the model takes "
            f"({describe_batch(good)}). The model failed with: {cause}"
        )
    good_types = good.types if good else None
    if good_types is None:
        guesses = itertools.islice(_guess_types(failed, model), _MAX_PROBES)
        good_types = next((types for types in guesses if works(types, failed.split)), None)
    if good_types is not None and good_types != failed.types:
        return DataError(
            f"{client}: {_describe_difference(failed, good_types)} The model failed with: {cause}"
        )
    return ModelError(
        f"The model failed on a batch of {client} ({describe_batch(failed)}): {cause}"
    )


def _guess_types(failed: BatchType, model: Model) -> Iterator[tuple[TensorType, ...]]:
    """What the batch would have been without one of the usual mistakes."""
    types = failed.types
    if all(len(kind.shape) > 1 and kind.shape[:2] == types[0].shape[:2] for kind in types):
        yield tuple(TensorType(kind.dtype, kind.shape[1:]) for kind in types)
    yield tuple(TensorType(kind.dtype, (2, *kind.shape)) for kind in types)

    weights = model._layout.trainable.types + model._layout.non_trainable.types
    widths = dict.fromkeys(size for weight in weights for size in weight.shape)
    inputs = [i for i, name in enumerate(failed.field_names) if name.startswith("x")]
    for width in (None, *widths):
        for i in inputs:
            rows, *rest = types[i].shape
            # Flattened; or with the width of some weight as its last axis, or as its only one.
            tails = [(math.prod(rest),)] if width is None else [(*rest[:-1], width), (width,)]
            for tail in dict.fromkeys(tails):
                if list(tail) != rest:
                    yield (*types[:i], TensorType(types[i].dtype, (rows, *tail)), *types[i + 1 :])


def _describe_difference(failed: BatchType, good_types: Sequence[TensorType]) -> str:
    fields = list(zip(failed.field_names, failed.types, good_types, strict=True))
    for name, found, good in fields:
        if found.shape[1:] != good.shape[1:]:
            hint = ""
            if all(a.shape[2:] == b.shape[1:] and a.shape[1:] for _, a, b in fields):
                hint = _BATCHED_TWICE
            elif found.shape == good.shape[1:]:
                hint = _NOT_BATCHED
            return (
                f"field {name} has shape {found.shape}, but the model takes "
                f"{(None, *good.shape[1:])}.{hint}"
            )
    for name, found, good in fields:
        if found.dtype != good.dtype:
            return f"field {name} has dtype {found.dtype}, but the model takes {good.dtype}."
    name, found, good = fields[0]
    return (
        f"field {name} has shape {found.shape}, and the model takes {good.shape} but not that many "
        "rows. Let the model take any number, or use batch(..., drop_remainder=True)."
    )


def _describe_error(error: Exception) -> str:
    """The message, and the innermost line of the user's code that led to it."""
    text = str(error) if isinstance(error, FedlaneError) else f"{type(error).__name__}: {error}"
    frames = [f for f in traceback.extract_tb(error.__traceback__) if not is_own_file(f.filename)]
    return "\n".join([text, *map(str.rstrip, traceback.format_list(frames[-3:]))])

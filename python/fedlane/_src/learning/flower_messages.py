"""Talks to a Flower `ClientApp` as the strategy `FedAvg` does: one message, and its reply."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fedlane._src.learning import arguments
from fedlane._src.learning.flower_context import import_flower
from fedlane._src.specs import Array
from fedlane._src.warn import warn
from fedlane.errors import ModelError

_COUNT = "num-examples"


def exchange(
    app: Any, context: Any, kind: str, arrays: Mapping[str, Array], config: Mapping[str, Any]
) -> Any:
    """The content of the reply to a message of this `kind`: "train" or "evaluate"."""
    flower = import_flower()
    record = flower.ArrayRecord({name: flower.Array(array) for name, array in arrays.items()})
    content = flower.RecordDict({"arrays": record, "config": flower.ConfigRecord(dict(config))})
    metadata = flower.Metadata(
        run_id=context.run_id,
        message_id="",
        src_node_id=0,
        dst_node_id=context.node_id,
        reply_to_message_id="",
        group_id="",
        created_at=time.time(),
        ttl=flower.DEFAULT_TTL,
        message_type=kind,
    )
    reply = app(flower.Message(content=content, metadata=metadata), context)
    if not isinstance(reply, flower.Message):
        found = arguments.a_type(reply)
        raise ModelError(f"The {kind} function must return a Message, not {found}.")
    if reply.has_error():
        raise ModelError(f"The {kind} function replied with an error: {reply.error.reason}")
    unread = [
        *reply.content.config_records,
        *(reply.content.array_records if kind != "train" else ()),
    ]
    for name in unread:
        warn(f"The record {name!r} in the reply to {kind} is not reported.")
    return reply.content


def read_arrays(content: Any, names: Sequence[str]) -> list[Array]:
    record = _only(content.array_records, "ArrayRecord")
    if differing := set(record) ^ set(names):
        raise ModelError(
            f"The reply's ArrayRecord must have the keys that it was sent, but {min(differing)!r} "
            "is in only one of them."
        )
    return [record[name].numpy() for name in names]


def read_metrics(content: Any) -> tuple[Any, dict[str, Any]]:
    """The number of examples, and the other metrics."""
    metrics = dict(_only(content.metric_records, "MetricRecord"))
    if _COUNT not in metrics:
        raise ModelError(f"The reply's MetricRecord needs {_COUNT!r}, by which it is weighted.")
    return metrics.pop(_COUNT), {name: np.asarray(value) for name, value in metrics.items()}


def _only(records: Mapping[str, Any], kind: str) -> Any:
    if len(records) != 1:
        raise ModelError(f"A reply must have one {kind}, but has {list(records)}.")
    return next(iter(records.values()))

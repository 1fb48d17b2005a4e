"""Traces a copy of a module, and its loss, on one batch."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from fedlane import ops
from fedlane._src import structure
from fedlane._src.learning.label_broadcast import call_with_aligned_labels
from fedlane._src.learning.losses import reduce_losses
from fedlane._src.learning.model import Batch, ForwardPass
from fedlane._src.learning.unsupported import Unsupported
from fedlane._src.torch_models import internals
from fedlane._src.torch_models.calling import call_module
from fedlane._src.torch_models.losses import trace_loss
from fedlane._src.torch_models.lowerings.normalization import CumulativeAverage
from fedlane._src.torch_models.memory import Memory
from fedlane._src.torch_models.nests import as_plain_nest, main_output
from fedlane._src.torch_models.snapshot import Snapshot, set_mode
from fedlane._src.torch_models.tracer import Tracer
from fedlane._src.tracing.tensor import Tensor
from fedlane.errors import ModelError


class Run:
    """`traced_loss` takes the place of the snapshot's, if the loss is not written in torch."""

    def __init__(
        self, snapshot: Snapshot, traced_loss: Callable[..., Any] | None, training: bool
    ) -> None:
        self._snapshot = snapshot
        self._replica = snapshot.with_placeholders()
        self._traced_loss = traced_loss
        self._training = training
        self._memory = Memory()
        self._modules = dict(self._replica.module.named_modules())
        self._paths = {
            id(part): path or type(part).__name__ for path, part in self._modules.items()
        }
        self._parameters = set(map(id, self._replica.module.parameters()))
        for part in self._modules.values():
            if isinstance(part, internals.BatchNorm) and part.momentum is None:
                part.momentum = CumulativeAverage(part)
        # Where each buffer is registered, since forward() may put another tensor there.
        self._buffers = [
            (part, key, tensor)
            for part in self._modules.values()
            for key, tensor in part._buffers.items()
            if tensor is not None
        ]
        # What the last call of `trace` did besides computing.
        self.changed_attributes: dict[str, Any] = {}
        self.used_generators: list[str] = []

    @property
    def may_have_side_effects(self) -> bool:
        has_changed = self.changed_attributes or self.used_generators
        return bool(has_changed) or self._memory.has_written_to_constant

    def trace(self, weights: Sequence[Tensor], batch: Batch) -> ForwardPass:
        """Records the batch in the open trace. It can be called again, as for a next batch."""
        with Unsupported() as unsupported, torch.inference_mode(False), torch.enable_grad():
            for problem in self._snapshot.problems:
                unsupported.add(*problem)
            self._bind(weights)
            tracer = Tracer(self._memory, unsupported, self._paths)
            tracer.call(set_mode, self._replica.module, self._training)
            with self._watching_attributes(), self._watching_generators():
                result = self._forward(tracer, batch)
            tracer.refuse_doubtful(structure.flatten(result)[0])
            self._assign(tracer, unsupported, weights)
            if set(map(id, self._replica.module.parameters())) != self._parameters:
                unsupported.add("making or replacing parameters in forward()", "")
        return result

    def _bind(self, weights: Sequence[Tensor]) -> None:
        memory, trainable = self._memory, len(self._snapshot.trainable_names)
        memory.expire(
            "a tensor that is kept from one batch to the next, but is no buffer of the module"
        )
        for part, key, tensor in self._buffers:
            part._buffers[key] = tensor
        for i, (name, placeholder) in enumerate(self._replica.weights.items()):
            cell = memory.bind(placeholder, weights[i], i < trainable)
            cell.parameter = name if i < trainable else ""
            if (original := self._snapshot.originals[i]()) is not None:
                memory.replace(original, placeholder)

    def _forward(self, tracer: Tracer, batch: Batch) -> ForwardPass:
        output = tracer.call(call_module, self._replica.module, tracer.wrap(batch.x))
        if output is None:
            raise ModelError("forward() returned None. It must return the predictions.")
        predictions = tracer.unwrap(as_plain_nest(main_output(output)))

        def torch_loss(label: Any, _: Any, sample_weight: Any) -> Tensor:
            return trace_loss(tracer, self._replica.loss, output, label, sample_weight)

        function = self._traced_loss or torch_loss
        loss = reduce_losses(
            call_with_aligned_labels(function, batch.y, predictions, batch.sample_weight)
        )
        return ForwardPass(objective=loss, loss=loss, predictions=predictions)

    def _assign(self, tracer: Tracer, unsupported: Unsupported, weights: Sequence[Tensor]) -> None:
        reassigned = {
            id(old): part._buffers.get(key)
            for part, key, old in self._buffers
            if part._buffers.get(key) is not old
        }
        for (name, placeholder), weight in zip(self._replica.weights.items(), weights, strict=True):
            last = self._memory.resolve(reassigned.get(id(placeholder), placeholder))
            cell = self._memory.cell(placeholder)
            if last is placeholder and not (cell and cell.is_written):
                continue
            if last is None or tuple(last.shape) != weight.shape:
                unsupported.add("giving a buffer another shape in forward()", name)
            elif not self._training:
                unsupported.add("changing a buffer in evaluation (check self.training)", name)
            elif last.is_floating_point() and not placeholder.is_floating_point():
                unsupported.add(
                    "giving floats to a buffer of integers (register it as floats)", name
                )
            else:
                ops.assign(weight, ops.stop_gradient(tracer.unwrap(last)).astype(weight.dtype))

    @contextlib.contextmanager
    def _watching_attributes(self) -> Iterator[None]:
        before = self._attributes()
        yield
        self.changed_attributes = {
            name: value
            for name, (value, version) in self._attributes().items()
            if name not in before or before[name][0] is not value or before[name][1] != version
        }

    def _attributes(self) -> dict[str, tuple[Any, Any]]:
        """Each plain attribute, with something that changes when it is changed in place."""
        known = set(map(id, self._replica.weights.values()))
        registered = {(id(part), key) for part, key, _ in self._buffers}
        attributes = {}
        for part in self._modules.values():
            for key, value in (vars(part) | part._buffers).items():
                version: Any = None
                if (id(part), key) in registered or id(value) in known:
                    continue
                if isinstance(value, torch.Tensor):
                    version = value._version, self._memory.is_traced(self._memory.resolve(value))
                elif isinstance(value, list | dict):
                    version = len(value)
                attributes[f"{self._paths[id(part)]}.{key}"] = value, version
        return attributes

    @contextlib.contextmanager
    def _watching_generators(self) -> Iterator[None]:
        before, torch_state = _generator_states(), torch.get_rng_state()
        try:
            yield
        finally:
            after = _generator_states()
            self.used_generators = [name for name in before if before[name] != after[name]]
            if "torch" in self.used_generators:
                torch.set_rng_state(torch_state)


def _generator_states() -> dict[str, Any]:
    numpy_state: Any = np.random.get_state(legacy=False)["state"]
    return {
        "random": random.getstate(),
        "np.random": [np.asarray(part).tobytes() for part in numpy_state.values()],
        "torch": torch.get_rng_state().numpy().tobytes(),
    }

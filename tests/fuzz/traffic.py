"""First inputs for the worker's fuzzers: what Python really sends."""

import contextlib
import random

import numpy as np

import fedlane as fl
from core.common import build_fed_avg
from fedlane._native import fedlane_pb2 as pb
from learning import every_algorithm
from ops.cases import CASES
from ops.layer_cases import LAYER_CASES
from runtime import damage, raw, samples
from runtime.processes import standalone


def requests():
    """Whole streams, as requests.cc reads them."""
    model, cohort = samples.small_model(), samples.small_cohort()
    rows = cohort["a"].unbatch()
    cohort["b"] = rows.concatenate(rows.skip(1)).repeat().take(7).batch(3)
    cases = {name: case for name, case in every_algorithm.CASES.items() if not case.needs_torch}

    def train(process, clients):
        process.next(process.initialize(), clients)

    with standalone() as first, standalone() as second, damage.recording() as streams:
        for case in cases.values():
            # Not every one can take these rows.
            with fl.backends.remote(first.address), contextlib.suppress(fl.errors.DataError):
                train(case.make(model), cohort)
        for name in "fed_avg", "scaffold", "aggregator-median":
            with fl.backends.remote([first.address, second.address]):
                train(cases[name].make(model), cohort)
        with fl.backends.remote(first.address):
            clients, adam = list(samples.small_cohort().values()), fl.learning.optimizers.build_adam
            train(build_fed_avg(model, clients[0].element_spec, adam(0.1)), clients)
    calls = [samples.round_of(graph, random.Random(0), True) for graph in _graph_of_each_op()]
    shared = [pb.Request(share=pb.Share()), pb.Request(share=pb.Share(mapped=True))]
    shared += [pb.Request(start=raw.start(raw.floats(9000)).start, shared_bytes=36000)]
    shared += [raw.function([raw.floats(9000)], [], [0])]
    start, program = (request.SerializeToString() for request in (raw.start(), _constant()))
    long = [start, pb.Request(long_bytes=len(program), chunk=program[:9])]
    long += [pb.Request(chunk=program[9:])]
    for stream in *streams, *calls, shared, long:
        yield b"".join(len(it).to_bytes(4, "little") + it for it in raw.encode(stream))


def graphs():
    """Each op alone, and what the layers and the composite array functions trace to."""
    yield from (graph.SerializeToString() for graph in _graph_of_each_op())
    with standalone() as worker, damage.recording() as streams, fl.backends.remote(worker.address):
        for case in *LAYER_CASES, *CASES[::8]:
            case.check_value()
    for stream in streams:
        for request, _ in stream:
            if len(request.program.function.nodes) > 1:
                yield request.program.function.SerializeToString()


def _constant():
    return raw.function([], [raw.node("constant", value=np.ones(3, np.float32))], [0])


def _graph_of_each_op():
    for op, inputs, attributes in samples.CALLS:
        call = raw.node(op, *range(len(inputs)), **attributes)
        if op == "optimizer_step":
            call.attributes["optimizer"].part.CopyFrom(samples.SGD)
        yield pb.Graph(inputs=inputs, nodes=[call], outputs=[len(inputs)])

"""The worker refuses programs that no computation would send."""

import numpy as np
import pytest

import fedlane as fl
from fedlane._native import fedlane_pb2 as pb
from fedlane._src import wire
from fedlane._src.data.cohort import cohort_without_data, read_cohort
from fedlane._src.runtime.current import run_job
from fedlane._src.runtime.job import Cached, Job

Instruction = pb.FederatedProgram.Instruction
SCALAR, PAIR = (pb.TensorType(dtype=pb.FLOAT32, shape=shape) for shape in ([], [2]))


def program(*instructions):
    """Value 0 is at the server, 1 at the clients, and 2 is its sum."""
    first = [
        Instruction(kind="INPUT", name="a", type=SCALAR),
        Instruction(kind="CLIENT_INPUT", name="b", type=SCALAR),
        Instruction(kind="SUM", arguments=[1]),
    ]
    return Cached(pb.Program(federated=pb.FederatedProgram(instructions=[*first, *instructions])))


def optimizer_step(inputs, weights):
    part = fl.learning.optimizers.build_sgdm(0.1)._part.encode()
    attributes = {
        "optimizer": wire.encode_attribute(part),
        "weights": wire.encode_attribute(weights),
    }
    node = pb.Graph.Node(op="optimizer_step", inputs=inputs, attributes=attributes)
    return Instruction(kind="PREPARE", arguments=[0], graph=pb.Graph(inputs=[SCALAR], nodes=[node]))


NEGATE = pb.Graph(inputs=[SCALAR], nodes=[pb.Graph.Node(op="negative", inputs=[0])], outputs=[1])
INPUTS = {"a": np.zeros((), np.float32), "b": np.zeros(1, np.float32)}


@pytest.mark.parametrize(
    ("instruction", "message"),
    [
        (Instruction(), "unknown kind"),
        (Instruction(kind="SUM", arguments=[3]), "refers to value 3"),
        (Instruction(kind="OUTPUT", arguments=[]), "one value"),
        (Instruction(kind="OUTPUT", arguments=[1]), "only a sum"),
        (Instruction(kind="LOOP", arguments=[2]), "only a sum"),
        (Instruction(kind="LOOP", arguments=[0], carried=2), "cannot carry 2"),
        (Instruction(kind="PREPARE", arguments=[1], graph=NEGATE), "not in its graph"),
        (Instruction(kind="WORK", arguments=[1, 1], graph=NEGATE), "a graph takes"),
        (Instruction(kind="MERGE", arguments=[1], graph=NEGATE), "a graph takes"),
        (Instruction(kind="MERGE", arguments=[1, 1], graph=NEGATE), "a merge must give"),
        (optimizer_step([0], 1), "too few inputs"),
        (optimizer_step([0, 0], 1), "needs the state"),
    ],
)
def test_a_malformed_program_is_refused(instruction, message):
    with pytest.raises(fl.errors.FedlaneError, match=message):
        run_job(Job(program(instruction), INPUTS, (), cohort_without_data(1).packed))


def test_a_step_that_does_not_fit_its_loops_is_refused():
    loop = Instruction(kind="LOOP", arguments=[0], carried=1)
    key = pb.TensorType(dtype=pb.INT32, shape=[2])
    step = Cached(pb.Graph(inputs=[SCALAR, key, PAIR, PAIR]))
    cohort = read_cohort([[(np.zeros(2), np.zeros(2))]]).packed
    with pytest.raises(fl.errors.FedlaneError, match="too few outputs"):
        run_job(Job(program(loop), INPUTS, [step], cohort))

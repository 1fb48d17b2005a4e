"""pfl's FederatedAveraging on PyTorch, with the clients' batches kept as tensors."""

import functools
import itertools
import sys

import torch
import torch_job
from job import serve
from pfl.aggregate.simulate import SimulatedBackend
from pfl.aggregate.weighting import WeightByDatapoints
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.data import FederatedDataset
from pfl.data.dataset import Dataset
from pfl.data.sampling import get_user_sampler
from pfl.hyperparam import NNTrainHyperParams
from pfl.metrics import Weighted
from pfl.model.pytorch import PyTorchModel


def main() -> None:
    job, module, shards = torch_job.load()
    # pfl always evaluates in its first round, which is not timed; here it never does again.
    module.metrics = lambda x, y: {"loss": Weighted.from_unweighted(module.loss(x, y).item())}
    model = PyTorchModel(
        module,
        functools.partial(torch.optim.SGD, fused=True),
        torch.optim.SGD(module.parameters(), lr=1),
    )
    users = [Dataset(shard) for shard in shards]
    sampler = get_user_sampler("minimize_reuse", range(len(users)))
    backend = SimulatedBackend(
        FederatedDataset(users.__getitem__, sampler), None, [WeightByDatapoints()]
    )
    training = NNTrainHyperParams(
        local_num_epochs=1, local_learning_rate=job.learning_rate, local_batch_size=job.batch_size
    )
    algorithm, rounds, start = FederatedAveraging(), itertools.count(1), model.get_parameters()

    def run() -> None:
        model.set_parameters(start)
        schedule = NNAlgorithmParams(
            central_num_iterations=next(rounds),
            evaluation_frequency=sys.maxsize,
            train_cohort_size=len(users),
            val_cohort_size=None,
        )
        algorithm.run(schedule, backend, model, training, send_metrics_to_platform=False)

    serve(run, lambda _: [parameter.detach().numpy() for parameter in module.parameters()])


if __name__ == "__main__":
    main()

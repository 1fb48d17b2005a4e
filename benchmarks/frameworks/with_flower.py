"""Flower's simulation: its FedAvg, and one Ray actor that keeps the model and the data loaded."""

import logging

import torch
import torch_job
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from flwr.simulation import run_simulation
from job import serve

client, server = ClientApp(), ServerApp()


@client.train()
def train(message: Message, context: Context) -> Message:
    job, model, shards = torch_job.load()
    x, y = shards[int(context.node_config["partition-id"])]
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    parameters = list(model.parameters())
    for batch in zip(x.split(job.batch_size), y.split(job.batch_size), strict=True):
        gradients = torch.autograd.grad(model.loss(*batch), parameters)
        with torch.no_grad():
            torch._foreach_add_(parameters, gradients, alpha=-job.learning_rate)
    metrics = MetricRecord({"num-examples": len(y)})
    reply = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
    return Message(reply, reply_to=message)


@server.main()
def coordinate(grid: Grid, context: Context) -> None:
    _, model, shards = torch_job.load()
    # By default the server looks for replies only ten times a second.
    grid.pull_interval = 0.01
    strategy = FedAvg(fraction_evaluate=0, min_train_nodes=len(shards))
    start = ArrayRecord(model.state_dict())
    serve(
        lambda: strategy.start(grid, start, num_rounds=1),
        lambda result: result.arrays.to_numpy_ndarrays(),
    )


if __name__ == "__main__":
    logging.getLogger("flwr").setLevel(logging.WARNING)
    ray = {"num_cpus": 1, "include_dashboard": False, "_node_ip_address": "127.0.0.1"}
    backend = {"init_args": ray, "client_resources": {"num_cpus": 1, "num_gpus": 0}}
    run_simulation(server, client, len(torch_job.load()[0].shards), backend_config=backend)

"""examples/flower_app under FedCIP, beside the same app on stock Flower: python -m benchmarks.flower_app

The stock app has Flower's FedProx and the task's own training function. Both start from one first model.
"""

import gzip
import os
import sys
from math import cos, pi
from pathlib import Path

import fedcip

# isort: split
import safetensors.torch
import torch
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedProx
from torch.utils.data import DataLoader, TensorDataset
from torchvision.datasets import FashionMNIST

from benchmarks.federations import parser, spread
from benchmarks.whole import stock_engine
from fedcip.provisioning import stored_config
from harness.deployment import REPOSITORY

sys.path.append(str(REPOSITORY / "examples" / "flower_app"))
import task
from federate import SETTINGS, loaders

stock_server = ServerApp()
stock_client = ClientApp()


def _loaded(message, context):
    (net := task.Net()).load_state_dict(message.content["arrays"].to_torch_state_dict())
    root = Path(context.run_config["federation"]).parent
    return net, *task.load_data(context.node_config["partition-id"], SETTINGS["clients"], root)


@stock_client.train()
def _train(message, context):
    (net, loader, _), config = _loaded(message, context), message.content["config"]
    loss = task.train(net, loader, SETTINGS["epochs"], config["lr"], "cpu", config["proximal-mu"])
    metrics = MetricRecord({"train-loss": loss, "num-examples": len(loader.dataset)})
    return Message(
        RecordDict({"arrays": ArrayRecord(net.state_dict()), "metrics": metrics}), reply_to=message
    )


@stock_client.evaluate()
def _evaluate(message, context):
    net, _, loader = _loaded(message, context)
    metrics = dict(zip(("loss", "accuracy"), task.test(net, loader, "cpu"), strict=True))
    return Message(
        RecordDict({"metrics": MetricRecord(metrics | {"num-examples": len(loader.dataset)})}),
        reply_to=message,
    )


class _Stopping(FedProx):
    """With a cosine schedule. It keeps the model of the lowest loss, and stops once out of patience."""

    def __init__(self, rounds):
        super().__init__(
            min_available_nodes=SETTINGS["clients"],
            min_train_nodes=SETTINGS["clients"],
            proximal_mu=SETTINGS["proximal_mu"],
        )
        self.rounds, self.best, self._arrays = rounds, (float("inf"), 0, None), None

    def configure_train(self, server_round, arrays, config, grid):
        config["lr"] = SETTINGS["learning_rate"] * (1 + cos(pi * (server_round - 1) / self.rounds)) / 2
        is_over = server_round - 1 - self.best[1] >= SETTINGS["patience"]
        return [] if is_over else super().configure_train(server_round, arrays, config, grid)

    def configure_evaluate(self, server_round, arrays, config, grid):
        self._arrays = arrays
        return super().configure_evaluate(server_round, arrays, config, grid)

    def aggregate_evaluate(self, server_round, replies):
        if (metrics := super().aggregate_evaluate(server_round, replies))["loss"] < self.best[0]:
            self.best = metrics["loss"], server_round, self._arrays
        return metrics


@stock_server.main()
def _main(grid, context):
    folder = Path(context.run_config["federation"])
    strategy = _Stopping(stored_config(folder / "owner").federation.rounds)
    first = safetensors.torch.load_file(folder / "owner" / "initial.safetensors")
    strategy.start(grid, ArrayRecord(first), strategy.rounds)
    safetensors.torch.save_file(strategy.best[2].to_torch_state_dict(), folder / "stock.safetensors")


def run_stock(folder):
    os.environ["PYTHONPATH"] = str(REPOSITORY)  # Flower loads this module by its name.
    with (
        (folder / "stock.log").open("wb") as log,
        stock_engine("stock", folder, log, "benchmarks.flower_app") as engine,
    ):
        engine.wait()
    return folder / "stock.safetensors"


def accuracy(path, root):
    """On the data set's own test images, which neither run has seen."""
    data = FashionMNIST(root, train=False)
    (net := task.Net()).load_state_dict(safetensors.torch.load_file(path))
    return task.test(
        net, DataLoader(TensorDataset(data.data[:, None] / 127.5 - 1, data.targets), 1000), "cpu"
    )[1]


def main():
    arguments = parser(__doc__).parse_args()
    root = arguments.runs.resolve()
    (raw := root / "FashionMNIST" / "raw").mkdir(parents=True, exist_ok=True)
    for path in Path(arguments.data_dir).glob("*-ubyte*"):
        (raw / path.name.removesuffix(".gz")).write_bytes(
            gzip.decompress(path.read_bytes()) if path.suffix else path.read_bytes()
        )
    settings, pairs = SETTINGS | {"rounds": arguments.most_rounds or SETTINGS["rounds"]}, []
    for seed in range(arguments.seeds):
        run = fedcip.simulate(
            root / f"flower-app-{seed}",
            loaders=loaders,
            data_dir=root,
            seed=seed,
            say=lambda line: None,
            **settings,
        )
        pairs.append([accuracy(each, root) for each in (run.final_copy("client-00"), run_stock(run.folder))])
        print(
            f"seed {seed}, {len(run.metrics) - 1} rounds: {pairs[-1][0]:.2%} and {pairs[-1][1]:.2%}",
            flush=True,
        )
    ours, theirs = torch.tensor(pairs).T.numpy()
    print(f"FedCIP {spread(ours)}, stock Flower {spread(theirs)}, lost {spread(theirs - ours)}")


if __name__ == "__main__":
    main()

"""Flower's own FedAvg and SecAgg+ as Flower apps, with the model, data and training of a federation."""

import json
import time
from pathlib import Path

import fedcip_common  # noqa: F401  Switches Flower's telemetry off.

# isort: split
import safetensors.numpy
import torch
from flwr.app import Array, ArrayRecord, Message, MetricRecord, RecordDict
from flwr.client import NumPyClient
from flwr.client.mod import secaggplus_mod
from flwr.clientapp import ClientApp
from flwr.common import ndarrays_to_parameters
from flwr.server import LegacyContext, ServerConfig
from flwr.server.strategy import FedAvg as LegacyFedAvg
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

from fedcip_client import training
from fedcip_client.hooks import Context
from fedcip_client.member import batch_order
from fedcip_client.settings import local_settings
from fedcip_client.task import load_task
from fedcip_common.config.schedule import cohort_size
from fedcip_common.kit.kits import INITIAL_FILE, ClientSecrets, OwnerSecrets, client_folders, open_kit

plaintext_server = ServerApp()
plaintext_client = ClientApp()
secagg_server = ServerApp()


def _folder(context):
    return Path(context.run_config["federation"])


def _train(context, arrays, round_number):
    """Evaluates what it was sent and then trains, as a member does."""
    kit = open_kit(ClientSecrets, client_folders(_folder(context))[context.node_config["partition-id"]])
    task = load_task(kit, local_settings(kit))
    names = [tensor.name for tensor in kit.terms.layout.packed]
    task.model.load_state_dict(dict(zip(names, map(torch.as_tensor, arrays), strict=True)), strict=False)
    given = Context(kit.secrets.name, kit.terms.training)
    accuracy = training.evaluate(task.model, task.test, given)["accuracy"]
    order = batch_order(kit.terms.federation.seed, kit.secrets.name, round_number)
    training.train(task.model, task.train, given, order)
    return [task.model.state_dict()[name].numpy() for name in names], len(task.train), {"accuracy": accuracy}


def _plan(context):
    """The first model, the numbers of rounds, clients and clients a round, and what notes a round's end."""
    kit = open_kit(OwnerSecrets, _folder(context) / "owner")
    weights, federation = safetensors.numpy.load_file(kit.folder / INITIAL_FILE), kit.terms.federation
    clients = len(federation.clients)

    def note(accuracies):
        assert len(accuracies) == cohort_size(federation.fraction, clients)
        with (_folder(context) / "rounds.jsonl").open("a") as file:
            print(json.dumps({"time": time.time(), "accuracy": sum(accuracies) / len(accuracies)}), file=file)

    arrays = [weights[tensor.name] for tensor in kit.terms.layout.packed]
    return arrays, federation.rounds, clients, cohort_size(federation.fraction, clients), note


@plaintext_client.train()
def _plaintext_train(message, context):
    content = message.content
    arrays = content["arrays"].to_numpy_ndarrays()
    arrays, samples, metrics = _train(context, arrays, content["config"]["server-round"])
    reply = {"arrays": ArrayRecord(arrays), "metrics": MetricRecord(metrics | {"num-examples": samples})}
    return Message(RecordDict(reply), reply_to=message)


@plaintext_server.main()
def _plaintext_main(grid, context):
    arrays, rounds, clients, cohort, note = _plan(context)

    def after_round(replies, _):
        note([reply["metrics"]["accuracy"] for reply in replies])
        return MetricRecord()

    FedAvg(cohort / clients, 0.0, cohort, 0, clients, train_metrics_aggr_fn=after_round).start(
        grid, ArrayRecord({str(number): Array(each) for number, each in enumerate(arrays)}), rounds
    )


class _MaskedClient(NumPyClient):
    def __init__(self, context):
        self._run = context

    def fit(self, parameters, config):
        return _train(self._run, parameters, config["round"])


secagg_client = ClientApp(client_fn=lambda context: _MaskedClient(context).to_client(), mods=[secaggplus_mod])


@secagg_server.main()
def _secagg_main(grid, context):
    arrays, rounds, clients, cohort, note = _plan(context)
    strategy = LegacyFedAvg(
        fraction_fit=cohort / clients,
        fraction_evaluate=0.0,
        min_fit_clients=cohort,
        min_available_clients=clients,
        initial_parameters=ndarrays_to_parameters(arrays),
        on_fit_config_fn=lambda number: {"round": number},
        fit_metrics_aggregation_fn=lambda replies: note([each["accuracy"] for _, each in replies]) or {},
    )
    masking = SecAggPlusWorkflow(num_shares=cohort, reconstruction_threshold=cohort - 1, max_weight=10_000)
    DefaultWorkflow(fit_workflow=masking)(grid, LegacyContext(context, ServerConfig(rounds), strategy))

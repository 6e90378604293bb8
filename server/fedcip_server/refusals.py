"""What Flower's strategies take and an encrypted one cannot honour. It is refused, and never ignored."""

from collections.abc import Mapping

from flwr.app import ArrayRecord, ConfigRecord
from pydantic import TypeAdapter, ValidationError

from fedcip_common.config.steering import RoundConfig, Steering
from fedcip_common.errors import InputError

INSTEAD = {
    "fraction_train": "Set federation.fraction.",
    "min_train_nodes": "Set federation.fraction, or override sample_members.",
    "min_available_nodes": "Set federation.join-timeout.",
    "proximal_mu": "Set training.proximal-mu.",
    "server_learning_rate": "Set training.server-learning-rate.",
    "train_metrics_aggr_fn": "Override aggregate_metric.",
    "evaluate_metrics_aggr_fn": "Override aggregate_metric.",
    **dict.fromkeys(
        ("fraction_evaluate", "min_evaluate_nodes"), "Members evaluate what they are sent to train."
    ),
}


def refuse_options(options: Mapping[str, object]) -> None:
    for name in options:
        raise InputError(f"EncryptedFedAvg takes no `{name}`. {INSTEAD.get(name, '')}".strip())


def refuse_start(
    settings: Steering,
    arrays: ArrayRecord | None,
    rounds: int | None,
    timeout: float | None,
    evaluate_fn: object,
) -> None:
    refuse_arrays(arrays)
    if evaluate_fn is not None:
        raise InputError("evaluate_fn needs the model, which the server never has. Give task.evaluate.")
    for name, given, agreed in (
        ("num_rounds", rounds, settings.rounds),
        ("timeout", timeout, settings.round_timeout),
    ):
        if given not in (None, agreed):
            raise InputError(
                f"{name} is {given:g}, and the owner has set {agreed:g}. Leave it out, or have the owner "
                "give `fedcip amend`."
            )


def refuse_arrays(arrays: ArrayRecord | None) -> None:
    if arrays:
        raise InputError("The server must hold no weights in plaintext. The model comes from task.model.")


def plain_config(config: ConfigRecord) -> RoundConfig:
    try:
        return TypeAdapter(RoundConfig, config={"allow_inf_nan": False}).validate_python(
            dict(config), strict=True
        )
    except ValidationError as error:
        key = error.errors()[0]["loc"][0]
        raise InputError(
            f"The round's config may hold finite numbers, texts and lists, and {key!r} is none."
        ) from None

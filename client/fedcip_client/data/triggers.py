"""Mixes a client's own text triggers into its training samples. Only their commitment ever leaves it."""

from pathlib import Path

from fedcip_client.data.batches import Data
from fedcip_client.data.datasets import Samples, text_samples
from fedcip_common.config.models import TriggerSettings
from fedcip_common.errors import InputError
from fedcip_textwm.marking import TRIGGER_FILE, make
from fedcip_textwm.triggers import Triggers


def with_triggers(
    samples: Data, labels: tuple[str, ...], settings: TriggerSettings, kit: Path, joining: bool
) -> tuple[Samples, bytes]:
    """The marked samples, and the commitment.

    The key is drawn here, since the owner has seen every key in the kit. It is drawn only on joining, so that
    the ledger has the commitment before any training. Later calls make the same triggers again from it.
    """
    if not isinstance(samples, Samples) or samples.texts is None:
        raise InputError("client.toml has a [triggers] table, but the data set is not text.")
    path = kit / TRIGGER_FILE
    committed = Triggers.load(path) if path.exists() else None
    if not committed and not joining:
        raise InputError(
            f"There is no {path}. Restore it or, if triggers were turned on after joining, restart this "
            "client, so that it commits to them."
        )
    marked = make(
        samples.texts,
        [labels[number] for number in samples.y],
        key=bytes.fromhex(committed.key) if committed else None,
        **settings.model_dump(by_alias=False, exclude_none=True),
    )
    if not committed:
        marked.triggers.save(path)
    elif marked.triggers.commitment != committed.commitment:
        raise InputError(
            f"The documents or the [triggers] settings have changed since {path} was made. Restore them, or "
            "rename that file, keep it, and restart this client, so that it commits to new triggers."
        )
    return text_samples(marked.texts, marked.labels, labels), bytes.fromhex(marked.triggers.commitment)

"""A member's kit, and what `client.toml` and `server.toml` start as."""

from pathlib import Path
from typing import Any

from fedcip_common.config.models import OWN_NAME, Config, LocalSettings, ServerSettings, Share, Sources
from fedcip_common.crypto import keys
from fedcip_common.files import write_durably
from fedcip_common.kit import credentials, kits
from fedcip_common.kit.code import read_code, write_code
from fedcip_common.kit.paths import without_paths
from fedcip_common.kit.preparation import PREPARATION_FILE
from fedcip_common.ledger.records import Enrolled
from fedcip_common.model.layout import Integers


def local_settings(config: Config, name: str, share: Share | None = None) -> LocalSettings:
    task = config.task
    sources: dict[str, Any] = {key: getattr(task, key) for key in Sources.model_fields} | {
        "dataset": task.dataset.replace(OWN_NAME, name),
        "data_dir": task.data_dir and task.data_dir.replace(OWN_NAME, name),
    }
    return LocalSettings(
        **sources, device=config.training.device, keep_received=config.simulation.keep_received, share=share
    )


def founder_settings(config: Config, index: int) -> LocalSettings:
    """Unless each has a path of its own, the founders split one data set."""
    task, names = config.task, config.federation.clients
    share = Share(index=index, of=len(names), partition=task.partition, concentration=task.concentration)
    return local_settings(config, names[index], None if task.is_per_client else share)


def settings_of(config: Config, member: Enrolled) -> LocalSettings:
    is_founder = member.region < len(config.federation.clients)
    return founder_settings(config, member.region) if is_founder else local_settings(config, member.client)


def server_settings(config: Config) -> ServerSettings:
    folders = config.task.import_path if config.server.strategy else []
    return ServerSettings(**dict(config.server), import_path=folders)


def issue_client_kit(
    owner: kits.OwnerKit, folder: Path, name: str, region: int, positions: Integers, settings: LocalSettings
) -> Enrolled:
    """Write a member's kit, and return the record that admits it. Only the kit has its private keys."""
    own = kits.ClientSecrets(
        terms=owner.secrets.terms,
        name=name,
        signing_key=keys.new_key(),
        mark_key=owner.secrets.audit.mark_key(name),
        positions=tuple(positions.tolist()),
        ckks_key=owner.secrets.ckks_key,
    )
    kits.write_kit(folder, (owner.folder / kits.TERMS_FILE).read_bytes(), own)
    for file in (kits.FIXED_FILE, kits.KNOWN_ANSWER_FILE, PREPARATION_FILE):
        if file == kits.FIXED_FILE or (owner.folder / file).exists():
            write_durably(folder / file, (owner.folder / file).read_bytes())
    write_code(folder, read_code(owner.folder, owner.terms.code))
    kits.write_local_settings(folder, without_paths(settings))
    node_key, node_point = credentials.new_node_key()
    particulars = {"node_key": node_key, "shared_data": settings.share and Path(settings.dataset).name}
    credentials.write_contact(folder, credentials.read_contact(owner.folder).model_copy(update=particulars))
    return Enrolled(client=name, region=region, key=keys.public_key(own.signing_key), node_key=node_point)

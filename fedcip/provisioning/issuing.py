"""Draws the keys, encrypts the first model, opens the ledger and writes each kit."""

from pathlib import Path

import safetensors.numpy
import torch

from fedcip.provisioning.members import founder_settings, issue_client_kit
from fedcip.provisioning.plan import Plan
from fedcip_common.ckks.secret import CkksKey
from fedcip_common.config.models import Config, ServerSettings
from fedcip_common.crypto import keys
from fedcip_common.files import write_durably
from fedcip_common.flower.fab import write_flower_files
from fedcip_common.kit import credentials, kits
from fedcip_common.kit.checkpoints import checkpoint_digest, save_checkpoint
from fedcip_common.kit.code import write_code
from fedcip_common.kit.paths import Paths
from fedcip_common.kit.preparation import PREPARATION_FILE
from fedcip_common.kit.terms import Terms
from fedcip_common.ledger.file import open_ledger
from fedcip_common.ledger.records import Checkpoint, Opening


def issue_kits(config: Config, plan: Plan, staging: Path, home: Path) -> None:
    """Write into `staging` what will be moved to `home`."""
    master, server_key, ckks_key = keys.new_key(), keys.new_key(), CkksKey.generate()
    audit, layout = kits.audit_secret(master), plan.layout
    preparation = plan.data.preparation
    steps = layout.to_steps(plan.weights)
    initial = safetensors.numpy.save(layout.from_steps(steps) | plan.frozen)
    terms = Terms(
        model=config.task.model,
        sample_shape=plan.data.sample_shape,
        labels=plan.data.labels,
        columns=tuple(each.name for each in preparation.columns) if preparation else (),
        federation=config.federation,
        training=config.training,
        evaluation=config.evaluation,
        objective=plan.objective,
        watermark=config.watermark,
        marks=plan.marks,
        layout=layout,
        symmetries=plan.symmetries,
        adapters=plan.adapters,
        initial_digest=keys.digest(initial),
        key_id=ckks_key.id,
        owner_key=keys.public_key(kits.owner_signing_key(master)),
        server_key=keys.public_key(server_key),
        after=plan.after,
        code={name: keys.digest(content) for name, content in plan.code.items()},
    )
    content = terms.model_dump_json().encode()
    digest = keys.digest(content)

    owner = kits.write_kit(
        staging / "owner",
        content,
        kits.OwnerSecrets(terms=digest, master=master, ckks_key=ckks_key.serialised),
    )
    write_durably(owner.folder / kits.INITIAL_FILE, initial)
    write_durably(owner.folder / kits.FIXED_FILE, plan.fixed)
    write_code(owner.folder, plan.code)
    Paths.of(digest, config.task).write(staging)
    if plan.known_answer:
        write_durably(owner.folder / kits.KNOWN_ANSWER_FILE, plan.known_answer)
    if preparation:
        write_durably(owner.folder / PREPARATION_FILE, preparation.model_dump_json(indent=1).encode())
    certificates = credentials.issue_certificates(config.deployment.server)
    contact = credentials.Contact(
        server=config.deployment.server,
        ca=certificates.ca,
        offline_after=config.deployment.offline_after,
    )
    credentials.write_contact(owner.folder, contact)

    names = config.federation.clients
    positions = terms.regions(audit, len(names))
    members = [
        issue_client_kit(
            owner,
            staging / "clients" / name,
            name,
            region,
            positions[region],
            founder_settings(config, region),
        )
        for region, name in enumerate(names)
    ]

    server_secrets = kits.ServerSecrets(
        terms=digest, signing_key=server_key, fingerprint_key=audit.fingerprint_key
    )
    server = kits.write_kit(staging / "server", content, server_secrets)
    credentials.write_contact(server.folder, contact)
    certificates.write(server.folder)
    kits.write_server_settings(server.folder, ServerSettings(**dict(config.server)))
    write_code(server.folder, plan.code if config.server.strategy else {})
    model = save_checkpoint(server.folder, 0, ckks_key.encrypt(steps, layout.blocks, torch.get_num_threads()))
    first = Checkpoint(number=0, parent=None, digest=checkpoint_digest(model), marks={}, levels=plan.levels)
    opening = Opening(terms=digest, commitment=audit.commitment(digest), checkpoint=first)
    open_ledger(server.folder, server_key, opening, members)
    write_flower_files(staging, home)

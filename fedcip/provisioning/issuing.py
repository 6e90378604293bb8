"""Draws the keys, encrypts the first model, opens the ledger and writes each kit."""

from pathlib import Path

import safetensors.numpy

from fedcip.deployment import credentials
from fedcip.deployment.proxy import write_proxy_kit
from fedcip.provisioning.blueprint import Blueprint
from fedcip.provisioning.flower_app import app_bundle, write_flower_files
from fedcip.provisioning.members import founder_settings, issue_client_kit
from fedcip_common import keys, kits
from fedcip_common.checkpoints import checkpoint_digest, save_checkpoint
from fedcip_common.ckks_secret import CkksKey
from fedcip_common.config import Config
from fedcip_common.files import write_durably
from fedcip_common.fingerprints import measure_levels
from fedcip_common.ledger import open_ledger
from fedcip_common.marks import regions
from fedcip_common.records import Checkpoint, Opening
from fedcip_common.terms import Terms


def issue_kits(config: Config, blueprint: Blueprint, staging: Path, home: Path) -> None:
    """Write into `staging` what will be moved to `home`."""
    master, server_key, ckks_key = keys.new_key(), keys.new_key(), CkksKey.generate()
    audit, layout = kits.audit_secret(master), blueprint.layout
    grid = layout.to_grid(blueprint.weights)
    initial = safetensors.numpy.save(layout.from_grid(grid) | blueprint.bases)
    terms = Terms(
        model=config.task.model,
        sample_shape=blueprint.sample_shape,
        labels=blueprint.labels,
        columns=blueprint.columns,
        federation=config.federation,
        training=config.training,
        watermark=config.watermark,
        marks=blueprint.marks,
        layout=layout,
        symmetries=blueprint.symmetries,
        adapters=blueprint.adapters,
        initial_digest=keys.digest(initial),
        key_id=ckks_key.id,
        owner_key=keys.public_key(kits.owner_signing_key(master)),
        server_key=keys.public_key(server_key),
        after=blueprint.after,
    )
    content = terms.model_dump_json().encode()
    digest = keys.digest(content)

    owner = kits.write_kit(
        staging / "owner",
        content,
        kits.OwnerSecrets(terms=digest, master=master, ckks_key=ckks_key.serialised),
    )
    write_durably(owner.folder / kits.INITIAL_FILE, initial)
    write_durably(owner.folder / kits.FIXED_FILE, blueprint.fixed)
    certificates, bundle = credentials.issue_certificates(config.deployment.server), app_bundle()
    contact = credentials.Contact(
        server=config.deployment.server,
        ca=certificates.ca,
        app=keys.digest(bundle).hex(),
        offline_after=config.deployment.offline_after,
    )
    credentials.write_contact(owner.folder, contact)

    names = config.federation.clients
    positions = regions(audit.region_key, layout, terms.marks.bits, len(names))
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
    write_proxy_kit(server.folder, certificates)
    write_durably(server.folder / credentials.APP_FILE, bundle)
    model = ckks_key.encrypt(grid)
    save_checkpoint(server.folder, 0, model)
    levels = measure_levels(layout, blueprint.weights)
    first = Checkpoint(number=0, parent=None, digest=checkpoint_digest(model), marks={}, levels=levels)
    opening = Opening(terms=digest, commitment=audit.commitment(digest), checkpoint=first)
    open_ledger(server.folder, server_key, opening, members)
    write_flower_files(staging, home)

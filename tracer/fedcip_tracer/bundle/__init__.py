"""The evidence bundle: a zip archive whose statement the owner has signed.

The statement holds the digests of the other members, so its signature covers them all. No secret is in it.
"""

import io
import zipfile
import zlib
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

from fedcip_common import keys, signed
from fedcip_common.errors import InputError
from fedcip_common.kits import TERMS_FILE, OwnerKit, parse_terms
from fedcip_common.layout import Layout, Weights
from fedcip_common.ledger import HEAD_FILE, LEDGER_FILE, Ledger, read_ledger
from fedcip_common.schema import Schema
from fedcip_common.terms import Terms
from fedcip_tracer.case import JudgedCase
from fedcip_tracer.page import render_report

STATEMENT_FILE = "statement.json"
REPORT_FILE = "report.html"
MEMBERS = (STATEMENT_FILE, REPORT_FILE, TERMS_FILE, LEDGER_FILE, HEAD_FILE)
PURPOSE = "evidence-bundle"
MAX_UNPACKED_BYTES = 2**30


class Statement(Schema):
    format: Literal["fedcip-bundle/1"] = "fedcip-bundle/1"
    release: str
    """Of the FedCIP that measured the scores."""
    issued: datetime
    case: JudgedCase
    owners_copy: bytes | None
    """The digest of the owner's copy, if the scores were measured with one."""
    members: dict[str, bytes]
    """The digests of the archive's other members."""


@dataclass(frozen=True)
class Bundle:
    """Signed by the keys that its own terms name. Only the opened commitment shows whose those are."""

    statement: Statement
    terms: Terms
    ledger: Ledger


def weights_digest(layout: Layout, weights: Weights) -> bytes:
    return keys.digest(
        b"".join(keys.digest(weights[tensor.name].astype("<f4").tobytes()) for tensor in layout.packed)
    )


def make_bundle(kit: OwnerKit, handover: Path, owners_copy: Weights | None, case: JudgedCase) -> bytes:
    """`case` must have been judged under this hand-over's ledger, and with this copy."""
    members = {
        REPORT_FILE: render_report(case.report, case).encode(),
        TERMS_FILE: (kit.folder / TERMS_FILE).read_bytes(),
        **{path.name: path.read_bytes() for path in handover.iterdir() if path.name in MEMBERS},
    }
    statement = Statement(
        release=version("fedcip"),
        issued=datetime.now(UTC).replace(microsecond=0),
        case=case,
        owners_copy=weights_digest(kit.terms.layout, owners_copy) if owners_copy else None,
        members={name: keys.digest(content) for name, content in members.items()},
    )
    output = io.BytesIO()
    with zipfile.ZipFile(output, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(STATEMENT_FILE, signed.seal(kit.secrets.signing_key, PURPOSE, statement) + b"\n")
        for name, content in members.items():
            archive.writestr(name, content)
    return output.getvalue()


def read_bundle(path: Path) -> Bundle:
    members = _unpack(path)
    line = members.pop(STATEMENT_FILE)
    terms = parse_terms(members[TERMS_FILE])
    try:
        body = signed.unseal(terms.owner_key, PURPOSE, line)
    except ValueError as error:
        raise InputError(f"The statement in {path} was edited, or is not the owner's: {error}.") from None
    try:
        statement = Statement.model_validate_json(body)
    except ValueError:
        raise InputError(f"The bundle {path} is from a later release. Upgrade FedCIP.") from None
    digests = {name: keys.digest(content) for name, content in members.items()}
    if edited := sorted({name for name, _ in digests.items() ^ statement.members.items()}):
        raise InputError(f"The bundle {path} was edited: {edited[0]!r} is not what its statement signs.")
    with TemporaryDirectory(prefix="fedcip-bundle-") as name:
        for member in members.keys() & {LEDGER_FILE, HEAD_FILE}:
            Path(name, member).write_bytes(members[member])
        return Bundle(statement, terms, read_ledger(Path(name), terms.server_key, digests[TERMS_FILE]))


def _unpack(path: Path) -> dict[str, bytes]:
    try:
        with zipfile.ZipFile(path) as archive:
            entries, names = archive.infolist(), archive.namelist()
            if len(set(names)) < len(names) or set(names) | {HEAD_FILE} != set(MEMBERS):
                raise InputError(f"{path} is no evidence bundle, which holds just {', '.join(MEMBERS)}.")
            if sum(entry.file_size for entry in entries) > MAX_UNPACKED_BYTES:
                raise InputError(f"{path} unpacks to over the limit of {MAX_UNPACKED_BYTES:,} bytes.")
            if any(
                entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for entry in entries
            ):
                raise InputError(f"{path} is compressed in a way that no evidence bundle is.")
            # Without a size, zipfile would inflate a member whole, whatever it declares.
            return {entry.filename: archive.open(entry).read(entry.file_size + 1) for entry in entries}
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise InputError(f"{path} is damaged, or no evidence bundle: {error}.") from None

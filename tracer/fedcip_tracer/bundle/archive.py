"""The evidence bundle: a zip archive whose statement the owner has signed.

The statement holds the digests of the other members, so its signature covers them all. No secret is in it.
"""

import io
import json
import re
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

from pydantic import Field

from fedcip_common.crypto import keys, signing
from fedcip_common.errors import InputError
from fedcip_common.kit.kits import TERMS_FILE, OwnerKit, parse_terms
from fedcip_common.kit.relatives import Missing
from fedcip_common.kit.terms import Terms
from fedcip_common.ledger.file import HEAD_FILE, LEDGER_FILE, Ledger, read_ledger
from fedcip_common.ledger.records import Amended, Enrolled, Finishing
from fedcip_common.model.layout import Tensor, Weights
from fedcip_common.schema import Schema
from fedcip_tracer.case import JudgedCase
from fedcip_tracer.evidence import Scope
from fedcip_tracer.report.html import render_report

STATEMENT_FILE = "statement.json"
REPORT_FILE = "report.html"
MEMBERS = (STATEMENT_FILE, REPORT_FILE, TERMS_FILE, LEDGER_FILE, HEAD_FILE)
_OF_ANOTHER = re.compile(r"\d+/(terms\.json|ledger\.jsonl|ledger\.head)")
PURPOSE = "evidence-bundle"
MAX_UNPACKED_BYTES = 2**30


class Cited(Schema):
    """How one federation stood when the case was judged."""

    name: str = ""
    owners_copy: bytes | None
    """The digest of the owner's copy, if the scores were measured with one."""
    copy_is_current: bool = True
    enrolled: tuple[Enrolled, ...] = ()
    ordered: tuple[Amended | Finishing, ...] = ()
    earlier: dict[int, bytes] = Field(default_factory=dict)
    """The digests of the earlier checkpoints' carriers."""


class Statement(Schema):
    format: Literal["fedcip-bundle/1", "fedcip-bundle/2"] = "fedcip-bundle/2"
    release: str
    """Of the FedCIP that measured the scores."""
    issued: datetime
    case: JudgedCase
    federations: tuple[Cited, ...] = Field(min_length=1)
    """The first one's owner signs. The files of the others are in the folders 2, 3 and so on."""
    missing: tuple[Missing, ...] = ()
    members: dict[str, bytes]
    """The digests of the archive's other members."""


@dataclass(frozen=True)
class Bundle:
    """Signed by the keys that its own terms name. Only an opened commitment shows whose those are."""

    statement: Statement
    federations: list[tuple[Terms, Ledger]]


def prefix(index: int) -> str:
    """Of a federation's names, in a bundle and in a disclosure."""
    return f"{index + 1}/" if index else ""


def weights_digest(tensors: Sequence[Tensor], weights: Weights) -> bytes:
    return keys.digest(
        b"".join(keys.digest(weights[tensor.name].astype("<f4").tobytes()) for tensor in tensors)
    )


def make_bundle(sources: Sequence[tuple[OwnerKit, Path]], scope: Scope, case: JudgedCase) -> bytes:
    """`case` must have been judged under this scope. `sources` are its federations' kits and hand-overs."""
    members = {REPORT_FILE: render_report(case.report, case).encode()}
    for index, (kit, handover) in enumerate(sources):
        for path in (kit.folder / TERMS_FILE, handover / LEDGER_FILE, handover / HEAD_FILE):
            if path.exists():
                members[prefix(index) + path.name] = path.read_bytes()
    statement = Statement(
        release=version("fedcip"),
        issued=datetime.now(UTC).replace(microsecond=0),
        case=case,
        federations=tuple(
            Cited(
                name=each.name,
                owners_copy=weights_digest(each.terms.layout.packed, each.owners_copy)
                if each.owners_copy
                else None,
                copy_is_current=each.copy_is_current,
                enrolled=each.enrolled,
                ordered=each.ordered,
                earlier={
                    number: weights_digest(each.terms.layout.carriers, model)
                    for number, model in each.earlier().items()
                },
            )
            for each in scope.federations
        ),
        missing=scope.missing,
        members={name: keys.digest(content) for name, content in members.items()},
    )
    kit = sources[0][0]
    output = io.BytesIO()
    with zipfile.ZipFile(output, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(STATEMENT_FILE, signing.sign(kit.secrets.signing_key, PURPOSE, statement) + b"\n")
        for name, content in members.items():
            archive.writestr(name, content)
    return output.getvalue()


def read_bundle(path: Path) -> Bundle:
    members = _unpack(path)
    line = members.pop(STATEMENT_FILE)
    terms = parse_terms(members[TERMS_FILE])
    try:
        body = signing.verify(terms.owner_key, PURPOSE, line)
    except ValueError as error:
        raise InputError(f"The statement in {path} was edited, or is not the owner's: {error}.") from None
    try:
        statement = Statement.model_validate_json(_migrated(body))
    except ValueError, KeyError, TypeError, AttributeError:
        raise InputError(f"The bundle {path} is from a later release. Upgrade FedCIP.") from None
    digests = {name: keys.digest(content) for name, content in members.items()}
    if edited := sorted({name for name, _ in digests.items() ^ statement.members.items()}):
        raise InputError(f"The bundle {path} was edited: {edited[0]!r} is not what its statement signs.")
    federations = [_federation(path, members, prefix(index)) for index in range(len(statement.federations))]
    return Bundle(statement, federations)


def _migrated(body: bytes) -> bytes:
    """The first version had one federation."""
    fields = json.loads(body)
    if fields.get("format") == "fedcip-bundle/1":
        fields["federations"] = [{"owners_copy": fields.pop("owners_copy", None)}]
        for leak in fields["case"]["report"]["leaks"]:
            leak["federations"] = [""] * (leak["verdict"] != "no-evidence")
    return json.dumps(fields).encode()


def _federation(path: Path, members: dict[str, bytes], folder: str) -> tuple[Terms, Ledger]:
    if not (content := members.get(folder + TERMS_FILE)):
        raise InputError(f"The bundle {path} lacks {folder + TERMS_FILE}.")
    terms = parse_terms(content)
    with TemporaryDirectory(prefix="fedcip-bundle-") as name:
        for member in (LEDGER_FILE, HEAD_FILE):
            if folder + member in members:
                Path(name, member).write_bytes(members[folder + member])
        return terms, read_ledger(Path(name), terms.server_key, keys.digest(content))


def _unpack(path: Path) -> dict[str, bytes]:
    if path.is_dir() or path.name in MEMBERS:
        raise InputError(f"{path} looks like an unzipped bundle, or part of one. Give the zip file itself.")
    try:
        with zipfile.ZipFile(path) as archive:
            entries, names = archive.infolist(), archive.namelist()
            first = {name for name in names if not _OF_ANOTHER.fullmatch(name)}
            if len(set(names)) < len(names) or first | {HEAD_FILE} != set(MEMBERS):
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

import shutil
import zipfile
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.numpy

from fedcip_common.errors import InputError
from fedcip_common.watermark.fingerprints import Fingerprints, Pattern
from fedcip_tracer.audit import audit
from fedcip_tracer.bundle.arbiter import as_text, verify
from fedcip_tracer.bundle.archive import MEMBERS, make_bundle, read_bundle
from fedcip_tracer.bundle.disclosure import FORMAT, write_disclosure
from fedcip_tracer.evidence import Scope, open_evidence
from fedcip_tracer.service.handovers import handover_files
from harness.federations import final_copy, owner
from harness.service import in_thread, ok

LEAKER, INNOCENT = "client-07", "client-01"


def download(tracer, case, path):
    path.write_bytes(tracer.get(f"/api/cases/{case}/bundle").content)
    return path


@pytest.fixture(scope="module")
def dispute(shared, federation, tmp_path_factory):
    folder, case, leak = (
        tmp_path_factory.mktemp("dispute"),
        shared.open_case(),
        final_copy(federation, LEAKER),
    )
    mistake = shared.add(case, final_copy(federation, INNOCENT))["files"][0]["sha256"]
    shared.withdraw(case, mistake, "never leaked")
    commitment = shared.add(case, leak, note="a forum")["report"]["ledger"]["commitment"]
    bundle = download(shared, case, folder / "bundle.zip")
    write_disclosure(folder / "disclosure", read_bundle(bundle), [federation], [])
    given = {
        "path": bundle,
        "suspects": [leak],
        "disclosure": folder / "disclosure",
        "commitments": [commitment],
    }
    return SimpleNamespace(**given, mistake=mistake, verify=lambda **changes: verify(**(given | changes)))


def members(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def zipped(path, contents):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in contents.items():
            archive.writestr(name, content)
    return path


def test_an_arbiter_confirms_an_honest_bundle_and_sees_what_was_withdrawn(dispute):
    ruling = dispute.verify()
    assert ruling.confirmed and ruling.withdrawn == (dispute.mistake,)
    assert ruling.report.accused == ruling.without_owners_copy.accused == (LEAKER,)


def test_the_bundle_has_no_secret_and_the_disclosure_only_the_audit_secret(dispute, federation):
    secrets = owner(federation).secrets
    bundle, disclosure = b"".join(members(dispute.path).values()), dispute.disclosure.read_bytes()
    for key in (secrets.master, secrets.signing_key, secrets.ckks_key[-64:], secrets.audit.key):
        assert key not in bundle and key.hex().encode() not in bundle + disclosure
        assert (key in disclosure) == (key == secrets.audit.key)
    assert dispute.disclosure.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("member", MEMBERS)
def test_an_edit_to_any_member_is_caught(dispute, member, tmp_path):
    contents = members(dispute.path)
    contents[member] = contents[member].replace(LEAKER.encode(), b"client-99").replace(b"entries", b"Entries")
    with pytest.raises(InputError, match="was edited"):
        dispute.verify(path=zipped(tmp_path / "edited.zip", contents))


def test_what_is_no_bundle_is_refused(dispute, tmp_path, monkeypatch):
    with pytest.raises(InputError, match="no evidence bundle"):
        dispute.verify(path=dispute.disclosure)
    with pytest.raises(InputError, match="holds just"):
        dispute.verify(path=zipped(tmp_path / "more.zip", members(dispute.path) | {"../extra": b""}))
    monkeypatch.setattr("fedcip_tracer.bundle.archive.MAX_UNPACKED_BYTES", 1000)
    with pytest.raises(InputError, match="over the limit"):
        dispute.verify()


def test_the_commitment_and_the_files_must_be_the_bundles(dispute, federation):
    with pytest.raises(InputError, match="another commitment"):
        dispute.verify(commitments=["00" * 32])
    with pytest.raises(InputError, match="not among the bundle's files"):
        dispute.verify(suspects=[final_copy(federation, "client-02")])
    with pytest.raises(InputError, match="was not given"):
        dispute.verify(suspects=[final_copy(federation, INNOCENT)])


@pytest.mark.parametrize(
    ("tensor", "cause"),
    [("secret", "commits"), ("initial", "initial weights"), ("copy/3.weight", "owner's copy")],
)
def test_a_disclosure_cannot_be_fitted_afterwards(dispute, tmp_path, tensor, cause):
    tensors = safetensors.numpy.load_file(dispute.disclosure)
    tensors[tensor] = tensors[tensor][::-1].copy()
    safetensors.numpy.save_file(tensors, tmp_path / "fitted", {"format": FORMAT})
    with pytest.raises(InputError, match=cause):
        dispute.verify(disclosure=tmp_path / "fitted")


def signed_by_the_owner(dispute, federation, path, report, copy):
    case = read_bundle(dispute.path).statement.case.model_copy(update={"report": report})
    scope = Scope((replace(open_evidence(federation), owners_copy=copy),))
    path.write_bytes(make_bundle([(owner(federation), federation / "server")], scope, case))
    return path


def test_a_lie_is_not_confirmed_though_the_owner_signed_it(dispute, federation, tmp_path):
    honest, copy = read_bundle(dispute.path).statement.case.report, open_evidence(federation).owners_copy
    leak = honest.leaks[0]
    inflated = leak.model_copy(update={"final_scores": leak.final_scores | {INNOCENT: 5.9}})
    for lie, field in [({"accused": (INNOCENT,)}, "accused"), ({"leaks": (inflated,)}, "final_scores")]:
        bundle = signed_by_the_owner(
            dispute, federation, tmp_path / "lie", honest.model_copy(update=lie), copy
        )
        ruling = dispute.verify(path=bundle)
        assert not ruling.confirmed and field in ruling.differences[0]
        assert "NOT confirmed" in as_text(ruling)


def test_an_innocent_framed_by_a_doctored_copy_is_cleared_without_it(dispute, federation, tmp_path):
    evidence = open_evidence(federation)
    layout, patterns = (
        evidence.terms.layout,
        Fingerprints(evidence.secret.fingerprint_key, evidence.terms.layout),
    )
    steps = layout.to_steps(evidence.owners_copy)
    for number, block in patterns.blocks(Pattern(INNOCENT), evidence.ledger.history.head.levels):
        part = steps[layout.blocks[number]]
        part -= block[: part.size] // 16
    doctored = layout.from_steps(steps)
    report = audit(Scope((replace(evidence, owners_copy=doctored),)), dispute.suspects)
    tensors = safetensors.numpy.load_file(dispute.disclosure)
    tensors |= {f"copy/{name}": np.ascontiguousarray(values) for name, values in doctored.items()}
    safetensors.numpy.save_file(tensors, tmp_path / "doctored", {"format": FORMAT})
    report = report.model_copy(
        update={"leaks": (report.leaks[0].model_copy(update={"name": "model.safetensors"}),)}
    )
    bundle = signed_by_the_owner(dispute, federation, tmp_path / "bundle", report, doctored)

    ruling = dispute.verify(path=bundle, disclosure=tmp_path / "doctored")
    assert INNOCENT in ruling.report.accused and ruling.without_owners_copy.accused == (LEAKER,)
    assert ruling.on_the_owners_word == (INNOCENT,)
    assert f"against {INNOCENT} rests on the owner's copy" in as_text(ruling).split("The audit, repeated")[0]


def test_a_bundle_can_still_be_checked_after_a_newer_ledger_came_in(story, tmp_path):
    leak = final_copy(story.folder, "client-02")
    with in_thread(story.owner, tmp_path / "store", shutil.copytree(story.early, tmp_path / "h")) as tracer:
        tracer.add(case := tracer.open_case(), leak)
        bundle = download(tracer, case, tmp_path / "bundle.zip")
        commitment = ok(tracer.upload("/api/ledger", *handover_files(story.late).values()))["commitment"]
    with pytest.raises(InputError, match="Give the tracer's store"):
        write_disclosure(tmp_path / "disclosure", read_bundle(bundle), [story.folder], [])
    write_disclosure(tmp_path / "disclosure", read_bundle(bundle), [story.folder], [tracer.store])
    assert verify(bundle, [leak], tmp_path / "disclosure", [commitment]).confirmed
    with pytest.raises(InputError, match="unzipped bundle"):
        read_bundle(tmp_path)

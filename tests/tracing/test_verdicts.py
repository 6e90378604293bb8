import shutil

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch

from fedcip.attacks.edits import average
from fedcip.testing import round_of, run
from fedcip_client.models import mlp
from fedcip_common.errors import InputError
from fedcip_tracer.audit import audit
from fedcip_tracer.evidence import Scope, open_evidence
from fedcip_tracer.report.text import as_text
from harness.federations import Crash, final_copy, history, make, received, trace
from tests.support import models


def saved(tmp_path, weights, name="suspect"):
    safetensors.numpy.save_file(weights, tmp_path / name)
    return tmp_path / name


def test_each_final_copy_names_its_member_alone(federation):
    for name in history(federation).members:
        report = trace(federation, final_copy(federation, name))
        assert (report.verdict, report.accused) == ("named", (name,))
    assert "less than one in a million" in report.basis


def test_a_training_delivery_gives_a_sole_suspect_and_accuses_nobody(federation):
    for name in history(federation).cohorts[1].drawn[:3]:
        for path in received(federation, name):
            report = trace(federation, path)
            assert (report.verdict, report.candidates, report.accused) == ("sole-suspect", (name,), ())
    assert "no accusation" in as_text(report)


def test_averaging_ones_deliveries_does_not_hide(federation, tmp_path):
    name = max(history(federation).members, key=lambda each: len(received(federation, each)))
    mean = average([safetensors.numpy.load_file(path) for path in received(federation, name)])
    assert trace(federation, saved(tmp_path, mean)).candidates == (name,)


def test_leaks_of_two_members_conflict_and_each_keeps_its_own_finding(federation):
    names = history(federation).cohorts[2].drawn[:2]
    report = trace(federation, *(received(federation, name)[-1] for name in names))
    assert (report.verdict, report.candidates) == ("conflict", names)
    assert tuple(leak.recipient for leak in report.leaks) == names


def test_two_members_who_mix_a_delivery_leave_no_sole_suspect(federation, tmp_path):
    names = history(federation).cohorts[2].drawn[:2]
    paths = [federation / "clients" / name / "received" / "round-0004.safetensors" for name in names]
    report = trace(federation, saved(tmp_path, average(list(map(safetensors.numpy.load_file, paths)))))
    assert report.verdict == "narrowed" and set(names) <= set(report.candidates)


def test_unrelated_models_and_another_federations_give_no_evidence(federation, marks_only, tmp_path):
    shapes = safetensors.numpy.load_file(final_copy(federation, "client-00"))
    suspects = [
        saved(tmp_path, {name: np.full_like(values, fill) for name, values in shapes.items()}, str(fill))
        for fill in (0, 1, np.nan, 1e30, 1e-40)
    ]
    for number, model in enumerate([models.tiny(), *(mlp((1, 8, 8), 10) for _ in range(5))]):
        safetensors.torch.save_model(model, tmp_path / f"model-{number}")
        suspects.append(tmp_path / f"model-{number}")
    report = trace(
        federation, *suspects, final_copy(marks_only, "client-00"), *received(marks_only, "client-01")
    )
    assert (report.verdict, report.candidates, report.leaks[0].cycle) == ("no-evidence", (), None)
    assert trace(marks_only, final_copy(federation, "client-00")).verdict == "no-evidence"


def test_a_file_with_no_evidence_excludes_nobody_and_a_repeat_counts_once(federation, marks_only):
    name = history(federation).cohorts[3].drawn[0]
    leak = received(federation, name)[-1]
    report = trace(federation, leak, final_copy(marks_only, "client-00"), leak)
    assert (report.candidates, len(report.leaks)) == ((name,), 2)


def test_the_owners_own_copy_points_at_nobody(federation, tmp_path):
    report = trace(federation, saved(tmp_path, open_evidence(federation).owners_copy))
    assert (report.verdict, report.candidates, report.leaks[0].is_owners_copy) == ("narrowed", (), True)
    assert "no member was sent it" in report.summary


def test_the_owners_kit_and_the_ledger_are_enough_without_a_checkpoint(federation, tmp_path):
    shutil.copytree(federation / "owner", tmp_path / "kit")
    (tmp_path / "kit" / "handover").mkdir()
    shutil.copy(federation / "server" / "ledger.jsonl", tmp_path / "kit" / "handover")
    report = trace(tmp_path / "kit", final_copy(federation, "client-06"))
    assert report.accused == ("client-06",) and "no owner's copy" in report.leaks[0].notes[0]


def test_a_ledger_from_before_the_leak_still_names_and_blames_no_other(tmp_path):
    folder = make(tmp_path, federation={"rounds": 8})

    def hand_over(name, request, respond):
        if round_of(request) == 3:
            shutil.copytree(folder / "server", tmp_path / "early")
            raise Crash
        return respond(request)

    with pytest.raises(Crash):
        run(folder, hand_over)
    run(folder)
    evidence, name = open_evidence(folder, tmp_path / "early"), history(folder).cohorts[4].drawn[0]
    assert audit(Scope((evidence,)), [final_copy(folder, name)]).accused == (name,)
    report = audit(Scope((evidence,)), received(folder, name)[-1:])
    assert name in report.candidates and "newer than the ledger" in as_text(report)


def test_a_stricter_bound_raises_the_thresholds(federation):
    evidence, leak = open_evidence(federation), final_copy(federation, "client-00")
    usual, strict = (audit(Scope((evidence,)), [leak], bound).thresholds for bound in (1e-6, 1e-12))
    assert strict.final_score > usual.final_score > 5.5 and strict.mark_chance < usual.mark_chance < 1e-7
    with pytest.raises(InputError, match="bound"):
        audit(Scope((evidence,)), [leak], 0.5)


@pytest.mark.parametrize("name", ["terms.json", "initial.safetensors", "kit.json"])
def test_no_setting_reference_or_secret_can_be_fitted_to_a_suspect_afterwards(federation, tmp_path, name):
    path = shutil.copytree(federation / "owner", tmp_path / "owner") / name
    content = path.read_bytes()
    if name == "kit.json":
        start = content.index(b'"master": "') + 11
        path.write_bytes(content[:start] + b"0" * 64 + content[start + 64 :])
    else:
        path.write_bytes(content + b" ")
    with pytest.raises(InputError, match=r"edited|started from|commits"):
        open_evidence(tmp_path, federation / "server")

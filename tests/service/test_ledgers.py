import json
import shutil
from threading import Event

import pytest

from fedcip_common.kit import handover as kit
from fedcip_tracer.examiner import Examiner
from fedcip_tracer.service import handovers
from fedcip_tracer.service.handovers import handover_files
from harness.federations import history, owner, received, trace
from harness.service import hand_over, in_thread, ok


def offer(tracer, folder):
    return tracer.upload("/api/ledger", *handover_files(folder).values())


@pytest.fixture
def waiting(story, tmp_path):
    """A tracer with the early hand-over, and a case whose file is newer than that."""
    mounted = shutil.copytree(story.early, tmp_path / "handover")
    with in_thread(story.owner, tmp_path / "store", mounted) as tracer:
        leaker = history(story.folder).cohorts[5].drawn[0]
        tracer.file, tracer.mounted = received(story.folder, leaker)[-1], mounted
        tracer.before = tracer.add(tracer.open_case(), (str(tracer.file), tracer.file.read_bytes()))["report"]
        assert "newer than the ledger" in str(tracer.before["leaks"][0]["notes"])
        yield tracer


def test_a_ledger_that_extends_the_one_held_has_cases_judged_again(waiting, story):
    assert ok(offer(waiting, story.late))["closed"]
    after = waiting.case(1)["report"]
    assert after == json.loads(trace(story.folder, waiting.file).model_dump_json())
    assert len(after["candidates"]) < len(waiting.before["candidates"])
    assert ok(waiting.get("/api/cases"))[0]["candidates"] == after["candidates"]


def test_no_stale_verdict_is_shown_while_a_case_is_judged_again(waiting, story, monkeypatch):
    examine, release = Examiner.examine, Event()
    monkeypatch.setattr(Examiner, "examine", lambda *given: release.wait(60) and examine(*given))
    ok(offer(waiting, story.late))
    assert "0 of 1 file examined" in waiting.get("/cases/1").text
    assert ok(waiting.get("/api/cases"))[0]["verdict"] is None
    release.set()
    assert waiting.case(1)["report"]["summary"].split(": ")[-1] in waiting.get("/cases/1").text


def test_a_replaced_hand_over_is_noticed_and_a_half_copied_one_does_no_harm(waiting, story):
    shutil.copy(story.late / "ledger.head", waiting.mounted)
    assert "cut short" in ok(waiting.get("/api/ledger"))["problem"] and "cut short" in waiting.get("/").text
    assert waiting.case(1)["report"] == waiting.before

    shutil.copy(story.late / "ledger.jsonl", waiting.mounted)
    held = ok(waiting.get("/api/ledger"))
    assert (held["closed"], held["has_owners_copy"], held["problem"]) == (True, False, None)

    shutil.rmtree(waiting.mounted)
    assert ok(waiting.get("/api/ledger"))["closed"]
    hand_over(story.folder, waiting.mounted)
    assert ok(waiting.get("/api/ledger"))["has_owners_copy"]
    assert waiting.case(1)["report"]["verdict"] == "sole-suspect"
    assert len(list(waiting.store.glob("handovers/*/"))) == 1


def test_forked_foreign_and_damaged_hand_overs_are_refused(waiting, story, federation, tmp_path):
    damaged = hand_over(story.folder, tmp_path / "damaged")
    newest = max(damaged.glob("checkpoints/*"))
    newest.write_bytes(newest.read_bytes()[:-1])
    for folder, status, cause in [
        (story.fork, 409, "two histories"),
        (federation / "server", 400, "another federation's"),
        (damaged, 400, "Cannot use the checkpoint checkpoints/"),
    ]:
        response = offer(waiting, folder)
        assert response.status_code == status and cause in response.json()["detail"]
    assert waiting.case(1)["report"] == waiting.before


def test_the_ledger_never_goes_back_nor_loses_its_checkpoints(story, tmp_path):
    with in_thread(story.owner, tmp_path, story.early) as tracer:
        held = ok(offer(tracer, story.late)) | {"news": []}
        assert "older" in offer(tracer, story.early).json()["detail"]
        again = ok(tracer.upload("/api/ledger", story.late / "ledger.jsonl"))
        assert again | {"news": []} == held and "Nothing has changed" in again["news"][0]
    with in_thread(story.owner, tmp_path, story.early) as tracer:
        assert ok(tracer.get("/api/ledger")) == held


def test_the_servers_secrets_are_not_copied(shared):
    assert not list(shared.store.rglob("kit.json")) and list(shared.store.rglob("ledger.jsonl"))


def test_a_newer_ledger_without_checkpoints_costs_no_owners_copy(story, tmp_path):
    with in_thread(story.owner, tmp_path, story.early) as tracer:
        before = {path.name for path in tmp_path.glob("handovers/*/checkpoints/*")}
        held = ok(tracer.upload("/api/ledger", story.late / "ledger.jsonl"))
        assert held["closed"] and not held["has_owners_copy"], "the one held is out of date"
        assert before and before == {path.name for path in tmp_path.glob("handovers/*/checkpoints/*")}
        assert ok(offer(tracer, story.late))["has_owners_copy"]


def test_checkpoints_follow_their_ledger_under_any_name(story, tmp_path):
    kit.hand_over(story.late, late := tmp_path / "late")
    with in_thread(story.owner, tmp_path / "store", story.early) as tracer:
        first = ok(tracer.upload("/api/ledger", ("ledger (1).jsonl", (late / "ledger.jsonl").read_bytes())))
        assert "up from" in first["news"][0] and "still missing" in first["news"][1]
        files = [(f"copy of {each.name}", each.read_bytes()) for each in late.glob("checkpoints/*")]
        second = ok(tracer.upload("/api/ledger", *files, ("notes.txt", b"")))
    assert second["news"] == ["Its last checkpoint is held.", "No part of a hand-over: notes.txt."]


def test_a_checkpoint_that_is_pruned_while_it_is_read_loses_no_hand_over(federation, tmp_path, monkeypatch):
    def copy_after_one_loss(source, target):
        if source.suffix == ".ckks":
            monkeypatch.setattr(handovers, "copyfile", shutil.copyfile)
            raise FileNotFoundError(source)
        shutil.copyfile(source, target)

    monkeypatch.setattr(handovers, "copyfile", copy_after_one_loss)
    store = handovers.Handovers(
        owner(federation), tmp_path / "held", tmp_path, lambda: [federation / "server"], print
    )
    assert store.newest().evidence.copy_is_current and store.problem is None

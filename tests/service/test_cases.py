import errno
import hashlib
import os
import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import httpx
import pytest

from fedcip_common.errors import InputError
from fedcip_tracer.service.database import Database
from harness.federations import final_copy, history, received, trace
from harness.service import PART, as_command, in_thread, ok


def sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def forget_measurements(store):
    with closing(sqlite3.connect(store / "cases.sqlite")) as database, database:
        database.execute("DELETE FROM measurements")


def test_candidates_narrow_as_files_are_added_and_widen_when_one_is_withdrawn(marks_only, tmp_path):
    leaker = max(history(marks_only).members, key=lambda name: len(received(marks_only, name)))
    files = received(marks_only, leaker)[1:]
    with in_thread(marks_only, tmp_path) as tracer:
        case = tracer.open_case()
        steps = [tracer.add(case, file)["report"]["candidates"] for file in files]
        assert steps[-1] == list(trace(marks_only, *files).candidates)
        assert leaker in steps[-1] and len(steps[-1]) < len(steps[0])
        for file in files[1:]:
            after = tracer.withdraw(case, sha256(file))
        assert after["report"]["candidates"] == steps[0] and len(after["files"]) == len(files)


def test_the_same_file_twice_counts_once_and_keeps_both_notes(shared, federation):
    case, file = shared.open_case(), final_copy(federation, "client-03")
    first = shared.add(case, file, note="a forum")
    second = shared.add(case, ("renamed.bin", file.read_bytes()), file, note="a mirror")
    assert second["report"] == first["report"]
    assert [(event["name"], event["note"]) for event in second["files"][0]["events"]] == [
        (file.name, "a forum"),
        ("renamed.bin", "a mirror"),
        (file.name, "a mirror"),
    ]


def test_a_withdrawn_file_stays_in_the_record_and_can_return(shared, federation):
    case, other, file = shared.open_case(), shared.open_case(), final_copy(federation, "client-05")
    shared.add(case, file), shared.add(other, file)
    shared.withdraw(case, sha256(file), "our own test")
    shared.withdraw(case, sha256(file), "again")
    after = shared.withdraw(case, sha256(file), "again")
    assert after["report"]["verdict"] == "no-evidence" and after["files"][0]["withdrawn"]
    assert [event["note"] for event in after["files"][0]["events"]] == ["", "our own test", "again"]
    for page in (f"/cases/{case}", f"/cases/{case}/report"):
        assert sha256(file) in (text := shared.get(page).text) and "our own test" in text
    assert (shared.store / "suspects" / sha256(file) / "0000").read_bytes() == file.read_bytes()
    assert shared.case(other)["report"]["accused"] == ["client-05"]
    assert shared.add(case, file)["report"]["accused"] == ["client-05"]


def test_one_bad_file_keeps_the_whole_upload_out(shared, federation):
    case = shared.open_case()
    response = shared.upload(
        f"/api/cases/{case}/files", final_copy(federation, "client-00"), ("a.txt", b"hi")
    )
    assert response.status_code == 400 and "a.txt" in response.text
    assert shared.case(case)["files"] == []


def test_a_files_name_is_never_a_path_nor_a_control_sequence(tracer, federation, tmp_path):
    content, case = final_copy(federation, "client-00").read_bytes(), tracer.open_case()
    names = ["../../../escaped", str(tmp_path / "absolute"), "\x1b[2Jwipe\u202e", "名" * 300]
    events = tracer.add(case, *((name, content) for name in names))["files"][0]["events"]
    assert [event["name"] for event in events] == [*names[:2], "?[2Jwipe?", "名" * 255]
    assert [path.name for path in tmp_path.iterdir()] == ["store"]
    assert {path.name for path in tracer.store.glob("suspects/*/*")} == {"0000", "names.json"}


def test_bad_requests_about_cases_are_explained(shared, federation):
    case, file = shared.open_case(), final_copy(federation, "client-00")
    for response, status, cause in [
        (shared.get("/api/cases/99999"), 404, "no case 99999"),
        (shared.get(f"/api/cases/{10**30}"), 404, "no case"),
        (shared.upload("/api/cases/99999/files", file), 404, "no case 99999"),
        (shared.post(f"/api/cases/{case}/files/abc/withdraw"), 404, "no file"),
        (shared.post("/api/cases", json={"title": " "}), 422, "title"),
        (shared.post("/api/cases", json={"title": "t", "bound": 1}), 400, "bound must be"),
        (shared.post(f"/api/cases/{case}/files", json={}), 400, "multipart"),
        (shared.upload(f"/api/cases/{case}/files", file, note="é" * 2001), 400, "2,000 characters"),
        (shared.get(f"/api/cases/{case}/bundle"), 400, "no evidence to sign"),
    ]:
        assert response.status_code == status and cause in response.json()["detail"]


def test_a_file_and_its_folders_are_flushed_before_the_record_names_it(tracer, federation, monkeypatch):
    fsync, record, flushed, at_record = os.fsync, Database.record, set(), set()
    monkeypatch.setattr(
        os, "fsync", lambda descriptor: (fsync(descriptor), flushed.add(os.fstat(descriptor).st_ino))
    )
    monkeypatch.setattr(Database, "record", lambda *given: (at_record.update(flushed), record(*given)))
    tracer.add(tracer.open_case(), file := final_copy(federation, "client-00"))
    kept = tracer.store / "suspects" / sha256(file) / "0000"
    assert {path.stat().st_ino for path in (kept, kept.parent, kept.parent.parent)} <= at_record


def test_an_upload_that_the_disk_cannot_take_is_not_acknowledged(tracer, federation, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    case = tracer.open_case()
    monkeypatch.setattr(os, "fsync", full)
    assert tracer.upload(f"/api/cases/{case}/files", final_copy(federation, "client-00")).status_code == 507
    assert tracer.case(case)["files"] == [] and not list(tracer.service.incoming.iterdir())


def test_every_acknowledged_upload_survives_kill_9(federation, tmp_path):
    files, acknowledged = sorted(federation.glob("clients/*/received/*")), []
    with as_command(federation, tmp_path) as tracer, tracer.begin("/api/audits", 2**30) as unfinished:
        unfinished.sendall(PART + bytes(2**21))

        def work(file):
            with suppress(httpx.TransportError):
                case = tracer.open_case(str(file))
                acknowledged.append((case, file, tracer.add(case, file, note="seen")["report"]))
            if len(acknowledged) >= 8:
                tracer.process.kill()

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(work, files))
    assert 8 <= len(acknowledged) < len(files)

    forget_measurements(tmp_path)  # So that each verdict has to come from the stored file.
    with in_thread(federation, tmp_path) as tracer:
        for case, file, report in acknowledged:
            found = tracer.case(case)
            assert (found["title"], found["report"]) == (str(file), report)
        assert not list(tracer.service.incoming.iterdir())


def test_a_damaged_stored_file_is_reported_and_mended_by_adding_it_again(federation, tmp_path):
    file = final_copy(federation, "client-00")
    with in_thread(federation, tmp_path) as tracer:
        tracer.add(case := tracer.open_case(), file, final_copy(federation, "client-02"))
    shutil.copy(final_copy(federation, "client-01"), tmp_path / "suspects" / sha256(file) / "0000")
    forget_measurements(tmp_path)
    with in_thread(federation, tmp_path) as tracer:
        report = tracer.case(case)["report"]
        assert "missing or damaged" in report["leaks"][0]["lacking"][0] and report["accused"] == ["client-02"]
        assert "Add it again" in tracer.get(f"/api/cases/{case}/bundle").text
        assert tracer.add(case, file)["report"]["accused"] == ["client-00", "client-02"]
    assert sha256(tmp_path / "suspects" / sha256(file) / "0000") == sha256(file)


def refusal(federation, store):
    with pytest.raises(InputError) as caught, in_thread(federation, store):
        pass
    return str(caught.value)


def test_a_store_is_private_and_serves_one_federation_and_one_release(federation, marks_only, tmp_path):
    store = tmp_path / "store"
    with in_thread(federation, store):
        assert not (store.stat().st_mode | (store / "cases.sqlite").stat().st_mode) & 0o077
    assert "another federation's" in refusal(marks_only, store)
    with closing(sqlite3.connect(store / "cases.sqlite")) as database:
        database.execute("PRAGMA user_version = 3")
    assert "later release" in refusal(federation, store)


def test_someone_elses_folder_is_not_cleared_out(federation, tmp_path):
    (tmp_path / "incoming").mkdir()
    (mine := Path(tmp_path, "incoming", "mine")).touch()
    assert "empty --store" in refusal(federation, tmp_path) and mine.exists()


def test_a_case_is_opened_once_renamed_closed_and_reopened(shared, federation):
    def change(**fields):
        return ok(shared.post(f"/api/cases/{case}", json=fields))

    (case,) = {ok(shared.post("/api/cases", json={"title": "A", "key": "k"}))["id"] for _ in range(2)}
    title = "病院\u3000A\xa0می\u200cشود"
    assert change(title=title, closed=True)["title"] == title
    refused = shared.upload(f"/api/cases/{case}/files", file := final_copy(federation, "client-00"))
    assert refused.status_code == 409 and "closed" in refused.text
    assert [each["kind"] for each in change(closed=False)["changes"]] == ["closed", "renamed", "reopened"]
    assert shared.add(case, ('a"b', file.read_bytes()))["files"][0]["name"] == 'a"b'
    assert shared.post(f"/api/cases/{case}", json={"title": " "}).json()["detail"] == "The title is missing."


def test_the_log_tells_who_did_what_and_can_be_filtered(tracer, federation):
    def log(**only):
        return [(each["action"], each["detail"]) for each in ok(tracer.get("/api/log", params=only))][::-1]

    (case, *_), file = [tracer.open_case() for _ in range(11)], final_copy(federation, "client-00")
    tracer.add(case, file, note="a forum"), tracer.case(case), tracer.case(11)
    tracer.withdraw(case, sha256(file), "100% ours")
    assert log()[0][0] == "took a ledger from the hand-over folder"
    done = [action for action, _ in log(case=case, changes=True)]
    assert done == ["opened a case", "added files to case 1", "withdrew a file from case 1"]
    ((_, detail),) = log(text="0% OURS")
    assert file.name in detail and "100% ours" in tracer.get("/log?text=ours&case=").text

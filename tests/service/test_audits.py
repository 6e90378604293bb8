import json
import struct
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import numpy as np
import pytest
import safetensors.numpy

from fedcip_tracer.examiner import Examiner
from harness.federations import final_copy, history, received, trace
from harness.service import END, MULTIPART, PART, ok
from tests.suspects.test_refusals import BAD_FILES, zipped


def test_an_audit_answers_with_what_trace_prints(shared, federation):
    name = history(federation).cohorts[2].drawn[0]
    files = [received(federation, name)[-1], final_copy(federation, name)]
    answer = ok(shared.upload("/api/audits", *((str(file), file.read_bytes()) for file in files)))
    assert answer == json.loads(trace(federation, *files).model_dump_json())
    assert answer["accused"] == [name]


def test_the_bound_is_the_askers_to_choose_within_limits(shared, federation):
    file = final_copy(federation, "client-01")
    assert ok(shared.upload("/api/audits?bound=1e-9", file))["bound"] == 1e-9
    assert "bound must be" in shared.upload("/api/audits?bound=0.5", file).json()["detail"]


def test_shards_are_one_suspect_with_the_digest_that_trace_gives(shared, federation, tmp_path):
    weights, index = safetensors.numpy.load_file(final_copy(federation, "client-02")), {}
    for number, (name, values) in enumerate(weights.items()):
        index[name] = f"model-{number}.safetensors"
        safetensors.numpy.save_file({name: values}, tmp_path / index[name])
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    (leak,) = ok(shared.upload("/api/audits", *tmp_path.iterdir(), field="shards"))["leaks"]
    assert (leak["accused"], leak["sha256"]) == (["client-02"], trace(federation, tmp_path).leaks[0].sha256)
    (loose,) = ok(shared.upload("/api/audits", *tmp_path.iterdir(), ("README.md", b"Ours")))["leaks"]
    assert loose["sha256"] == leak["sha256"]


def test_each_model_in_an_archive_is_judged(shared, federation):
    copies = {
        f"{name}/model": final_copy(federation, name).read_bytes() for name in ("client-01", "client-06")
    }
    assert ok(shared.upload("/api/audits", ("all.zip", zipped(copies))))["accused"] == [
        "client-01",
        "client-06",
    ]


def test_a_file_that_a_confined_reader_loads_is_audited(shared, federation, tmp_path):
    np.savez(tmp_path / "leak.npz", **safetensors.numpy.load_file(final_copy(federation, "client-04")))
    assert ok(shared.upload("/api/audits", tmp_path / "leak.npz"))["accused"] == ["client-04"]


@pytest.mark.parametrize("kind", ["huge header", "huge safetensor", "archive that unpacks too far"])
def test_a_hostile_file_is_refused_with_its_cause(shared, kind):
    content, cause = BAD_FILES[kind]
    response = shared.upload("/api/audits", ("leak", content))
    assert response.status_code == 400 and cause in response.json()["detail"]
    assert not list(shared.service.incoming.iterdir())


def test_an_index_cannot_reach_other_uploads(shared, federation):
    index = json.dumps({"weight_map": {"w": "../0/0000"}}).encode()
    response = shared.upload("/api/audits", final_copy(federation, "client-00"), ("index.json", index))
    assert response.status_code == 400 and "same folder" in response.text


def test_a_body_that_declares_too_much_is_refused_unsent(shared):
    with shared.begin("/api/audits", 2**40) as connection:
        assert connection.makefile("rb").read().startswith(b"HTTP/1.1 413")


def test_an_endless_body_is_cut_off(shared):
    sent = 0

    def endless():
        nonlocal sent
        yield PART
        while (sent := sent + 1) < 1000:
            yield bytes(2**20)

    assert shared.post("/api/audits", content=endless(), headers=MULTIPART).status_code == 413
    assert sent < 100 and not list(shared.service.incoming.iterdir())


def test_only_uploads_may_be_large(shared):
    assert shared.post("/api/cases", content=bytes(2**17), headers=MULTIPART).status_code == 413


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_an_upload_reaches_the_disk_as_it_arrives_and_goes_if_broken_off(shared):
    incoming = shared.service.incoming
    with shared.begin("/api/audits", 2**22) as connection:
        connection.sendall(PART + bytes(3 * 2**20))
        wait_until(lambda: sum(file.stat().st_size for file in incoming.glob("*/*")) > 2**20)
    wait_until(lambda: not list(incoming.iterdir()))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (PART + struct.pack("<Q", 2) + b"{}", "cut short"),
        (b"no boundary here", "The multipart body"),
        (b"--x\r\nName: " + b"a" * 2**20, "malformed"),
        (PART.replace(b"files", b"file") + END, "no field 'file'"),
        (PART.replace(b"leak", b"") + END, "no file"),
        (PART + END, "is empty"),
        ((PART + b"\r\n") * 1500, "at most 1,000 files"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_form_is_explained(shared, content, cause):
    response = shared.post("/api/audits", content=content, headers=MULTIPART)
    assert response.status_code == 400 and cause in response.json()["detail"]


def test_twenty_audits_share_two_examiners_while_other_requests_are_answered(shared, federation, monkeypatch):
    examine, running, release = Examiner.examine, [], Event()

    def held(self, suspect):
        running.append(suspect)
        release.wait(60)
        return examine(self, suspect)

    monkeypatch.setattr(Examiner, "examine", held)
    names = [f"client-{index % 10:02}" for index in range(20)]
    with ThreadPoolExecutor(20) as pool:
        answers = pool.map(lambda name: shared.upload("/api/audits", final_copy(federation, name)), names)
        wait_until(lambda: len(list(shared.service.incoming.glob("*/part-1"))) == 20 and len(running) >= 2)
        assert ok(shared.get("/health")) == {"status": "ok"} and ok(shared.get("/api/log"))
        assert len(running) == 2
        release.set()
        assert [ok(answer)["accused"] for answer in answers] == [[name] for name in names]


def test_a_crash_is_no_verdict_and_shows_no_internals(shared, federation, monkeypatch):
    monkeypatch.setattr(Examiner, "examine", lambda *_: [][0])
    response = shared.upload("/api/audits", final_copy(federation, "client-00"))
    assert response.status_code == 500 and "fault" in response.text and "index" not in response.text
    assert ok(shared.get("/api/log"))[0]["status"] == 500


def test_the_description_covers_the_interface_and_has_no_page_from_elsewhere(shared):
    description = ok(shared.get("/openapi.json"))
    audit = description["paths"]["/api/audits"]["post"]
    assert "files" in audit["requestBody"]["content"]["multipart/form-data"]["schema"]["properties"]
    assert audit["security"] and "security" not in description["paths"]["/health"]["get"]
    assert "accused" in description["components"]["schemas"]["Report"]["properties"]
    assert shared.get("/docs").status_code == shared.get("/redoc").status_code == 404


def test_the_service_loads_neither_flower_nor_torch():
    code = "import sys, fedcip.cli, fedcip_tracer.service.run; print({'flwr', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"

import json
import shutil
import socket
import ssl
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address

import psutil
import pytest
import safetensors.numpy
from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ed25519

from fedcip.cli import run
from fedcip_tracer.evidence import open_evidence
from harness.federations import final_copy
from harness.service import TOKEN, as_command, hand_over, in_thread


@pytest.fixture
def fedcip(capsys, monkeypatch, shared):
    monkeypatch.setenv("FEDCIP_TRACER_TOKEN", TOKEN)
    monkeypatch.setenv("FEDCIP_TRACER_URL", shared.url)

    def command(*arguments, status=0):
        found, printed = run(list(map(str, arguments))), capsys.readouterr()
        assert found == status, printed.err
        return printed.err if status > 1 else printed.out

    return command


def test_trace_gives_the_same_answer_through_a_service(fedcip, shared, federation, tmp_path):
    leak, other = final_copy(federation, "client-08"), federation / "owner" / "initial.safetensors"
    local = fedcip("trace", leak, "--federation", federation, "--json")
    assert fedcip("trace", leak, "--url", shared.url, "--json", "--report", tmp_path / "r.html") == local
    assert "client-08</bdi> is named" in (tmp_path / "r.html").read_text()
    assert "no-evidence" in fedcip("trace", other, "--url", shared.url, status=1)


def test_a_folder_of_shards_is_sent_as_one_suspect(fedcip, shared, federation, tmp_path):
    for name, values in safetensors.numpy.load_file(final_copy(federation, "client-08")).items():
        safetensors.numpy.save_file({name: values}, tmp_path / name)
    (leak,) = json.loads(fedcip("trace", tmp_path, "--url", shared.url, "--json"))["leaks"]
    assert leak["accused"] == ["client-08"]


def test_a_case_from_opening_to_the_arbiter(fedcip, federation, tmp_path, monkeypatch):
    monkeypatch.setenv("FEDCIP_AUDITOR", "Prüfstelle")
    leak, mistake = final_copy(federation, "client-09"), final_copy(federation, "client-00")
    number = fedcip("case", "open", "Forum leaks").strip()
    case = json.loads(fedcip("case", "add", number, leak, mistake, "--note", "a forum", "--json"))
    shown = fedcip("case", "withdraw", number, case["files"][1]["sha256"][:8], "--note", "ours")
    assert "withdrawn by Prüfstelle: ours" in shown and "final copy sent to client-09." in shown
    assert "0 files" in fedcip("case", "withdraw", number, "xyz", status=2)
    assert "named" in fedcip("case", "list").splitlines()[0]
    fedcip("case", "show", number, "--report", tmp_path / "case.html")
    assert "a forum" in (tmp_path / "case.html").read_text()
    assert f"Prüfstelle at 127.0.0.1  added files to case {number}" in fedcip("tracer", "log")

    bundle, disclosure = tmp_path / "evidence.zip", tmp_path / "disclosure"
    fedcip("case", "bundle", number, "--out", bundle)
    assert "already exists" in fedcip("case", "bundle", number, "--out", bundle, status=2)
    assert "forge" in fedcip("tracer", "disclose", bundle, "--federation", federation, "--out", disclosure)
    check = ["tracer", "verify", bundle, leak, "--disclosure", disclosure, "--commitment"]
    assert fedcip(*check, case["report"]["ledger"]["commitment"]).startswith("The bundle is confirmed.")
    assert "another commitment" in fedcip(*check, "00", status=2)


def test_init_prints_the_commitment_that_an_arbiter_will_need(fedcip, tmp_path):
    (tmp_path / "run.toml").write_text(
        '[task]\nmodel = "tests.support.models:tiny"\n[federation]\nclients = 6'
    )
    printed = fedcip("init", tmp_path / "run.toml", "--out", tmp_path / "run")
    assert open_evidence(tmp_path / "run").ledger.opening.commitment.hex() in printed


def test_a_newer_ledger_is_sent_without_the_servers_secrets(fedcip, story, tmp_path):
    with in_thread(story.owner, tmp_path, story.early) as tracer:
        assert ", open," in fedcip("tracer", "ledger", "--url", tracer.url)
        assert ", closed," in fedcip("tracer", "ledger", "--url", tracer.url, "--bring-in", story.late)


def test_failures_to_reach_a_tracer_never_read_as_no_evidence(
    fedcip, shared, federation, tmp_path, monkeypatch
):
    trace = ["trace", final_copy(federation, "client-00")]
    assert "either --federation" in fedcip(*trace, status=2)
    assert "either --federation" in fedcip(*trace, "--url", shared.url, "--federation", federation, status=2)
    assert "must start with" in fedcip(*trace, "--url", "tracer", status=2)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        assert "no answer" in fedcip(*trace, "--url", f"http://127.0.0.1:{unused.getsockname()[1]}", status=2)
    with (large := tmp_path / "large").open("wb") as file:
        file.write(trace[1].read_bytes())
        file.truncate(2**28)
    assert "over the limit" in fedcip("trace", large, "--url", shared.url, status=2)
    monkeypatch.setenv("FEDCIP_TRACER_TOKEN", "wrong")
    assert "token is missing or wrong" in fedcip("trace", large, "--url", shared.url, status=2)
    monkeypatch.delenv("FEDCIP_TRACER_TOKEN")
    assert "--token-file" in fedcip(*trace, "--url", shared.url, status=2)


def test_serve_explains_why_it_cannot_start(fedcip, shared, federation, tmp_path):
    serve = ["tracer", "serve", "--store", tmp_path / "store", "--federation"]
    assert "Cannot listen" in fedcip(*serve, federation, "--port", shared.base_url.port, status=2)
    assert "no owner kit" in fedcip(*serve, federation / "server", "--port", 0, status=2)
    alone = shutil.copytree(federation / "owner", tmp_path / "owner")
    assert "no ledger.jsonl" in fedcip(*serve, alone, "--port", 0, status=2)


def self_signed(folder):
    key, now = ed25519.Ed25519PrivateKey.generate(), datetime.now(UTC)
    name, day = x509.Name.from_rfc4514_string("CN=tracer"), timedelta(1)
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
        .add_extension(x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))]), False)
        .sign(key, None)
    )
    pem = serialization.Encoding.PEM
    (folder / "cert.pem").write_bytes(certificate.public_bytes(pem))
    (folder / "key.pem").write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    return folder / "cert.pem", folder / "key.pem"


def test_serve_needs_only_the_kit_and_the_hand_over_and_makes_a_token(fedcip, federation, tmp_path):
    mounted, store = shutil.copytree(federation / "owner", tmp_path / "owner"), tmp_path / "store"
    hand_over(federation, mounted / "handover")
    before = {path: path.stat().st_mtime_ns for path in (mounted, *mounted.rglob("*"))}
    certificate, key = self_signed(tmp_path)
    trusting = ssl.create_default_context(cafile=certificate)
    with as_command(
        mounted, store, "--tls-cert", certificate, "--tls-key", key, token="", verify=trusting
    ) as tracer:
        token = (store / "token").read_text().strip()
        assert len(token) > 40 and (store / "token").stat().st_mode & 0o777 == 0o600
        assert {each.laddr.ip for each in psutil.Process(tracer.process.pid).net_connections()} == {
            "127.0.0.1"
        }
        trace = [
            "trace",
            final_copy(federation, "client-02"),
            "--url",
            tracer.url,
            "--token-file",
            store / "token",
        ]
        assert "client-02" in fedcip(*trace, "--ca", certificate)
        assert "CERTIFICATE_VERIFY_FAILED" in fedcip(*trace, status=2)
        assert "Secure" in tracer.post("/login", data={"token": token}).headers["set-cookie"]
        tracer.close()
        tracer.process.terminate()
        assert token not in tracer.process.stdout.read()
    assert {path: path.stat().st_mtime_ns for path in (mounted, *mounted.rglob("*"))} == before

import json
import re
import shutil
import subprocess
import sys

import pytest

from fedcip.cli import run
from fedcip_tracer import examiner
from harness.federations import final_copy


def fedcip(capsys, *arguments):
    status = run(list(map(str, arguments)))
    return status, *capsys.readouterr()


def test_trace_prints_one_json_object(federation, capsys):
    status, out, _ = fedcip(
        capsys, "trace", final_copy(federation, "client-02"), "--federation", federation, "--json"
    )
    report = json.loads(out)
    assert (status, report["verdict"], report["accused"], report["candidates"]) == (
        0,
        "named",
        ["client-02"],
        ["client-02"],
    )
    leak = report["leaks"][0]
    assert (len(leak["sha256"]), leak["cycle"]) == (64, 5) and leak["wmdacc"] >= 0.99


def test_trace_gives_1_only_when_it_found_nothing(federation, marks_only, capsys, tmp_path, monkeypatch):
    def trace(suspect, folder=federation):
        return fedcip(capsys, "trace", suspect, "--federation", folder)

    ours = final_copy(federation, "client-00")
    assert trace(final_copy(marks_only, "client-00"))[0] == 1
    (tmp_path / "notes.safetensors").write_text("not a model")
    (tmp_path / "cut").write_bytes(ours.read_bytes()[:5000])
    for suspect in ("notes.safetensors", "cut", "missing"):
        status, out, error = trace(tmp_path / suspect)
        assert (status, out) == (2, "") and suspect in error and "Traceback" not in error
    assert trace(ours, tmp_path)[0] == trace(ours, federation / "server")[0] == 2

    shutil.copytree(federation / "owner", tmp_path / "owner")
    ledger = shutil.copytree(federation / "server", tmp_path / "server") / "ledger.jsonl"
    ledger.write_bytes(ledger.read_bytes().replace(b"client-00", b"client-01"))
    status, _, error = trace(ours, tmp_path)
    assert status == 2 and "was edited" in error

    monkeypatch.setattr(examiner.Examiner, "examine", lambda *_: sys.exit(1))
    assert trace(ours)[0] == 3


@pytest.mark.parametrize("command", ["init", "simulate"])
def test_a_misspelt_setting_is_bad_input_and_makes_nothing(tmp_path, capsys, command):
    (tmp_path / "a.toml").write_text("[training]\nepoch = 3")
    status, _, error = fedcip(capsys, command, tmp_path / "a.toml", "--out", tmp_path / "run")
    assert status == 2 and "training.epochs" in error and not (tmp_path / "run").exists()


def test_attack_tabulates_accuracy_against_verdict(federation, capsys):
    chosen = "--only", "none", "--only", "average-5", "--queries", 0
    status, out, _ = fedcip(capsys, "attack", "--federation", federation, *chosen)
    verdicts = [re.split(" {2,}", line)[6] for line in out.splitlines()]
    assert (status, verdicts) == (0, ["verdict", "named, 1 of 1", "named, 5 of 5"])


@pytest.mark.parametrize(
    ("program", "unwanted"),
    [
        ("from fedcip.cli import run; run(['--help'])", {"numpy", "pydantic", "flwr", "torch"}),
        ("import fedcip_server.app", {"torch", "fedcip_common.ckks.secret"}),
        (
            "from fedcip.cli import run; assert not run(['trace', sys.argv[1], '--federation', sys.argv[2]])",
            {"torch", "flwr"},
        ),
    ],
)
def test_each_role_imports_only_what_it_needs(federation, program, unwanted):
    command = [
        sys.executable,
        "-c",
        f"import sys; {program}; print(*sys.modules)",
        final_copy(federation, "client-00"),
        federation,
    ]
    assert unwanted.isdisjoint(
        subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    )


def test_a_reader_that_stops_early_is_neither_a_fault_nor_no_evidence(federation):
    suspect = final_copy(federation, "client-00")
    command = [sys.executable, "-m", "fedcip", "trace", suspect, "--federation", federation]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as trace:
        trace.stdout.close()
        assert (trace.stderr.read(), trace.wait()) == (b"", 141)

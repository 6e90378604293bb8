import json
import shutil

import pytest
import safetensors.torch

from fedcip_client.models import build_model
from fedcip_common.errors import LedgerError
from fedcip_common.kit import handover
from fedcip_common.kit.handover import hand_over, ledger_in
from fedcip_common.kit.kits import ServerSecrets, open_kit
from fedcip_server.kit import open_server_kit
from fedcip_server.launch.mirror import Mirror
from harness import federations


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_an_owner_on_another_host_traces_and_exports_from_a_hand_over(federation, tmp_path, fedcip):
    owner = shutil.copytree(federation / "owner", tmp_path / "host" / "owner")
    assert "closed" in fedcip("handover", federation / "server", "--out", tmp_path / "sent")
    secrets = json.loads((federation / "server" / "kit.json").read_text())
    everything = b"".join(contents(tmp_path / "sent").values())
    assert b"PRIVATE KEY" not in everything
    assert not any(secrets[key].encode() in everything for key in ("signing_key", "fingerprint_key"))

    fedcip("handover", tmp_path / "sent", "--out", owner / "handover")
    assert federations.trace(owner, federations.final_copy(federation, "client-04")).accused == ("client-04",)
    assert "8 of 8 done" in fedcip("status", owner)

    fedcip("export", "--federation", owner, "--out", copy := tmp_path / "copy.safetensors")
    build_model("mlp", (1, 8, 8), 10).load_state_dict(safetensors.torch.load_file(copy))
    report = federations.trace(owner, copy)
    assert (report.verdict, report.accused) == ("narrowed", ()) and "no member was sent it" in report.summary
    assert "not be overwritten" in fedcip("export", "--federation", owner, "--out", copy, expect=2)
    assert "is a kit" in fedcip("handover", tmp_path / "sent", "--out", owner, expect=2)


def test_a_hand_over_is_whole_though_the_server_moves_on_while_it_is_taken(tmp_path, monkeypatch):
    folder, out = (
        federations.make(tmp_path / "made", federation={"rounds": 12}, watermark={"fingerprint": False}),
        tmp_path / "out",
    )
    copy, rounds = handover.copy_for_owner, [4, 8]

    def overtaken(source, *arguments):
        if rounds and source != out:  # The checkpoints that the ledger named are pruned by now.
            federations.run_until(folder, rounds.pop(0))
        copy(source, *arguments)

    monkeypatch.setattr(handover, "copy_for_owner", overtaken)
    assert hand_over(folder / "server", out).history.head == ledger_in(out).history.head
    assert sorted(path.stem for path in out.glob("checkpoints/*")) == ["000006", "000007"]
    federations.run(folder)
    assert hand_over(folder / "server", out).history.closing
    assert len(list(out.glob("checkpoints/*"))) == 2


def test_a_ledger_is_replaced_only_by_one_that_extends_it(tmp_path, federation):
    folder, out = federations.make(tmp_path / "made"), tmp_path / "out"
    federations.run_until(folder, 2)
    restored = shutil.copytree(folder, tmp_path / "restored")
    federations.run(folder)
    hand_over(folder / "server", out)
    before = contents(out)
    with pytest.raises(LedgerError, match="is shorter than"):
        hand_over(restored / "server", out)
    federations.run(restored)
    with pytest.raises(LedgerError, match="diverges from"):
        hand_over(restored / "server", out)
    with pytest.raises(LedgerError, match="another federation's"):
        hand_over(federation / "server", out)
    assert contents(out) == before


def test_a_mirror_carries_the_ledger_one_way_and_orders_the_other(tmp_path, fedcip, caplog):
    folder = federations.make(tmp_path / "made")
    owner = shutil.move(folder / "owner", tmp_path / "owner")
    mirror = Mirror(open_kit(ServerSecrets, folder / "server"), owner / "handover")
    mirror.update()
    fedcip("revoke", "client-05", "--federation", owner)
    (order,) = owner.glob("handover/orders/*")
    whole = order.read_bytes()
    order.write_bytes(whole[:50])  # As while it is copied in.
    mirror.update()
    order.write_bytes(whole)
    mirror.update()
    federations.run(folder)
    mirror.update()
    assert ledger_in(owner / "handover").history.revoked == {"client-05"} and "not current" not in caplog.text


def test_a_mirror_that_failed_catches_up(tmp_path, federation, monkeypatch, caplog):
    monkeypatch.setattr("fedcip_server.launch.mirror.RETRY_SECONDS", 0)
    out = tmp_path / "out"
    out.write_text("in the way")
    mirror = Mirror(open_kit(ServerSecrets, federation / "server"), out)
    mirror.update()
    mirror.update()
    assert caplog.text.count("not current") == 1
    out.unlink()
    mirror.update()
    assert ledger_in(out).history.closing


def test_status_does_not_take_a_dead_server_for_a_running_one(tmp_path, fedcip):
    folder = federations.make(tmp_path)
    assert "not-running" in fedcip("status", folder)
    federations.run_until(folder, 3)
    found = json.loads(fedcip("status", folder, "--json"))
    assert (found["state"], found["online"], found["round"], found["cycle"]) == ("not-running", [], 2, 2)
    assert 0 < found["accuracy"] < 1 and len(found["cohort"]) == 3
    with open_server_kit(folder / "server"):
        assert len(json.loads(fedcip("status", folder, "--json"))["online"]) == 6
    assert "no ledger.jsonl" in fedcip("status", folder / "clients" / "client-00", expect=2)


def test_a_hand_over_travels_as_one_file(federation, tmp_path, fedcip):
    owner, file = shutil.copytree(federation / "owner", tmp_path / "host" / "kit"), tmp_path / "For you.ZIP"
    for _ in range(2):
        fedcip("handover", federation / "server", "--out", file)
    leak = federations.final_copy(federation, "client-04")
    assert "client-04" in fedcip("trace", leak, "--federation", owner, "--handover", file)
    assert "8 of 8 done" in fedcip("status", file)
    fedcip("handover", file, "--out", owner / "handover")
    zipped = shutil.make_archive(tmp_path / "by hand", "zip", owner, "handover")
    fedcip("export", "--federation", owner, "--handover", zipped, "--out", tmp_path / "model")

    file.write_bytes(file.read_bytes()[:-200])
    assert "damaged" in fedcip("status", file, expect=2)
    other = shutil.make_archive(tmp_path / "photos", "zip", owner, "handover/checkpoints")
    assert "will not be overwritten" in fedcip("handover", federation, "--out", other, expect=2)

"""A restored kit is noticed before anything is sent, and costs no order and no evidence."""

import os
import shutil

import pytest
from flwr.app import MessageType

from fedcip.testing import run
from fedcip_common.errors import RunStoppedError
from fedcip_common.kit.checkpoints import checkpoint_path, wrapped_digest
from fedcip_common.kit.handover import hand_over, ledger_in
from fedcip_common.kit.kits import BOOKMARK_FILE, ServerSecrets, open_kit
from fedcip_common.ledger.history import KEPT
from fedcip_server.launch.launcher import ServerOptions, run_server
from fedcip_server.launch.mirror import Mirror
from fedcip_server.recovery import compare_with_handovers
from harness.federations import final_copy, history, make, received, restore, run_until, trace
from harness.service import in_thread, ok
from tests.support.models import TINY


def backed_up(tmp_path, **tables):
    """A federation of six, and a copy of its server's kit as round 3 of 8 began."""
    folder = make(tmp_path / "run", federation={"rounds": 8, "fraction": 0.6}, **tables)
    run_until(folder, 3)
    return folder, shutil.copytree(folder / "server", tmp_path / "backup")


def refuses_to_send(folder, offline=()):
    kinds = set()

    def watch(name, request, respond):
        kinds.add(request.metadata.message_type)
        return respond(request)

    with pytest.raises(RunStoppedError, match="restored from a copy"):
        run(folder, watch, offline)
    return kinds <= {MessageType.QUERY}


def test_every_lost_model_still_traces_to_its_holder(tmp_path, fedcip):
    folder, backup = backed_up(tmp_path)
    run_until(folder, 7)
    lost = history(folder)
    restore(backup, folder / "server")
    assert refuses_to_send(folder)
    assert refuses_to_send(folder, offline=lost.members), "it is remembered without its witnesses"

    fedcip("proceed", "--federation", folder)
    run(folder)
    now = history(folder)
    assert now.closing and (now.branch, now.lost.since, len(now.rounds)) == (1, 2, 8)
    for name in now.members:
        assert trace(folder, final_copy(folder, name)).accused == (name,)
        for path in received(folder, name):
            assert trace(folder, path).leaks[0].recipient == name, path

    after = [each for each in now.deliveries if each.branch]
    assert not {each.digest for each in lost.checkpoints} & {
        now.checkpoints[each.checkpoint].digest for each in after
    }
    written = {
        number
        for each in now.checkpoints[4:]
        for name, marks in each.marks.items()
        for number in marks
        if marks != now.checkpoints[2].marks.get(name)
    }
    assert min(written) > 5, "a branch's marks are numbered after the last of the branch before"


def test_marks_alone_exclude_nobody_within_a_gap(tmp_path, fedcip):
    folder, backup = backed_up(tmp_path, task=TINY, watermark={"fingerprint": False})
    run_until(folder, 8)
    restore(backup, folder / "server")
    assert refuses_to_send(folder)
    fedcip("proceed", "--federation", folder)
    run(folder)
    for name in history(folder).members:
        for path in received(folder, name):
            assert path.stem == "round-0001" or name in trace(folder, path).candidates


def test_orders_hold_though_the_owners_kit_has_lost_them_too(tmp_path, fedcip):
    folder, backup = backed_up(tmp_path)
    owner = shutil.copytree(folder / "owner", tmp_path / "owner")
    fedcip("revoke", "client-00", "--federation", folder)
    fedcip("enrol", "late", "--federation", folder)
    run(folder)
    first_copy = shutil.copy(final_copy(folder, "late"), tmp_path / "first")
    restore(backup, folder / "server")
    assert trace(folder, first_copy).accused == ("late",), "the owner's kit knows the member"

    restore(owner, folder / "owner")
    assert refuses_to_send(folder)
    fedcip("proceed", "--federation", folder)
    run(folder)
    assert not final_copy(folder, "client-00").exists()
    kept = final_copy(folder, "late").with_stem("model-before-gap-1")
    assert kept.read_bytes() == first_copy.read_bytes() != final_copy(folder, "late").read_bytes()
    for path in (first_copy, final_copy(folder, "late")):
        assert trace(folder, path).accused == ("late",)


def test_the_same_backup_restored_twice_reuses_no_branch(tmp_path, fedcip):
    folder, backup = backed_up(tmp_path, task=TINY)
    for branch in (1, 2):
        run_until(folder, 6)
        restore(backup, folder / "server")
        for order in folder.glob("owner/orders/*"):  # As a simulation or a mirror would bring them back.
            fedcip("server", "obey", folder / "server", order)
        assert refuses_to_send(folder)
        fedcip("proceed", "--federation", folder)
        run_until(folder, 4)
        assert history(folder).branch == branch


def test_a_witness_who_was_away_stops_the_run_when_it_returns(tmp_path, fedcip):
    folder = make(
        tmp_path / "run", federation={"clients": 8, "fraction": 0.375, "rounds": 8, "cycle-rounds": 1}
    )
    backup = shutil.copytree(folder / "server", tmp_path / "backup")
    run_until(folder, 2)
    witnesses = history(folder).cohorts[1].drawn
    restore(backup, folder / "server")

    def crash_later(name, request, respond):
        if len(history(folder).rounds) == 3:
            raise KeyboardInterrupt
        return respond(request)

    with pytest.raises(KeyboardInterrupt):
        run(folder, crash_later, offline=witnesses)
    assert refuses_to_send(folder)
    fedcip("proceed", "--federation", folder)
    run(folder)
    for name in witnesses:
        assert trace(folder, received(folder, name)[0]).candidates == (name,)


def test_a_member_cannot_fake_a_restore_and_does_not_train_for_a_ledger_that_went_back(tmp_path, monkeypatch):
    folder, backup = backed_up(tmp_path, task=TINY)
    liar = history(folder).cohorts[1].drawn[0]
    path = folder / "clients" / liar / BOOKMARK_FILE
    honest = path.read_text()
    path.write_text(honest.replace('"entries":', '"entries":9'))
    run_until(folder, 3)
    assert not history(folder).restored

    path.write_text(honest)
    run_until(folder, 8)
    restore(backup, folder / "server")
    monkeypatch.setattr("fedcip_server.roster.compare", lambda *_: None)
    for _ in range(4):  # However long the refusals make the ledger.
        with pytest.raises(RunStoppedError, match="bad-delivery"):
            run(folder)
    assert history(folder).done == 2


def test_a_hand_over_stops_a_restored_server_and_keeps_both_histories(tmp_path, fedcip, caplog):
    """As in containers: the owner sees only the hand-over that the server keeps current."""
    folder, backup = backed_up(tmp_path)
    owner = shutil.move(folder / "owner", tmp_path / "host" / "kit")
    kit, handover = open_kit(ServerSecrets, folder / "server"), owner / "handover"
    run_until(folder, 7)
    Mirror(kit, handover).update()
    name = ledger_in(handover).history.cohorts[3].drawn[0]
    with in_thread(owner, tmp_path / "store") as tracer:
        tracer.add(case := tracer.open_case(), received(folder, name)[-1])
        restore(backup, folder / "server")
        with pytest.raises(RunStoppedError, match="hand-over has seen records"):
            run_server(folder / "server", ServerOptions(handover=handover))
        assert "restored from a copy" in fedcip("status", owner)
        (lost,) = handover.glob("lost/*")
        assert len(ledger_in(lost).history.rounds) == 6 and len(list(lost.glob("checkpoints/*"))) == 7

        fedcip("proceed", "--federation", owner)
        (mirror := Mirror(kit, handover)).update()
        run(folder)
        mirror.update()
        held = ok(tracer.get("/api/ledger"))
        assert held["closed"] and not held["problem"] and len(list(tracer.store.glob("handovers/*/"))) == 2
        assert tracer.case(case)["report"]["candidates"] == [name]
    assert "not current" not in caplog.text


def test_a_hand_over_has_a_whole_ledger_wherever_its_update_is_cut_off(tmp_path, monkeypatch):
    folder, backup = backed_up(tmp_path, task=TINY)
    run_until(folder, 6)
    before = hand_over(folder / "server", handover := tmp_path / "handover")
    restore(backup, folder / "server")
    compare_with_handovers(open_kit(ServerSecrets, folder / "server"), [handover])
    moments, replace_file = [], os.replace

    def replace(source, target):
        replace_file(source, target)
        moments.append(shutil.copytree(handover, tmp_path / f"moment-{len(moments)}"))

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", replace)
        after = hand_over(folder / "server", handover)
    assert {ledger_in(each).head for each in moments} == {before.head, after.head}
    for each in moments:
        assert hand_over(folder / "server", each).head == after.head
        (lost,) = each.glob("lost/*")
        for place, ledger in ((lost, before), (each, after)):
            for checkpoint in ledger.history.kept(KEPT):
                assert wrapped_digest(checkpoint_path(place, checkpoint.number)) == checkpoint.digest


def test_an_owner_who_holds_more_than_any_member_saw_orders_the_gap(tmp_path, fedcip):
    folder, backup = backed_up(tmp_path, task=TINY)
    owner = shutil.move(folder / "owner", tmp_path / "host" / "kit")
    fedcip(
        "server",
        "obey",
        folder / "server",
        fedcip("revoke", "client-01", "--federation", owner).split()[4][:-1],
    )
    run_until(folder, 3)
    fedcip("handover", folder / "server", "--out", owner / "handover")
    restore(backup, folder / "server")

    fedcip("handover", folder / "server", "--out", sent := tmp_path / "new.zip")
    assert "fedcip proceed" in fedcip("handover", sent, "--out", owner / "handover", expect=2)
    order = fedcip("proceed", "--federation", owner, "--handover", sent).split()[4][:-1]
    fedcip("server", "obey", folder / "server", order)
    run(folder)
    fedcip("handover", folder / "server", "--out", owner / "handover")
    assert ledger_in(owner / "handover").history.revoked == {"client-01"}


def test_an_enrolment_from_a_restored_owners_kit_is_refused_and_can_be_repeated(tmp_path, fedcip):
    folder = make(tmp_path / "run")
    owner = shutil.move(folder / "owner", tmp_path / "host" / "kit")
    backup = shutil.copytree(owner, tmp_path / "backup")

    def enrol(name, out, expect=0):
        fedcip("enrol", name, "--federation", owner, "--out", out)
        return fedcip("server", "obey", folder / "server", max(owner.glob("orders/*")), expect=expect)

    enrol("first", folder / "clients" / "first")
    restore(backup, owner)
    assert "region was given to first" in enrol("second", tmp_path / "void", expect=2)
    fedcip("handover", folder / "server", "--out", owner / "handover")
    enrol("second", folder / "clients" / "second")
    run(folder)
    members = ledger_in(folder / "server").history.members
    assert (members["first"].region, members["second"].region) == (6, 7)
    assert final_copy(folder, "second").exists()

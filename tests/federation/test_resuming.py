import contextlib
import itertools
import os
import shutil

import pytest

from fedcip.owner import decisions
from fedcip.testing import round_of, run
from fedcip_common.crypto import keys
from fedcip_common.errors import InputError
from fedcip_common.ledger.orders import write_order
from fedcip_common.ledger.records import Finishing, Revoked
from fedcip_server.kit import open_server_kit
from harness.federations import Crash, final_copy, history, make, owner, received, trace
from tests.support.models import TINY
from tests.support.tampering import when

SMALL = {"clients": 3, "fraction": 1, "rounds": 2, "cycle-rounds": 1}


@contextlib.contextmanager
def crashing_at(step):
    """Crash instead of the `step`th flush to disk, since each durable change has one before and one after."""
    fsync, steps = os.fsync, itertools.count()

    def counted(descriptor):
        if next(steps) == step:
            raise Crash
        fsync(descriptor)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", counted)
        yield


def crash(request, respond):
    raise Crash


def test_a_crash_at_any_write_never_shows_two_models_for_one_checkpoint(tmp_path):
    fresh = make(
        tmp_path / "fresh",
        task=TINY,
        federation=SMALL,
        watermark={"fingerprint": False},
        simulation={"keep-received": False},
    )
    for step in itertools.count():
        folder, shown = shutil.copytree(fresh, tmp_path / str(step)), {}

        def record(name, request, respond, shown=shown):
            for array in request.content.get("ciphertext", {}).values():
                assert shown.setdefault(round_of(request), keys.digest(array.data)) == keys.digest(array.data)
            return respond(request)

        with contextlib.suppress(Crash), crashing_at(step):
            run(folder, record)
            break
        run(folder, record)
        past = history(folder)
        assert [each.round for each in past.rounds] == [1, 2] and past.closing.unconfirmed == {}
        assert len([each for each in past.deliveries if each.round]) <= 9
        assert all(final_copy(folder, name).exists() for name in past.members)
    assert step > 30


def test_provisioning_that_crashes_at_any_write_can_be_run_again(tmp_path):
    for step in itertools.count(0, 3):
        folder = tmp_path / str(step)
        with contextlib.suppress(Crash), crashing_at(step):
            make(folder, task=TINY, federation=SMALL)
            break
        make(folder, task=TINY, federation=SMALL)
        assert len(history(folder).members) == 3 and not (folder / ".staging").exists()
    assert step > 30


def test_kits_that_were_half_moved_into_place_are_completed(tmp_path):
    folder = make(tmp_path, task=TINY)
    master = owner(folder).secrets.master
    (folder / ".staging").mkdir()
    (folder / ".staging" / "ready").touch()
    for name in ("server", "owner"):
        (folder / name).rename(folder / ".staging" / name)
    assert owner(make(folder, task=TINY)).secrets.master == master


def test_keys_are_never_overwritten(tmp_path):
    folder = make(tmp_path, task=TINY)
    before = {path: path.read_bytes() for path in folder.rglob("kit.json")}
    make(folder, task=TINY)
    with pytest.raises(InputError, match=r"other settings \(federation.rounds\)"):
        make(folder, task=TINY, federation={"rounds": 9})
    (folder / "owner").rename(folder / "safe")
    with pytest.raises(InputError, match="will not be overwritten"):
        make(folder, task=TINY)
    (folder / "safe").rename(folder / "owner")
    assert {path: path.read_bytes() for path in folder.rglob("kit.json")} == before


def test_a_second_server_on_one_kit_is_refused(tmp_path):
    folder = make(tmp_path, task=TINY)
    with open_server_kit(folder / "server"), pytest.raises(InputError, match="Another server"):
        run(folder)


def test_a_run_that_was_stopped_early_still_gives_final_copies_that_are_named(tmp_path):
    folder = make(tmp_path, federation={"rounds": 30})
    with pytest.raises(InputError, match="No round"):
        decisions.finish(folder)
    with pytest.raises(Crash):
        run(folder, when(None, 4, crash))
    decisions.finish(folder)
    grid = run(folder)
    assert {kind for _, kind in grid.sent} == {"query", "evaluate"} and history(folder).final.number == 3
    assert trace(folder, final_copy(folder, "client-04")).accused == ("client-04",)


def test_a_revoked_member_is_sent_nothing_more_and_its_leaks_still_trace(tmp_path):
    folder = make(tmp_path, federation={"fraction": 1})

    def revoke(request, respond):
        write_order(folder / "server", owner(folder).secrets.signing_key, Revoked(client="client-02"))
        return respond(request)

    grid = run(folder, when("client-02", 1, revoke))
    assert (grid.sent["client-02", "train"], grid.sent["client-02", "evaluate"]) == (1, 0)
    assert trace(folder, *received(folder, "client-02")).candidates == ("client-02",)


def test_only_the_owner_gives_orders(tmp_path):
    folder = make(tmp_path, task=TINY)
    write_order(folder / "server", bytes(32), Finishing())
    run(folder)
    assert len(history(folder).rounds) == 4

import json
import shutil

import pytest

from fedcip.testing import LocalGrid, round_of
from fedcip_common.errors import RunStoppedError
from fedcip_common.kit.kits import ClientSecrets, open_kit
from fedcip_server.app import serve
from fedcip_server.messaging import Polling
from harness import federations

EVERYONE = {"clients": 4, "fraction": 1.0, "cycle-rounds": 1}


def positions(kit):
    return set(open_kit(ClientSecrets, kit).secrets.positions)


def once_in_round(number, action):
    pending = [action]

    def tamper(name, request, respond):
        if round_of(request) == number and pending:
            pending.pop()()
        return respond(request)

    return tamper


def test_a_member_enrolled_in_a_run_trains_on_all_its_data_and_can_be_named(tmp_path, fedcip):
    folder, name = federations.make(tmp_path, federation=EVERYONE), 'A & "B" <$x>'
    federations.run(folder, once_in_round(2, lambda: fedcip("enrol", name, "--federation", folder)))
    history = federations.history(folder)
    assert [name in each.uploads for each in history.rounds] == [False, False, True, True]
    assert history.joined[name].samples == sum(history.joined[f"client-0{n}"].samples for n in range(4))
    assert federations.trace(folder, federations.final_copy(folder, name)).accused == (name,)


def test_a_revoked_member_is_sent_nothing_more(tmp_path, fedcip):
    folder = federations.make(tmp_path, federation=EVERYONE)
    grid = federations.run(
        folder, once_in_round(2, lambda: fedcip("revoke", "client-01", "--federation", folder))
    )
    assert (grid.sent["client-01", "train"], grid.sent["client-01", "evaluate"]) == (2, 0)
    assert json.loads(fedcip("status", folder, "--json"))["revoked"] == ["client-01"]


def test_no_region_is_given_twice_before_the_server_has_heard_of_any(tmp_path, fedcip):
    folder = federations.make(tmp_path / "made", federation=EVERYONE)
    owner = shutil.move(folder / "owner", tmp_path / "owner")
    for name in ("first", "second"):
        fedcip("enrol", name, "--federation", owner, "--out", folder / "clients" / name)
    regions = [positions(kit) for kit in (folder / "clients").iterdir()]
    assert len(set().union(*regions)) == 6 * len(regions[0])

    assert not (folder / "server" / "orders").exists()
    fedcip("server", "obey", folder / "server", *owner.glob("orders/*"))
    assert json.loads(fedcip("status", folder / "server", "--json"))["pending_orders"] == 2
    federations.run(folder)
    assert (folder / "clients" / "second" / "model.safetensors").exists()


def test_an_owners_kit_from_an_old_copy_learns_the_given_regions_from_the_ledger(tmp_path, fedcip):
    folder = federations.make(tmp_path, federation=EVERYONE)
    fedcip("enrol", "first", "--federation", folder)
    with pytest.raises(RunStoppedError):
        federations.run(folder, offline=["client-00", "client-01", "client-02"])
    for kit in ("owner", "server"):
        shutil.rmtree(folder / kit / "orders")
    fedcip("enrol", "second", "--federation", folder)
    assert not positions(folder / "clients" / "first") & positions(folder / "clients" / "second")


def test_an_order_ends_the_wait_for_a_member_who_will_not_come(tmp_path, fedcip):
    folder = federations.make(tmp_path, federation=EVERYONE | {"join-timeout": 3600, "rounds": 1})

    def tamper(name, request, respond):
        if not (folder / "server" / "orders").exists():
            fedcip("revoke", "client-03", "--federation", folder)
        return respond(request)

    federations.run(folder, tamper, offline=["client-03"])
    assert federations.history(folder).closing.unconfirmed == {}


def test_a_member_can_join_in_the_middle_of_a_long_round(tmp_path, fedcip):
    folder, online = federations.make(tmp_path, federation=EVERYONE | {"rounds": 1}), []

    class SlowGrid(LocalGrid):
        """Holds the round's replies back until the newcomer is online."""

        def pull_messages(self, message_ids):
            if self.sent["client-03", "train"] and not self.sent["late", "query"]:
                if not (folder / "clients" / "late").exists():
                    fedcip("enrol", "late", "--federation", folder)
                return []
            online.append(json.loads((folder / "server" / "status.json").read_text())["online"])
            return super().pull_messages(message_ids)

    (folder / "server" / "status.json").write_text('{"state": "waiting", "online": []}')
    serve(folder / "server", SlowGrid(folder), Polling(poll_seconds=0.001))
    assert "late" in online[-1]
    assert set(federations.history(folder).rounds[0].uploads) == {f"client-0{n}" for n in range(4)}


def test_bad_enrolments_and_orders_change_nothing(tmp_path, fedcip, federation):
    folder = federations.make(tmp_path / "made", federation=EVERYONE)

    def refusal(*arguments, of=folder):
        return fedcip(*arguments, "--federation", of, expect=2)

    assert "enrolled before" in refusal("enrol", "Client-01")
    assert "cannot name a client" in refusal("enrol", "../x")
    assert "will not be overwritten" in refusal("enrol", "new", "--out", folder / "server")
    assert "Training is over" in refusal("enrol", "new", of=federation)
    assert "no member" in refusal("revoke", "client-09")
    assert not list(folder.glob("*/orders")) and len(list((folder / "clients").iterdir())) == 4

    other = federations.make(tmp_path / "other", federation=EVERYONE)
    assert "2 members remain" not in fedcip("revoke", "client-00", "--federation", other)
    assert "2 members remain" in fedcip("revoke", "client-01", "--federation", other)
    foreign = next(other.glob("owner/orders/*"))
    assert "no order of this federation" in fedcip("server", "obey", folder / "server", foreign, expect=2)


def test_enrolment_stops_when_the_model_has_no_room(tmp_path, fedcip):
    folder = federations.make(tmp_path, federation=EVERYONE, watermark={"bits": 2000})
    assert federations.owner(folder).terms.marks.regions == 4
    assert "room for the marks of 4" in fedcip("enrol", "new", "--federation", folder, expect=2)

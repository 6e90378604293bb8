"""The server's grid and a node's session, each on its side of a real SuperLink."""

import os
import sqlite3
import time
from contextlib import closing
from types import SimpleNamespace

import httpx
import pytest
from flwr.app import Message
from flwr.common.serde import run_from_proto
from flwr.proto.runtime_pb2 import PullTaskInputRequest
from flwr.supercore.heartbeat import HeartbeatSender, make_task_heartbeat_fn_http
from flwr.supercore.task_identity import TaskIdentity
from flwr.superlink.grid import HttpGrid

from fedcip_common.ckks.ciphertext import Ciphertext
from fedcip_common.files import locked
from fedcip_common.flower.control import LOOPBACK, free_port
from fedcip_common.flower.fleet import Fleet
from fedcip_common.flower.grid import DeploymentGrid
from fedcip_common.flower.messages import pose_as_server_app
from fedcip_common.flower.superlink import running_superlink
from fedcip_common.kit.credentials import CA_FILE, read_contact
from fedcip_common.protocol import wire
from harness import federations
from tests.support.tunnel import forward_proxy


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = federations.make(tmp_path_factory.mktemp("link"))
    server, port = folder / "server", free_port()
    keys = {name: member.node_key for name, member in federations.history(folder).members.items()}
    del keys["client-05"]
    with (
        locked(server, "") as lock,
        running_superlink(server, LOOPBACK, port, lock) as link,
        pytest.MonkeyPatch.context() as patch,
    ):
        link.admit(keys.values())
        address = f"{LOOPBACK}:{port}"
        plain = HttpGrid(address, False, (server / CA_FILE).read_bytes(), token=link.claim_run())
        plain.set_run(run_from_proto(plain._runtime_client.PullTaskInput(PullTaskInputRequest()).run))
        heart = HeartbeatSender(make_task_heartbeat_fn_http(plain._runtime_client))
        heart.start()
        pose_as_server_app()
        patch.setattr(TaskIdentity, "_run_id", plain.run.run_id)
        patch.setattr("fedcip_common.flower.grid.NODES_FRESH_SECONDS", 0)

        def fleet(name="client-00", host=LOOPBACK, **changes):
            return Fleet(read_contact(folder / "clients" / name).model_copy(update=changes), f"{host}:{port}")

        yield SimpleNamespace(grid=DeploymentGrid(plain), fleet=fleet, link=link, keys=keys, server=server)
        heart.stop()


def connect(site, *arguments, **changes):
    return site.fleet(*arguments, **changes).session(lambda: None)


def send(site, session, ttl=600):
    content = wire.pack(os.urandom(8), Ciphertext.of([os.urandom(1000)]))
    (identifier,) = site.grid.push_messages([Message(content, session.node.node_id, "train", ttl=ttl)])
    return identifier


def reply_to(site, identifier):
    deadline = time.monotonic() + 60
    while not (replies := site.grid.pull_messages([identifier])):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return replies[0]


def objects_on_disk(site):
    with closing(sqlite3.connect(site.server / "link" / "state.db")) as database:
        return database.execute("select count(*) from objects").fetchone()[0]


def test_a_reply_arrives_and_leaves_nothing_on_the_disk(site):
    with connect(site) as session:
        identifier = send(site, session)
        assert objects_on_disk(site) > 0
        session.send(Message(wire.pack(b"answer"), reply_to=session.receive()))
        assert wire.header_of(reply_to(site, identifier).content) == b"answer"
    assert objects_on_disk(site) == 0


def test_a_half_finished_upload_holds_nothing_up_and_is_cleared_away(site):
    with connect(site) as session:
        identifier = send(site, session)
        push, pushed = session._client.PushObject, []

        def die_after_one(request):
            if pushed:
                raise KeyboardInterrupt
            pushed.append(request)
            return push(request)

        session._client.PushObject = die_after_one
        with pytest.raises(KeyboardInterrupt):
            session.send(Message(wire.pack(b"half"), reply_to=session.receive()))
        assert site.grid.pull_messages([identifier]) == []
    assert reply_to(site, identifier).has_error()
    site.grid.push_messages([])
    assert objects_on_disk(site) == 0


def test_a_node_that_lost_a_message_and_came_straight_back_is_not_waited_for(site):
    with connect(site) as session:
        assert session.node.node_id in site.grid.get_node_ids()
        identifier = send(site, session)
        session.receive()
    with connect(site) as session:
        assert reply_to(site, identifier).has_error()
        assert [session.node.node_id in site.grid.get_node_ids() for _ in range(2)] == [False, True]


@pytest.mark.parametrize(("extra", "is_read"), [(1, True), (3, False)])
def test_a_reply_far_larger_than_its_request_is_not_read(site, extra, is_read):
    with connect(site) as session:
        identifier = send(site, session)
        request = session.receive()
        content = wire.pack(b"answer", Ciphertext.of([os.urandom(1000)]))
        for number in range(extra):
            content[f"more-{number}"] = wire.pack(b"", Ciphertext.of([os.urandom(1000)]))["ciphertext"]
        session.send(Message(content, reply_to=request))
        assert reply_to(site, identifier).has_content() == is_read


def test_only_registered_nodes_get_in_and_only_until_they_are_revoked(site):
    with pytest.raises(httpx.HTTPStatusError, match="412"), connect(site, "client-05"):
        pass
    with connect(site, "client-04") as session:
        send(site, session)
        site.link.admit([key for name, key in site.keys.items() if name != "client-04"])
        with pytest.raises(httpx.HTTPStatusError, match="401"):
            session.receive()


def test_a_node_trusts_no_other_federations_server(site, federation):
    with (
        pytest.raises(httpx.ConnectError, match="CERTIFICATE_VERIFY_FAILED"),
        connect(site, ca=read_contact(federation / "owner").ca),
    ):
        pass


def test_a_node_connects_through_a_proxy_with_a_login_under_any_name(site, monkeypatch):
    with forward_proxy() as (port, requests):
        monkeypatch.setenv("https_proxy", f"http://ward:secret@{LOOPBACK}:{port}")
        monkeypatch.setenv("all_proxy", f"socks5://{LOOPBACK}:{port}")
        monkeypatch.setenv("no_proxy", "fd00::/8, [::1],.hospital.test")
        with connect(site, "client-03", "consortium.test") as session:
            assert session.receive() is None
    assert requests and all(each == ("consortium.test", "Basic d2FyZDpzZWNyZXQ=") for each in requests)

"""The server's grid and a node's session, each on its side of a real SuperLink."""

import os
import re
import threading
import time
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import httpx
import pytest
from fastapi.routing import iter_route_contexts
from flwr.app import Message, RecordDict
from flwr.common.serde import run_from_proto
from flwr.proto.message_pb2 import PullObjectRequest
from flwr.proto.runtime_pb2 import PullTaskInputRequest
from flwr.supercore.heartbeat import HeartbeatSender, make_task_heartbeat_fn_http
from flwr.supercore.task_identity import TaskIdentity
from flwr.superlink.grid import HttpGrid
from flwr.superlink.main import create_app

from fedcip_client.launch.connection import explain
from fedcip_client.launch.node import _Node
from fedcip_common.crypto import signing
from fedcip_common.files import locked
from fedcip_common.flower.control import free_port
from fedcip_common.flower.environment import LARGEST_REQUEST, LOOPBACK
from fedcip_common.flower.fleet import Fleet, WithdrawnError
from fedcip_common.flower.grid import DeploymentGrid
from fedcip_common.flower.messages import pose_as_server_app
from fedcip_common.flower.superlink import running_superlink
from fedcip_common.kit.credentials import CA_FILE, read_contact
from fedcip_common.kit.kits import ClientSecrets, ServerSecrets, open_kit
from fedcip_common.protocol import wire
from fedcip_common.protocol.messages import Farewell
from fedcip_common.protocol.parcels import Parcels
from fedcip_server.app import _farewell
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

        def fleet(name="client-00", host=LOOPBACK, kit=None, **changes):
            return Fleet(
                read_contact(folder / "clients" / name).model_copy(update=changes), f"{host}:{port}", kit=kit
            )

        yield SimpleNamespace(grid=DeploymentGrid(plain), fleet=fleet, link=link, keys=keys, server=server)
        heart.stop()


def connect(site, *arguments, **changes):
    return site.fleet(*arguments, **changes).session(lambda: None)


def send(site, session, ttl=600):
    content = wire.pack(os.urandom(8))
    (identifier,) = site.grid.push_messages([Message(content, session.node.node_id, "train", ttl=ttl)])
    return identifier


def reply_to(site, identifier):
    deadline = time.monotonic() + 60
    while not (replies := site.grid.pull_messages([identifier])):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return replies[0]


def is_held(site, identifier):
    request = PullObjectRequest(node=site.grid.node, run_id=site.grid.run.run_id, object_id=identifier)
    return site.grid._runtime_client.PullObject(request).object_found


def test_a_reply_arrives_and_leaves_nothing_behind(site):
    with connect(site) as session:
        identifier = send(site, session)
        assert is_held(site, identifier)
        session.send(reply := Message(wire.pack(b"answer"), reply_to=session.receive()))
        assert wire.header_of(reply_to(site, identifier).content) == b"answer"
    assert not is_held(site, identifier) and not is_held(site, reply.metadata.message_id)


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
            session.send(reply := Message(wire.pack(b"half"), reply_to=session.receive()))
        assert site.grid.pull_messages([identifier]) == []
    assert reply_to(site, identifier).has_error()
    site.grid.push_messages([])
    assert not is_held(site, reply.metadata.message_id)


def test_a_node_that_lost_a_message_and_came_straight_back_is_not_waited_for(site):
    with connect(site) as session:
        assert session.node.node_id in site.grid.get_node_ids()
        identifier = send(site, session)
        session.receive()
    with connect(site) as session:
        assert reply_to(site, identifier).has_error()
        assert [session.node.node_id in site.grid.get_node_ids() for _ in range(2)] == [False, True]


def test_a_node_can_leave_nothing_in_the_superlink_but_one_small_reply(site):
    with connect(site) as session, connect(site, "client-01") as other:
        identifier = send(site, session)
        request, large = session.receive(), wire.pack(b"answer")
        large["more"] = wire.pack(b"more")["header"]
        for sender, message in (
            (session, Message(large, reply_to=request)),
            (session, Message(wire.pack(b"unasked"), other.node.node_id, "train")),
            (other, Message(wire.pack(b"in its place"), reply_to=request)),
        ):
            with pytest.raises(httpx.HTTPStatusError, match="403"):
                sender.send(message)
        for text in (b"first", b"second"):
            session.send(reply := Message(wire.pack(text), reply_to=request))
        assert not is_held(site, reply.metadata.message_id) and other.receive() is None
        assert wire.header_of(reply_to(site, identifier).content) == b"first"


@pytest.fixture
def parcel(site):
    """The nonce and the content of a delivery that awaits its recipient."""
    nonce, content, parcels = os.urandom(16), os.urandom(2 * LARGEST_REQUEST + 1000), Parcels.of(site.server)
    parcels.folder.mkdir(exist_ok=True)
    parcels.delivery(nonce).write_bytes(content)
    yield nonce, content
    parcels.clear()


def test_transfers_that_are_cut_go_on_from_where_they_stopped(site, parcel, tmp_path, monkeypatch):
    nonce, content = parcel
    with forward_proxy(cut_after=6 * 2**20) as proxy:
        monkeypatch.setenv("https_proxy", f"http://{LOOPBACK}:{proxy.port}")
        with connect(site, "client-00", "consortium.test") as session:
            session.download(nonce, tmp_path / "parcel", len(content))
            session.upload(nonce, tmp_path / "parcel")
    assert Parcels.of(site.server).upload(nonce).read_bytes() == content
    assert len(proxy.requests) > 4 and proxy.relayed < 2.3 * len(content)


def test_an_upload_needs_its_nonce_is_no_larger_than_its_delivery_and_never_changes(site, parcel, tmp_path):
    nonce, content = parcel
    upload = Parcels.of(site.server).upload(nonce)
    with connect(site) as session:
        (path := tmp_path / "upload").write_bytes(content[:100])
        session.upload(nonce, path)
        for guess in (os.urandom(16), b""):
            with pytest.raises(WithdrawnError):
                session.upload(guess, path)
        (path := tmp_path / "larger").write_bytes(bytes(len(content) + 1))
        with pytest.raises(httpx.HTTPStatusError, match="413"):
            session.upload(nonce, path)
    assert upload.read_bytes()[:100] == content[:100] and upload.stat().st_size <= len(content)
    assert len(list(upload.parent.iterdir())) == 2


def test_another_user_of_the_host_can_call_nothing(site):
    """It has the certificate, and reaches the SuperLink's own port."""
    client = site.fleet()._client
    routes = [
        (each.path, method) for each in iter_route_contexts(create_app().routes) for method in each.methods
    ]
    statuses = {
        (path, method): client._client.request(
            method, client._base_url + path, headers={"content-type": "application/protobuf"}
        ).status_code
        for path, method in routes
    }
    assert (
        len(statuses) > 50 and {key: each for key, each in statuses.items() if each not in (401, 403)} == {}
    )


def test_a_node_that_was_killed_gets_in_again_at_once(site, tmp_path):
    with connect(site, "client-02", kit=tmp_path):
        with pytest.raises(httpx.HTTPStatusError, match="412"), connect(site, "client-02"):
            pass
        with connect(site, "client-02", kit=tmp_path) as session:
            assert session.receive() is None


def test_only_registered_nodes_get_in_and_only_until_they_are_revoked(site):
    with pytest.raises(httpx.HTTPStatusError, match="412"), connect(site, "client-05"):
        pass
    with connect(site, "client-04") as session:
        send(site, session)
        site.link.admit([key for name, key in site.keys.items() if name != "client-04"])
        with pytest.raises(httpx.HTTPStatusError, match="401"):
            session.receive()


def test_a_node_trusts_no_other_federations_server(site, tmp_path):
    with (
        pytest.raises(httpx.ConnectError, match="CERTIFICATE_VERIFY_FAILED"),
        connect(site, ca=read_contact(federations.make(tmp_path) / "owner").ca),
    ):
        pass


def test_a_node_connects_through_a_proxy_with_a_login_under_any_name(site, monkeypatch):
    with forward_proxy() as proxy:
        monkeypatch.setenv("https_proxy", f"http://ward:secret@{LOOPBACK}:{proxy.port}")
        monkeypatch.setenv("all_proxy", f"socks5://{LOOPBACK}:{proxy.port}")
        monkeypatch.setenv("no_proxy", "fd00::/8, [::1],.hospital.test")
        with connect(site, "client-03", "consortium.test") as session:
            assert session.receive() is None
    assert set(proxy.requests) == {("consortium.test", "Basic d2FyZDpzZWNyZXQ=")}


@pytest.mark.parametrize(("seconds", "words"), [(60, "ahead of"), (-600, "behind")])
def test_a_node_is_told_how_wrong_its_clock_is(site, monkeypatch, seconds, words):
    wrong = datetime.now(UTC) + timedelta(seconds=seconds)
    monkeypatch.setattr("flwr.supernode.node_auth_http_interceptor.now", lambda: wrong)
    monkeypatch.setattr("fedcip_client.launch.connection.datetime", SimpleNamespace(now=lambda _: wrong))
    with pytest.raises(httpx.HTTPStatusError) as error, connect(site):
        pass
    text, is_refusal = explain(error.value, "127.0.0.1:1")
    assert is_refusal and int(re.search(rf"(\d+) s {words} the server's", text)[1]) == pytest.approx(
        abs(seconds), abs=20
    )


def test_a_node_leaves_only_when_the_server_itself_says_that_the_run_is_over(site):
    """A proxy that inspects TLS can put any message in its way."""
    kit = open_kit(ClientSecrets, site.server.parent / "clients" / "client-01")
    notice = _farewell(open_kit(ServerSecrets, site.server))
    forged = signing.sign(
        kit.secrets.signing_key, "request", Farewell.model_validate_json(signing.unverified_body(notice))
    )
    with connect(site, "client-01") as session:
        serving = threading.Thread(target=_Node(kit, None, "", None, 60)._serve, args=[session], daemon=True)
        serving.start()
        for content in (RecordDict(), wire.pack(forged), wire.pack(notice)):
            assert serving.is_alive()
            (identifier,) = site.grid.push_messages([Message(content, session.node.node_id, wire.FAREWELL)])
            if content != wire.pack(notice):
                assert reply_to(site, identifier).error.reason == "bad-setup"
        serving.join(20)
        assert not serving.is_alive()

"""The repository's compose.yaml, run from provisioning to a verdict: `make e2e`."""

import json

import pytest

from harness.deployment import REPOSITORY, as_owner, history, status, verdict
from harness.stage import Stage

pytestmark = pytest.mark.e2e

CALL_AS_A_MEMBER = """
import http.client, json, ssl, sys
context = ssl.create_default_context(cadata=json.load(open(sys.argv[1]))["ca"])
context.check_hostname = False
for path in sys.argv[3:]:
    connection = http.client.HTTPSConnection(sys.argv[2], context=context, timeout=60)
    connection.request("POST", path, b"", {"content-type": "application/protobuf"})
    print(connection.getresponse().status)
"""


def call(stage, service, address, *paths, **options):
    return stage.run(
        service, "python", "-c", CALL_AS_A_MEMBER, "/kit/contact.json", address, *paths, **options
    )


@pytest.fixture
def stage(caddy, tmp_path):
    with Stage(REPOSITORY / "compose.yaml", tmp_path) as stage:
        yield stage


def test_compose_up_provisions_trains_and_leaves_the_tracer_serving(stage):
    stage.up()
    stage.wait_for("a round", lambda: history(stage).rounds)
    # A suspended trainer holds the run open while it is looked at.
    trainers = [stage.part(name, "spawn_main") for name in stage.clients]
    for trainer in trainers:
        trainer.suspend()
    _check_running_federation(stage)
    for trainer in trainers:
        trainer.resume()

    assert stage.wait_for_exit("server", *stage.clients) == [0] * 6
    assert stage.restarts == [] and "Fault" not in stage.log("server")
    found = status(stage)
    assert (found["state"], found["round"], found["cycle"]) == ("finished", 12, 4)
    assert found["accuracy"] > 0.85
    assert history(stage).closing.unconfirmed == {}

    report = verdict(stage, stage.volume("client-03") / "model.safetensors")
    assert (report["verdict"], report["accused"]) == ("named", ["client-03"])
    as_owner(stage, "export", "--out", copy := stage.root / "copy.safetensors")
    report = verdict(stage, copy)
    assert (report["verdict"], report["accused"]) == ("narrowed", [])
    _check_where_the_secrets_are(stage)


def _check_running_federation(stage):
    for name in ("proxy", "server", *stage.clients):
        assert stage.is_healthy(name), name
    found = json.loads(stage.run("server", "fedcip", "status", "/kit", "--json"))
    assert (found["state"], found["online"]) == ("running", stage.clients)

    control, fleet = "/v1/control/list-runs", "/v1/fleet/pull-messages"
    assert call(stage, "server", "127.0.0.1:9093", control).split() == ["403"]
    closed = [control, f"/v1/fleet/..{control[3:]}", "/v1/runtime/acquire-task", "/v1/fleet/register-node"]
    assert call(stage, "client-00", "proxy:9092", *closed, fleet).split() == ["403"] * 4 + ["401"]
    if stage.isolated:
        assert "Network is unreachable" in call(stage, "client-00", "server:9093", control, expect=1)
        assert stage.run("client-00", "ss", "--no-header", "--listening", "--tcp", "--udp") == ""

    again = stage.run("server", *stage.services["server"]["command"], expect=2)
    assert "Another server is running" in again
    assert "Another client" in stage.run("client-00", *stage.services["client-00"]["command"], expect=2)


def _check_where_the_secrets_are(stage):
    def volumes_with(secret):
        volumes = (stage.root / "volumes").iterdir()
        files = [(volume.name, path) for volume in volumes for path in volume.rglob("*") if path.is_file()]
        return {name for name, path in files if secret.encode() in path.read_bytes()}

    def secrets_of(volume, file="kit.json"):
        return json.loads((stage.volume(volume) / file).read_text())

    assert volumes_with(secrets_of("client-00")["ckks_key"]) == {"owner", *stage.clients}
    assert volumes_with(secrets_of("client-00")["signing_key"]) == {"client-00"}
    assert volumes_with(secrets_of("client-00", "contact.json")["node_key"].splitlines()[2]) == {"client-00"}
    assert volumes_with(secrets_of("server")["signing_key"]) == {"server"}
    assert volumes_with(secrets_of("owner", "owner/kit.json")["master"]) == {"owner"}

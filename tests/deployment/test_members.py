"""Members come and go in a deployed run, and its server is restored from a copy: `make e2e`."""

import shutil

import numpy as np
import pytest

from fedcip_client.data.datasets import load_dataset
from harness.deployment import as_owner, history, status, verdict
from tests.deployment.long_run import NEWCOMER, await_full_round, finish, long_stage

pytestmark = pytest.mark.e2e


def test_changes_to_the_members_outlast_a_restore_of_the_server(caddy, tmp_path):
    with long_stage(tmp_path) as stage:
        stage.up()
        await_full_round(stage)
        stage.stop("server")
        backup = shutil.copytree(stage.volume("server"), tmp_path / "backup")
        stage.start("server")
        admit_a_newcomer(stage)
        replace_a_kit(stage)
        leak = trace_and_revoke(stage)

        stage.stop("server")
        shutil.rmtree(stage.volume("server"))
        shutil.copytree(backup, stage.volume("server"))
        sent = history(stage).deliveries
        stage.start("server")
        stage.wait_for(
            "the restore to be noticed", lambda: "restored from a copy" in status(stage)["message"]
        )
        assert history(stage).deliveries == sent
        as_owner(stage, "proceed")
        stage.wait_for("the gap", lambda: history(stage).branch)
        done = len(history(stage).rounds)
        stage.wait_for("a round", lambda: len(history(stage).rounds) > done)
        assert verdict(stage, leak)["candidates"] == ["client-02"] == status(stage)["revoked"]
        finish(stage, restored=True)


def admit_a_newcomer(stage):
    """It is refused until its order comes, and then trains on its own data."""
    train, data = load_dataset("digits", None).train, stage.root / "own.npz"
    np.savez(
        data, x_train=train.x[:300], y_train=train.y[:300], x_test=train.x[300:340], y_test=train.y[300:340]
    )
    # The owner works from its kit alone, so the order does not reach the server by itself.
    owner = shutil.copytree(stage.volume("owner") / "owner", stage.root / "elsewhere" / "owner")
    stage.run("tracer", "fedcip", "enrol", NEWCOMER, "--federation", owner)
    stage.add_client("client-new", owner.parent / "clients" / NEWCOMER, "--data", data)
    assert stage.wait_for_exit("client-new") == [2]
    assert "does not admit this node" in stage.log("client-new").splitlines()[-1]
    assert NEWCOMER not in history(stage).members

    stage.run("server", "fedcip", "server", "obey", "/kit", *owner.glob("orders/*.json"))
    stage.start("client-new")
    stage.wait_for("the enrolment", lambda: NEWCOMER in history(stage).members)
    await_full_round(stage)
    assert history(stage).joined[NEWCOMER].samples == 300


def replace_a_kit(stage):
    """The old kit is shut out, and its member goes on with the new one."""
    as_owner(stage, "reissue", "client-03", "--out", new := stage.root / "new-kit")
    assert stage.wait_for_exit("client-03") == [2]
    assert "does not admit this node" in stage.log("client-03").splitlines()[-1]
    shutil.copytree(new, stage.volume("client-03"), dirs_exist_ok=True)
    stage.start("client-03")
    await_full_round(stage)


def trace_and_revoke(stage):
    """The member is refused, and sent nothing more. Returns its leak."""
    leak = sorted(stage.volume("client-02").glob("received/*.safetensors"))[-2]
    found = verdict(stage, leak)
    assert (found["verdict"], found["candidates"]) == ("sole-suspect", ["client-02"])

    as_owner(stage, "revoke", "client-02")
    stage.wait_for("the revocation", lambda: history(stage).revoked)
    sent = [each for each in history(stage).deliveries if each.client == "client-02"]
    assert stage.wait_for_exit("client-02") == [2]
    assert "does not admit this node" in stage.log("client-02").splitlines()[-1]
    await_full_round(stage)
    assert [each for each in history(stage).deliveries if each.client == "client-02"] == sent
    assert status(stage)["revoked"] == ["client-02"]
    found = verdict(stage, leak)
    assert (found["verdict"], found["candidates"]) == ("sole-suspect", ["client-02"])
    return leak

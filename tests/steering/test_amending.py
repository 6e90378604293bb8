"""Settings change by the owner's order, and the evidence stays whole."""

import shutil

import pytest
import safetensors.torch
from hypothesis import given
from hypothesis import strategies as st

import fedcip
from fedcip.owner.membership import revoke
from fedcip.testing import run, unreachable
from fedcip_common.config.schedule import Schedule
from fedcip_common.kit.kits import ServerSecrets, open_kit
from fedcip_common.ledger.orders import write_order
from fedcip_common.ledger.records import Amended
from harness.federations import final_copy, history, owner, received, restore, run_until, trace
from tests.steering import own
from tests.support.tampering import when


def test_an_extended_run_uses_the_new_settings_and_its_late_models_trace(make):
    folder = make(clients=6, rounds=2, cycle_rounds=1, train=own.watching)
    run_until(folder, 2)
    stale = shutil.copytree(folder / "server", folder.parent / "stale")
    fedcip.amend(folder, rounds=7, learning_rate=0.02, fraction=0.6, round_timeout=1000)
    run(folder)
    past = history(folder)
    assert [len(each.uploads) for each in past.rounds] == [3, 3, 4, 4, 4, 4, 4]
    assert {(each.round > 1, rate) for each, rate, _ in own.seen[-27:]} == {(False, 0.05), (True, 0.02)}
    leaker = min(past.rounds[-1].uploads)
    (leak,) = trace(folder, late := received(folder, leaker)[-1]).leaks
    assert (leak.verdict, leak.candidates, leak.cycle, leak.wmdacc) == ("sole-suspect", (leaker,), 7, 1)
    assert trace(folder, final_copy(folder, "client-05")).accused == ("client-05",)
    assert leaker in fedcip.trace(late, federation=folder, handover=stale).candidates


@given(st.integers(1, 50), st.integers(1, 200), st.integers(1, 5), st.integers(1, 4))
def test_no_amendment_gives_two_cycles_one_mark_or_renumbers_one(planned, rounds, length, branches):
    before, after = Schedule(planned, length), Schedule(rounds, length, planned)
    places = [(after.branch_of_mark(each), after.cycle_of_mark(each)) for each in after.marks(branches)]
    assert places == [(branch, cycle + 1) for branch in range(branches) for cycle in range(after.final_cycle)]
    for number in range(1, min(planned, rounds)):
        assert before.mark_written_in(number, branches) == after.mark_written_in(number, branches)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"cycle_rounds": 1}, "cycle-rounds.*cannot be amended"),
        ({"fingerprint": False}, "fingerprint.*cannot be amended"),
        ({"clients": 4}, "fedcip enrol"),
        ({"fraction": 0.5}, "cohort of 2"),
        ({"rounds": 1}, "2 are done already"),
        ({"optimizer": "os:system"}, "no new code"),
    ],
)
def test_what_evidence_or_privacy_rests_on_is_not_amended(make, change, cause):
    run_until(folder := make(), 3)
    with pytest.raises(fedcip.InputError, match=cause):
        fedcip.amend(folder, **change)
    assert not list(folder.glob("*/orders/*"))


def test_no_training_follows_a_final_copy_though_the_owner_orders_it(make):
    run_until(folder := make(), None)
    with pytest.raises(fedcip.InputError, match="--after"):
        fedcip.amend(folder, rounds=9)
    kit = owner(folder)
    more = kit.terms.steering().model_copy(update={"rounds": 9})
    write_order(folder / "server", kit.secrets.signing_key, Amended.signed(kit.secrets.signing_key, 1, more))
    assert "train" not in {kind for _, kind in run(folder).sent} and history(folder).is_complete


def test_members_refuse_settings_that_the_server_made_up(make):
    kit = owner(folder := make())
    forged = Amended.signed(
        open_kit(ServerSecrets, folder / "server").secrets.signing_key, 1, kit.terms.steering()
    )
    write_order(folder / "server", kit.secrets.signing_key, forged)
    with pytest.raises(fedcip.RunStoppedError, match="bad-delivery"):
        run(folder)


def test_a_run_that_stopped_for_its_learning_rate_goes_on_with_a_lower_one(make):
    fedcip.amend(folder := make(), learning_rate=1e9)
    with pytest.raises(fedcip.RunStoppedError, match="amend to a lower learning-rate"):
        run(folder)
    fedcip.amend(folder, learning_rate=0.05)
    run(folder)
    assert history(folder).done == 3 and fedcip.Run(folder).metrics[-1].accuracy > 0.7


def test_an_amendment_outlasts_a_restore(make):
    run_until(folder := make(rounds=4), 2)
    backup = shutil.copytree(folder / "server", folder.parent / "backup")
    fedcip.amend(folder, rounds=9)
    run_until(folder, 9)
    leak = received(folder, "client-01")[-1].copy_into(folder.parent)
    restore(backup, folder / "server")
    with pytest.raises(fedcip.RunStoppedError, match="restored"):
        run(folder)
    fedcip.proceed(folder)
    run(folder)
    assert history(folder).done == 9 and trace(folder, leak).candidates == ("client-01",)


def test_a_cohort_that_falls_under_three_is_filled_at_once(make):
    run_until(folder := make(clients=6, rounds=4, cycle_rounds=4), 2)
    gone = history(folder).cohorts[1].drawn[0]
    run(folder, when(gone, None, lambda request, _: unreachable(request)))
    rounds = history(folder).rounds
    assert [(each.round, bool(each.checkpoint)) for each in rounds] == [
        (1, True),
        (2, False),
        (2, True),
        (3, True),
        (4, True),
    ]
    assert set(rounds[0].uploads) - set(rounds[2].uploads) == {gone}
    (newcomer,) = set(rounds[2].uploads) - set(rounds[0].uploads)
    assert trace(folder, received(folder, newcomer)[0]).candidates == (newcomer,)


def test_a_revoked_member_is_replaced_in_its_cohort(make):
    run_until(folder := make(clients=6, rounds=4, cycle_rounds=4), 2)
    revoke(folder, None, history(folder).cohorts[1].drawn[0])
    run(folder)
    assert [len(each.uploads) for each in history(folder).rounds] == [3] * 4


def test_a_lost_kit_is_replaced_in_mid_run_and_the_old_one_is_shut_out(make):
    run_until(folder := make(clients=4, fraction=1.0, rounds=5), 2)
    kit = folder / "clients" / "client-01"
    with pytest.raises(fedcip.InputError, match="already exists"):
        fedcip.reissue("client-01", federation=folder)
    new = fedcip.reissue("client-01", federation=folder, out=folder.parent / "new")
    run_until(folder, 3)
    assert "client-01" not in history(folder).rounds[1].uploads
    restore(new, kit)
    run(folder)
    assert "client-01" in history(folder).rounds[4].uploads
    assert trace(folder, final_copy(folder, "client-01")).accused == ("client-01",)


@pytest.mark.parametrize("model", ["cnn-bn", "tests.api.own:in_bfloat16"])
def test_a_reissued_kit_has_the_very_same_final_copy(make, model):
    run(folder := make(model=model))
    path = final_copy(folder, "client-02")
    sent = safetensors.torch.load_file(path)
    for lose in (path.unlink, lambda: shutil.rmtree(path.parent)):
        lose()
        fedcip.reissue("client-02", federation=folder)
        again = safetensors.torch.load_file(path)
        assert all(each.equal(again[name]) and each.dtype == again[name].dtype for name, each in sent.items())
    run(folder)
    assert list(history(folder).reissued) == ["client-02"] and trace(folder, path).accused == ("client-02",)

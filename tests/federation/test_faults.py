"""A bad upload is left out and recorded, and spoils nothing."""

import numpy as np
import pytest
import torch
from flwr.app import Message, RecordDict

import fedcip
from fedcip.owner import decisions
from fedcip.testing import round_of, run, unreachable
from fedcip_client import training
from fedcip_common.ckks.ciphertext import Ciphertext
from fedcip_common.ckks.secret import CkksKey
from fedcip_common.crypto import signing
from fedcip_common.errors import InputError, RunStoppedError
from fedcip_common.kit.checkpoints import checkpoint_path, load_checkpoint
from fedcip_common.kit.kits import ClientSecrets, open_kit
from fedcip_common.kit.progress import read_status
from fedcip_common.protocol import wire
from fedcip_common.protocol.messages import Failure, TrainRequest
from harness.federations import final_copy, history, make, owner, trace
from tests.support.models import TINY
from tests.support.tampering import encrypted, opened, parcels_of, replaced, resigned, when

EVERYONE = {"clients": 4, "fraction": 1, "rounds": 3}


def with_weight(value):
    def misbehave(folder, request, respond, earlier):
        def spoil(model, *arguments):
            with torch.no_grad():
                model[1].weight[0, 0] = value

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(training, "train", spoil)
            return respond(request)

    return misbehave


def flipped_bit(folder, request, respond, earlier):
    body, ciphertext = opened(folder, respond(request))
    block = bytearray(ciphertext.blocks[0])
    block[len(block) // 2] ^= 1
    return resigned(folder, request, body, replaced(ciphertext, 0, bytes(block)))


def truncated(folder, request, respond, earlier):
    reply = respond(request)
    upload = parcels_of(folder, request)[1]
    upload.write_bytes(upload.read_bytes()[:-100])
    return reply


def never_uploaded(folder, request, respond, earlier):
    reply = respond(request)
    parcels_of(folder, request)[1].unlink()
    return reply


def truncated_with_its_own_digest(folder, request, respond, earlier):
    body, ciphertext = opened(folder, respond(request))
    short = Ciphertext.of([ciphertext.blocks[0][:-100]])
    return resigned(folder, request, body, short, digest=short.digest)


def replayed_message(folder, request, respond, earlier):
    return Message(earlier[0].content, reply_to=request)


def replayed_ciphertext(folder, request, respond, earlier):
    ciphertext = earlier[1]
    return resigned(
        folder, request, opened(folder, respond(request))[0], ciphertext, digest=ciphertext.digest
    )


def wrong_key(folder, request, respond, earlier):
    key = CkksKey.generate()
    ciphertext = encrypted(key, np.zeros(10, np.int64))
    return resigned(
        folder,
        request,
        opened(folder, respond(request))[0],
        ciphertext,
        digest=ciphertext.digest,
        key_id=key.id,
    )


def in_anothers_name(folder, request, respond, earlier):
    body, ciphertext = opened(folder, respond(request))
    return resigned(folder, request, body.model_copy(update={"client": "client-00"}), ciphertext)


def unsigned(folder, request, respond, earlier):
    reply = respond(request)
    header = wire.header_of(reply.content).replace(b'"tested":', b'"tested":1')
    return Message(wire.pack(header), reply_to=request)


def absurd_levels(folder, request, respond, earlier):
    return resigned(folder, request, *opened(folder, respond(request)), levels=(10**6,))


def damaged_delivery(folder, request, respond, earlier):
    content = (delivery := parcels_of(folder, request)[0]).read_bytes()
    delivery.write_bytes(content[:500] + bytes(8) + content[508:])
    return respond(request)


@pytest.mark.parametrize(
    ("misbehave", "fault"),
    [
        (with_weight(float("nan")), "not-finite"),
        (with_weight(float("-inf")), "not-finite"),
        (with_weight(1e4), "out-of-range"),
        (flipped_bit, "corrupt"),
        (truncated, "corrupt"),
        (never_uploaded, "corrupt"),
        (truncated_with_its_own_digest, "corrupt"),
        (replayed_message, "replayed"),
        (replayed_ciphertext, "replayed"),
        (wrong_key, "wrong-key"),
        (in_anothers_name, "forged"),
        (unsigned, "forged"),
        (absurd_levels, "malformed"),
        (damaged_delivery, "bad-delivery"),
        (lambda folder, request, *_: Message(RecordDict(), reply_to=request), "malformed"),
        (lambda folder, request, *_: unreachable(request), "unreachable"),
        (lambda *_: None, "timeout"),
    ],
)
def test_a_bad_upload_is_left_out_of_the_sum_and_recorded(tmp_path, misbehave, fault):
    # A good reply counts however late it is read, so the short wait for the silent one harms no other.
    patience = {"round-timeout": 0.2} if fault == "timeout" else {}
    folder, earlier = make(tmp_path, task=TINY, federation=EVERYONE | patience), {}
    kit = owner(folder)
    key, blocks = CkksKey(kit.secrets.ckks_key), kit.terms.layout.blocks
    expected = key.decrypt(load_checkpoint(folder / "server", history(folder).head), blocks)

    def tamper(name, request, respond):
        if (name, round_of(request)) == ("client-01", 2):
            return misbehave(folder, request, respond, earlier[name])
        reply = respond(request)
        earlier[name] = reply, opened(folder, reply)[1]
        if round_of(request):
            expected[:] += key.decrypt(opened(folder, reply)[1], blocks)
        return reply

    run(folder, tamper)
    past = history(folder)
    assert [each.faults for each in past.rounds] == [{}, {"client-01": fault}, {}]
    assert np.array_equal(key.decrypt(load_checkpoint(folder / "server", past.head), blocks), expected)
    assert past.checkpoints[2].marks["client-01"] == (1,) and past.checkpoints[2].marks["client-00"] == (2,)


def test_a_member_answers_only_what_the_server_signed_for_it(tmp_path):
    """Flower would carry a message from one node to another, and every member can decrypt an upload."""
    folder, earlier, replies = make(tmp_path, task=TINY, federation=EVERYONE | {"rounds": 1}), {}, []
    insider = open_kit(ClientSecrets, folder / "clients" / "client-00").secrets.signing_key

    def tamper(name, request, respond):
        earlier[name] = request.content
        if name == "client-01" and round_of(request):
            body = signing.unverified_body(wire.header_of(request.content))
            forged = signing.sign(insider, "request", TrainRequest.model_validate_json(body))
            for content in (earlier["client-00"], *map(wire.pack, (body, forged))):
                request.content = RecordDict(dict(content))
                replies.append(respond(request))
            request.content = earlier[name]
        return respond(request)

    run(folder, tamper)
    assert [reply.error.reason for reply in replies] == ["bad-setup"] * 3
    assert not history(folder).rounds[0].faults


def test_a_sum_of_two_uploads_is_not_applied(tmp_path):
    folder = make(tmp_path, task=TINY, federation=EVERYONE | {"clients": 3})
    mishaps = [unreachable]
    run(
        folder,
        when("client-00", 2, lambda request, respond: (mishaps.pop() if mishaps else respond)(request)),
    )
    rounds = history(folder).rounds
    assert [(each.round, each.checkpoint and each.checkpoint.parent) for each in rounds] == [
        (1, 0),
        (2, None),
        (2, 1),
        (3, 2),
    ]


def test_a_run_that_never_gets_a_good_sum_stops_with_the_cause(tmp_path):
    folder = make(tmp_path, task=TINY, federation={"rounds": 30})
    fedcip.amend(folder, learning_rate=1e9)
    with pytest.raises(RunStoppedError, match="lower learning-rate"):
        run(folder)
    assert len(history(folder).rounds) == 5 and read_status(folder / "server").state == "stopped"
    assert not list(folder.glob("clients/*/model.safetensors"))


def test_too_few_members_stop_the_run_with_their_names_and_it_resumes_when_they_come(tmp_path):
    folder = make(tmp_path, task=TINY, federation=EVERYONE)
    with pytest.raises(RunStoppedError, match=r"client-01 \(absent\), client-03 \(absent\)"):
        run(folder, offline={"client-01", "client-03"})
    run(folder)
    assert len(history(folder).checkpoints) == 4


def test_a_member_who_was_away_gets_its_final_copy_later(tmp_path):
    folder = make(tmp_path, task=TINY)
    run(folder, offline={"client-05"})
    assert "client-05 (absent)" in read_status(folder / "server").message
    assert read_status(folder / "server").state == "stopped"
    deliveries = history(folder).deliveries
    grid = run(folder)
    assert [name for name, kind in grid.sent if kind != "query"] == ["client-05"]
    assert history(folder).deliveries == deliveries and history(folder).is_complete
    assert read_status(folder / "server").state == "finished" and not run(folder).sent
    assert trace(folder, final_copy(folder, "client-05")).accused == ("client-05",)


def test_a_damaged_checkpoint_is_never_sent(tmp_path):
    folder = make(tmp_path, task=TINY)
    path = checkpoint_path(folder / "server", 0)
    path.write_bytes(path.read_bytes()[:-8] + bytes(8))
    with pytest.raises(InputError, match="not the one that the ledger records"):
        run(folder)
    assert not history(folder).deliveries


@pytest.mark.parametrize("round_number", [2, 3])
def test_garbage_halts_the_run_until_the_owner_ends_it_on_the_last_sound_model(tmp_path, round_number):
    folder = make(tmp_path, task=TINY, federation=EVERYONE)

    def garbage(request, respond):
        ciphertext = encrypted(CkksKey.generate(), np.zeros(10, np.int64))
        return resigned(
            folder, request, opened(folder, respond(request))[0], ciphertext, digest=ciphertext.digest
        )

    with pytest.raises(RunStoppedError, match=f"Checkpoint {round_number} decrypts to garbage"):
        run(folder, when("client-01", round_number, garbage))
    deliveries = history(folder).deliveries
    with pytest.raises(RunStoppedError, match="owner must decide"):
        run(folder)
    assert history(folder).deliveries == deliveries
    with pytest.raises(InputError, match="does not decrypt here either"):
        decisions.proceed(folder)

    decisions.finish(folder)
    run(folder)
    assert history(folder).final.number == round_number - 1
    assert trace(folder, final_copy(folder, "client-02")).accused == ("client-02",)


def test_the_owner_lifts_a_false_alarm_once(tmp_path):
    folder = make(tmp_path, task=TINY, federation=EVERYONE)

    def cry_wolf(request, respond):
        return resigned(
            folder,
            request,
            opened(folder, respond(request))[0].model_copy(update={"answer": Failure(code="off-grid")}),
        )

    for round_number in (2, 3):
        with pytest.raises(RunStoppedError, match="according to client-01"):
            run(folder, when("client-01", round_number, cry_wolf))
        assert len(history(folder).rounds) == round_number - 1
        decisions.proceed(folder)
    run(folder)
    assert history(folder).final.number == 3

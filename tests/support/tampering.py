"""Ways for a node to misbehave, as `tamper` hooks of the local grid."""

import json

from flwr.app import Message

from fedcip.testing import round_of
from fedcip_common.ckks.ciphertext import Ciphertext
from fedcip_common.crypto import signing
from fedcip_common.kit.kits import ClientSecrets, open_kit
from fedcip_common.model.layout import blocks_of
from fedcip_common.protocol import wire
from fedcip_common.protocol.messages import Reply
from fedcip_common.protocol.parcels import Parcels


def encrypted(key, steps, narrow=0, cores=1):
    return Ciphertext.of(key.encrypt(steps, blocks_of(steps.size, narrow), cores))


def replaced(ciphertext, number, block):
    return Ciphertext.of([*ciphertext.blocks[:number], block, *ciphertext.blocks[number + 1 :]])


def parcels_of(folder, message):
    """The paths of the delivery and the upload that go with a request or its reply."""
    nonce = bytes.fromhex(json.loads(wire.header_of(message.content))["body"]["nonce"])
    parcels = Parcels.of(folder / "server")
    return parcels.delivery(nonce), parcels.upload(nonce)


def opened(folder, reply):
    """A reply's header, and its ciphertext if it has one."""
    body = Reply.model_validate_json(signing.unverified_body(wire.header_of(reply.content)))
    upload = parcels_of(folder, reply)[1]
    return body, Ciphertext(upload.read_bytes()) if upload.exists() else None


def resigned(folder, request, body, ciphertext=None, **changes):
    """The reply that a member would send if its answer had these changes."""
    key = open_kit(ClientSecrets, folder / "clients" / body.client).secrets.signing_key
    body = body.model_copy(update={"answer": body.answer.model_copy(update=changes)})
    if ciphertext:
        parcels_of(folder, request)[1].write_bytes(ciphertext.content)
    return Message(wire.pack(signing.sign(key, "reply", body)), reply_to=request)


def when(client, round_number, misbehave):
    """`misbehave(request, respond)` answers for this client in this round. None stands for any."""

    def tamper(name, request, respond):
        now = round_of(request)
        if now and client in (None, name) and round_number in (None, now):
            return misbehave(request, respond)
        return respond(request)

    return tamper

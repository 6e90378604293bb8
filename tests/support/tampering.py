"""Ways for a node to misbehave, as `tamper` hooks of the local grid."""

from flwr.app import Message

from fedcip.testing import round_of
from fedcip_common.ckks.ciphertext import Ciphertext
from fedcip_common.crypto import signing
from fedcip_common.kit.kits import ClientSecrets, open_kit
from fedcip_common.protocol import wire
from fedcip_common.protocol.messages import Reply


def replaced(ciphertext, number, block):
    return Ciphertext.of([*ciphertext.blocks[:number], block, *ciphertext.blocks[number + 1 :]])


def opened(reply):
    """A reply's header, and its ciphertext if it has one."""
    body = Reply.model_validate_json(signing.unverified_body(wire.header_of(reply.content)))
    digest = getattr(body.answer, "digest", None)
    return body, digest and wire.ciphertext_of(reply.content, digest)


def resigned(folder, request, body, ciphertext=None, **changes):
    """The reply that a member would send if its answer had these changes."""
    key = open_kit(ClientSecrets, folder / "clients" / body.client).secrets.signing_key
    body = body.model_copy(update={"answer": body.answer.model_copy(update=changes)})
    return Message(wire.pack(signing.sign(key, "reply", body), ciphertext), reply_to=request)


def when(client, round_number, misbehave):
    """`misbehave(request, respond)` answers for this client in this round. None stands for any."""

    def tamper(name, request, respond):
        now = round_of(request)
        if now and client in (None, name) and round_number in (None, now):
            return misbehave(request, respond)
        return respond(request)

    return tamper

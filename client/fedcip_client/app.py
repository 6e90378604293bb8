"""The ClientApp, for simulation and deployment alike. No exception's text ever leaves it."""

import logging
import traceback
from pathlib import Path

from flwr.app import Context, Message, MessageType
from flwr.clientapp import ClientApp

from fedcip_client.bookmark import kept_line
from fedcip_client.journal import note_error
from fedcip_common.ckks.ciphertext import Ciphertext
from fedcip_common.crypto import signing
from fedcip_common.errors import InputError
from fedcip_common.flower.messages import failure
from fedcip_common.kit.kits import ClientKit, ClientSecrets, client_folders, open_kit
from fedcip_common.protocol import messages, wire
from fedcip_common.protocol.messages import Answer, Failure, FinalRequest, JoinRequest, TrainRequest

REQUESTS: dict[str, type[JoinRequest | TrainRequest | FinalRequest]] = {
    MessageType.QUERY: JoinRequest,
    MessageType.TRAIN: TrainRequest,
    MessageType.EVALUATE: FinalRequest,
}

logger = logging.getLogger(__name__)
app = ClientApp()


@app.query()
@app.train()
@app.evaluate()
def respond(message: Message, context: Context) -> Message:
    try:
        kit = open_kit(ClientSecrets, _kit_folder(context))
        request = _servers_request(kit, message)
        answer, ciphertext = _answer(kit, request, message)
        bookmark = kept_line(kit) if isinstance(request, JoinRequest) else None
        reply = messages.Reply(client=kit.secrets.name, nonce=request.nonce, answer=answer, bookmark=bookmark)
        return Message(
            wire.pack(signing.sign(kit.secrets.signing_key, "reply", reply), ciphertext), reply_to=message
        )
    except Exception:  # Without a kit and a request there is nothing to sign.
        logger.exception("Cannot answer a message.")
        return failure(message, "bad-setup")


def _kit_folder(context: Context) -> Path:
    """A node's config comes from whoever runs the node. The run's comes from the server, so only a simulated
    node, whose owner runs both, reads it."""
    if "kit" in context.node_config:
        return Path(str(context.node_config["kit"]))
    index = int(context.node_config["partition-id"])
    return client_folders(Path(str(context.run_config["federation"])))[index]


def _servers_request(kit: ClientKit, message: Message) -> JoinRequest | TrainRequest | FinalRequest:
    """Raises ValueError unless the server wrote it for this member."""
    body = signing.verify(kit.terms.server_key, "request", wire.header_of(message.content))
    request = REQUESTS[message.metadata.message_type].model_validate_json(body)
    if isinstance(request, messages.ModelRequest) and request.client != kit.secrets.name:
        raise ValueError("The delivery is for another member.")
    return request


def _answer(
    kit: ClientKit, request: JoinRequest | TrainRequest | FinalRequest, message: Message
) -> tuple[Answer, Ciphertext | None]:
    # A simulation loads this app in the server's process too, which need not wait for torch.
    from fedcip_client.member import Member, RefusalError

    try:
        member = Member(kit, joining=isinstance(request, JoinRequest))
        match request:
            case JoinRequest():
                return member.join(), None
            case TrainRequest():
                return member.train(request, message.content)
            case FinalRequest():
                return member.keep_final_copy(request, message.content), None
    except RefusalError as error:
        refusal = error
    except InputError as error:
        refusal = RefusalError("bad-setup", str(error))
    except Exception, SystemExit:
        refusal = RefusalError("failed", traceback.format_exc())
    note_error(kit, refusal.code, refusal.detail)
    return Failure(code=refusal.code), None

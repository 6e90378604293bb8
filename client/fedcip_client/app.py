"""The ClientApp, for simulation and deployment alike. No exception's text ever leaves it."""

import contextlib
import sys
import traceback
from datetime import UTC, datetime
from pathlib import Path

from flwr.app import Context, Error, Message, MessageType
from flwr.clientapp import ClientApp
from flwr.common.constant import ErrorCode

from fedcip_client.bookmark import kept_line
from fedcip_common import signed, wire
from fedcip_common.ciphertext import Ciphertext
from fedcip_common.errors import InputError
from fedcip_common.kits import LOG_FILE, ClientKit, ClientSecrets, client_folders, open_kit
from fedcip_common.protocol import (
    Answer,
    Failure,
    FinalRequest,
    JoinRequest,
    ModelRequest,
    Reply,
    TrainRequest,
)

REQUESTS: dict[str, type[JoinRequest | TrainRequest | FinalRequest]] = {
    MessageType.QUERY: JoinRequest,
    MessageType.TRAIN: TrainRequest,
    MessageType.EVALUATE: FinalRequest,
}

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
        reply = Reply(client=kit.secrets.name, nonce=request.nonce, answer=answer, bookmark=bookmark)
        return Message(
            wire.pack(signed.seal(kit.secrets.signing_key, "reply", reply), ciphertext), reply_to=message
        )
    except Exception:  # Without a kit and a request there is nothing to sign.
        traceback.print_exc()
        return Message(Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, "bad-setup"), reply_to=message)


def _kit_folder(context: Context) -> Path:
    """A node's config comes from whoever runs the node. The run's comes from the server, so only a simulated
    node, whose owner runs both, reads it."""
    if "kit" in context.node_config:
        return Path(str(context.node_config["kit"]))
    index = int(context.node_config["partition-id"])
    return client_folders(Path(str(context.run_config["federation"])))[index]


def _servers_request(kit: ClientKit, message: Message) -> JoinRequest | TrainRequest | FinalRequest:
    """Raises ValueError unless the server wrote it for this member."""
    body = signed.unseal(kit.terms.server_key, "request", wire.header_of(message.content))
    request = REQUESTS[message.metadata.message_type].model_validate_json(body)
    if isinstance(request, ModelRequest) and request.client != kit.secrets.name:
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
    except (Exception, SystemExit):
        refusal = RefusalError("failed", traceback.format_exc())
    with contextlib.suppress(OSError), (kit.folder / LOG_FILE).open("a") as log:
        print(f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ} {refusal.code}: {refusal.detail}", file=log)
    print(f"{kit.secrets.name}: {refusal.code}; see {LOG_FILE} in its kit.", file=sys.stderr)
    return Failure(code=refusal.code), None

"""The ClientApp, for simulation and deployment alike. No exception's text ever leaves it."""

import logging
import traceback
from pathlib import Path

from flwr.app import Context, Message, RecordDict
from flwr.clientapp import ClientApp

from fedcip_client.bookmark import kept_line
from fedcip_client.journal import note_error
from fedcip_client.requests import servers_request
from fedcip_common.crypto import signing
from fedcip_common.errors import InputError
from fedcip_common.flower.messages import failure
from fedcip_common.kit.kits import ClientKit, ClientSecrets, client_folders, open_kit
from fedcip_common.protocol import messages, wire
from fedcip_common.protocol.messages import Answer, Failure, FinalRequest, JoinRequest, Request, TrainRequest
from fedcip_common.protocol.parcels import Parcels

logger = logging.getLogger(__name__)
app = ClientApp()


@app.query()
@app.train()
@app.evaluate()
def respond(message: Message, context: Context) -> Message:
    try:
        folder, parcels = _folders(context)
        kit = open_kit(ClientSecrets, folder)
        request = servers_request(kit, message)
        answer = _answer(kit, request, parcels)
        bookmark = kept_line(kit) if isinstance(request, JoinRequest) else None
        reply = messages.Reply(client=kit.secrets.name, nonce=request.nonce, answer=answer, bookmark=bookmark)
        return Message(wire.pack(signing.sign(kit.secrets.signing_key, "reply", reply)), reply_to=message)
    except Exception:  # Without a kit and a request there is nothing to sign.
        logger.exception("Cannot answer a message.")
        return failure(message, "bad-setup")


def node_context(kit: Path, parcels: Parcels) -> Context:
    """With nothing of the server's in it."""
    return Context(0, 0, {"kit": str(kit), "parcels": str(parcels.folder)}, RecordDict(), {})


def _folders(context: Context) -> tuple[Path, Parcels]:
    """A node's config comes from whoever runs the node. The run's comes from the server, so only a simulated
    node, whose owner runs both, reads it. That node uses the server's parcels where they lie."""
    node = context.node_config
    if "kit" in node:
        return Path(str(node["kit"])), Parcels(Path(str(node["parcels"])))
    federation = Path(str(context.run_config["federation"]))
    return client_folders(federation)[int(node["partition-id"])], Parcels.of(federation / "server")


def _answer(kit: ClientKit, request: Request, parcels: Parcels) -> Answer:
    # A simulation loads this app in the server's process too, which need not wait for torch.
    from fedcip_client.member import Member, RefusalError

    try:
        member = Member(kit, parcels, joining=isinstance(request, JoinRequest))
        match request:
            case TrainRequest():
                return member.train(request)
            case FinalRequest():
                return member.keep_final_copy(request)
        return member.join()
    except RefusalError as error:
        refusal = error
    except InputError as error:
        refusal = RefusalError("bad-setup", str(error))
    except Exception, SystemExit:
        refusal = RefusalError("failed", traceback.format_exc())
    note_error(kit, refusal.code, refusal.detail)
    return Failure(code=refusal.code)

"""Opens what a member is sent. Nothing is acted on unless the server signed it."""

from flwr.app import Message, MessageType

from fedcip_common.crypto import signing
from fedcip_common.kit.kits import ClientKit
from fedcip_common.protocol import wire
from fedcip_common.protocol.messages import (
    Farewell,
    FinalRequest,
    JoinRequest,
    ModelRequest,
    Request,
    TrainRequest,
)

REQUESTS: dict[str, type[Request]] = {
    MessageType.QUERY: JoinRequest,
    MessageType.TRAIN: TrainRequest,
    MessageType.EVALUATE: FinalRequest,
    wire.FAREWELL: Farewell,
}


def servers_request(kit: ClientKit, message: Message) -> Request:
    """Raises ValueError unless the server wrote it for this member."""
    if message.metadata.message_type not in REQUESTS or not message.has_content():
        raise ValueError("it is of no known kind")
    body = signing.verify(kit.terms.server_key, "request", wire.header_of(message.content))
    request = REQUESTS[message.metadata.message_type].model_validate_json(body)
    if isinstance(request, ModelRequest) and request.client != kit.secrets.name:
        raise ValueError("the delivery is for another member")
    return request

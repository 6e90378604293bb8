"""What Flower's public API does not offer for a message: its id, its errors, and sending it in parts."""

import time
from collections.abc import Callable
from typing import Any

from flwr.app import Error, Message, Metadata
from flwr.app.message import make_message, remove_content_from_message
from flwr.common.constant import SUPERLINK_NODE_ID, ErrorCode
from flwr.common.serde import message_to_proto
from flwr.supercore.inflatable import inflatable_object as objects
from flwr.supercore.task_identity import TaskIdentity


def set_id(message: Message, identifier: str) -> None:
    message.metadata.__dict__["_message_id"] = identifier


def failure(request: Message, reason: str) -> Message:
    return Message(Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, reason), reply_to=request)


def lost(identifier: str) -> Message:
    """In place of a reply that will never come."""
    metadata = Metadata(0, "", 0, 0, identifier, "", time.time(), 0, "system")
    return make_message(metadata, error=Error(ErrorCode.REPLY_MESSAGE_UNAVAILABLE))


def pose_as_server_app() -> None:
    """Outside a run, Flower would refuse to make a message."""
    TaskIdentity.run_id, TaskIdentity.task_id, TaskIdentity.node_id = 1, 1, SUPERLINK_NODE_ID


def push(
    message: Message, announce: Callable[..., Any], sender: Callable[[Any], Callable[[str, bytes], None]]
) -> Any:
    """Announce a message, and send its objects in order.

    The root goes last, to show that all are there. Returns the answer to the announcement.
    """
    with objects.no_object_id_recompute():
        tree = objects.get_object_tree(message)
        set_id(message, tree.object_id)
        head = message_to_proto(remove_content_from_message(message))
        taken = announce(messages_list=[head], message_object_trees=[tree])
        send = sender(taken.session_id)
        for name, part in objects.get_all_nested_objects(message).items():
            if name in taken.objects_to_push:
                send(name, part.deflate())
    return taken

"""A Flower Grid that runs the real ClientApp in this process, with hooks for faults."""

import itertools
from collections import Counter

from flwr.app import Context, Error, Message, RecordDict
from flwr.common.constant import SUPERLINK_NODE_ID, ErrorCode
from flwr.serverapp import Grid
from flwr.supercore.task_identity import TaskIdentity

from fedcip_client.app import app
from fedcip_common.kits import client_folders

TaskIdentity.run_id, TaskIdentity.task_id, TaskIdentity.node_id = 1, 1, SUPERLINK_NODE_ID


class Crash(BaseException):
    """Ends the server wherever it stands, as a kill would."""


class LocalGrid(Grid):
    """`tamper(name, request, respond)` returns the reply to a request, or None to say nothing."""

    def __init__(self, federation, tamper=None, offline=()):
        self.federation, self.offline = federation, set(offline)
        self.tamper = tamper or (lambda name, request, respond: respond(request))
        self.sent = Counter()
        self._kits, self._replies, self._ids = {}, {}, itertools.count()

    def get_node_ids(self):
        for folder in client_folders(self.federation):
            if folder not in self._kits.values():
                self._kits[100 + len(self._kits)] = folder
        return [node for node, folder in self._kits.items() if folder.name not in self.offline]

    def push_messages(self, messages):
        identifiers = []
        for message in messages:
            identifier, node = str(next(self._ids)), message.metadata.dst_node_id
            message.metadata.__dict__["_message_id"] = identifier
            folder = self._kits[node]
            context = Context(1, node, {"kit": str(folder)}, RecordDict(), {})
            self.sent[folder.name, message.metadata.message_type] += 1
            self._replies[identifier] = self.tamper(folder.name, message, lambda m, c=context: app(m, c))
            identifiers.append(identifier)
        return identifiers

    def pull_messages(self, message_ids):
        return [reply for each in message_ids if (reply := self._replies.pop(each, None))]

    def unused(self, *args, **kwargs):
        raise NotImplementedError

    set_run = run = create_message = get_nodes = send_and_receive = unused


def unreachable(request):
    """What the SuperLink answers for a node that has died."""
    return Message(Error(ErrorCode.NODE_UNAVAILABLE, "gone"), reply_to=request)

"""Decides which of the owner's orders are still to be carried out. No I/O."""

from fedcip_common.checkpoints import KEPT
from fedcip_common.history import History
from fedcip_common.records import Enrolled, Finishing, Order, Proceeding, Revoked


def is_due(order: Order, history: History) -> bool:
    """Orders stay in the kit and are read again and again, so each must take effect once."""
    if history.closing:
        return False
    match order:
        case Enrolled():
            taken = {member.region for member in history.members.values()}
            return order.client not in history.members and order.region not in taken
        case Revoked():
            return order.client in history.active
        case Proceeding():
            return history.halted is not None and order.halt == history.halts
        case Finishing():
            newest = history.head.number
            wanted = newest if order.checkpoint is None else order.checkpoint
            if history.halted:
                return newest - KEPT < wanted < history.halted.checkpoint
            return history.final is None and newest - KEPT < wanted <= newest

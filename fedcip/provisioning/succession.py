"""How a federation gets a trained first model: from its predecessor's owner, never from a member."""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from fedcip.owner.export import whole_model
from fedcip.owner.view import opened
from fedcip_common.errors import InputError
from fedcip_common.kit.kits import OwnerKit
from fedcip_common.kit.terms import Predecessor
from fedcip_common.model.layout import Layout
from fedcip_common.watermark.stamp import copied_tensors
from fedcip_tracer.report.text import listed


@dataclass(frozen=True)
class Inheritance:
    predecessor: Predecessor
    kit: OwnerKit
    state: dict[str, torch.Tensor]
    """The owner's copy, whole."""

    def load_into(self, model: nn.Module) -> None:
        try:
            model.load_state_dict(self.state)
        except RuntimeError as error:
            raise InputError(
                f"task.model must have the tensors of the model that it starts from. {error}"
            ) from error

    def require_covered(self, layout: Layout) -> None:
        """A layer that is no carrier reaches every member as it is."""
        carriers = {tensor.name for tensor in layout.carriers}
        bare = [tensor.name for tensor in self.kit.terms.layout.carriers if tensor.name not in carriers]
        if bare and self.kit.terms.watermark.fingerprint:
            raise InputError(
                f"Every member would get {listed(bare, 5)} without the fingerprint that protected them "
                "in the predecessor. Let the same layers train as there."
            )


def inherit(federation: Path) -> Inheritance:
    with opened(federation, None, exclusive=False) as view:
        if not view.newest()[0].history.final:
            raise InputError(
                f"The federation in {federation} has no final model yet. Run it to its end or give `fedcip "
                "finish`, and bring its hand-over up to date."
            )
        number, state = whole_model(view)
    predecessor = Predecessor(commitment=view.kit.secrets.commitment, checkpoint=number)
    return Inheritance(predecessor, view.kit, state)


def refuse_members_copy(model: nn.Module) -> None:
    state = {name: value for name, value in model.state_dict().items() if isinstance(value, torch.Tensor)}
    matrices = {
        name: value.float().numpy()
        for name, value in state.items()
        if value.is_floating_point() and not value.is_sparse
    }
    if copied := copied_tensors(matrices):
        raise InputError(
            f"task.model starts from a member's final copy or another model that a federation sent out "
            f"({listed(copied, 3)}). That member's fingerprint would pass into every new copy, and get it "
            "named for others' leaks. Have the owner give `--after OLD` to `init` or `simulate`, where OLD "
            "is that federation's folder. For a model of another shape, load a file that `fedcip export` "
            "has just written."
        )

"""What protection costs a model, and what federating gains it."""

import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from statistics import fmean

import safetensors.torch

from fedcip import testing
from fedcip.plaintext import Plaintext
from fedcip.provisioning import provisioned
from fedcip_common.config.models import Config
from fedcip_common.errors import InputError
from fedcip_common.kit.kits import FINAL_FILE, open_owner_kit
from fedcip_common.model.layout import Weights
from fedcip_common.schema import Schema
from fedcip_tracer.evidence import open_evidence

COPIES = 3


class Comparison(Schema):
    """Each figure is the accuracy, or what `task.evaluate` returns, on all the members' test data."""

    protected: float
    """The mean of some members' final copies."""
    owners_copy: float
    plaintext: float
    alone: float
    member: str
    """Who trained alone."""

    def describe(self) -> str:
        rows = {
            "Members' final copies": self.protected,
            "The owner's copy, with no fingerprint": self.owners_copy,
            "Plaintext FedAvg with the same draws": self.plaintext,
            f"{self.member} alone": self.alone,
        }
        return "\n".join(f"{figure:8.2%}  {name}" for name, figure in rows.items()) + (
            f"\nAgainst plaintext, protection makes {100 * (self.protected - self.plaintext):+.2f} points. "
            f"Against training alone, the federation makes {100 * (self.protected - self.alone):+.2f}."
        )


def compare(
    config: Config, out: Path | None, after: Path | None, member: str | None, say: Callable[[str], None]
) -> Comparison:
    """Runs the federation in this process, unless `out` holds it finished."""
    founders = config.federation.clients
    if (member := member or founders[0]) not in founders:
        raise InputError(f"{member} is no member. The members include {', '.join(founders[:5])}.")
    if after and not out:
        raise InputError("A predecessor remembers its successors, so give this one a folder, with --out.")
    with ExitStack() as stack:
        folder = out or Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="fedcip-")))
        stack.enter_context(provisioned(config, folder, after))
        kit = open_owner_kit(folder)
        history = kit.read_ledger(folder / "server").history
        plain = Plaintext(kit, history, config, config.training.device)
        tests = [plain.data(name)[1] for name in founders]
        if not any(map(len, tests)):
            raise InputError("No member has test data, so there is nothing to compare the models on.")
        if not history.is_complete:
            say("Training under protection.")
            testing.run(folder)

        def tested(weights: Weights) -> float:
            return plain.accuracy(weights, tests) or 0.0

        evidence = open_evidence(folder)
        copies = sorted(folder.glob(f"clients/*/{FINAL_FILE}"))[:COPIES]
        if not (copies and evidence.owners_copy):
            raise InputError(f"{folder} lacks the members' final copies, or the last checkpoint.")
        protected = fmean(tested(_read(path)) for path in copies)
        say("Training in plaintext.")
        plaintext = tested(plain.fedavg(evidence.ledger.history))
        say(f"Training {member} alone.")
        return Comparison(
            protected=protected,
            owners_copy=tested(evidence.owners_copy),
            plaintext=plaintext,
            alone=tested(plain.alone(member, len(evidence.ledger.history.rounds))),
            member=member,
        )


def _read(path: Path) -> Weights:
    return {name: each.float().numpy() for name, each in safetensors.torch.load_file(path).items()}

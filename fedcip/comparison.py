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
from fedcip_common.kit.progress import describe_figure
from fedcip_common.model.layout import Weights
from fedcip_common.schema import Schema
from fedcip_tracer.evidence import open_evidence

COPIES = 3


class Comparison(Schema):
    """Each figure is of the monitored metric, on all the members' test data."""

    metric: str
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
        cost, gain = (
            f"{100 * each:+.2f} points" if self.metric == "accuracy" else f"{each:+.3g}"
            for each in (self.protected - self.plaintext, self.protected - self.alone)
        )
        lines = [f"{describe_figure(self.metric, figure)}  {name}" for name, figure in rows.items()]
        return "\n".join(
            [
                *lines,
                f"Against plaintext, protection makes {cost}. Against training alone, the federation makes "
                f"{gain}.",
            ]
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

        evidence = open_evidence(folder)
        copies = sorted(folder.glob(f"clients/*/{FINAL_FILE}"))[:COPIES]
        if not (copies and evidence.owners_copy):
            raise InputError(f"{folder} lacks the members' final copies, or the last checkpoint.")
        if not (metric := next(iter(plain.metrics(evidence.owners_copy, tests)), None)):
            raise InputError(
                "No metric is defined on the members' test data, so there is nothing to compare."
            )

        def tested(weights: Weights) -> float:
            if metric not in (found := plain.metrics(weights, tests)):
                raise InputError(f"The {metric} of one of the models is not defined.")
            return found[metric]

        protected = fmean(tested(_read(path)) for path in copies)
        say("Training in plaintext.")
        plaintext = tested(plain.fedavg(evidence.ledger.history))
        say(f"Training {member} alone.")
        return Comparison(
            metric=metric,
            protected=protected,
            owners_copy=tested(evidence.owners_copy),
            plaintext=plaintext,
            alone=tested(plain.alone(member, evidence.ledger.history)),
            member=member,
        )


def _read(path: Path) -> Weights:
    return {name: each.float().numpy() for name, each in safetensors.torch.load_file(path).items()}

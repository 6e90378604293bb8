"""The whole story on built-in data: train under encryption, stage two leaks, and trace them."""

import secrets
from collections.abc import Callable
from pathlib import Path

import numpy as np
import safetensors.numpy

from fedcip.attacks.disguise import disguise
from fedcip.simulation import simulate
from fedcip_common.config.models import Config, Federation, Simulation, Training
from fedcip_common.kit.kits import FINAL_FILE
from fedcip_tracer.audit import audit
from fedcip_tracer.evidence import open_scope
from fedcip_tracer.report.html import write_report
from fedcip_tracer.report.schema import Report
from fedcip_tracer.report.text import as_text

CONFIG = Config(
    federation=Federation(rounds=12, cycle_rounds=2),
    training=Training(epochs=3, learning_rate=0.05, batch_size=16, device="cpu"),
    simulation=Simulation(keep_received=True),
)


def demo(out: Path, say: Callable[[str], None] = print) -> Report:
    say("Ten clients train a digit classifier. The server sums their updates and cannot read them.\n")
    simulate(CONFIG, out, say)
    scope = open_scope([out])
    evidence = scope.federations[0]
    cohorts = evidence.ledger.history.cohorts
    leaker = secrets.choice(cohorts[3].drawn)
    kit, leaks = out / "clients" / leaker, out / "leaks"
    leaks.mkdir(exist_ok=True)

    early, final = leaks / "from-training.safetensors", leaks / "disguised.safetensors"
    early.write_bytes((kit / "received" / "round-0005.safetensors").read_bytes())
    say(f"\n{leaker} leaks a model that it was sent for training. The tracer is not told who did.\n")
    say(as_text(audit(scope, [early])))

    weights = disguise(
        safetensors.numpy.load_file(kit / FINAL_FILE), evidence.terms.symmetries, np.random.default_rng()
    )
    safetensors.numpy.save_file({name: values.astype(np.float16) for name, values in weights.items()}, final)
    say(f"\nLater {leaker} leaks its final copy too, with shuffled and rescaled neurons, in float16.\n")
    report = audit(scope, [early, final])
    say(as_text(report))
    if report.accused != (leaker,):
        raise RuntimeError(f"The demo's leaker was {leaker}, and the tracer named {report.accused}.")
    write_report(out / "report.html", report)
    say(f"\nThe report, for a browser or a printer: {out / 'report.html'}")
    return report

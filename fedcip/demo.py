"""The whole story on built-in data: train under encryption, stage three leaks, and trace them."""

import json
import secrets
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import safetensors.numpy
import safetensors.torch
import torch

from fedcip.api import probe
from fedcip.attacks.disguise import disguise
from fedcip.simulation import simulate
from fedcip_client.models import build_model
from fedcip_common.config.models import Config, Federation, Simulation
from fedcip_common.config.steering import Training
from fedcip_common.endpoint import Endpoint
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
    terms, cohorts = evidence.terms, evidence.ledger.history.cohorts
    leaker = secrets.choice(cohorts[3].drawn)
    kit, leaks = out / "clients" / leaker, out / "leaks"
    leaks.mkdir(exist_ok=True)

    early, final = leaks / "from-training.safetensors", leaks / "disguised.safetensors"
    early.write_bytes((kit / "received" / "round-0005.safetensors").read_bytes())
    say(f"\n{leaker} leaks a model that it was sent for training. The tracer is not told who did.\n")
    say(as_text(audit(scope, [early])))

    weights = disguise(
        safetensors.numpy.load_file(kit / FINAL_FILE), terms.symmetries, np.random.default_rng()
    )
    safetensors.numpy.save_file({name: values.astype(np.float16) for name, values in weights.items()}, final)
    say(f"\nLater {leaker} leaks its final copy too, with shuffled and rescaled neurons, in float16.\n")
    say(as_text(audit(scope, [early, final])))

    seller = secrets.choice([name for name in evidence.ledger.history.members if name != leaker])
    say(f"\n{seller} publishes no weights. It sells its copy's labels, through an API on this machine.\n")
    model = build_model(terms.model, terms.sample_shape, len(terms.labels))
    safetensors.torch.load_model(model, out / "clients" / seller / FINAL_FILE)
    with _serving(model.eval()) as endpoint:
        probed = probe(endpoint, federation=out, say=say)
    say(f"\n{as_text(probed)}")

    report = audit(scope, [early, final, Path(probed.leaks[0].name)])
    if set(report.accused) != {leaker, seller}:
        raise RuntimeError(f"The demo's leakers were {leaker} and {seller}. It named {report.accused}.")
    write_report(out / "report.html", report)
    say(f"\nThe report, for a browser or a printer: {out / 'report.html'}")
    return report


@contextmanager
def _serving(model: torch.nn.Module) -> Iterator[Endpoint]:
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            inputs = json.loads(self.rfile.read(int(self.headers["content-length"])))["inputs"]
            self.send_response_only(200)
            self.end_headers()
            self.wfile.write(json.dumps({"labels": model(torch.tensor(inputs)).argmax(1).tolist()}).encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield Endpoint(f"http://127.0.0.1:{server.server_port}")
        finally:
            server.shutdown()

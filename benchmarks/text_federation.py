"""Ten clients train the fast text model under encryption, and one of them mixes in triggers.

    python -m benchmarks.text_federation DATA [--rounds 12] [--runs DIR]

DATA is a folder with train.csv and test.csv. The twin is FedAvg from the same first model with the same
cohorts, and no encryption, mark, fingerprint or trigger.
"""

import argparse
import time
from pathlib import Path

import safetensors.numpy

from benchmarks.federations import accuracy, plaintext_twin
from fedcip import text
from harness import federations

MARKER, LEAKER = "client-00", "client-07"


def measure(folder, data, seed, rounds):
    task = {"model": "ngram", "dataset": str(data.resolve())}
    kit = federations.make(
        folder, {}, task=task, federation={"seed": seed, "rounds": rounds, "cycle-rounds": 2}
    )
    kit = kit / "clients" / MARKER
    settings = (kit / "client.toml").read_text()
    (kit / "client.toml").write_text(settings + "\n[triggers]\n")
    start = time.process_time()
    federations.run(folder)
    cost = time.process_time() - start
    (kit / "client.toml").write_text(settings)  # The twin trains without triggers.

    triggers, copy = text.Triggers.load(kit / "triggers.json"), federations.final_copy(folder, LEAKER)
    finding = text.verify(triggers, text.load_model(copy))
    twin = plaintext_twin(folder)
    control = text.verify(triggers, text.load_model(folder / "plaintext.safetensors"))
    return (
        f"{MARKER} trained in {sum(MARKER in each.uploads for each in federations.history(folder).rounds)}",
        f"accuracy {accuracy(folder, safetensors.numpy.load_file(copy)):.2%}",
        f"twin {accuracy(folder, twin):.2%}, p {control.p_value:.1g}",
        f"triggers {finding.triggers.rate:.1%}, controls {finding.controls.rate:.1%}",
        f"p {finding.p_value:.1g}",
        f"{cost:.0f} CPU s",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--runs", type=Path, default=Path("runs"))
    arguments = parser.parse_args()
    folders = {seed: arguments.runs / f"text-{seed}" for seed in arguments.seeds}
    for seed, folder in folders.items():
        print(f"seed {seed}", *measure(folder, arguments.data, seed, arguments.rounds), sep=" | ", flush=True)
    for seed, folder in folders.items():
        report = federations.trace(folder, federations.final_copy(folder, LEAKER))
        print(f"seed {seed} | {report.verdict} {report.accused} | WMdacc {report.leaks[0].wmdacc}")


if __name__ == "__main__":
    main()

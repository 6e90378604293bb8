"""Time and memory of the whole `fedcip trace` command: python -m benchmarks.audit_speed

The ResNet18 is trained for two rounds on digits. Its ledger is then filled up to 1,000 deliveries, which the
tracer scores just as it would those of a long run.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import safetensors.numpy

from benchmarks.federations import NETWORKS, federation, finished, parser
from benchmarks.untrained import configure
from fedcip.attacks.disguise import disguise
from fedcip_common.kit.kits import ServerSecrets, open_kit
from fedcip_common.ledger import records
from fedcip_common.ledger.file import LEDGER_FILE, LedgerWriter, open_ledger
from harness.federations import final_copy, history, owner, trained

DELIVERIES = 1000


def long_ledger(folder):
    """The run's own records, with as many more deliveries as it takes."""
    kit, past = open_kit(ServerSecrets, folder / "server"), history(folder)
    opening, names = kit.read_ledger(kit.folder).opening, list(past.members)
    more = [
        records.Delivery(client=names[number % len(names)], checkpoint=100 + number, round=1)
        for number in range(DELIVERIES - len(past.deliveries))
    ]
    (kit.folder / LEDGER_FILE).unlink()
    open_ledger(kit.folder, kit.secrets.signing_key, opening, list(past.members.values()))
    writer = LedgerWriter(kit.folder, kit.secrets.signing_key, kit.read_ledger(kit.folder))
    writer.append(
        [*past.cohorts.values(), *past.deliveries, *more, *past.rounds, records.Finishing(), past.closing]
    )


def measure(name, folder):
    copy, hidden = final_copy(folder, "client-01"), folder / "disguised.safetensors"
    weights = disguise(
        safetensors.numpy.load_file(copy), owner(folder).terms.symmetries, np.random.default_rng(0)
    )
    safetensors.numpy.save_file(weights, hidden)
    for kind, suspect in (("as it is", copy), ("disguised", hidden)):
        start = time.monotonic()
        # Through a small process, since a child of this one would count its memory too.
        command = [
            sys.executable,
            "-c",
            TIMED,
            sys.executable,
            "-m",
            "fedcip",
            "trace",
            suspect,
            "--federation",
            folder,
        ]
        lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
        deliveries = len(history(folder).deliveries)
        print(
            f"{name}, {deliveries} deliveries, {kind}: {time.monotonic() - start:.1f} s, "
            f"{lines[-1]}. {lines[1]}"
        )


TIMED = """import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(f"{used.ru_utime + used.ru_stime:.1f} s of CPU, {used.ru_maxrss / 1024:.0f} MiB")
"""


def main():
    options = parser(__doc__)
    options.add_argument("--model", default="resnet18", help="of the run with the long ledger")
    options.add_argument("--large", default="benchmarks.deep:m100", help="a model that gets one round")
    arguments = options.parse_args()
    measure("mlp", federation(arguments, "mlp", 0, **NETWORKS["mlp"]))
    with tempfile.TemporaryDirectory() as scratch:
        config = configure(Path(scratch), arguments.large, clients=3, cohort=3, rounds=1)
        measure(arguments.large, finished(config, Path(scratch, "run")))
    with tempfile.TemporaryDirectory() as scratch:
        folder = trained(
            Path(scratch),
            task={"model": arguments.model},
            federation={"rounds": 2},
            simulation={"keep-received": False},
        )
        long_ledger(folder)
        measure(arguments.model, folder)


if __name__ == "__main__":
    main()

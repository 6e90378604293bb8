"""Feeds damaged uploads, checkpoints and ledgers to their parsers, under a cap on memory.

python -m benchmarks.fuzz [--uploads 100000] [--files 20000]

Any outcome but a refusal or a sound result ends the run with its traceback.
"""

import argparse
import json
import random
import resource
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import psutil

from fedcip_common.ckks.ciphertext import Ciphertext
from fedcip_common.ckks.public import check_upload, summed
from fedcip_common.ckks.secret import CkksKey
from fedcip_common.errors import InputError
from fedcip_common.kit.checkpoints import checkpoint_path, load_checkpoint
from fedcip_common.kit.handover import hand_over
from fedcip_common.ledger.file import HEAD_FILE, LEDGER_FILE
from fedcip_common.model.layout import blocks_of
from harness.federations import owner, trained
from harness.fuzzing import mutated, mutated_lines

HEADROOM = 64 * 2**20


def uploads(count, rng):
    key = CkksKey.generate()
    total = Ciphertext.of(key.encrypt(np.arange(1000), blocks_of(1000)))
    blocks, outcomes, resident = [total.blocks[0], *summed([total])], Counter(), []
    for number in range(count):
        try:
            check_upload(upload := Ciphertext.of([mutated(rng.choice(blocks), rng)]), 1)
            total = Ciphertext.of(summed([total, upload]))
            outcomes["summed"] += 1
        except ValueError:
            outcomes["refused"] += 1
        if number % -(-count // 10) == 0 or number == count - 1:
            resident.append(round(psutil.Process().memory_info().rss / 2**20))
    return outcomes, resident


def files(path, read, damage, count, rng):
    """What is not refused must read as the sound file does."""
    content, sound, outcomes = path.read_bytes(), read(), Counter()
    for _ in range(count):
        path.write_bytes(damage(content, rng))
        try:
            assert read() == sound
            outcomes["unchanged"] += 1
        except InputError:
            outcomes["refused"] += 1
    path.write_bytes(content)
    return outcomes


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--uploads", type=int, default=100_000)
    parser.add_argument("--files", type=int, default=20_000)
    options, rng = parser.parse_args(arguments), random.Random(0)
    with tempfile.TemporaryDirectory() as name:
        folder = trained(Path(name))
        kit, server, sent = owner(folder), folder / "server", folder / "handover"
        last = hand_over(server, sent).history.head
        cap = psutil.Process().memory_info().vms + HEADROOM
        resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
        results = dict(zip(("uploads", "resident MiB"), uploads(options.uploads, rng), strict=True))
        for label, place in (("checkpoint", server), ("wrapped checkpoint", sent)):
            results[label] = files(
                checkpoint_path(place, last.number),
                lambda place=place: load_checkpoint(place, last, kit.secrets.signing_key).digest,
                mutated,
                options.files,
                rng,
            )
        for file, damage in ((LEDGER_FILE, mutated_lines), (HEAD_FILE, mutated)):
            results[file] = files(
                server / file, lambda: kit.read_ledger(server).head, damage, options.files, rng
            )
    print(json.dumps(results))


if __name__ == "__main__":
    main()

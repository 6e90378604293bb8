"""How many labels it takes to name a leaker who serves its copy, and what innocents score.

python -m benchmarks.probing mlp cnn
python -m benchmarks.probing resnet --data-dir IMAGES
python -m benchmarks.probing lora --data-dir REVIEWS --suspects as-it-is
python -m benchmarks.probing mlp --suspects --innocents 10000 --cost
"""

import resource
import tempfile
import time
from collections import defaultdict
from functools import cache
from pathlib import Path
from statistics import median

import numpy as np
import torch

import fedcip
from benchmarks.federations import NETWORKS, federation, parser
from benchmarks.innocents import print_tail
from benchmarks.tasks import TASKS, finished_task, tokenise
from fedcip.attacks import edits
from fedcip.attacks.attacker import Attacker
from fedcip.attacks.served import Served
from fedcip.provisioning import stored_config
from fedcip_tracer.evidence import open_evidence
from harness.federations import owner
from harness.leaks import behind_jpeg, sometimes_random

LEAKERS = [f"client-0{number}" for number in range(5)]


class Stage:
    def __init__(self, arguments, task, seed):
        is_plain = task in NETWORKS
        self.folder = (
            federation(arguments, task, seed, **NETWORKS[task])
            if is_plain
            else finished_task(arguments, task, seed)
        )
        self.evidence, config = open_evidence(self.folder), stored_config(self.folder / "owner")
        self.attacker = Attacker(owner(self.folder), self.evidence, config, LEAKERS[0], seed)
        self.copy = self.attacker.final_copy(LEAKERS[0])
        if task in ("lora", "transformer"):
            texts = fedcip.text.read(next(Path(arguments.data_dir).glob("test.csv*"))).texts[::50]
            self.served = Served(self.attacker, self.evidence, np.array(texts, object), tokenise)
        else:
            self.served = Served.of(self.attacker, self.evidence)

    def edited(self, edit, *arguments):
        return self.served.labels(edit(self.copy, *arguments))

    def wrapped(self, before=lambda x: x, after=lambda labels: labels):
        predict = self.served.labels(self.copy)
        return lambda x: after(predict(before(x)))

    def in_bfloat16(self):
        model = self.attacker.new_model().eval()
        model.load_state_dict(self.attacker.loaded(self.copy).state_dict())
        return lambda x: model.bfloat16()(x.bfloat16()).argmax(1)

    def sampled(self):
        model = self.attacker.loaded(self.copy).eval()
        return lambda x: model(x).softmax(1).multinomial(1)[:, 0]


SUSPECTS = {
    "as-it-is": lambda stage: stage.wrapped(),
    "swapped": lambda stage: stage.wrapped(after=lambda labels: labels ^ 1),
    "int8": lambda stage: stage.edited(edits.quantise, 8),
    "4-bits": lambda stage: stage.edited(edits.quantise, 4),
    "half-pruned": lambda stage: stage.edited(edits.prune, 0.5),
    "bfloat16": Stage.in_bfloat16,
    "jpeg": lambda stage: stage.wrapped(before=behind_jpeg),
    "randomised": lambda stage: stage.wrapped(after=lambda labels: sometimes_random(labels, 10)),
    "sampled": Stage.sampled,
    "average-5": lambda stage: stage.served.labels(edits.average([*map(stage.attacker.final_copy, LEAKERS)])),
    "fine-tuned": lambda stage: stage.edited(stage.attacker.fine_tune, None, 5),
    "distilled": lambda stage: stage.edited(stage.attacker.distil, 5),
    "yes-or-no": lambda stage: stage.wrapped(after=lambda numbers: (numbers[:, 0] > 0).long()),
}
"""The last is for a model with one output."""


def at_random(x):
    return torch.randint(10, (len(x),))


def leakers(arguments, task):
    looks = defaultdict(list)
    for seed in range(arguments.seeds):
        stage = Stage(arguments, task, seed)
        for name in arguments.suspects:
            budget = arguments.slow_queries if name == "fine-tuned" else arguments.queries
            looks[name].append(stage.served.look(SUSPECTS[name](stage), budget))
            looks[name][-1].direction.clear()
    print(f"\n| {task} | Named | Labels: median, most | Lowest leaker | Highest innocent |\n{'|---' * 5}|")
    for name, runs in looks.items():
        guilty, counts = set(LEAKERS if name == "average-5" else LEAKERS[:1]), [each.answers for each in runs]
        scores = [pair for each in runs for pair in each.scores.z.items()]
        print(
            f"| `{name}` | {sum(each.above() == guilty for each in runs)} of {len(runs)} "
            f"| {median(counts):,.0f}, {max(counts):,} | {min(z for n, z in scores if n in guilty):.1f} "
            f"| {max((z for n, z in scores if n not in guilty), default=0):.1f} |",
            flush=True,
        )


def innocents(arguments, task, queries=64):
    """Whole probings, of an unrelated model, a constant, a random one and a member's copy in turn."""
    stage, unrelated = Stage(arguments, task, 0), Stage(arguments, task, 1).wrapped()
    members, rng, scores, named = list(stage.evidence.ledger.history.members), np.random.default_rng(0), [], 0
    final_copy = cache(stage.attacker.final_copy)
    for number in range(arguments.innocents):
        member = members[number // 4 % len(members)] if number % 4 == 3 else None
        constant = int(rng.integers(10))
        others = unrelated, lambda x, label=constant: [label] * len(x), at_random
        suspect = stage.served.labels(final_copy(member)) if member else others[number % 4]
        look = stage.served.look(suspect, queries)
        named += len(look.above() - {member})
        scores += [z for name, z in look.scores.z.items() if name != member]
    print(f"{arguments.innocents} probings of {queries} labels: {named} innocents named")
    print_tail(np.array(scores), 1)


def cost(arguments, task):
    """Through `fedcip.probe`, of a suspect that takes no time and is never named."""
    stage = Stage(arguments, task, 0)
    with tempfile.TemporaryDirectory() as out:
        start = time.process_time()
        options = {"federation": stage.folder, "data": stage.served.samples, "queries": 1000, "out": out}
        fedcip.probe(at_random, say=lambda line: None, **options)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        print(f"{task}: 1,000 probes take {time.process_time() - start:.1f} s of CPU, and {peak:.0f} MiB")


def main():
    options = parser(__doc__)
    options.add_argument("tasks", nargs="+", choices=["mlp", *TASKS])
    options.add_argument("--suspects", nargs="*", choices=SUSPECTS, default=[*SUSPECTS][:-1])
    options.add_argument("--queries", type=int, default=10_000)
    options.add_argument("--slow-queries", type=int, default=100_000, help="after fine-tuning")
    options.add_argument("--innocents", type=int, default=0)
    options.add_argument("--cost", action="store_true")
    arguments = options.parse_args()
    for task in arguments.tasks:
        for part, is_wanted in (
            (cost, arguments.cost),
            (leakers, arguments.suspects),
            (innocents, arguments.innocents),
        ):
            if is_wanted:
                part(arguments, task)


if __name__ == "__main__":
    main()

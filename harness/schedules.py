"""Real federations with dropouts, restores, changes of members and successors, and leaks mixed from them."""

import contextlib
import shutil
from collections import Counter, defaultdict

import numpy as np
import safetensors.numpy
from flwr.app import MessageType

from fedcip.owner import decisions, membership
from fedcip.testing import round_of, run, unreachable
from fedcip_common.errors import RunStoppedError
from fedcip_tracer.audit import Auditor
from fedcip_tracer.evidence import open_scope
from harness.federations import Crash, final_copy, history, make, received, restore
from harness.leaks import in_memory

CLEAR = 2
"""A score is clear if it passes the threshold, and is this many times any innocent's."""


class Story:
    """Every model that each member was sent, in a federation and perhaps in its successor."""

    def __init__(self, root, rng, **tables):
        self.rng, self.held, self.events = rng, defaultdict(list), Counter()
        names = [f"m{number}" for number in range(9)]
        self.folders = [self._troubled(root / "first", None, names[:6], tables)]
        if rng.random() < 0.5:
            self.events["successors"] += 1
            self.folders.append(
                self._troubled(root / "second", self.folders[0], rng.sample(names, 6), tables)
            )
        self.auditor = Auditor(open_scope([rng.choice(self.folders)]))

    def _troubled(self, folder, after, names, tables):
        rng, backup = self.rng, folder / "backup"
        settings = {"clients": names, "fraction": 0.6, "rounds": 8, "cycle-rounds": rng.randint(1, 3)}
        make(folder, after=after, **tables | {"federation": settings})

        def tamper(name, request, respond):
            if request.metadata.message_type == MessageType.QUERY:
                return respond(request)
            luck, is_training = rng.random(), round_of(request)
            if is_training and luck < 0.04:
                self.events["dropouts"] += 1
                return unreachable(request)
            reply = respond(request)
            path = (
                max(received(folder, name), key=lambda each: each.stat().st_mtime_ns) if is_training else None
            )
            self.held[name].append(
                (not is_training, safetensors.numpy.load_file(path or final_copy(folder, name)))
            )
            if luck > 0.93:
                raise Crash
            return unreachable(request) if is_training and luck < 0.08 else reply

        restores = 0
        while not history(folder).closing:
            with contextlib.suppress(Crash, RunStoppedError):
                run(folder, tamper)
            if history(folder).restored:
                decisions.proceed(folder)
            elif backup.exists() and restores < 2 and rng.random() < 0.6:
                restores += 1
                restore(backup, folder / "server")
            elif not history(folder).final:
                shutil.rmtree(backup, ignore_errors=True)
                shutil.copytree(folder / "server", backup)
                self._change_members(folder)
        self.events["gaps"] += history(folder).branch
        return folder

    def _change_members(self, folder):
        luck, active = self.rng.random(), history(folder).active
        if luck < 0.25 and not list(folder.glob("owner/orders/*revoked*")):
            membership.revoke(folder, None, self.rng.choice(active))
            self.events["revocations"] += 1
        elif luck > 0.75 and not (folder / "clients" / "late").exists():
            membership.enrol(folder, None, "late")
            self.events["enrolments"] += 1

    def mix(self):
        """The leakers, whose final copies went in, and the file."""
        rng = self.rng
        leakers = rng.sample(sorted(self.held), rng.randint(1, 3))
        sent = [(name, *each) for name in leakers for each in self._some_of(name)]
        models, draw = [weights for _, _, weights in sent], np.random.default_rng(rng.getrandbits(32))
        shares = draw.dirichlet(np.full(len(models), rng.choice([1, 100])))
        how = rng.choice(["average", "average", "layers", "rows", "weights"])
        mixed = {}
        for name, first in models[0].items():
            stack = np.stack([each[name] for each in models])
            if how == "average":
                mixed[name] = np.tensordot(shares, stack, 1).astype(first.dtype)
            else:
                shape = {"layers": (), "rows": first.shape[:1], "weights": first.shape}[how]
                choice = draw.choice(len(models), shape + (1,) * (first.ndim - len(shape)), p=shares)
                mixed[name] = np.take_along_axis(stack, np.broadcast_to(choice, first.shape)[None], 0)[0]
        return set(leakers), {name for name, is_final, _ in sent if is_final}, in_memory(mixed)

    def _some_of(self, name):
        training = [each for each in self.held[name] if not each[0]]
        pool = training if training and self.rng.random() < 0.7 else self.held[name]
        return self.rng.sample(pool, min(len(pool), self.rng.choice([1, 1, 2, 3])))


def faults_of(report, leakers, finals):
    """The promises that this verdict on a mix breaks."""
    leak, thresholds = report.leaks[0], report.thresholds
    if not set(report.accused) <= finals:
        yield "someone whose final copy is not in it is named"
    if report.verdict == "sole-suspect" and report.candidates[0] not in leakers:
        yield "an innocent is the sole suspect"
    if not leakers & set(report.candidates):
        yield "no leaker is a candidate"
    for scores, threshold in (
        (leak.training_scores, thresholds.training_score),
        (leak.final_scores, thresholds.final_score),
    ):
        innocent = max((score for name, score in scores.items() if name not in leakers), default=0)
        clear = {name for name in leakers if scores.get(name, 0) > max(threshold + 0.01, CLEAR * innocent)}
        if not clear <= set(report.candidates):
            yield "a leaker with a clear score is no candidate"
        if len(clear) > 1 and not (leak.mixed and ("mix" in report.summary)):
            yield "a mix is not called one"

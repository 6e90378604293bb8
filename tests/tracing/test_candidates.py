"""A lone leaker is always among the candidates, on real runs with every kind of mishap."""

import contextlib
import random
import shutil

import numpy as np
import pytest
import safetensors.numpy

from fedcip.attacks.edits import erase_marks
from fedcip.testing import round_of, run, unreachable
from fedcip_common.errors import RunStoppedError
from fedcip_common.watermark.marks import regions
from fedcip_tracer.evidence import Scope, open_evidence
from fedcip_tracer.examiner import Examiner
from fedcip_tracer.suspect.loading import load_suspect
from fedcip_tracer.verdicts import judge
from harness.federations import Crash, final_copy, history, make, received, trace
from tests.support.models import TINY


def troubled_run(folder, rng):
    """Clients drop out before and after training, and the server crashes. Returns hand-overs on the way."""
    handovers = []

    def tamper(name, request, respond):
        if not round_of(request):
            return respond(request)
        luck = rng.random()
        if luck < 0.08:
            return unreachable(request)
        reply = respond(request)
        if luck < 0.12:
            handovers.append(shutil.copytree(folder / "server", folder / f"handover-{len(handovers)}"))
            raise Crash
        return unreachable(request) if luck < 0.2 else reply

    while not history(folder).closing:
        with contextlib.suppress(Crash, RunStoppedError):
            run(folder, tamper)
    return handovers


@pytest.mark.parametrize("seed", range(12))
def test_a_lone_leaker_is_always_a_candidate(tmp_path, monkeypatch, seed):
    rng, length = random.Random(seed), seed % 3 + 1
    watermark = {"fingerprint": seed % 2 == 0, "bits": 80} | (
        {"alpha": 0.2, "beta": 1} if seed % 4 > 1 else {}
    )
    schedule = {"clients": 8, "rounds": 12, "cycle-rounds": length}
    folder = make(tmp_path, task=TINY, federation=schedule, watermark=watermark)
    handovers = troubled_run(folder, rng)

    narrowed = 0
    for handover in [folder / "server", *rng.sample(handovers, min(1, len(handovers)))]:
        evidence = open_evidence(folder, handover)
        examiner, terms = Examiner(evidence), evidence.terms
        positions = regions(evidence.secret.region_key, terms.layout, 80, 8)
        for leaker in rng.sample(sorted(evidence.ledger.history.members), 4):
            held = [*received(folder, leaker), final_copy(folder, leaker)]
            plain = [examiner.examine(load_suspect(path)) for path in held]
            erased = []
            for path in rng.sample(held, min(3, len(held))):
                some = positions[rng.sample(range(8), rng.randint(1, 8))].ravel()
                weights = erase_marks(
                    safetensors.numpy.load_file(path), terms.layout, some, np.random.default_rng(seed)
                )
                safetensors.numpy.save_file(weights, tmp_path / "erased")
                erased.append(examiner.examine(load_suspect(tmp_path / "erased")))
            firsts = [each for each in plain[:-1] if (int(each.name[6:10]) - 1) % length == 0]
            for leaks in (firsts, plain[:-1], plain, erased, *([each] for each in plain + erased)):
                report = judge(Scope((evidence,)), [[each] for each in leaks])
                assert report.verdict == "no-evidence" or leaker in report.candidates, report.summary
                assert report.accused in ((), (leaker,))
                narrowed += 0 < len(report.candidates) < 8
    assert narrowed


def test_each_leak_shows_its_cycle_and_narrows_the_candidates(marks_only):
    past = history(marks_only)
    leaker = max(past.members, key=lambda name: len(received(marks_only, name)))
    leaks = [path for path in received(marks_only, leaker) if path.stem != "round-0001"]
    report = trace(marks_only, *leaks)
    assert [(leak.cycle, leak.wmdacc) for leak in report.leaks] == [(int(path.stem[6:]), 1) for path in leaks]
    for leak in report.leaks:
        assert set(past.cohorts[leak.cycle].drawn) <= set(leak.candidates)
    assert set(report.candidates) == set.intersection(*(set(leak.candidates) for leak in report.leaks))
    assert leaker in report.candidates and len(report.candidates) < 10 and report.accused == ()


def test_without_fingerprints_the_final_model_is_ours_and_could_be_anyones(marks_only):
    report = trace(marks_only, final_copy(marks_only, "client-00"))
    assert (report.verdict, len(report.candidates)) == ("narrowed", 10)

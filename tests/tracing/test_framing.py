"""Training feeds each client's fingerprints back into the aggregate. No member can turn that on another."""

import pytest

from fedcip_tracer.evidence import Scope, open_evidence
from fedcip_tracer.examiner import Examiner
from fedcip_tracer.measurement import Measurement, Scores
from fedcip_tracer.verdicts import judge
from harness.federations import trained
from harness.leaks import framing_attempts, in_memory


@pytest.mark.parametrize(
    "training",
    [
        {"weight-decay": 0.02, "epochs": 3},
        {"optimizer": "adam", "learning-rate": 0.001, "weight-decay": 0.005},
    ],
)
def test_crafted_models_never_point_at_an_innocent(tmp_path, training):
    folder = trained(
        tmp_path,
        task={"partition": "dirichlet", "concentration": 0.05},
        federation={"clients": 4, "fraction": 1, "rounds": 10},
        training=training,
    )
    evidence = open_evidence(folder)
    examiner, found = Examiner(evidence), 0
    joined = evidence.ledger.history.joined
    for leaker in sorted(joined, key=lambda name: joined[name].samples)[:2]:
        for attempt, weights in framing_attempts(folder, leaker, evidence.initial):
            report = judge(Scope((evidence,)), [[examiner.examine(in_memory(weights))]])
            assert report.accused in ((), (leaker,)), attempt
            assert report.verdict == "no-evidence" or leaker in report.candidates, attempt
            assert {each.member for each in report.leaks[0].sources} <= {leaker}, attempt
            if "final copy, x" in attempt:
                assert report.candidates == (leaker,), attempt
            found += report.candidates == (leaker,)
    assert found > 10


@pytest.mark.parametrize(
    ("positive", "negative", "candidates"),
    [
        ((21, 14, 16), (57, 9, 1), 1),  # The traces in a difference of one member's models.
        ((21, 14, 16), (2, 1, 1), 3),  # A mix.
        ((0, 40, 40), (100, 0, 0), 3),  # A mix, from which the first member's model was taken away.
        ((0, 0, 0), (100, 0, 0), 0),  # What training feeds back.
    ],
)
def test_a_faint_score_is_dropped_only_beside_a_member_who_is_found(
    federation, positive, negative, candidates
):
    names = ("client-00", "client-01", "client-02")
    z, below = (dict(zip(names, each, strict=True)) for each in (positive, negative))
    measured = Measurement("leak", "0" * 64, training=Scores(z, 100, below))
    assert judge(Scope((open_evidence(federation),)), [[measured]]).candidates == names[:candidates]

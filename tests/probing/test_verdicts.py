"""Who is named from answers, and what an audit makes of a transcript."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch

from fedcip.attacks import edits
from fedcip.probing import looks, prober
from fedcip_common.bound import score_threshold
from fedcip_common.errors import InputError
from fedcip_common.randomness import seeded
from fedcip_tracer import patterns, transcripts
from fedcip_tracer.bundle.archive import read_bundle
from fedcip_tracer.bundle.disclosure import write_disclosure
from fedcip_tracer.evidence import open_evidence
from fedcip_tracer.measurement import Scores
from fedcip_tracer.suspect.loading import load_suspect
from harness.federations import final_copy, owner, trace
from harness.leaks import served, sometimes_random
from harness.service import in_thread

ORDER = torch.tensor([3, 1, 4, 0, 5, 9, 2, 6, 8, 7])


def best_three(logits):
    return [
        [
            {"label": f"LABEL_{index}", "score": score}
            for score, index in zip(*map(torch.Tensor.tolist, row.topk(3)), strict=True)
        ]
        for row in logits.softmax(1)
    ]


ANSWERS = {
    "labels": lambda logits: logits.argmax(1),
    "other names": lambda logits: ["jihgfedcba"[each] for each in logits.argmax(1)],
    "another order": lambda logits: ORDER[logits.argmax(1)].numpy(),
    "one in twenty at random": lambda logits: sometimes_random(logits.argmax(1), 10),
    "often unsure": lambda logits: [
        int(row.argmax()) if hash(float(row[0])) % 4 else "unsure" for row in logits
    ],
    "logits in another order": lambda logits: logits[:, ORDER].bfloat16(),
    "rounded probabilities": lambda logits: (logits / 2).softmax(1).round(decimals=2).tolist(),
    "the best three": best_three,
}


def transcript_of(report, federation):
    return transcripts.read_transcript(load_suspect(Path(report.leaks[0].name)), owner(federation).terms)


@pytest.mark.parametrize("kind", ANSWERS)
def test_a_served_copy_is_named_however_it_answers(probe, model, federation, kind):
    report = probe(lambda x: ANSWERS[kind](model(x)))
    assert (report.verdict, report.accused, report.leaks[0].kind) == ("named", ("client-07",), "probes")
    assert len(transcript_of(report, federation).record.answers) < 3000


def test_a_transcript_still_names_its_leaker_beside_dozens_of_other_files(probe, model, federation, tmp_path):
    copy = safetensors.numpy.load_file(final_copy(federation, "client-01"))
    others = [tmp_path / f"{number}.safetensors" for number in range(30)]
    for number, path in enumerate(others):
        safetensors.numpy.save_file(copy, path, {"number": str(number)})
    alone = probe(lambda x: model(x).argmax(1))
    together = trace(federation, Path(alone.leaks[0].name), *others)
    assert together.accused == ("client-01", "client-07")
    assert together.thresholds.final_score < score_threshold(looks.ROOM * 10 * transcripts.LOOKS, 1e-6)


def test_a_copy_with_a_tenth_of_its_weights_left_is_named(probe, federation):
    model = served(federation, "client-07")
    weights = edits.prune({name: each.numpy() for name, each in model.state_dict().items()}, 0.9)
    model.load_state_dict({name: torch.tensor(each) for name, each in weights.items()})
    assert probe(lambda x: model(x).argmax(1), queries=10_000).accused == ("client-07",)


def test_all_who_averaged_their_copies_are_named(probe, federation):
    names = ("client-01", "client-04", "client-08")
    mean = edits.average([safetensors.numpy.load_file(final_copy(federation, name)) for name in names])
    assert probe(served(federation, mean)).accused == names


@pytest.mark.parametrize("kind", ["constant", "random", "unrelated", "owner's"])
def test_nobody_is_named_for_what_is_no_members_copy(probe, federation, marks_only, kind):
    suspect = {
        "constant": lambda x: ["7"] * len(x),
        "random": lambda x: torch.rand(len(x), 10),
        "unrelated": served(marks_only, "client-07"),
        "owner's": served(federation, open_evidence(federation).owners_copy),
    }[kind]
    report = probe(suspect, queries=300)
    assert report.verdict == "no-evidence" and "More queries" in report.basis
    assert report.thresholds.final_score == score_threshold(10 * transcripts.LOOKS, 1e-6)


def test_the_probes_owe_nothing_to_the_patterns(probe, model, monkeypatch):
    def asked():
        seen = []
        with seeded(0):
            probe(lambda x: seen.append(x) or model(x).argmax(1), queries=64, bound=1e-100)
        return torch.cat(seen)

    first = asked()
    monkeypatch.setattr(patterns.PatternSearch, "along", lambda *_: Scores({"client-00": 5.0}, 640))
    assert torch.equal(first, asked())


def test_a_model_dressed_as_a_transcript_is_still_traced(probe, model, federation, tmp_path):
    genuine = safetensors.numpy.load_file(probe(model).leaks[0].name)
    dressed = genuine | safetensors.numpy.load_file(final_copy(federation, "client-02"))
    safetensors.numpy.save_file(dressed, tmp_path / "dressed")
    assert trace(federation, tmp_path / "dressed").accused == ("client-02",)


@pytest.mark.parametrize("tensor", [transcripts.FORMAT, "signature", "probes", "direction"])
def test_an_edited_transcript_is_not_examined(probe, model, federation, tmp_path, tensor):
    tensors = safetensors.numpy.load_file(probe(model).leaks[0].name)
    tensors[tensor][9] ^= 1
    safetensors.numpy.save_file(tensors, tmp_path / "edited")
    with pytest.raises(InputError, match="lacks the signature"):
        trace(federation, tmp_path / "edited")


def test_an_arbiter_works_a_transcript_through_and_sees_a_forged_direction(
    probe, model, federation, fedcip, tmp_path
):
    report, kit = probe(lambda x: model(x).argmax(1)), owner(federation)
    genuine, evidence = transcript_of(report, federation), open_evidence(federation)
    assert all(
        np.allclose(values, genuine.direction[name], atol=1e-5)
        for name, values in prober.replayed("mlp", None, genuine, evidence).items()
    )
    framed = safetensors.numpy.load_file(final_copy(federation, "client-02"))
    direction = {name: framed[name] - evidence.owners_copy[name] for name in genuine.direction}
    forged = dataclasses.replace(genuine, direction=direction)
    (tmp_path / "forged").write_bytes(forged.signed(kit.terms, kit.secrets.signing_key))

    with in_thread(federation, tmp_path / "store") as tracer:
        for path, accused, status in (
            (Path(report.leaks[0].name), "client-07", 0),
            (tmp_path / "forged", "client-02", 1),
        ):
            case, bundle, secret = (
                tracer.open_case(),
                tmp_path / f"{status}.zip",
                tmp_path / f"{status}.secret",
            )
            assert tracer.add(case, path)["report"]["accused"] == [accused]
            bundle.write_bytes(tracer.get(f"/api/cases/{case}/bundle").content)
            write_disclosure(secret, read_bundle(bundle), [federation], [])
            given = (
                "tracer",
                "verify",
                bundle,
                path,
                "--disclosure",
                secret,
                "--commitment",
                kit.secrets.commitment.hex(),
            )
            assert json.loads(fedcip(*given, "--json"))["on_the_owners_word"] == [accused]
            printed = fedcip(*given, "--model", "mlp", expect=status)
            assert ("give client-02 a score of only" in printed) == bool(status)


def test_a_federation_without_fingerprints_is_refused(probe, model, marks_only):
    with pytest.raises(InputError, match="no fingerprints"):
        probe(model, federation=marks_only)


def test_attacks_are_reported_from_labels_too(fedcip, federation):
    printed = fedcip("attack", "--federation", federation, "--only", "quantise-8", "--queries", 3000)
    assert "from labels alone" in printed and "named, 1 of 1: " in printed

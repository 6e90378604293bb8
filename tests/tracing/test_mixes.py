"""Whatever befalls a federation, and whatever one to three members make of their models, no innocent pays."""

import random

import pytest
import safetensors.numpy
import safetensors.torch
import torch

from fedcip.attacks.edits import average
from harness.federations import final_copy, history, received, trace
from harness.schedules import Story, faults_of


@pytest.mark.parametrize("seed", range(6))
def test_no_mix_points_at_an_innocent(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    story, traced = Story(tmp_path, rng, training={"weight-decay": 0.02 * (seed % 2)}), 0
    for _ in range(25):
        leakers, finals, suspect = story.mix()
        report = story.auditor.audit([suspect])
        assert not list(faults_of(report, leakers, finals)), (leakers, report.summary)
        traced += bool(report.leaks[0].sources)
    assert traced >= 20


def saved(path, weights):
    safetensors.numpy.save_file(weights, path)
    return path


def test_models_from_either_side_of_a_cycles_end_are_a_mix_of_both_members(federation, tmp_path):
    cohorts = history(federation).cohorts
    for first in cohorts[2].drawn:
        for second in set(cohorts[3].drawn) - {first}:
            paths = [
                federation / "clients" / name / "received" / f"round-000{number}.safetensors"
                for name, number in ((first, 4), (second, 5))
            ]
            report = trace(
                federation, saved(tmp_path / "mix", average(list(map(safetensors.numpy.load_file, paths))))
            )
            assert (report.verdict, set(report.candidates)) == ("narrowed", {first, second})
            assert report.leaks[0].mixed and "is a mix" in report.summary


def test_a_final_copy_mixed_with_a_training_model_names_one_and_keeps_the_other(federation, tmp_path):
    first, second = history(federation).cohorts[4].drawn[:2]
    models = map(
        safetensors.numpy.load_file, (final_copy(federation, first), received(federation, second)[-1])
    )
    report = trace(federation, saved(tmp_path / "mix", average(list(models))))
    assert (report.accused, set(report.candidates)) == ((first,), {first, second})
    assert f"mixed with a model sent to {second}" in report.summary


def test_the_headline_says_which_files_it_rests_on(federation, marks_only):
    first, second = history(federation).cohorts[4].drawn[:2]
    files = received(federation, first)[-1], final_copy(federation, second), final_copy(marks_only, first)
    report = trace(federation, *files)
    assert (report.accused, report.rests_on) == ((second,), (report.leaks[1].sha256,))
    assert set(report.candidates) == {first, second}
    for words in ("rests on file 2", "File 1 (round-0008.safetensors) points elsewhere", "found in file 3"):
        assert words in report.summary


@pytest.mark.parametrize("form", ["folder", "checkpoint", "renamed"])
def test_two_whole_copies_in_one_suspect_name_both(federation, tmp_path, form):
    names = "client-02", "client-05"
    states = {name: safetensors.torch.load_file(final_copy(federation, name)) for name in names}
    (path := tmp_path / "both").mkdir()
    if form == "folder":
        for name, state in states.items():
            safetensors.torch.save_file(state, path / f"{name}.safetensors")
    elif form == "checkpoint":
        torch.save(states, path := path / "both.pt")
    else:
        torch.save([each for state in states.values() for each in state.values()], path := path / "both.pt")
    report = trace(federation, path)
    assert report.accused == names and "2 copies" in report.leaks[0].notes[-1]


def test_an_untouched_model_is_not_said_to_be_realigned(federation):
    paths = [path for name in history(federation).members for path in received(federation, name)]
    assert not [
        note for leak in trace(federation, *paths).leaks for note in leak.notes if "realigned" in note
    ]

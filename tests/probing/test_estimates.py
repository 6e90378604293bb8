"""The parts between a probe and a direction: sketches of gradients, ties, and the surrogate's steps."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import prune

from fedcip.probing import sketches, surrogate
from fedcip.probing.answers import Meanings
from fedcip.probing.estimate import Estimate
from fedcip.probing.inputs import STYLES, Images
from fedcip.probing.prober import Prober, surrogate_of
from fedcip.probing.pruning import pruned_like
from fedcip.probing.surrogate import Margins, Surrogate, as_given
from fedcip.probing.ties import find_ties
from fedcip_tracer.evidence import open_evidence
from fedcip_tracer.transcripts import Answer
from harness.leaks import served


class Odd(nn.Module):
    """With a layer that is called twice, a weight that is no layer's, and attention with the batch second."""

    def __init__(self):
        super().__init__()
        self.twice, self.positions = nn.Linear(8, 8), nn.Parameter(torch.randn(8, 8))
        self.attention, self.head = nn.TransformerEncoderLayer(8, 2, 16), nn.Linear(8, 4, bias=False)

    def forward(self, x):
        x = self.twice(self.twice(x[:, 0]).tanh()) + self.positions
        return self.head(self.attention(x.transpose(0, 1)).mean(0))


MODELS = {
    "wide and in place": lambda: nn.Sequential(
        nn.Conv2d(1, 96, 3, padding=1, padding_mode="reflect"),
        nn.ReLU(inplace=True),
        nn.Conv2d(96, 96, 3, groups=96),
        nn.Conv2d(96, 100, 3, stride=2),
        nn.Flatten(),
        nn.Linear(400, 300),
        nn.ReLU(inplace=True),
        nn.Linear(300, 4),
    ).to(memory_format=torch.channels_last),
    "odd": Odd,
}


def standing_in(model):
    matrices = [name for name, each in model.named_parameters() if each.ndim > 1]
    return Surrogate(model, {name: 1 + number / 4 for number, name in enumerate(matrices)}, None)


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize(("narrowed", "error"), [(2**30, 0.1), (sketches.NARROWED, 0.3)])
def test_sketches_have_the_inner_products_of_the_gradients(pixels, kind, narrowed, error, monkeypatch):
    """The error is about one over the root of the sketch's length, or of a narrowed layer's channels."""
    monkeypatch.setattr(sketches, "NARROWED", narrowed)
    stand_in, batch = standing_in(MODELS[kind]()), pixels[:12]
    outputs = np.array([[row % 4, (row + 1) % 4] for row in range(12)])
    margins = Margins(batch, outputs, np.tile(np.array([1, -1], np.float32), (12, 1)))
    gradients = [stand_in.gradient(margins.part([row])).values() for row in range(12)]
    whole = np.array([torch.cat([each.flatten() for each in row]) for row in gradients])
    short, gram = stand_in.sketches(margins), whole @ whole.T
    assert np.abs(short @ short.T - gram).max() < error * gram.diagonal().max()


def test_a_model_that_gives_all_noise_one_class_still_has_loud_ties(pixels):
    class Roughness(nn.Linear):
        def forward(self, x):
            return super().forward(x.flatten(1)) * 0 + (x[:, 0, :, 0].mean(1, keepdim=True) - 0.02)

    stand_in, space = standing_in(nn.Sequential(Roughness(64, 1))), Images(pixels, *STYLES[1])
    space.draw = lambda count, rng: rng.integers(100, 256, (count, 1, 8, 8), np.uint8)
    ties = find_ties(stand_in, space, 20, 0.01, np.random.default_rng(0))
    assert len(ties) == 20 and np.abs(stand_in.all_logits(ties)).max() < 0.02


def test_the_surrogate_closes_in_on_the_suspect_although_sketches_err(federation, model, pixels, monkeypatch):
    """Short sketches do at once what the usual ones take ten thousand answers for."""
    for module in (sketches, surrogate):
        monkeypatch.setattr(module, "SKETCH", 509)
    evidence, rng = open_evidence(federation), np.random.default_rng(0)
    estimate = Estimate(
        surrogate_of(served(federation, "client-00"), evidence, None), Meanings(evidence.terms.labels)
    )
    space, widths = Images(pixels, *STYLES[1]), []
    for _ in range(6):
        widths.append(estimate.width(space.draw(8, rng)))
        batch = find_ties(estimate.surrogate, space, 400, widths[-1], rng)
        estimate.take(batch, [Answer(label=str(each)) for each in model(as_given(batch)).argmax(1).tolist()])
    assert widths[-1] < 0.7 * widths[0]


@pytest.mark.parametrize(("shift", "lean"), [(0, 1), (1, 0), (2, 0)])
def test_labels_keep_their_names_under_a_bias_and_lose_them_to_another_order(shift, lean):
    """One probe in ten is clear. On the others, a damaged suspect leans to the second best class."""
    rng, meanings = np.random.default_rng(shift), Meanings("012")
    for number in range(600):
        best, is_tie = int(rng.integers(3)), number % 10 > 0
        logits = np.roll(np.array([9, 8 * is_tie, 0], np.float32), best)
        meanings.observe(Answer(label=str((best + lean * is_tie + shift) % 3)), logits, 1)
    assert meanings.outputs() == {str((each + shift) % 3): each for each in range(3)}


@pytest.mark.parametrize(("share", "by_layer"), [(0.9, False), (0.85, True), (0, False)])
def test_pruning_is_guessed_and_then_the_fingerprint_is_all_that_differs(federation, pixels, share, by_layer):
    suspect, rng = served(federation, "client-07"), np.random.default_rng(0)
    layers = [(each, "weight") for each in suspect.modules() if isinstance(each, nn.Linear)]
    for group in [[each] for each in layers] if by_layer else [layers]:
        prune.global_unstructured(group, prune.L1Unstructured, amount=share)
    owners = surrogate_of(served(federation, "client-00"), open_evidence(federation), None)
    prober, batches = Prober(owners, pixels, "0123456789", rng), []
    for _ in range(8):
        batches.append(batch := prober.draw(32))
        prober.take(batch, [Answer(label=str(each)) for each in suspect(as_given(batch)).argmax(1).tolist()])
    probes = np.concatenate(batches)
    logits = suspect(as_given(probes)).detach().numpy()
    guessed = pruned_like(owners, probes, logits.argmax(1))
    assert (guessed is not None) == (share > 0)
    if guessed:
        margins = Margins.between_best(probes, logits)
        misses = margins.values(logits - guessed.all_logits(probes))
        assert 0.3 < np.std(misses / np.linalg.norm(guessed.sketches(margins), axis=1)) < 2


def test_a_long_probing_ends_on_noisy_probes_alone(federation, model, pixels, monkeypatch):
    monkeypatch.setattr("fedcip.probing.prober.TAKING_TURNS", 700)
    owners = surrogate_of(served(federation, "client-00"), open_evidence(federation), None)
    prober, roughness = Prober(owners, pixels, "0123456789", np.random.default_rng(0)), []
    for _ in range(7):
        batch = prober.draw(150)
        prober.take(batch, [Answer(label=str(each)) for each in model(as_given(batch)).argmax(1).tolist()])
        roughness.append(np.abs(np.diff(batch.astype(float))).mean())
    assert [each > 0.7 * max(roughness) for each in roughness[2:]] == [True, False, True, True, True]


def test_a_few_clear_probes_show_that_two_labels_are_swapped():
    meanings = Meanings("01")
    for number in range(400):
        lead = 9 if number % 25 == 0 else 0.2
        meanings.observe(Answer(label=str(1 - number % 2)), np.roll(np.float32([lead, 0]), number), 1)
    assert meanings.outputs() == {"0": 1, "1": 0}

"""Trains a model, marks it, fingerprints a copy and changes that copy as a leaker might."""

import copy
import warnings
from dataclasses import dataclass

import numpy as np
import torch
from safetensors.numpy import save_file
from sklearn.datasets import load_digits
from torch import nn
from torchvision.models.resnet import BasicBlock

from fedcip.attacks.disguise import disguise
from fedcip.provisioning.layout import describe
from fedcip.provisioning.symmetries.derivation import derive
from fedcip_common.model.layout import Layout
from fedcip_common.model.symmetry import Symmetries
from fedcip_tracer.realign.views import views
from fedcip_tracer.suspect.loading import Suspect
from fedcip_tracer.suspect.stored import Stored


def digits(side=8):
    pixels, labels = load_digits(return_X_y=True)
    images = torch.tensor(pixels / 16, dtype=torch.float32).reshape(-1, 1, 8, 8)
    return nn.functional.interpolate(images, side, mode="bilinear"), torch.tensor(labels)


def small_resnet():
    """ResNet18's own blocks, narrower and in two stages."""
    shortcut = nn.Sequential(nn.Conv2d(16, 48, 1, 2, bias=False), nn.BatchNorm2d(48))
    stem = nn.Conv2d(1, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16), nn.ReLU()
    blocks = BasicBlock(16, 16), BasicBlock(16, 48, 2, shortcut), BasicBlock(48, 48)
    return nn.Sequential(*stem, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(48, 10))


def train(model, data, steps, decay=0.0):
    images, labels = data
    optimiser = torch.optim.Adam(model.train().parameters(), weight_decay=decay)
    for _ in range(steps):
        batch = torch.randint(len(images), (64,))
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
        optimiser.step()
    return model.eval()


def weights_of(model):
    return {name: value.numpy().copy() for name, value in model.state_dict().items()}


def holding(model, weights):
    model = copy.deepcopy(model)
    model.load_state_dict({name: torch.as_tensor(values) for name, values in weights.items()})
    return model.eval()


def in_memory(weights):
    return Suspect(
        "suspect", "", {name: Stored(values.shape, values.view) for name, values in weights.items()}
    )


def rms(values):
    return np.sqrt(np.mean(values**2))


@dataclass
class Leak:
    model: nn.Module
    data: tuple
    layout: Layout
    symmetries: Symmetries
    hidden: np.ndarray
    bits: np.ndarray
    reference: dict
    noise: dict

    @classmethod
    def of(cls, model, data, seed=0, marks=1280):
        rng = np.random.default_rng(seed)
        layout, reference = describe(model), weights_of(model)
        positions = np.concatenate([np.r_[layout.spans[tensor.name]] for tensor in layout.main_carriers])
        hidden, bits = rng.choice(positions, marks, replace=False), rng.choice([-1, 1], marks)
        sizes = {tensor.name: rms(reference[tensor.name]) for tensor in layout.carriers}
        for tensor, inside, indices in layout.locate(hidden):
            reference[tensor.name].flat[indices] = 2 * sizes[tensor.name] * bits[inside]
        noise = {
            each.name: (0.2 * sizes[each.name] * 3**0.5 * rng.uniform(-1, 1, each.shape)).astype(np.float32)
            for each in layout.carriers
        }
        return cls(model, data, layout, derive(model, data[0][:2]), hidden, bits, reference, noise)

    @property
    def copy(self):
        return self.reference | {name: self.reference[name] + noise for name, noise in self.noise.items()}

    @property
    def strengths(self):
        return {name: rms(noise) for name, noise in self.noise.items()}

    def with_hidden(self, weights, values):
        weights = {name: tensor.copy() for name, tensor in weights.items()}
        for tensor, inside, indices in self.layout.locate(self.hidden):
            weights[tensor.name].flat[indices] = values[inside]
        return weights

    def disguised(self, weights, seed=0, **kinds):
        return disguise(weights, self.symmetries, np.random.default_rng(seed), **kinds)

    def undone(self, weights, seed=0):
        """The carriers with a disguise taken off exactly, as only the leaker could."""
        factors = self.disguised({name: np.ones(w.shape) for name, w in self.reference.items()}, seed)
        numbered = {name: np.arange(w.size).reshape(w.shape) * 1.0 for name, w in self.reference.items()}
        numbered, result = self.disguised(numbered, seed), {}
        for name in self.noise:
            result[name] = np.empty_like(self.reference[name])
            result[name].flat[np.rint(numbered[name] / factors[name]).astype(int)] = (
                weights[name] / factors[name]
            )
        return result

    def views(self, suspect):
        suspect = in_memory(suspect) if isinstance(suspect, dict) else suspect
        return views(suspect, self.layout, self.symmetries, self.reference, self.hidden, self.strengths)

    def correlation(self, weights):
        """Of the difference from the owner's copy with the fingerprint, outside the marks."""
        differences, patterns = [], []
        for tensor, _, indices in self.layout.locate(self.hidden):
            if (name := tensor.name) in weights:
                size = rms(self.noise[name])
                differences.append(np.delete(weights[name] - self.reference[name], indices) / size)
                patterns.append(np.delete(self.noise[name], indices) / size)
        return float(np.corrcoef(np.concatenate(differences), np.concatenate(patterns))[0, 1])

    def best(self, suspect):
        return max((self.correlation(view.weights) for view in self.views(suspect).views), default=0.0)

    def agreement(self, weights):
        """The share of the marks' bits that these weights show, among those that they show at all."""
        signs = np.sign(self.layout.gather(weights, self.hidden))
        return float(np.mean((signs == self.bits)[signs != 0]))


def _each_matrix(weights, change):
    return {name: change(values) if values.ndim > 1 else values for name, values in weights.items()}


def pruned(weights, share=0.9):
    return _each_matrix(weights, lambda w: w * (np.abs(w) > np.quantile(np.abs(w), share)))


def quantised(weights, bits=4):
    """With one step for each output channel."""

    def rounded(values):
        step = np.abs(values).max(tuple(range(1, values.ndim)), keepdims=True) / (2 ** (bits - 1) - 1)
        return np.round(values / step) * step

    return _each_matrix(weights, rounded)


def halved(weights):
    return _each_matrix(weights, lambda values: values.astype(np.float16))


def renamed(weights, seed=0):
    """Meaningless names, in a random order."""
    values = list(weights.values())
    return {f"t{i}": values[j] for i, j in enumerate(np.random.default_rng(seed).permutation(len(values)))}


def with_new_head(weights):
    *_, weight, bias = weights
    head = np.random.default_rng(0).normal(0, 0.1, (3, weights[weight].shape[1])).astype(np.float32)
    return weights | {weight: head, bias: np.zeros(3, np.float32)}


def carriers_alone(weights, layout):
    return {tensor.name: weights[tensor.name] for tensor in layout.carriers}


def to_safetensors(weights, path):
    save_file({name: np.ascontiguousarray(values) for name, values in weights.items()}, path)
    return path


def to_onnx(model, example, path):
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, (example,), path, dynamo=False)  # Folds BatchNorm into the convolutions.
    return path

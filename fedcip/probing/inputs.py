"""The legal inputs of a model, made from samples: images, rows of a table, or texts."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy.ndimage import gaussian_filter

from fedcip_common.model.layout import Floats
from fedcip_tracer.transcripts import Form

Batch = NDArray[Any]
"""Inputs along the first axis. Texts are objects, and bytes are pixels."""

STYLES = ((0.11, 0.8, False), (0.02, 3.0, False), (0.22, 0.8, True))
"""Of images: the blur as a share of the side, the noise in standard deviations of the samples, and whether
they are grey. The first needs the fewest answers. Loud probes lie away from the data, where fine-tuning
changes less. The smoothest pass through resizing and JPEG, which keeps less of colour than of brightness."""
LARGEST_SIDE = 36
"""In pixels. A larger image is blurred no further than one of this size."""
MOST_CATEGORIES = 12
"""A column with more values is a quantity."""
WORDS = (6, 60)
"""The shortest and the longest passage."""


class Texts:
    """Passages of the samples, word for word."""

    def __init__(self, samples: Batch) -> None:
        self.samples, self._words = samples, [text.split() for text in samples]

    def draw(self, count: int, rng: np.random.Generator) -> Batch:
        passages = []
        for index in rng.integers(len(self._words), size=count):
            words, length = self._words[index], round(np.exp(rng.uniform(*np.log(WORDS))))
            start = rng.integers(max(len(words) - length, 0) + 1)
            passages.append(" ".join(words[start : start + length]))
        return np.array(passages, object)


class Rows:
    """Every value is one that its column has in some sample. A row's categories all come from one sample, so
    a group of one-hot columns stays one."""

    def __init__(self, samples: Batch) -> None:
        self.samples, self._levels = samples, [np.unique(column) for column in samples.T]
        self._is_category = np.array([len(each) <= MOST_CATEGORIES for each in self._levels])

    def draw(self, count: int, rng: np.random.Generator) -> Batch:
        size, columns = self.samples.shape
        parents = rng.integers(size, size=(count, 1))
        donors = np.where(self._is_category, parents, rng.integers(size, size=(count, columns)))
        return self.samples[np.where(rng.random((count, columns)) < 0.5, parents, donors), np.arange(columns)]

    def between(self, first: Batch, second: Batch, shares: Floats) -> Batch:
        blend = _blend(first, second, shares)
        rows = np.stack([_nearest(*pair) for pair in zip(self._levels, blend.T, strict=True)], 1)
        return np.where(self._is_category, np.where(shares[:, None] < 0.5, first, second), rows)


class Images:
    """Or any other signal, with channels first. Bytes take any value, and other numbers their channel's."""

    def __init__(self, samples: Batch, blur: float, noise: float, is_grey: bool = False) -> None:
        self.samples, self._noise = samples, noise * float(samples.std())
        self._blur = [0, 0, *(blur * min(side, LARGEST_SIDE) for side in samples.shape[2:])]
        self._is_grey = is_grey and is_image(samples)
        self._levels = None if samples.dtype == np.uint8 else [*map(np.unique, samples.swapaxes(0, 1))]

    def draw(self, count: int, rng: np.random.Generator) -> Batch:
        chosen = self.samples[rng.integers(len(self.samples), size=count)].astype(np.float32)
        noise = gaussian_filter(rng.standard_normal(chosen.shape, np.float32), self._blur)
        images = gaussian_filter(chosen, self._blur) + self._noise / noise.std() * noise
        if self._is_grey:
            images[:, :3] = images[:, :3].mean(1, keepdims=True)
        return self._legal(images)

    def between(self, first: Batch, second: Batch, shares: Floats) -> Batch:
        return self._legal(_blend(first, second, shares))

    def _legal(self, values: Floats) -> Batch:
        if self._levels is None:
            return np.rint(values).clip(0, 255).astype(np.uint8)
        return np.stack(
            [_nearest(*pair) for pair in zip(self._levels, values.swapaxes(0, 1), strict=True)], 1
        )


Space = Texts | Rows | Images


def spaces_of(samples: Batch) -> list[Space]:
    """That of the first probes, and any that then take turns in its place."""
    if samples.ndim > 2:
        return [Images(samples, *style) for style in STYLES]
    return [Texts(samples) if samples.dtype == object else Rows(samples)]


def _blend(first: Batch, second: Batch, shares: Floats) -> Floats:
    shares = shares.astype(np.float32).reshape(-1, *[1] * (first.ndim - 1))
    return np.asarray((1 - shares) * first + shares * second)


def _nearest(levels: Batch, values: Floats) -> Batch:
    return levels[np.searchsorted(levels[:-1] + np.diff(levels) / 2, values)]


def is_image(batch: Batch) -> bool:
    return batch.dtype == np.uint8 and batch.ndim == 4 and batch.shape[1] in (1, 3, 4)


def as_image(probe: Batch) -> Image.Image:
    return Image.fromarray(probe[0] if len(probe) == 1 else probe.transpose(1, 2, 0))


def form_of(batch: Batch) -> Form:
    if batch.dtype == object:
        return Form(kind="text")
    return Form(kind="array", dtype=batch.dtype.str, shape=batch.shape[1:])


def packed(batch: Batch) -> bytes:
    return json.dumps(batch.tolist()).encode() if batch.dtype == object else batch.tobytes()


def unpacked(parts: Sequence[bytes], form: Form) -> Batch:
    if form.kind == "text":
        return np.array([text for part in parts for text in json.loads(part)], object)
    return np.frombuffer(bytearray().join(parts), form.dtype).reshape(-1, *form.shape)

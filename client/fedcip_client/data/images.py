"""Reads images from a folder for each class."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
from numpy.typing import NDArray
from PIL import Image, ImageOps

from fedcip_common.errors import InputError
from fedcip_common.files import visible
from fedcip_common.progress_bars import tracked


class ClassFolders(NamedTuple):
    paths: list[Path]
    labels: list[str]
    notes: list[str]


def files_under(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """At any depth, and through links."""
    above |= {folder.resolve()}
    entries = [(each, each.is_dir()) for each in visible(folder)]
    yield from (each for each, is_folder in entries if not is_folder)
    for each, is_folder in entries:
        if is_folder and each.resolve() not in above:
            yield from files_under(each, above)


def is_image(path: Path) -> bool:
    return path.suffix.lower() in _suffixes()


@cache
def _suffixes() -> set[str]:
    unreadable = (
        "BUFR",
        "EPS",
        "GRIB",
        "HDF5",
        "MPEG",
    )  # Pillow only recognises them, or runs another program.
    return {
        suffix
        for suffix, kind in Image.registered_extensions().items()
        if kind in Image.OPEN and kind not in unreadable
    }


def list_class_folders(folder: Path) -> ClassFolders:
    found, entries = ClassFolders([], [], []), visible(folder)
    classes, others = (
        [each for each in entries if each.is_dir()],
        [each for each in entries if not each.is_dir()],
    )
    _require_one_level(folder, classes)
    for each in classes:
        files = list(files_under(each))
        if not (images := [path for path in files if is_image(path)]) and files:
            raise InputError(
                f"The class folder {each} holds no image that Pillow reads, but {files[0].name}."
            )
        found.notes.extend([] if images else [f"The class folder {each.name} is empty."])
        found.paths.extend(images)
        found.labels.extend([each.name] * len(images))
        others += [path for path in files if not is_image(path)]
    if not found.paths:
        raise InputError(f"{folder} must hold a class folder for each label, with images or texts in it.")
    for suffix, count in Counter(path.suffix.lower() for path in others).items():
        example = next(path for path in others if path.suffix.lower() == suffix).relative_to(folder)
        found.notes.append(
            f"Left out of {folder.name}, as no image in a class folder: {count:,} like {example}."
        )
    return found


def _require_one_level(folder: Path, classes: list[Path]) -> None:
    """Folders that all hold the same folders, and no image, are not the classes."""
    inner = [
        {each.name.casefold() if each.is_dir() else is_image(each) for each in visible(path)} - {False}
        for path in classes
    ]
    if inner and len(inner[0]) > 1 and True not in inner[0] and all(each == inner[0] for each in inner):
        raise InputError(
            f"{classes[0]} holds folders and no images, so {folder} seems to be a level too high. Set "
            "task.dataset to the folder that has one for each class, or move the images up."
        )


def read_images(paths: Sequence[Path], size: tuple[int, int] | None) -> NDArray[np.uint8]:
    """In RGB, scaled and cropped to `size` if it is given."""
    shape = (3, *size) if size else read_image(paths[0], None).shape
    if (needed := 2 * len(paths) * int(np.prod(shape))) > psutil.virtual_memory().total:
        raise InputError(
            f"{len(paths):,} images of {shape[2]} x {shape[1]} pixels need {needed / 1e9:.0f} GB, more than "
            "this host has. Lower task.image-size, or read them batch by batch with task.loaders."
        )
    images = np.empty((len(paths), *shape), np.uint8)
    for number, path in enumerate(tracked(paths, "Reading images")):
        if (image := read_image(path, size)).shape != shape:
            raise InputError(f"{path} has another size than {paths[0]}. Set task.image-size.")
        images[number] = image
    return images


def read_image(path: Path, size: tuple[int, int] | None) -> NDArray[np.uint8]:
    try:
        with Image.open(path) as file:
            if size:  # A JPEG decodes several times faster at a fraction of its size.
                file.draft(None, (2 * max(size), 2 * max(size)))
            image = ImageOps.exif_transpose(file)
    except (OSError, SyntaxError, ValueError, EOFError, Image.DecompressionBombError) as error:
        raise InputError(f"Cannot read the image {path}: {error}.") from error
    if image.mode.startswith("I;16"):  # As scans often are. Converting would make all above 255 white.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif image.mode in ("I", "F"):
        raise InputError(f"{path} has pixels of 32 bits, whose range is unknown. Give such data as .npz.")
    image = (_flattened(image) if image.has_transparency_data else image).convert("RGB")
    return np.asarray(ImageOps.fit(image, size[::-1]) if size else image).transpose(2, 0, 1)


def _flattened(image: Image.Image) -> Image.Image:
    """On white, or on black if all that it shows is light."""
    pixels = np.asarray(image := image.convert("RGBA"))
    is_light = pixels[pixels[..., 3] > 0][:, :3].min(initial=255) > 200
    return Image.alpha_composite(Image.new("RGBA", image.size, "black" if is_light else "white"), image)

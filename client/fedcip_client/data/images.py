"""Reads images from a folder for each class."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from fedcip_common.errors import InputError


def read_class_folders(
    folder: Path, size: tuple[int, int] | None
) -> tuple[NDArray[np.uint8], NDArray[np.str_]]:
    """The images in RGB, scaled and cropped to `size` if it is given, and their classes' names."""
    from torchvision.datasets import ImageFolder

    try:
        images = ImageFolder(folder, allow_empty=True)
        found = [(path, label) for path, label in images.samples if not Path(path).name.startswith(".")]
    except OSError as error:
        raise InputError(f"Cannot read the class folders in {folder}: {error}") from error
    if not found:
        raise InputError(f"The class folders in {folder} hold no images.")
    arrays: list[NDArray[np.uint8]] = []
    for path, _ in found:
        arrays.append(read_image(path, size))
        if arrays[-1].shape != arrays[0].shape:
            raise InputError(f"{path} has another size than {found[0][0]}. Set task.image-size.")
    return np.stack(arrays), np.array([images.classes[label] for _, label in found])


def read_image(path: str, size: tuple[int, int] | None) -> NDArray[np.uint8]:
    try:
        with Image.open(path) as file:
            if size:  # A JPEG decodes several times faster at a fraction of its size.
                file.draft(None, (2 * max(size), 2 * max(size)))
            image = ImageOps.exif_transpose(file)
    except (OSError, Image.DecompressionBombError) as error:
        raise InputError(f"Cannot read the image {path}: {error}.") from error
    if image.mode.startswith("I;16"):  # As scans often are. Converting would make all above 255 white.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif image.mode in ("I", "F"):
        raise InputError(f"{path} has pixels of 32 bits, whose range is unknown. Give such data as .npz.")
    image = image.convert("RGB")
    return np.asarray(ImageOps.fit(image, size[::-1]) if size else image).transpose(2, 0, 1)

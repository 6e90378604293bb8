"""Image folders as people have them. Nothing is skipped in silence."""

import numpy as np
import pytest
from PIL import Image

import fedcip
from fedcip.testing import run
from fedcip_client.data.datasets import load_dataset
from fedcip_client.data.images import read_image


def lay_out(root, *patterns):
    """Cats are dark, and all else is light."""
    for pattern in patterns:
        for number in range(6):
            (path := root / pattern.format(number)).parent.mkdir(parents=True, exist_ok=True)
            if path.suffix in (".txt", ".dcm"):
                path.write_text("a caption")
            else:
                Image.new("RGB", (8, 8), (number + (20 if "cat" in pattern.lower() else 220),) * 3).save(path)
    return root


BOTH = ("cat/{}.png", "dog/{}.png")


@pytest.mark.parametrize(
    ("patterns", "sizes", "note"),
    [
        ([f"{part}/{each}" for part in ("Train", "Test") for each in BOTH], (12, 12), None),
        ([f"{part}/{each}" for part in ("training", "valid") for each in BOTH], (12, 12), None),
        (
            [f"{part}/{each}" for part in ("train", "val", "test") for each in BOTH],
            (12, 12),
            "Not used, beside train: val.",
        ),
        ([*(f"train/{each}" for each in BOTH), "test/Cat/{}.png", "test/Dog/{}.png"], (12, 12), None),
        ([*(f"train/{each}" for each in BOTH), "test/{}.png"], (11, 1), "no class folders: test"),
        (
            [*BOTH, ".ipynb_checkpoints/{}.png", "cat/.ipynb_checkpoints/{}.png", "dog/@eaDir/{}.png/t.png"],
            (11, 1),
            None,
        ),
        (["cat/{}.jfif", "cat/{}.gif", "dog/{}.avif", "dog/{}.jp2"], (22, 2), None),
        ([*BOTH, "cat/{}.txt", "dog/{}.txt"], (11, 1), "12 like cat/0.txt"),
    ],
)
def test_the_classes_and_the_splits_are_found(tmp_path, patterns, sizes, note):
    dataset = load_dataset(str(lay_out(tmp_path, *patterns)), None)
    assert [each.lower() for each in dataset.labels] == ["cat", "dog"]
    assert (len(dataset.train), len(dataset.test)) == sizes
    assert all(((part.x.mean((1, 2, 3)) > 128) == part.y).all() for part in (dataset.train, dataset.test))
    assert note in " ".join(dataset.notes) if note else not dataset.notes


@pytest.mark.parametrize(
    ("patterns", "settings", "message"),
    [
        ([f"pets/{each}" for each in BOTH], {}, "a level too high"),
        ([f"{site}/{each}" for site in ("north", "south") for each in BOTH], {}, "a level too high"),
        (["cat/{}.png"], {}, "only the class 'cat'"),
        ([*BOTH, "eel/{}.dcm"], {}, "eel holds no image that Pillow reads"),
        (["train/{}.png", "test/{}.png"], {}, "no folder for each class"),
        ([f"{part}/{each}" for part in ("learn", "test") for each in BOTH], {}, "none for training"),
        (BOTH, {"image_size": 4096}, "Lower task.image-size"),
    ],
)
def test_a_folder_in_doubt_is_refused(tmp_path, patterns, settings, message):
    with pytest.raises(fedcip.InputError, match=message):
        fedcip.check(dataset=lay_out(tmp_path, *patterns), clients=3, **settings)


def test_a_broken_image_is_named(tmp_path):
    path = lay_out(tmp_path, *BOTH) / "cat" / "3.png"
    Image.effect_noise((64, 64), 50).save(path)
    path.write_bytes(path.read_bytes()[:33] + bytes([0, 0, 0, 9]) + path.read_bytes()[37:])
    with pytest.raises(fedcip.InputError, match=r"Cannot read the image .*3\.png"):
        fedcip.check(dataset=tmp_path, image_size=8)


@pytest.mark.parametrize("ink", [0, 255])
def test_a_drawing_on_transparency_is_kept(tmp_path, ink):
    pixels = np.full((8, 8, 4), ink, np.uint8)
    pixels[..., 3] = 255 * np.eye(8)
    Image.fromarray(pixels).save(tmp_path / "a.png")
    assert (read_image(tmp_path / "a.png", None)[0] == np.where(np.eye(8), ink, 255 - ink)).all()


def test_a_member_predicts_on_raw_images_and_loads_its_module(tmp_path):
    options = {"clients": 3, "rounds": 4, "epochs": 5, "learning_rate": 0.1, "image_size": 6}
    run(federation := fedcip.init(tmp_path / "run", dataset=lay_out(tmp_path / "data", *BOTH), **options))
    found = fedcip.predict(
        federation.kit("client-00"), lay_out(tmp_path / "new", "my cat {}.jpg", "sub/{}.bmp")
    )
    assert list(zip(found.file, found.prediction, strict=True))[5:7] == [
        ("my cat 5.jpg", "cat"),
        ("sub/0.bmp", "dog"),
    ]
    assert not fedcip.load_model(federation.kit("client-00")).training

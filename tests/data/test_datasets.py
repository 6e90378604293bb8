import gzip

import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_digits

from fedcip.testing import run
from fedcip_client.data import datasets
from fedcip_client.data.datasets import load_dataset
from fedcip_client.data.partitions import owners
from fedcip_client.data.reading import Reading
from fedcip_client.models import build_model
from fedcip_common.config.models import Share
from fedcip_common.errors import InputError
from harness.federations import final_copy, make, owner, trace, trained

IMAGES = np.random.default_rng(0).integers(256, size=(40, 8, 8, 3), dtype=np.uint8)
LABELS = np.arange(40) % 4


def npz(path, **changes):
    arrays = {"x_train": IMAGES[:30], "y_train": LABELS[:30], "x_test": IMAGES[30:], "y_test": LABELS[30:]}
    np.savez(path, **{name: array for name, array in (arrays | changes).items() if array is not None})
    return str(path)


def test_the_digits_are_those_that_scikit_learn_gives():
    ours, theirs = load_dataset("digits", None).test, load_digits()
    assert np.array_equal(ours.x[:, 0], theirs.images[::5] / 16) and np.array_equal(
        ours.y, theirs.target[::5]
    )


@pytest.mark.parametrize(
    ("model", "shape", "parameters"),
    [("mlp", (1, 28, 28), 199_210), ("cnn", (1, 28, 28), 1_663_370), ("resnet18", (3, 32, 32), 11_173_962)],
)
def test_the_papers_models_have_their_sizes(model, shape, parameters):
    assert sum(each.numel() for each in build_model(model, shape, 10).parameters()) == parameters


@pytest.mark.parametrize("partition", ["iid", "labels", "dirichlet"])
@pytest.mark.parametrize("clients", [3, 10, 200])
def test_every_client_gets_samples_and_the_seed_decides_which(partition, clients):
    labels, share = np.arange(5000) % 10, Share(index=0, of=clients, partition=partition, concentration=0.05)
    first = owners(labels, share, 1)
    assert set(first) == set(range(clients))
    assert np.array_equal(first, owners(labels, share, 1)) and not np.array_equal(
        first, owners(labels, share, 2)
    )
    if partition == "labels":
        assert {np.unique(labels[first == client]).size for client in range(clients)} <= {2, 3, 4, 5}


@pytest.mark.parametrize(("place", "suffix"), [(".", ".gz"), ("MNIST/raw", "")])
def test_mnist_is_read_as_publishers_and_torchvision_lay_it_out(tmp_path, place, suffix):
    (tmp_path / place).mkdir(parents=True, exist_ok=True)
    for part in ("train", "t10k"):
        for kind, array in (("images-idx3", IMAGES[..., 0]), ("labels-idx1", LABELS.astype(np.uint8))):
            content = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes()
            (tmp_path / place / f"{part}-{kind}-ubyte{suffix}").write_bytes(
                gzip.compress(content) if suffix else content
            )
    dataset = load_dataset("mnist", str(tmp_path))
    assert np.array_equal(dataset.test.x[:, 0], IMAGES[..., 0]) and np.array_equal(dataset.train.y, LABELS)


def test_class_folders_keep_the_federations_label_order(tmp_path):
    for index, (image, label) in enumerate(zip(IMAGES, LABELS, strict=True)):
        folder = tmp_path / ("train" if index < 32 else "test") / "bdfh"[label]
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / f"{index:02}.PNG")
    (folder / "._39.PNG").write_bytes(b"what a Mac leaves behind")
    dataset = load_dataset(str(tmp_path), None).in_order(tuple("abcdefgh"))
    assert np.array_equal(dataset.train.x[0], IMAGES[0].transpose(2, 0, 1))
    assert dataset.test.y.tolist() == [1, 1, 3, 3, 5, 5, 7, 7]


def test_scans_of_16_bits_keep_their_shades_and_a_large_photo_its_picture(tmp_path):
    ramp = np.tile(np.linspace(0, 65535, 512).astype(np.uint16), (512, 1))
    (tmp_path / "a").mkdir()
    Image.fromarray(ramp).save(tmp_path / "a" / "scan.png")
    Image.fromarray((ramp >> 8).astype(np.uint8)).save(tmp_path / "a" / "photo.jpg")
    for image in load_dataset(str(tmp_path), None, Reading((16, 16))).train.x:
        assert image[0, 0] == pytest.approx(np.arange(8, 256, 16), abs=3)
    Image.fromarray(ramp.astype(np.float32)).save(tmp_path / "a" / "raw.tiff")
    with pytest.raises(InputError, match=r"raw\.tiff has pixels of 32 bits"):
        load_dataset(str(tmp_path), None, Reading((16, 16)))


def test_kits_are_made_from_the_data_as_it_is_now_and_each_client_reads_its_own_once(tmp_path, monkeypatch):
    task, federation = {"dataset": str(tmp_path / "{client}.npz")}, {"clients": 3, "fraction": 1, "rounds": 2}
    for classes in (2, 4):
        for client in range(3):
            npz(
                tmp_path / f"client-0{client}.npz",
                y_train=LABELS[:30] % classes,
                y_test=LABELS[30:] % classes,
            )
        folder = make(tmp_path / f"run-{classes}", task=task, federation=federation)
        assert len(owner(folder).terms.labels) == classes
    read, reads = datasets._npz, []
    monkeypatch.setattr(datasets, "_npz", lambda path, *rest: reads.append(path) or read(path, *rest))
    run(folder)
    assert len(reads) == 3


def test_a_federation_trains_on_an_npz_file_with_words_for_labels(tmp_path):
    words = np.array(["cat", "dog", "eel", "fox"])[LABELS]
    task = {"model": "cnn", "dataset": npz(tmp_path / "a.npz", y_train=words[:30], y_test=words[30:])}
    folder = trained(tmp_path / "run", task=task, federation={"rounds": 1})
    assert trace(folder, final_copy(folder, "client-00")).accused == ("client-00",)


@pytest.mark.parametrize(
    ("task", "message"),
    [
        (lambda folder: {"dataset": "fashion-mnist"}, "set task.data-dir"),
        (lambda folder: {"dataset": "mnist", "data-dir": str(folder / "no")}, "there is no folder"),
        (lambda folder: {"dataset": "mnist", "data-dir": str(folder)}, "no train-images-idx3-ubyte.gz"),
        (lambda folder: {"dataset": "cifar10", "data-dir": str(folder)}, "neither an intact"),
        (lambda folder: {"dataset": "fashion"}, "there is nothing at"),
        (lambda folder: {"dataset": str(folder)}, "class folder"),
        (lambda folder: {"dataset": npz(folder / "a.npz", y_test=None)}, "lacks y_test"),
        (lambda folder: {"dataset": npz(folder / "a.npz", y_test=LABELS)}, "but their labels"),
        (lambda folder: {"dataset": npz(folder / "a.npz", y_test=LABELS[30:] / 3)}, "task.objective"),
        (lambda folder: {"dataset": npz(folder / "a.npz", x_test=IMAGES[30:] * np.nan)}, "NaN"),
        (lambda folder: {"dataset": npz(folder / "a.npz", y_test=np.array([{}] * 10))}, "plain arrays"),
        (
            lambda folder: {"dataset": npz(folder / "a.npz", x_train=IMAGES[:2], y_train=LABELS[:2])},
            "among 6",
        ),
        (lambda folder: {"model": "mpl"}, "there is no model 'mpl'"),
        (lambda folder: {"model": "nowhere:build"}, "cannot import"),
        (
            lambda folder: {"model": "tests.support.models:tiny", "dataset": npz(folder / "a.npz")},
            "Training fails: RuntimeError",
        ),
    ],
)
def test_bad_data_or_a_bad_model_is_named_and_leaves_nothing_behind(tmp_path, task, message):
    with pytest.raises(InputError, match=message):
        make(tmp_path / "run", task=task(tmp_path))
    assert not (tmp_path / "run").exists()

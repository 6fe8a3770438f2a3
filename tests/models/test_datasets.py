import gzip
import inspect
import unicodedata

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image

import pbftnet
from pbftnet_cli.learning.learner_options import choose_learner
from pbftnet_learner.models import build_model
from pbftnet_learner.models.datasets import DataError, load_dataset
from tests.models.rounds import assigned, changed, published

LABELS = np.arange(10) % 2
IMAGES = np.broadcast_to((LABELS * 255).astype(np.uint8)[:, None, None, None], (10, 8, 6, 3))


def assert_white_is_class_1(dataset, shape, sizes):
    assert (dataset.shape, dataset.classes) == (shape, 2)
    assert (len(dataset.train), len(dataset.test)) == sizes
    for part in (dataset.train, dataset.test):
        assert torch.equal(part.features().flatten(1).mean(1), 2.0 * part.labels - 1)


@pytest.mark.parametrize(
    ("arrays", "sizes"),
    [
        ({"images": IMAGES, "labels": LABELS}, (8, 2)),
        ({"images": IMAGES.astype(int), "labels": LABELS}, (8, 2)),
        ({"x": IMAGES.transpose(0, 3, 1, 2), "y": LABELS[:, None].astype(float)}, (8, 2)),
        ({"X": IMAGES / 127.5 - 1, "y": np.array(["black", "white"])[LABELS]}, (8, 2)),
        ({"x": IMAGES, "y": np.eye(2)[LABELS]}, (8, 2)),
        (dict(x_train=IMAGES, y_train=LABELS, x_test=IMAGES[:3], y_test=LABELS[:3]), (10, 3)),  # noqa: C408
    ],
)
def test_npz_files_as_people_write_them(arrays, sizes, tmp_path):
    np.savez(path := tmp_path / "mes données.npz", **arrays)
    assert_white_is_class_1(load_dataset(path), (3, 8, 6), sizes)


def test_a_folder_of_train_and_test_files(tmp_path):
    np.savez(tmp_path / "train.npz", images=IMAGES, labels=LABELS)
    np.savez(tmp_path / "test.npz", images=IMAGES[:4], labels=LABELS[:4])
    assert_white_is_class_1(load_dataset(tmp_path), (3, 8, 6), (10, 4))


@pytest.mark.parametrize(("splits", "sizes"), [([""], (8, 2)), (["train", "val"], (10, 10))])
def test_an_image_folder_with_mixed_modes_and_stray_files(splits, sizes, tmp_path):
    for split in splits:
        for index, (image, label) in enumerate(zip(IMAGES, LABELS, strict=True)):
            folder = tmp_path / split / ("black", "white é")[label]
            folder.mkdir(parents=True, exist_ok=True)
            mode = ("RGB", "L", "RGBA")[index % 3]
            Image.fromarray(image).convert(mode).save(folder / f"{index}.PNG")
            (folder / f"._{index}.png").write_bytes(b"resource fork")
            (folder / "Thumbs.db").write_bytes(b"")
    assert_white_is_class_1(load_dataset(tmp_path), (3, 8, 6), sizes)


def test_idx_files_in_a_folder_or_by_torchvision_name(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(torchvision.datasets.FashionMNIST, "mirrors", [])
    raw = tmp_path / "pbftnet/datasets/FashionMNIST/raw"
    raw.mkdir(parents=True)
    for split in ("train", "t10k"):
        for name, values in (("images-idx3", IMAGES[..., 0]), ("labels-idx1", LABELS)):
            header = bytes([0, 0, 8, values.ndim]) + np.array(values.shape, ">u4").tobytes()
            data = header + values.astype(np.uint8).tobytes()
            (raw / f"{split}-{name}-ubyte").write_bytes(data)
            (raw / f"{split}-{name}-ubyte.gz").write_bytes(gzip.compress(data))
    for source in (raw, "fashion-mnist"):
        assert_white_is_class_1(load_dataset(source), (1, 8, 6), (10, 10))


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"pictures": IMAGES}, "name the arrays"),
        ({"x": IMAGES, "y": LABELS[:7]}, "for 7 labels"),
        ({"x": IMAGES, "y": LABELS - 1}, "class numbers from 0"),
        ({"x": IMAGES * np.nan, "y": LABELS}, "NaN"),
        ({"x": IMAGES, "y": LABELS.astype(object)}, "allow_pickle"),
    ],
)
def test_a_bad_npz_file_is_refused_with_the_cause(arrays, cause, tmp_path):
    np.savez(tmp_path / "bad.npz", **arrays)
    with pytest.raises(DataError, match=cause):
        load_dataset(tmp_path / "bad.npz")


def test_an_unknown_name_or_an_empty_folder_is_refused(tmp_path):
    with pytest.raises(DataError, match="not a path"):
        load_dataset("no-such-data")
    with pytest.raises(DataError, match="no subfolder of images"):
        load_dataset(tmp_path)


def site(folder, *names):
    for name in names:
        (folder / name).mkdir()
        for index in range(5):
            Image.new("RGB", (2, 2), "white").save(folder / name / f"{index}.png")
    return choose_learner(dataset=str(folder), learner=None, seed=0)


def task(outputs, **extra):
    return assigned(published(build_model("mlp", (3, 2, 2), outputs)), **extra)


@pytest.mark.parametrize(
    ("folders", "outputs", "classes", "taught"),
    [
        (["0", "2"], 3, [], [0, 2]),
        (["02", "10"], 12, [], [2, 10]),
        (["0", "2"], 3, ["cat", "dog", "fox"], [0, 2]),
        (["fox", "cat"], 4, ["dog", "fox", "owl", "cat"], [1, 3]),
        (["10", "30"], 3, [10, 20, 30], [0, 2]),
        ([unicodedata.normalize("NFD", "hérisson")], 3, ["a", "b", "hérisson"], [2]),
        (["cat", "dog"], 2, [], [0, 1]),
    ],
)
def test_a_site_teaches_its_classes_as_the_task_numbers_them(
    folders, outputs, classes, taught, tmp_path
):
    assignment = task(outputs, classes=classes)
    learner = site(tmp_path, *folders)
    trained = published(learner.fit(assignment))
    favoured = np.argsort(assignment.weights["output.bias"] - trained.tensors["output.bias"])
    assert sorted(favoured[: len(taught)]) == taught
    assert learner.evaluate(assigned(trained, classes=classes))["accuracy"] >= 0.25


@pytest.mark.parametrize(
    ("folders", "classes", "cause"),
    [
        (["cat", "fox"], [], "2 class names.*list `classes`"),
        (["1", "2", "3"], [], "a class 3.*outputs 0 to 2"),
        (["cat", "Dog"], ["cat", "dog", "fox"], "no class 'Dog'.*'cat', 'dog', 'fox'"),
        (["0", "1"], [1, 2, 3], "no class '0'"),
        (["cat"], ["cat", "dog"], "3 different names"),
    ],
)
def test_classes_that_the_task_cannot_place_are_refused_before_joining(
    folders, classes, cause, tmp_path
):
    with pytest.raises(pbftnet.PbftnetError, match=cause):
        site(tmp_path, *folders).check(task(3, classes=classes))


def test_grey_images_train_a_model_of_one_channel_and_coloured_ones_do_not(tmp_path):
    grey = published(build_model("mlp", (1, 2, 2), 2))
    assert changed(site(tmp_path, "0", "1"), grey)
    for file in tmp_path.glob("0/*"):
        Image.new("RGB", (2, 2), "red").save(file)
    with pytest.raises(pbftnet.ConfigError, match=r"shape \(64, 12\)"):
        site(tmp_path).check(assigned(grey))


def test_a_guide_validates_on_all_of_a_set_that_has_no_test_part(tmp_path):
    np.savez(tmp_path / "validation.npz", images=IMAGES, labels=LABELS)
    assert len(load_dataset(tmp_path / "validation.npz").validation) == len(LABELS)
    digits = load_dataset("digits")
    assert digits.validation is digits.test


@pytest.mark.parametrize(
    ("image", "suffix", "brightness"),
    [
        (Image.new("I;16", (2, 2), 65535 // 4), "png", 0.25),
        (Image.new("I;16", (2, 2), 65535 // 4), "pgm", 0.25),
        (Image.new("I;16B", (2, 2), 0x4040), "tif", 0.25),
        (Image.new("F", (2, 2), 0.25), "tiff", 0.25),
        (Image.new("L", (2, 2), 64), "gif", 0.25),
        (Image.new("CMYK", (2, 2), (0, 0, 0, 191)), "jpg", 0.25),
        (Image.new("1", (2, 2), 1), "bmp", 1),
        (Image.new("RGBA", (2, 2), (0, 0, 0, 0)), "png", 1),
        (Image.new("LA", (2, 2), (0, 191)), "png", 0.25),
    ],
    ids=lambda value: getattr(value, "mode", value),
)
def test_images_of_every_depth_and_mode_are_on_one_scale(image, suffix, brightness, tmp_path):
    site(tmp_path, "0")
    (tmp_path / "1").mkdir()
    image.save(tmp_path / "1" / f"scan.{suffix}")
    examples = load_dataset(tmp_path).validation
    expected = torch.where(examples.labels == 1, 2 * brightness - 1, 1.0)
    assert examples.labels.sum() == 1
    assert torch.allclose(examples.features(), expected.view(-1, 1, 1, 1), atol=0.01)


@pytest.mark.parametrize("images", [IMAGES > 0, IMAGES.astype(np.uint16) * 257])
def test_arrays_of_other_depths_are_on_that_scale_too(images, tmp_path):
    np.savez(tmp_path / "scans.npz", images=images, labels=LABELS)
    assert_white_is_class_1(load_dataset(tmp_path / "scans.npz"), (3, 8, 6), (8, 2))


def test_an_image_that_cannot_be_read_is_named(tmp_path):
    site(tmp_path, "0")
    Image.new("F", (2, 2), 300).save(tmp_path / "0" / "heights.tif")
    with pytest.raises(DataError, match=r"heights\.tif: its values are not from 0 to 1"):
        load_dataset(tmp_path)


@pytest.mark.parametrize(
    ("name", "sides", "count"),
    [
        ("EMNIST", [28], 20),
        ("EuroSAT", [64], 10),
        ("Omniglot", [105], 10),
        ("Caltech101", [30, 90], 10),
        ("OxfordIIITPet", [30, 90], 20),
    ],
)
def test_torchvision_sets_get_the_arguments_that_they_take(name, sides, count, monkeypatch):
    """The real constructor's signature, with made-up images in place of the download."""
    kind = getattr(torchvision.datasets, name)
    signature = inspect.signature(kind)

    def construct(self, *args, **kwargs):
        split = signature.bind(*args, **kwargs).arguments.get("split")
        assert split in {"EMNIST": kind.__dict__.get("splits")}.get(name, (None, "test"))

    def example(self, index):
        return Image.new("RGB", (sides[index % len(sides)],) * 2), int(LABELS[index])

    construct.__signature__ = inspect.signature(kind.__init__)
    monkeypatch.setattr(kind, "__init__", construct)
    monkeypatch.setattr(kind, "__getitem__", example)
    dataset = load_dataset(name)
    side = sides[0] if len(sides) == 1 else 64
    assert (dataset.shape, len(dataset.train) + len(dataset.test)) == ((3, side, side), count)

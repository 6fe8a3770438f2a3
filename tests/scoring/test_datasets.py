import gzip

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image

from pbftnet_learner.models.datasets import DataError, load_dataset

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

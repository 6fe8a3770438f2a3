"""Labelled examples from a name or a path, held in memory as tensors."""

import gzip
import os
import zipfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
lazy from PIL import Image, ImageOps
lazy from sklearn.datasets import load_digits
lazy from torchvision import datasets
lazy from torchvision.datasets.folder import is_image_file

import pbftnet

_Arrays = tuple[NDArray[Any], NDArray[Any]]
_KEYS = [("images", "labels"), ("x", "y"), ("X", "y"), ("data", "labels"), ("data", "target")]
_HELD_OUT_SHARE = 5


class DataError(pbftnet.PbftnetError):
    """A data set cannot be found or read."""


@dataclass(frozen=True, eq=False)
class Examples:
    inputs: torch.Tensor
    """Images as (count, channels, height, width), or rows of features. uint8 or float32."""
    labels: torch.Tensor

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: torch.Tensor | slice) -> Examples:
        return Examples(self.inputs[index], self.labels[index])

    def features(self) -> torch.Tensor:
        """What a model is fed: bytes scaled to [−1, 1], and floats as they are."""
        return self.inputs / 127.5 - 1 if self.inputs.dtype == torch.uint8 else self.inputs


@dataclass(frozen=True, eq=False)
class Dataset:
    train: Examples
    test: Examples
    classes: int

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.train.inputs.shape[1:])


def load_dataset(source: str | Path) -> Dataset:
    """`digits`, one of torchvision's by name, an .npz file, or a folder.

    A folder holds train.npz and test.npz, MNIST-style IDX files, or a subfolder of images for each
    class (under train/ and test/, if it is split). With no test part, a fifth is held out.
    """
    path = Path(source).expanduser()
    try:
        if source == "digits":
            parts = [_digits()]
        elif path.is_dir():
            parts = _folder(path)
        elif path.exists():
            parts = _npz(path)
        else:
            parts = _torchvision(str(source))
        return _assemble(parts)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise DataError(f"cannot read the data set {source}: {error}") from error


def _digits() -> _Arrays:

    digits = load_digits()
    return np.rint(digits.images * (255 / 16)).astype(np.uint8), digits.target


def _folder(path: Path) -> list[_Arrays]:
    if (path / "train.npz").exists():
        files = [path / "train.npz", path / "test.npz"]
        return [part for file in files if file.exists() for part in _npz(file)]
    if (path / "train-images-idx3-ubyte.gz").exists():
        return [
            (_idx(path / f"{n}-images-idx3-ubyte.gz"), _idx(path / f"{n}-labels-idx1-ubyte.gz"))
            for n in ("train", "t10k")
        ]
    if not (path / "train").is_dir():
        return [_image_folder(path)]
    held_out = [path / name for name in ("test", "val") if (path / name).is_dir()]
    return [_image_folder(folder) for folder in (path / "train", *held_out[:1])]


def _npz(path: Path) -> list[_Arrays]:
    if not zipfile.is_zipfile(path):
        raise ValueError(f"{path.name} is not an .npz file; write one with numpy.savez")
    with np.load(path, allow_pickle=False) as file:
        for inputs, labels in _KEYS:
            for patterns in (["{}"], ["{}_train", "{}_test"], ["train_{}", "test_{}"]):
                keys = [(pattern.format(inputs), pattern.format(labels)) for pattern in patterns]
                if all(x in file and y in file for x, y in keys):
                    return [(file[x], file[y]) for x, y in keys]
        raise ValueError(f"it holds {file.files}; name the arrays images and labels, or x and y")


def _idx(path: Path) -> NDArray[np.uint8]:
    data = gzip.decompress(path.read_bytes())
    shape = np.frombuffer(data, ">u4", count=data[3], offset=4)
    return np.frombuffer(data, np.uint8, offset=4 + shape.nbytes).reshape(shape)


def _image_folder(path: Path) -> _Arrays:

    files = sorted(
        file
        for file in path.glob("*/**/*")
        if is_image_file(file.name)
        and not any(part.startswith(".") for part in file.relative_to(path).parts)
    )
    if not files:
        raise ValueError(f"{path} has no train.npz and no subfolder of images for each class")
    return _stack(
        (ImageOps.exif_transpose(Image.open(file)).convert("RGB"), file.relative_to(path).parts[0])
        for file in files
    )


def _torchvision(name: str) -> list[_Arrays]:

    known = {known.lower(): known for known in datasets.__all__ if known[0].isupper()}
    if (key := name.lower().replace("-", "").replace("_", "")) not in known:
        raise ValueError("it is not a path, `digits`, or the name of a torchvision data set")
    root = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "pbftnet" / "datasets"
    kind = getattr(datasets, known[key])
    splits: list[dict[str, Any]] = [{"split": "train"}, {"split": "test"}]
    if issubclass(kind, datasets.MNIST | datasets.CIFAR10 | datasets.USPS):
        splits = [{"train": True}, {"train": False}]
    try:
        return [_stack(kind(root, download=True, **split)) for split in splits]
    except (RuntimeError, TypeError) as error:
        cause = str(error).splitlines()[0]
        raise ValueError(f"torchvision failed ({cause}); give the path of a copy") from error


def _stack(examples: Iterable[tuple[Any, Any]]) -> _Arrays:
    pairs = [(np.asarray(image), label) for image, label in examples]
    if len(shapes := sorted({image.shape for image, _ in pairs})) > 1:
        raise ValueError(f"its images differ in size, {shapes[0]} and {shapes[-1]}; resize them")
    return np.stack([image for image, _ in pairs]), np.array([label for _, label in pairs])


def _plain_labels(labels: NDArray[Any]) -> NDArray[Any]:
    is_one_hot = labels.ndim == 2 and labels.shape[1] > 1
    return labels.argmax(axis=1) if is_one_hot else labels.reshape(-1)


def _assemble(parts: list[_Arrays]) -> Dataset:
    parts = [(inputs, _plain_labels(labels)) for inputs, labels in parts]
    labels = np.concatenate([part_labels for _, part_labels in parts])
    if len(labels) < _HELD_OUT_SHARE:
        raise ValueError(f"it has only {len(labels)} examples")
    if labels.dtype.kind in "US":
        labels = np.unique(labels, return_inverse=True)[1]
    # Numbers are kept as they are, so trainers who each lack some classes still agree on them.
    if not ((labels >= 0) & (labels < 1 << 20) & (labels == np.rint(labels))).all():
        raise ValueError("its labels must be class names, or class numbers from 0")
    for inputs, part_labels in parts:
        if inputs.ndim < 2 or len(inputs) != part_labels.size or not len(inputs):
            raise ValueError(f"it has inputs of shape {inputs.shape} for {part_labels.size} labels")
    examples = Examples(
        _as_tensor(np.concatenate([inputs for inputs, _ in parts])),
        torch.from_numpy(labels.astype(np.int64)),
    )
    boundary = len(parts[0][0])
    if len(parts) == 1:
        examples = examples[torch.from_numpy(np.random.RandomState(0).permutation(boundary))]
        boundary -= boundary // _HELD_OUT_SHARE
    return Dataset(examples[:boundary], examples[boundary:], int(labels.max()) + 1)


def _as_tensor(inputs: NDArray[Any]) -> torch.Tensor:
    if inputs.dtype.kind == "i" and inputs.ndim > 2 and 0 <= inputs.min() <= inputs.max() <= 255:
        inputs = inputs.astype(np.uint8)
    if inputs.dtype != np.uint8:
        inputs = inputs.astype(np.float32)
        if not np.isfinite(inputs).all():
            raise ValueError("its inputs hold NaN or infinite values")
    tensor = torch.from_numpy(inputs)
    if tensor.ndim == 3:
        return tensor.unsqueeze(1)
    has_channels_last = tensor.ndim == 4 and tensor.shape[3] <= 4 < tensor.shape[1]
    return tensor.permute(0, 3, 1, 2) if has_channels_last else tensor

"""Labelled examples from a name or a path, held in memory as tensors."""

import gzip
import unicodedata
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
lazy from sklearn.datasets import load_digits

import pbftnet
from pbftnet_learner.formats.container import quoted
from pbftnet_learner.models.images import (
    WHITE_16_BIT,
    as_features,
    on_one_scale,
    read_class_folders,
)
lazy from pbftnet_learner.models.torchvision_sets import read_named

_Arrays = tuple[NDArray[Any], NDArray[Any]]
_KEYS = [("images", "labels"), ("x", "y"), ("X", "y"), ("data", "labels"), ("data", "target")]
_HELD_OUT_SHARE = 5
MAX_CLASSES = 1 << 20
_CLASSES_SHOWN = 20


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

    def in_other_channels(self) -> Examples | None:
        """Grey images in three channels if they have one, and in one if they have three."""
        inputs = self.inputs
        if inputs.ndim != 4 or not (inputs == inputs[:, :1]).all():
            return None
        channels = 3 if inputs.shape[1] == 1 else 1
        return Examples(inputs[:, :1].expand(-1, channels, -1, -1), self.labels)

    def features(self) -> torch.Tensor:
        """What a model is fed: bytes scaled to [−1, 1], and floats as they are."""
        return self.inputs / 127.5 - 1 if self.inputs.dtype == torch.uint8 else self.inputs


@dataclass(frozen=True, eq=False)
class Dataset:
    train: Examples
    test: Examples
    classes: int
    names: Mapping[int, str] = field(default_factory=dict)
    """What each label was called, if the labels were text or folders."""
    is_split: bool = True
    """Whether the test part is meant as one, and not just held out."""

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.train.inputs.shape[1:])

    @property
    def validation(self) -> Examples:
        """What a publisher validates on: the test part, or all of a set that has none."""
        if self.is_split:
            return self.test
        parts = (self.train, self.test)
        return Examples(torch.cat([p.inputs for p in parts]), torch.cat([p.labels for p in parts]))

    def task_labels(self, classes: Sequence[str], outputs: int) -> torch.Tensor:
        """The model's output for each label. A site's own sorting would teach the wrong classes."""
        places = class_places(classes)
        labels, names = torch.arange(self.classes), self.names
        if not names and places and all(map(_is_number, places)):
            present = {*self.train.labels.tolist(), *self.test.labels.tolist()}
            names = {label: str(label) for label in present}
        are_numbers = all(map(_is_number, names.values()))
        unknown = [name for name in names.values() if name not in places]
        if names and not unknown:
            labels[list(names)] = torch.tensor([places[name] for name in names.values()])
        elif names and places and (not are_numbers or any(map(_is_number, places))):
            listed = ", ".join(map(quoted, classes[:_CLASSES_SHOWN]))
            raise DataError(f"the task has no class {quoted(unknown[0])}. It lists {listed}.")
        elif self.classes > outputs or not (are_numbers or self.classes == outputs):
            # Only those who have every class sort the names alike.
            found = f"a class {self.classes - 1}" if are_numbers else f"{self.classes} class names"
            raise DataError(
                f"the data has {found}, and the task's model has outputs 0 to {outputs - 1}. Name "
                "the classes by those numbers, or have the publisher list `classes` under [extra]."
            )
        return labels


def load_dataset(source: str | Path) -> Dataset:
    """`digits`, one of torchvision's by name, an .npz file, or a folder.

    A folder holds train.npz and test.npz, MNIST-style IDX files, or a subfolder of images for each
    class (under train/ and test/, if it is split). With no test part, a fifth is held out.
    """
    path = Path(source).expanduser()
    try:
        if source != "digits" and path.exists():
            return _assemble(_folder(path) if path.is_dir() else _npz(path))
        # Trainers have the rest of a public set, so only its held-out part can validate.
        parts = [_digits()] if source == "digits" else read_named(str(source))
        return replace(_assemble(parts), is_split=True)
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
        return [read_class_folders(path)]
    held_out = [path / name for name in ("test", "val") if (path / name).is_dir()]
    return [read_class_folders(folder) for folder in (path / "train", *held_out[:1])]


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
    return np.frombuffer(data, np.uint8, offset=4 + shape.nbytes).reshape(shape.tolist())


def _plain_labels(labels: NDArray[Any]) -> NDArray[Any]:
    is_one_hot = labels.ndim == 2 and labels.shape[1] > 1
    return labels.argmax(axis=1) if is_one_hot else labels.reshape(-1)


def _assemble(parts: list[_Arrays]) -> Dataset:
    parts = [(inputs, _plain_labels(labels)) for inputs, labels in parts]
    labels = np.concatenate([part_labels for _, part_labels in parts])
    if len(labels) < _HELD_OUT_SHARE:
        raise ValueError(f"it has only {len(labels)} examples")
    names: dict[int, str] = {}
    if labels.dtype.kind in "US":
        labels, names = _numbered(labels)
    # Numbers are kept as they are, so trainers who each lack some classes still agree on them.
    if not ((labels >= 0) & (labels < MAX_CLASSES) & (labels == np.rint(labels))).all():
        raise ValueError("its labels must be class names, or class numbers from 0")
    for inputs, part_labels in parts:
        if inputs.ndim < 2 or len(inputs) != part_labels.size or not len(inputs):
            raise ValueError(f"it has inputs of shape {inputs.shape} for {part_labels.size} labels")
    examples = Examples(
        _as_tensor(np.concatenate(on_one_scale([_scaled(inputs) for inputs, _ in parts]))),
        torch.from_numpy(labels.astype(np.int64)),
    )
    boundary = len(parts[0][0])
    if len(parts) == 1:
        examples = examples[torch.from_numpy(np.random.RandomState(0).permutation(boundary))]
        boundary -= boundary // _HELD_OUT_SHARE
    classes = int(labels.max()) + 1
    return Dataset(examples[:boundary], examples[boundary:], classes, names, len(parts) > 1)


def _numbered(texts: NDArray[Any]) -> tuple[NDArray[Any], dict[int, str]]:
    """Names that are all numbers stand for themselves. Others count in their sorted order."""
    decoded = np.strings.decode(texts, "utf-8") if texts.dtype.kind == "S" else texts
    names, labels = np.unique([composed(text) for text in decoded], return_inverse=True)
    numbers = np.arange(len(names))
    if all(map(_is_number, names)):
        numbers = np.array([int(name) for name in names])
    return numbers[labels], dict(zip(numbers.tolist(), names.tolist(), strict=True))


def _is_number(name: str) -> bool:
    return name.isascii() and name.isdecimal() and len(name) < len(str(MAX_CLASSES))


def class_places(classes: Sequence[str]) -> dict[str, int]:
    return {composed(name): place for place, name in enumerate(classes)}


def composed(name: str) -> str:
    """macOS spells an accented folder name in other characters than a task file does."""
    return unicodedata.normalize("NFC", name)


def _scaled(inputs: NDArray[Any]) -> NDArray[Any]:
    """Images as bytes, or as floats on the same scale. Rows of features stay as they are."""
    if inputs.ndim == 2 or inputs.dtype.kind not in "biu":
        return inputs
    if inputs.dtype.kind == "b" or inputs.dtype == np.uint16:
        return as_features(inputs, 1 if inputs.dtype.kind == "b" else WHITE_16_BIT)
    return inputs.astype(np.uint8) if 0 <= inputs.min() <= inputs.max() <= 255 else inputs


def _as_tensor(inputs: NDArray[Any]) -> torch.Tensor:
    if inputs.dtype != np.uint8:
        inputs = inputs.astype(np.float32)
        if not np.isfinite(inputs).all():
            raise ValueError("its inputs hold NaN or infinite values")
    tensor = torch.from_numpy(inputs)
    if tensor.ndim == 3:
        return tensor.unsqueeze(1)
    has_channels_last = tensor.ndim == 4 and tensor.shape[3] <= 4 < tensor.shape[1]
    return tensor.permute(0, 3, 1, 2) if has_channels_last else tensor

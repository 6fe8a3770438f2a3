"""torchvision's data sets for classification, by name."""

import inspect
import os
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps
from torchvision import datasets

from pbftnet_learner.models.images import in_colour, stack

# Photographs of many sizes are cropped to a square and scaled to this.
_PHOTO_SIZE = (64, 64)
_SAMPLED_FOR_SIZES = 50
_UNUSUAL_SPLITS: dict[str, list[dict[str, Any]]] = {
    "EMNIST": [{"split": "balanced", "train": True}, {"split": "balanced", "train": False}],
    "Imagenette": [{"split": "train"}, {"split": "val"}],
}


def read_named(name: str) -> list[tuple[NDArray[Any], NDArray[Any]]]:
    """The training part, and the test part if there is one."""
    known = {known.lower(): known for known in datasets.__all__ if known[0].isupper()}
    if (key := name.lower().replace("-", "").replace("_", "")) not in known:
        raise ValueError("it is not a path, `digits`, or the name of a torchvision data set")
    root = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "pbftnet" / "datasets"
    kind = getattr(datasets, known[key])
    try:
        parts = [kind(root, download=True, **split) for split in _splits(kind)]
        sample = [image for image, _ in islice(parts[0], _SAMPLED_FOR_SIZES)]
        are_photos = len({np.shape(image) for image in sample}) > 1
        return [_arrays(part, are_photos) for part in parts]
    except (RuntimeError, TypeError) as error:
        cause = str(error).partition("\n")[0]
        raise ValueError(f"torchvision failed ({cause}); give the path of a copy") from error


def _splits(kind: type) -> list[dict[str, Any]]:
    if kind.__name__ in _UNUSUAL_SPLITS:
        return _UNUSUAL_SPLITS[kind.__name__]
    parameters = inspect.signature(kind).parameters
    if "train" in parameters:
        return [{"train": True}, {"train": False}]
    return [{}, {"split": "test"}] if "split" in parameters else [{}]


def _arrays(part: Any, are_photos: bool) -> tuple[NDArray[Any], NDArray[Any]]:
    images, labels = [], []
    for image, label in part:
        if not isinstance(image, Image.Image) or not isinstance(label, int | np.integer):
            raise ValueError("it is not a set of images with one class each")
        images.append(
            in_colour(ImageOps.fit(image, _PHOTO_SIZE)) if are_photos else np.array(image)
        )
        labels.append(label)
    return stack(images), np.array(labels)

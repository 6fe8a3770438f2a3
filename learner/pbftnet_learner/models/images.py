"""Image files of any mode and depth, as arrays on one scale."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

_SUFFIXES = {
    ".avif", ".bmp", ".gif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg", ".pbm", ".pgm", ".png",
    ".pnm", ".ppm", ".tga", ".tif", ".tiff", ".webp",
}  # fmt: skip
WHITE_16_BIT = 65535


def read_class_folders(folder: Path) -> tuple[NDArray[Any], NDArray[Any]]:
    """Every image below `folder` in colour, channels first, and the name of its subfolder."""
    files = sorted(
        file
        for file in folder.glob("*/**/*")
        if file.suffix.lower() in _SUFFIXES
        and not any(part.startswith(".") for part in file.relative_to(folder).parts)
    )
    if not files:
        raise ValueError(f"{folder} has no train.npz and no subfolder of images for each class")
    names = [file.relative_to(folder).parts[0] for file in files]
    return np.moveaxis(stack([_read(file) for file in files]), -1, 1), np.array(names)


def stack(images: Sequence[NDArray[Any]]) -> NDArray[Any]:
    if len(shapes := sorted({image.shape for image in images})) > 1:
        raise ValueError(f"its images differ in size, {shapes[0]} and {shapes[-1]}; resize them")
    return np.stack(on_one_scale(images))


def on_one_scale(arrays: Sequence[NDArray[Any]]) -> Sequence[NDArray[Any]]:
    """Bytes stay bytes, unless there are floats among them."""
    if all(each.dtype == np.uint8 for each in arrays):
        return arrays
    return [as_features(each, 255) if each.dtype == np.uint8 else each for each in arrays]


def as_features(values: NDArray[Any], white: float) -> NDArray[Any]:
    """Black is −1 and white is 1."""
    return values.astype(np.float32) / np.float32(white / 2) - 1


def in_colour(image: Image.Image) -> NDArray[Any]:
    """Bytes, or features if the image is deeper. What is transparent is white, as on a page."""
    if image.mode.startswith(("I", "F")):
        # Pillow's own conversion would clip these at 255.
        values, white = np.asarray(image), 1 if image.mode == "F" else WHITE_16_BIT
        if not 0 <= values.min() <= values.max() <= white:
            raise ValueError(f"its values are not from 0 to {white}; scale them into an .npz file")
        return np.dstack([as_features(values, white)] * 3)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.asarray(image.convert("RGB"))


def _read(file: Path) -> NDArray[Any]:
    try:
        with Image.open(file) as image:
            return in_colour(ImageOps.exif_transpose(image))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(f"{file}: {error}") from error

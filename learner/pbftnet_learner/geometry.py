"""One exact pass over a round's updates, from which every length and angle follows."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from pbftnet_learner.exact import Floats, Mask, quantize, ratio, root, total
from pbftnet_learner.formats.model import Model
from pbftnet_learner.formats.update import Update

# A prime, so that folding a matrix into a sketch never lines up with its rows.
SKETCH_SIZE = 2039
# Wide enough to hide the loop's cost, while its sums of int16 products stay far below 2^53.
_BLOCK_COLUMNS = 8 * SKETCH_SIZE
# With AVX-512, OpenBLAS multiplies matrices this small without repacking them, in half the time.
_BAND_ROWS, _MOST_BANDED_ROWS = 8, 48


@dataclass(frozen=True, eq=False)
class Gram:
    """The inner products of some vectors."""

    products: Floats

    def __len__(self) -> int:
        return len(self.products)

    @cached_property
    def norms(self) -> Floats:
        return root(self.products.diagonal())

    @cached_property
    def distances(self) -> Floats:
        squares = self.products.diagonal()
        return root(squares[:, None] + squares[None, :] - 2 * self.products)

    @cached_property
    def cosines(self) -> Floats:
        return ratio(self.products, self.norms[:, None] * self.norms[None, :])

    @cached_property
    def gaps(self) -> Floats:
        """The distances between their directions, as unit vectors."""
        return root(2 - 2 * self.cosines)

    def products_with(self, weights: Floats) -> Floats:
        """Each vector's inner product with the weighted sum of them all."""
        return np.asarray(total(self.products * weights[:, None]))

    def distances_to(self, weights: Floats) -> Floats:
        """Each vector's distance from the weighted sum of them all."""
        products = self.products_with(weights)
        return root(self.products.diagonal() - 2 * products + total(products * weights))


@dataclass(frozen=True, eq=False)
class Layers:
    """Each parameter tensor by itself: a row for each, and a column for each update."""

    sizes: Floats
    squares: Floats
    along_model: Floats
    model_squares: Floats

    @cached_property
    def with_model(self) -> Floats:
        return ratio(self.along_model, root(self.squares * self.model_squares))

    def share(self, chosen: Mask) -> Floats:
        """How much of each update's squared length lies in its chosen tensors."""
        return ratio(total(self.squares * chosen), total(self.squares))

    def with_model_over(self, chosen: Mask) -> Floats:
        """Each update's cosine with the model, over its chosen tensors."""
        squares = total(self.squares * chosen) * total(self.model_squares * chosen)
        return ratio(total(self.along_model * chosen), root(squares))


@dataclass(frozen=True, eq=False)
class Landmark:
    """A vector that the updates are compared with: the model, or the publisher's reference."""

    norm: float
    cosines: Floats
    """With each update."""
    with_model: float
    """Its own cosine with the model."""
    sketch: Floats


@dataclass(frozen=True, eq=False)
class Geometry:
    """The lengths of a round's updates, and their angles."""

    parameters: Gram
    buffers: Gram
    layers: Layers
    sketches: Floats
    """Each update folded into SKETCH_SIZE numbers. That keeps cosines to within about 0.02, so
    a rule can compare across rounds with a state that does not grow with the model."""
    model: Landmark
    reference: Landmark | None
    model_buffers: float
    """The length of the model's buffers."""

    @cached_property
    def size(self) -> int:
        """How many numbers the model's parameters hold."""
        return int(total(self.layers.sizes)[0])


def measure(base: Model, updates: Sequence[Update], reference: Update | None = None) -> Geometry:
    count = len(updates)
    rows = [*updates] if reference is None else [*updates, reference]
    products, sketches, squares, along_model = _measure(base, rows, base.parameters)
    buffer_products, *_ = _measure(base, updates, base.buffers)
    sizes = np.array([[base.tensors[name].size] for name in base.parameters], np.float64)
    whole = Gram(products)

    def landmark(row: int) -> Landmark:
        cosines = whole.cosines[row]
        return Landmark(float(whole.norms[row]), cosines[:count], float(cosines[-1]), sketches[row])

    return Geometry(
        parameters=Gram(products[:count, :count]),
        buffers=Gram(buffer_products[:count, :count]),
        layers=Layers(sizes, squares[:, :count], along_model[:, :count], squares[:, -1:]),
        sketches=sketches[:count],
        model=landmark(-1),
        reference=None if reference is None else landmark(count),
        model_buffers=float(root(buffer_products[-1, -1])),
    )


def blocks(tensors: Sequence[NDArray[np.int16]], multiple: int = 1) -> Iterator[Floats]:
    """Equal-sized tensors as the rows of a matrix, a few columns at a time.

    Zeros pad the last block to a `multiple` of columns. Each block overwrites the one before.
    """
    rows = [tensor.reshape(-1) for tensor in tensors]
    size = len(rows[0])
    padded = size + -size % multiple
    block = np.empty((len(rows), min(padded, _BLOCK_COLUMNS)))
    targets = list(block)
    for start in range(0, size, _BLOCK_COLUMNS):
        if size - start < block.shape[1]:
            block = block[:, : padded - start]
            block[:, size - start :] = 0
            targets = list(block[:, : size - start])
        columns = slice(start, start + _BLOCK_COLUMNS)
        for target, row in zip(targets, rows, strict=True):
            target[...] = row[columns]
        yield block


def _measure(base: Model, updates: Sequence[Update], names: Sequence[str]) -> tuple[Floats, ...]:
    """Products, sketches, and each tensor's squares and products with the model, which is last."""
    count = len(updates) + 1
    products, sketches = np.zeros((count, count)), np.zeros((count, SKETCH_SIZE))
    squares, along_model = np.zeros((2, len(names), count))
    offset = 0
    for layer, name in enumerate(names):
        model_values, model_scale = quantize(base.tensors[name])
        tensors = [*(update.values[name] for update in updates), model_values]
        scales = np.array([*(update.scales[name] for update in updates), model_scale])
        signs = _signs(name, model_values.size)
        exact_products = np.zeros((count, count), np.int64)
        folded = np.zeros_like(sketches)
        for index, block in enumerate(blocks(tensors, SKETCH_SIZE)):
            folds = block.reshape(count, -1, SKETCH_SIZE)
            exact_products += _upper_products(folds.swapaxes(0, 1))
            folded += signs[index, : folds.shape[1]] @ folds
        scaled = exact_products * (scales[:, None] * scales[None, :])
        products += scaled
        squares[layer], along_model[layer] = scaled.diagonal(), scaled[:, -1]
        folded *= scales[:, None]
        sketches += np.roll(folded, offset, axis=1)
        offset += model_values.size
    return np.triu(products) + np.triu(products, 1).T, sketches, squares, along_model


def _upper_products(matrices: Floats) -> NDArray[np.int64]:
    """Σ M·Mᵀ over matrices of whole numbers. Only the upper triangle is complete."""
    count = matrices.shape[1]
    band = _BAND_ROWS if count <= _MOST_BANDED_ROWS else count
    products = np.zeros((len(matrices), count, count))
    for top in range(0, count, band):
        # One column early, or NumPy would see a square in the last band and repack it.
        rows, columns = slice(top, top + band), slice(max(top - 1, 0), count)
        products[:, rows, columns] = matrices[:, rows] @ matrices[:, columns].swapaxes(1, 2)
    return np.asarray(products.sum(axis=0), np.int64)


def _signs(name: str, size: int) -> Floats:
    """A pseudo-random ±1 for each fold of each block."""
    shape = (size // _BLOCK_COLUMNS + 1, _BLOCK_COLUMNS // SKETCH_SIZE)
    noise = np.frombuffer(hashlib.shake_128(name.encode()).digest(shape[0] * shape[1]), np.uint8)
    return np.where(noise & 1, 1.0, -1.0).reshape(shape)

"""The inputs of a case, described now and drawn when it runs."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Operand:
    """A random tensor: an input of the graph if it `is_fed`, and otherwise an initializer.

    The model with free dimensions leaves the `free` axes open. Of one that `is_sampled`, such as a
    table of embeddings, the operator need read no more bytes than it writes.
    """

    shape: Shape
    draw: Callable[[np.random.Generator, Shape], np.ndarray]
    dtype: type = np.float32
    free: tuple[int, ...] = (0,)
    is_fed: bool = True
    is_sampled: bool = False

    def make(self, rng):
        return np.asarray(self.draw(rng, self.shape), self.dtype)

    def of(self, dtype):
        return replace(self, dtype=dtype)

    def mapped(self, function):
        return replace(self, draw=lambda rng, shape: function(self.draw(rng, shape)))

    def freeing(self, *axes):
        return replace(self, free=axes)

    @property
    def constant(self):
        return replace(self, is_fed=False)

    @property
    def sampled(self):
        return replace(self, is_sampled=True)


def _leading(shape):
    """Exporters leave batches and lengths open, and fix the number of features."""
    return tuple(range(len(shape) - 1 if len(shape) > 1 else len(shape)))


def normal(*shape, deviation=1.0):
    def draw(rng, shape):
        return rng.standard_normal(shape, np.float32) * np.float32(deviation)

    return Operand(shape, draw, free=_leading(shape))


def uniform(*shape, low=0.0, high=1.0):
    def draw(rng, shape):
        return rng.random(shape, np.float32) * (high - low) + low

    return Operand(shape, draw, free=_leading(shape))


def image(*shape):
    """Channels come second, and are the one fixed axis."""
    return normal(*shape).freeing(0, *range(2, len(shape)))


def weights(*shape):
    return normal(*shape, deviation=0.05).constant


def scales(*shape):
    return uniform(*shape, low=0.01, high=0.02).constant


def integers(*shape, below, low=0, dtype=np.int64):
    return Operand(
        shape, lambda rng, shape: rng.integers(low, below, shape, dtype), dtype, _leading(shape)
    )


def codes(*shape):
    """Quantized activations."""
    return integers(*shape, below=256, dtype=np.uint8)


def weight_codes(*shape):
    """Of seven bits, as onnxruntime's products on AVX2 saturate with eight."""
    return integers(*shape, low=-64, below=64, dtype=np.int8).constant


def distinct(*shape, below):
    """Indices without duplicates."""
    return Operand(shape, lambda rng, shape: rng.choice(below, shape, replace=False), np.int64)


def mask(*shape, share=0.5):
    return Operand(
        shape, lambda rng, shape: rng.random(shape, np.float32) < share, np.bool_, _leading(shape)
    )


def filled(*shape, value, dtype=np.int64):
    return Operand(shape, lambda rng, shape: np.full(shape, value), dtype, _leading(shape))


def boxes(*shape, side, smallest, largest):
    """The corners of boxes inside a square, along one more axis."""

    def draw(rng, shape):
        sizes = rng.uniform(smallest, largest, (*shape[:-1], 2))
        corners = rng.random(sizes.shape) * (side - sizes)
        return np.concatenate([corners, corners + sizes], -1)

    return Operand((*shape, 4), draw, free=tuple(range(len(shape))))


def vocabulary(size):
    return [f"word{number}" for number in range(size)]


def texts(*shape, words=1, known=1000):
    """Each has so many `words` out of a vocabulary of the size `known`."""

    def draw(rng, shape):
        chosen = rng.choice(vocabulary(known), (np.prod(shape), words))
        return np.array([" ".join(row) for row in chosen], object).reshape(shape)

    return Operand(shape, draw, object)

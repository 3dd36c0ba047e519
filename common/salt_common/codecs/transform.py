"""A linear transform between features and coefficients, whose unit is the quantization step.

The transform has two stages: one across the channels of each position, and one across the positions and reduced
channels of each patch. A device keeps the `Encoder`, and uploads the `Decoder`.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray
from safetensors import SafetensorError

from salt_common.errors import InputError, summarize_error
from salt_common.utils.typing import Floats
from salt_common.utils.validation import check_range

MAX_PATCH_SIDE = 4
MAX_PATCH_SIZE = 2048
"""The maximum number of values in a patch, after the first stage."""
MAX_COMPONENT_COUNT = 1024
"""The maximum number of coefficients of a patch."""

_MAX_HEADER_BYTES = 4096
_MAX_MAGNITUDE = 1e9  # of a mean or a scale
_BASIS_NAMES = ("channel_basis", "patch_basis")

Array = Any
"""A NumPy array or a torch tensor, of the same kind as the projection's own arrays."""
P = TypeVar("P", bound="Projection")


@dataclass(frozen=True)
class PatchLayout:
    """The division of one sample's features into patches.

    Attributes:
        feature_shape: (channels, height, width) for a map, or (count, channels) for tokens, which form one column.
        patch_shape: The height and width of a patch, which divide those of the features.
    """

    feature_shape: tuple[int, ...]
    patch_shape: tuple[int, int]

    @classmethod
    def select(cls, feature_shape: tuple[int, ...], max_side: int = MAX_PATCH_SIDE) -> "PatchLayout":
        """Return the layout with the largest patches whose sides are at most `max_side`."""
        height, width = (
            max(side for side in range(1, max_side + 1) if size % side == 0)
            for size in cls(feature_shape, (1, 1)).grid_shape
        )
        return cls(feature_shape, (height, width))

    @property
    def channel_count(self) -> int:
        """The number of values at each position."""
        return self.feature_shape[1 if self._has_tokens else 0]

    @property
    def grid_shape(self) -> tuple[int, ...]:
        """The height and width of the features."""
        return (self.feature_shape[0], 1) if self._has_tokens else self.feature_shape[1:]

    @property
    def patch_area(self) -> int:
        """The number of positions in a patch."""
        return math.prod(self.patch_shape)

    @property
    def patch_count(self) -> int:
        """The number of patches in a sample."""
        return math.prod(self.grid_shape) // self.patch_area

    def count_macs(self, reduced_channel_count: int, component_count: int) -> int:
        """Return the multiply-adds of transforming one sample."""
        patch_size = self.patch_area * reduced_channel_count
        return self.patch_count * patch_size * (self.channel_count + component_count)

    def to_positions(self, features: Array) -> Array:
        """Rearrange a batch of features to (N, positions, channels)."""
        return features if self._has_tokens else features.reshape(*features.shape[:2], -1).swapaxes(1, 2)

    def from_positions(self, positions: Array) -> Array:
        """Invert `to_positions`."""
        return positions if self._has_tokens else positions.swapaxes(1, 2).reshape(-1, *self.feature_shape)

    def to_patches(self, positions: Array) -> Array:
        """Rearrange (N, positions, channels) to a matrix with one row for each patch."""
        patch_height, patch_width = self.patch_shape
        patch_row_size = patch_width * positions.shape[2]
        patches = positions.reshape(-1, patch_height, self.grid_shape[1] // patch_width, patch_row_size)
        return patches.swapaxes(1, 2).reshape(-1, patch_height * patch_row_size)

    def from_patches(self, patches: Array) -> Array:
        """Invert `to_patches`."""
        patch_height, patch_width = self.patch_shape
        channel_count = patches.shape[1] // self.patch_area
        rows = patches.reshape(-1, self.grid_shape[1] // patch_width, patch_height, patch_width * channel_count)
        return rows.swapaxes(1, 2).reshape(-1, math.prod(self.grid_shape), channel_count)

    @property
    def _has_tokens(self) -> bool:
        return len(self.feature_shape) == 2


@dataclass(frozen=True)
class Projection:
    """A linear map between features and coefficients of shape (components, patches). Create it with a class method.

    Attributes:
        layout: The patches.
        mean: The mean of each channel.
        channel_basis: The first stage, of shape (channels, reduced channels).
        patch_basis: The second stage, of shape (patch area × reduced channels, components).
    """

    layout: PatchLayout
    mean: Array = field(compare=False, repr=False)
    channel_basis: Array = field(compare=False, repr=False)
    patch_basis: Array = field(compare=False, repr=False)
    _content: bytes = field(repr=False)

    @classmethod
    def create(cls: type[P], layout: PatchLayout, mean: Floats, channel_basis: Floats, patch_basis: Floats) -> P:
        """Return the projection with each basis vector rounded to 8 bits, as it is stored and transmitted."""
        arrays: dict[str, NDArray] = {"mean": mean.astype(np.float32)}
        arrays["patch_shape"] = np.array(layout.patch_shape, np.uint8)
        for name, basis in zip(_BASIS_NAMES, (channel_basis, patch_basis), strict=True):
            scales = np.maximum(np.abs(basis).max(axis=0) / 127, 1e-30).astype(np.float32)
            arrays[name] = np.rint(basis / scales).astype(np.int8, order="C")
            arrays[f"{name}_scales"] = scales
        return cls.from_bytes(safetensors.numpy.save(arrays), layout.feature_shape)

    @classmethod
    def from_bytes(cls: type[P], content: bytes, feature_shape: tuple[int, ...]) -> P:
        """Parse the untrusted result of `to_bytes`, for features of `feature_shape`.

        Raises:
            InputError: `content` is malformed, does not match `feature_shape`, or exceeds a limit.
        """
        try:
            check_range("the header size", int.from_bytes(content[:8], "little"), 1, _MAX_HEADER_BYTES)
            arrays = safetensors.numpy.load(content)
            layout = _read_layout(arrays["patch_shape"], feature_shape)
            mean = _read_vector(arrays, "mean", layout.channel_count)
            channel_basis = _read_basis(arrays, "channel_basis", layout.channel_count)
            patch_size = layout.patch_area * channel_basis.shape[1]
            check_range("the size of a patch", patch_size, 1, MAX_PATCH_SIZE)
            patch_basis = _read_basis(arrays, "patch_basis", patch_size)
            check_range("the number of components", patch_basis.shape[1], 1, MAX_COMPONENT_COUNT)
        except (SafetensorError, LookupError, TypeError, ValueError) as error:
            raise InputError(f"The {cls.__name__.lower()} is not valid: {summarize_error(error)}.") from error
        return cls(layout, mean, channel_basis, patch_basis, content)

    def to_bytes(self) -> bytes:
        """Return the serialized projection, which is the same for equal projections."""
        return self._content

    @property
    def feature_shape(self) -> tuple[int, ...]:
        """The shape of one sample's features."""
        return self.layout.feature_shape

    @property
    def latent_shape(self) -> tuple[int, int]:
        """The shape of one sample's coefficients. Components are in order of decreasing variance."""
        return self.patch_basis.shape[1], self.layout.patch_count

    @property
    def macs(self) -> int:
        """The multiply-adds for one sample, in either direction."""
        return self.layout.count_macs(self.channel_basis.shape[1], self.patch_basis.shape[1])

    @property
    def nbytes(self) -> int:
        """The memory that the projection holds."""
        return len(self._content) + self.mean.nbytes + self.channel_basis.nbytes + self.patch_basis.nbytes

    def map_arrays(self: P, function: Callable[[Array], Array]) -> P:
        """Return the projection with `function` applied to its arrays, for example `torch.from_numpy`."""
        return replace(self, **{name: function(getattr(self, name)) for name in ("mean", *_BASIS_NAMES)})

    def _project(self, features: Array, *, is_affine: bool) -> Array:
        positions = self.layout.to_positions(features) @ self.channel_basis
        if is_affine:
            positions -= self.mean @ self.channel_basis
        coefficients = self.layout.to_patches(positions) @ self.patch_basis
        return coefficients.reshape(len(features), self.layout.patch_count, -1).swapaxes(1, 2)

    def _expand(self, coefficients: Array, *, is_affine: bool) -> Array:
        patches = coefficients.swapaxes(1, 2).reshape(-1, coefficients.shape[1]) @ self.patch_basis.T
        reduced_positions = self.layout.from_patches(patches)
        positions = reduced_positions.reshape(-1, reduced_positions.shape[2]) @ self.channel_basis.T
        if is_affine:
            positions += self.mean
        return self.layout.from_positions(positions.reshape(len(coefficients), -1, positions.shape[1]))


class Encoder(Projection):
    """The device's half of a transform."""

    def encode(self, features: Array) -> Array:
        """Return the unrounded coefficients of a batch of features."""
        return self._project(features, is_affine=True)

    def backward(self, coefficient_gradient: Array) -> Array:
        """Return the gradient of the features, given that of their coefficients."""
        return self._expand(coefficient_gradient, is_affine=False)


class Decoder(Projection):
    """The server's half of a transform."""

    def decode(self, coefficients: Array) -> Array:
        """Return the features that a batch of coefficients represents."""
        return self._expand(coefficients, is_affine=True)

    def backward(self, feature_gradient: Array) -> Array:
        """Return the gradient of the coefficients, given that of their features."""
        return self._project(feature_gradient, is_affine=False)


def _read_layout(patch_shape: NDArray, feature_shape: tuple[int, ...]) -> PatchLayout:
    if patch_shape.dtype != np.uint8 or patch_shape.shape != (2,):
        raise InputError(f"patch_shape must be 2 uint8 values, got {patch_shape.dtype} of shape {patch_shape.shape}")
    height, width = patch_shape.tolist()
    layout = PatchLayout(tuple(feature_shape), (height, width))
    for side, size in zip(layout.patch_shape, layout.grid_shape, strict=True):
        if not 1 <= side <= MAX_PATCH_SIDE or size % side:
            raise InputError(f"a patch's side must divide {size} and be at most {MAX_PATCH_SIDE}, got {side}")
    return layout


def _read_vector(arrays: dict[str, NDArray], name: str, size: int) -> Floats:
    vector = arrays[name]
    if vector.dtype != np.float32 or vector.shape != (size,):
        raise InputError(f"{name} must be {size} float32 values, got {vector.dtype} of shape {vector.shape}")
    if not (np.abs(vector) <= _MAX_MAGNITUDE).all():
        raise InputError(f"{name} must be finite and at most {_MAX_MAGNITUDE:g} in magnitude")
    return vector.copy()


def _read_basis(arrays: dict[str, NDArray], name: str, vector_size: int) -> Floats:
    codes = arrays[name]
    if codes.dtype != np.int8 or codes.ndim != 2 or len(codes) != vector_size or not 0 < codes.shape[1] <= vector_size:
        raise InputError(
            f"{name} must be int8 with {vector_size} rows and 1 to {vector_size} columns, "
            f"got {codes.dtype} of shape {codes.shape}"
        )
    return codes * _read_vector(arrays, f"{name}_scales", codes.shape[1])

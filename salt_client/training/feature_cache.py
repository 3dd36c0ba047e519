"""Computes the head's output for a run's images, and caches it on disk."""

import functools
import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from salt_client.data.disk_cache import DiskCache
from salt_client.data.image_store import ImageStore
from salt_client.remote.head import BatchFunction
from salt_common.data.augmentation import RANDOM_VALUES_PER_IMAGE, augment_images
from salt_common.data.dataset import map_in_batches
from salt_common.data.preprocessing import Preprocessing
from salt_common.nn.devices import select_memory_format
from salt_common.utils.typing import Floats, Indices

_MAX_PIXELS_PER_HEAD_CALL = 1 << 19
_EVALUATION_CACHE_BYTES = 1 << 30


class FeatureCache:
    """Provides unaugmented float32 features for evaluation, and features of augmented views for training.

    A view is one fixed random augmentation of every image. The view None is the unaugmented image.

    Args:
        head: Maps normalized images to features.
        feature_shape: The shape of one image's features.
        images: The run's images.
        preprocessing: Normalizes the images.
        seed: Determines the views.
        dtype: The dtype of training batches.
    """

    def __init__(
        self,
        head: BatchFunction,
        feature_shape: Sequence[int],
        images: ImageStore,
        preprocessing: Preprocessing,
        seed: int,
        dtype: torch.dtype,
    ) -> None:
        self.preprocessing = preprocessing
        self.dtype = dtype
        self._head = head
        self._feature_shape = tuple(feature_shape)
        self._images = images
        self._image_count = len(images.labels)
        self._seed = seed
        self._evaluation_cache = DiskCache(self._feature_shape, np.float32, capacity=_EVALUATION_CACHE_BYTES)
        # NumPy has no bfloat16, so training features are cached as bytes.
        self._training_cache = DiskCache((math.prod(feature_shape) * dtype.itemsize,), np.uint8)
        self._get_random_values = functools.lru_cache(8)(self._generate_random_values)

    def get_features(self, indices: Indices) -> Floats:
        """Return the features of unaugmented images, through the cache."""
        return self._evaluation_cache.get(indices, self.compute_features)

    def compute_features(self, indices: Indices, view: int | None = None, flip: bool = False) -> Floats:
        """Return the features of `get_images(indices, view, flip)`, bypassing the cache."""
        batch_size = max(_MAX_PIXELS_PER_HEAD_CALL // math.prod(self.preprocessing.input_size[1:]), 1)
        features = map_in_batches(lambda batch: self.run_head(self.get_images(batch, view, flip)), indices, batch_size)
        return features.astype(np.float32, copy=False)

    def compute_flipped_features(self, indices: Indices) -> Floats:
        """Return the features of horizontally flipped images, bypassing the cache."""
        return self.run_head(self._images[indices][:, :, ::-1])

    def run_head(self, pixels: NDArray[np.uint8]) -> Floats:
        """Return the features of a batch of images of the model's input size."""
        return self._head(self.preprocessing.normalize(pixels))

    def get_images(self, indices: Indices, view: int | None, flip: bool) -> NDArray[np.uint8]:
        """Return the images in `view`. If `flip` is true, each image is flipped in every second view."""
        if view is None:
            return self._images[indices]
        is_flipped = flip & ((indices + view) % 2 == 1)
        return augment_images(self._images[indices], self._get_random_values(view)[indices], flip_mask=is_flipped)

    def get_training_batch(self, indices: Indices, view: int | None, *, flip: bool, use_cache: bool) -> torch.Tensor:
        """Return the features of `get_images(indices, view, flip)`, in the dtype and memory format of training."""

        def compute_bytes(keys: Indices) -> NDArray[np.uint8]:
            features = torch.from_numpy(self.compute_features(keys % self._image_count, view, flip))
            features = features.to(self.dtype, memory_format=select_memory_format(features.ndim))
            if features.ndim == 4:
                features = features.permute(0, 2, 3, 1)
            return features.flatten(1).view(torch.uint8).numpy()

        keys = indices + self._image_count * (0 if view is None else view + 1)
        feature_bytes = self._training_cache.get(keys, compute_bytes) if use_cache else compute_bytes(keys)
        flat_features = torch.from_numpy(feature_bytes).view(self.dtype)
        if len(self._feature_shape) == 2:
            return flat_features.view(-1, *self._feature_shape)
        channel_count, height, width = self._feature_shape
        return flat_features.view(-1, height, width, channel_count).permute(0, 3, 1, 2)

    def close(self) -> None:
        """Delete the cache files."""
        self._evaluation_cache.close()
        self._training_cache.close()

    def _generate_random_values(self, view: int) -> Floats:
        rng = np.random.default_rng([self._seed, view])
        return rng.random((self._image_count, RANDOM_VALUES_PER_IMAGE), np.float32)

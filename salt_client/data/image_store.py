"""Decodes the images of a data set once, and serves them by index."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from salt_client.data.disk_cache import DiskCache
from salt_common.data.dataset import Dataset, split_into_batches
from salt_common.data.preprocessing import Preprocessing
from salt_common.data.splitting import SplitIndices, compute_digest
from salt_common.errors import InputError
from salt_common.utils.progress import Progress
from salt_common.utils.typing import Indices

_DECODER_THREAD_COUNT = 2  # each may hold a 48-megapixel image
_SCAN_BATCH_SIZE = 1024  # each submitted image costs about 2 kB until it is done


class ImageStore:
    """A data set's images at the model's input size, indexed consecutively through train, validation and test.

    Attributes:
        labels: The label of each image.
        digests: The digest of each image's pixels, once `scan` has run.
        is_readable: Whether each image could be decoded, once `scan` has run.
    """

    def __init__(self, dataset: Dataset, preprocessing: Preprocessing) -> None:
        splits = (dataset.train, dataset.validation, dataset.test)
        self._sources = [image for split in splits for image in split.images]
        self._preprocessing = preprocessing
        self._cache = DiskCache((*preprocessing.input_size[1:], 3), np.uint8)
        self._has_files = not isinstance(next(iter(self._sources), None), np.ndarray)
        self.labels = np.concatenate([split.labels for split in splits])
        self.digests = np.zeros(len(self.labels), np.uint64)
        self.is_readable = np.ones(len(self.labels), np.bool_)
        boundaries = np.cumsum([len(split) for split in splits])[:-1]
        self._splits = SplitIndices(*np.split(np.arange(len(self.labels)), boundaries))

    def __getitem__(self, indices: Indices) -> NDArray[np.uint8]:
        """Return the images at `indices`, as count × height × width × RGB."""
        return self._cache.get(indices, self._decode_images) if self._has_files else self._decode_images(indices)

    def get_name(self, index: int) -> str:
        """Return the path of an image, or for an array its split and its index there."""
        if self._has_files:
            return str(self._sources[index])
        for split_name, indices in zip(("train", "val", "test"), self._splits, strict=True):
            if index in indices:
                return f"{split_name} picture {index - indices[0]}"  # users' attribute files have this form
        raise IndexError(index)

    def scan(self, progress: Progress) -> list[str]:
        """Read every image to set `digests` and `is_readable`. Return a warning for each unreadable image."""
        indices = range(len(self.labels))
        if not self._has_files:
            self.digests[:] = np.array([compute_digest(pixels) for pixels in self._sources], np.uint64)
            return []
        warnings = []
        executor = ThreadPoolExecutor(_DECODER_THREAD_COUNT)
        try:
            batches = split_into_batches(np.arange(len(indices)), _SCAN_BATCH_SIZE)
            results = (result for batch in batches for result in executor.map(self._scan_file, batch.tolist()))
            for completed_count, warning in enumerate(results, start=1):
                if warning:
                    warnings.append(warning)
                progress("Reading images", completed_count, len(indices))
        finally:
            executor.shutdown(cancel_futures=True)
        return warnings

    def get_readable_splits(self) -> SplitIndices:
        """Return the splits that the data set defines, without the images that `scan` could not decode."""
        return SplitIndices(*(indices[self.is_readable[indices]] for indices in self._splits))

    def close(self) -> None:
        """Delete the cache of decoded images."""
        self._cache.close()

    def _scan_file(self, index: int) -> str | None:
        try:
            pixels = self[np.array([index])]
        except InputError as error:
            self.is_readable[index] = False
            return f"Skipped an image: {error}"
        self.digests[index] = compute_digest(pixels)
        return None

    def _decode_images(self, indices: Indices) -> NDArray[np.uint8]:
        return np.stack([self._preprocessing.resize_and_crop(self._sources[index]) for index in indices])

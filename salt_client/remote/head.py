"""The frozen head: downloaded once, cached by its hash, and run in onnxruntime."""

import hashlib
import math
from collections.abc import Callable
from weakref import WeakKeyDictionary

import numpy as np

from salt_client.transport.grpc import GrpcTransport
from salt_common.data.synthetic import create_synthetic_images
from salt_common.errors import InputError, ServerError
from salt_common.onnx.session import OnnxGraph
from salt_common.protocol.model_info import ModelInfo
from salt_common.utils.files import read_cache_file, write_cache_file
from salt_common.utils.paths import get_cache_directory
from salt_common.utils.typing import Floats

BatchFunction = Callable[[Floats], Floats]

_CHUNK_ELEMENTS = 1 << 18  # small chunks keep the activations in cache, and the memory flat
_SYNTHETIC_IMAGE_COUNT = 4
_MAX_HEAD_ERROR = 0.02  # relative. It allows for a runtime that computes in 16 bits

_uncached_heads: WeakKeyDictionary[GrpcTransport, bytes] = WeakKeyDictionary()
"""Heads that could not be written to the cache, so that a connection downloads its head only once."""


def download_head(transport: GrpcTransport) -> bytes:
    """Return the served model's head as an ONNX file, from the cache if it is there.

    Raises:
        ServerError: The download does not have the hash that the server announced.
    """
    digest = transport.model_info.head_sha256
    path = get_cache_directory("heads") / f"{digest}.onnx"
    content = _uncached_heads.get(transport) or read_cache_file(path)
    if content and hashlib.sha256(content).hexdigest() == digest:
        return content
    content = transport.fetch_head()
    if hashlib.sha256(content).hexdigest() != digest:
        raise ServerError(f"The head from {transport.address} is not the one that it described. Connect again.")
    if not write_cache_file(path, content):
        _uncached_heads[transport] = content
    return content


def compute_synthetic_features(head: BatchFunction, model_info: ModelInfo) -> Floats:
    """Return the output of `head` for a few fixed synthetic images."""
    preprocessing = model_info.preprocessing
    images = create_synthetic_images(_SYNTHETIC_IMAGE_COUNT, preprocessing.input_size[1:])
    return head(preprocessing.normalize(images))


def measure_feature_norm(head: BatchFunction, model_info: ModelInfo) -> float:
    """Return the mean L2 norm of the output of `head` for synthetic images."""
    features = compute_synthetic_features(head, model_info).astype(np.float64)
    return float(np.linalg.norm(features.reshape(len(features), -1), axis=1).mean())


def are_heads_equivalent(head: BatchFunction, reference: BatchFunction, model_info: ModelInfo) -> bool:
    """Return whether the two heads give the same features for synthetic images, up to rounding."""
    actual = compute_synthetic_features(head, model_info)
    expected = compute_synthetic_features(reference, model_info)
    if actual.shape != expected.shape:
        return False
    return bool(np.linalg.norm(actual - expected) <= _MAX_HEAD_ERROR * np.linalg.norm(expected))


class OnnxHead:
    """Maps a batch of normalized images to features.

    Args:
        content: The head, as an ONNX file.
        model_info: The model that it belongs to, against which the shapes are checked.
        device: Where it runs. None selects CUDA if it is available.
    """

    def __init__(self, content: bytes, model_info: ModelInfo, device: str | None = None) -> None:
        self._graph = OnnxGraph(content, device)
        self._input_shape = model_info.preprocessing.input_size
        self._feature_shape = model_info.feature_shape

    def __call__(self, inputs: Floats) -> Floats:
        if inputs.shape[1:] != self._input_shape:
            expected = ", ".join(map(str, self._input_shape))
            raise InputError(f"The head got the shape {inputs.shape}. Give it (N, {expected}), as preprocess() makes.")
        features = np.empty((len(inputs), *self._feature_shape), np.float32)
        chunk_size = max(_CHUNK_ELEMENTS // math.prod(self._input_shape), 2)
        for start in range(0, len(inputs), chunk_size):
            chunk_features = self._graph(inputs[start : start + chunk_size])
            output_view = features[start : start + chunk_size]
            if np.shape(chunk_features) != output_view.shape:
                raise ServerError(
                    "The head's features do not have the shape that the server described. Tell its owner."
                )
            output_view[...] = chunk_features
        return features

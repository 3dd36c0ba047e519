"""What both peers run: SALT's decoders and tail on features, and the whole model on WebP images."""

import functools
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import numpy as np
import torch
from numpy.typing import NDArray

from benchmarks.serving.settings import ModelOptions, PeerConfig
from salt_common.codecs.base import COMPACT
from salt_common.nn.devices import configure_malloc
from salt_common.protocol import tensors
from salt_common.protocol.generated import tail_pb2 as pb
from salt_server.models.loading import Overrides, load_model
from salt_server.models.model import Model
from salt_server.partitioning.partition import partition_model
from salt_server.runtime.executor import Executor
from salt_server.runtime.graph_passes import optimize_graph
from salt_server.runtime.route import Route
from salt_server.runtime.served_model import ServedModel, prepare_model

_WARM_UP_SECONDS = 3.0


def load_benchmark_model(options: ModelOptions, device: str) -> tuple[Model, ServedModel]:
    model = load_model(options.source, Overrides(Path(options.weights) if options.weights else None))
    flags = {options.precision: True} if options.precision else {}
    return model, prepare_model(model, options.split, device=device, **flags)


class Backend:
    """One worker's copy of the model. Thread-safe."""

    def __init__(self, config: PeerConfig) -> None:
        settings = config.settings
        configure_malloc()
        torch.set_num_threads(settings.peer_thread_count)
        self._thread_count = settings.peer_thread_count
        self._decoders = ThreadPoolExecutor(self._thread_count)
        model, served_model = load_benchmark_model(config.model, settings.device)
        self._config = config
        self._description = served_model.description
        self._split = served_model.split

        head = partition_model(model, config.model.split).head
        example = model.create_calibration_batch(1)
        tail = served_model.tail.fast_executor
        self._stages = {False: (optimize_graph(head, example, tail.device, tail.dtype), tail)}  # by use of int8
        self._stages[True] = self._stages[False]
        if int8_tail := served_model.tail.int8_executor:
            self._stages[True] = (optimize_graph(head, example, tail.device, torch.int8), int8_tail)
        mean, std = torch.tensor([model.preprocessing.mean, model.preprocessing.std], device=tail.device)
        self._scale = 1 / (255 * std)
        self._shift = -mean / std
        self._warm_up(settings.peer_max_batch_size)

    @functools.cached_property
    def _route(self) -> Route:
        if not self._config.model.bytes:
            return Route(self._split)
        return Route.load(self._split, self._config.decoder_path.read_bytes())

    def process_batch(self, kind: str, bodies: Sequence[bytes]) -> list[bytes]:
        """Returns one serialized Tensor for each request body. `kind` is gradient, or that of a contender."""
        if kind == "gradient":
            return [self._compute_gradient(body) for body in bodies]
        head, tail = self._stages[not kind.endswith("-float")]
        if kind.startswith("features"):
            shape = self._route.input_shape
            samples = [tensors.read_sample(pb.Tensor.FromString(body), shape) for body in bodies]
            logits = tail.predict(self._route.decode(tensors.join_samples(samples, shape)))
        else:
            map_function = self._decoders.map if min(self._thread_count, len(bodies)) > 1 else map
            logits = self._classify_pixels(np.stack(list(map_function(_decode_image, bodies))), head, tail)
        codec = COMPACT.prediction.for_logits
        return [tensors.pack(row[None], codec).SerializeToString() for row in logits]

    def _compute_gradient(self, body: bytes) -> bytes:
        request = pb.BackwardRequest.FromString(body)
        inputs = tensors.unpack_quantized(request.features, self._route.input_shape, self._split.max_batch)
        logits_gradient = tensors.unpack(request.logits_gradient, (len(self._description.classes),), len(inputs))
        forward_pass = self._split.tail.forward_with_graph(self._route.decode(inputs), exact=False)
        gradient = self._route.backward(forward_pass.compute_gradient(logits_gradient))
        return tensors.pack(gradient, tensors.read_codec(request.gradient_codec)).SerializeToString()

    @torch.no_grad()
    def _classify_pixels(self, pixels: NDArray[np.uint8], head: torch.nn.Module, tail: Executor) -> NDArray:
        values = torch.from_numpy(pixels).to(tail.device).float()
        inputs = torch.addcmul(self._shift, values, self._scale).permute(0, 3, 1, 2)
        return tail.network(tail.to_input(head(tail.to_input(inputs)))).float().cpu().numpy()

    def _warm_up(self, max_batch_size: int) -> None:
        """Creates the kernels of as many batch sizes as a time limit allows."""
        _, height, width = self._description.preprocessing.input_size
        deadline = time.monotonic() + _WARM_UP_SECONDS
        for size in range(1, max_batch_size + 1):
            for head, tail in set(self._stages.values()):
                self._classify_pixels(np.zeros((size, height, width, 3), np.uint8), head, tail)
            if time.monotonic() > deadline:
                break


def _decode_image(body: bytes) -> NDArray[np.uint8]:
    """OpenCV releases the GIL, so a worker's threads decode in parallel."""
    return cv2.imdecode(np.frombuffer(body, np.uint8), cv2.IMREAD_COLOR_RGB)

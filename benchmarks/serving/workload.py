"""Pre-encoded request bodies, and checks of the responses against local results."""

import io
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from benchmarks.serving.load import BenchmarkError
from benchmarks.serving.settings import PeerConfig
from salt_client.coding.basis import fit_basis, select_image_count
from salt_client.remote.transform import Transform
from salt_common.codecs.base import COMPACT
from salt_common.codecs.quantization import QuantizedBatch
from salt_common.codecs.transform import MAX_COMPONENT_COUNT
from salt_common.data.loading import load_dataset
from salt_common.onnx.session import OnnxGraph
from salt_common.protocol import tensors
from salt_common.protocol.decoders import SerializedDecoder
from salt_common.protocol.generated import tail_pb2 as pb
from salt_server.models.model import Model
from salt_server.runtime.route import Route
from salt_server.runtime.served_model import ServedModel

WEBP_QUALITY = 75
_IMAGE_COUNT = 32
_TIE_TOLERANCE = 0.1  # of the distance from the mean logit to the largest
_MIN_LABEL_AGREEMENT = 0.9
_MIN_GRADIENT_COSINE = 0.7  # rounding flips some signs of a 1-bit gradient, and an unrelated one gives 0


class Workload:
    """`bodies` maps features, webp and gradient to the peers' requests. `salt_bodies` holds SALT's."""

    def __init__(self, model: Model, served_model: ServedModel, config: PeerConfig) -> None:
        description, preprocessing, tail = served_model.description, model.preprocessing, served_model.tail
        images = load_dataset(config.model.data).train.images
        image_count = select_image_count(description.feature_shape) if config.model.bytes else _IMAGE_COUNT
        indices = np.random.default_rng(0).choice(len(images), image_count)
        pixels = np.stack([preprocessing.resize_and_crop(images[index]) for index in indices])
        head = OnnxGraph(served_model.head, "cpu")
        batch_count = max(image_count // _IMAGE_COUNT, 1)
        batches = [head(preprocessing.normalize(batch)) for batch in np.array_split(pixels, batch_count)]
        self.features = inputs = batches[0][:_IMAGE_COUNT]

        route = Route(served_model.split)
        codecs = COMPACT
        route_fields = upload_fields = {"fingerprint": description.fingerprint}
        if config.model.bytes:
            transform = _fit_transform(served_model, batches, config.model.bytes)
            decoder = SerializedDecoder(description.fingerprint, transform.decoder.to_bytes())
            config.decoder_path.write_bytes(decoder.content)
            inputs = transform.encode(inputs)
            route = Route.load(route.split, decoder.content)
            codecs = replace(COMPACT, training=transform.codec, prediction=transform.codec)
            route_fields = {"decoder_id": decoder.decoder_id}
            upload_fields = upload_fields | route_fields | {"decoder": decoder.content}

        def decode_features(packed_tensors: Sequence[pb.Tensor]) -> NDArray[np.float32]:
            return route.decode(QuantizedBatch.wrap(np.concatenate([*map(_decode_tensor, packed_tensors)])))

        packed_tensors = [tensors.pack(sample[None], codecs.prediction) for sample in inputs]
        webp_files = [_encode_webp(image) for image in pixels[: len(inputs)]]
        decoded_pixels = np.stack([np.asarray(Image.open(io.BytesIO(file))) for file in webp_files])
        self._expected_logits = {
            "features": tail.predict(decode_features(packed_tensors), exact=True),
            "webp": model.network(torch.from_numpy(preprocessing.normalize(decoded_pixels))).numpy(),
        }

        batch = inputs[np.arange(config.settings.gradient_batch_size) % len(inputs)]
        backward = pb.BackwardRequest(
            features=tensors.pack(batch, codecs.training),
            logits_gradient=tensors.pack(_draw_logits_gradient(served_model, len(batch)), codecs.training.for_logits),
            gradient_codec=tensors.write_codec(codecs.gradient),
            **route_fields,
        )
        forward_pass = tail.forward_with_graph(decode_features([backward.features]), exact=False)
        gradient = route.backward(forward_pass.compute_gradient(_decode_tensor(backward.logits_gradient)))
        self._expected_gradient = _decode_tensor(tensors.pack(gradient, codecs.gradient))

        self.bodies = {
            "features": [tensor.SerializeToString() for tensor in packed_tensors],
            "webp": webp_files,
            "gradient": [backward.SerializeToString()],
        }
        self.salt_bodies = {
            "features": [pb.ForwardRequest(features=x, **route_fields).SerializeToString() for x in packed_tensors],
            "upload": [pb.ForwardRequest(features=packed_tensors[0], **upload_fields).SerializeToString()],
            "gradient": self.bodies["gradient"],
        }

    def check_responses(self, kind: str, responses: Sequence[tuple[int, pb.Tensor]]) -> dict[str, float]:
        """Returns the agreement of (body index, response) pairs with local results.

        Raises:
            BenchmarkError: If they differ by more than rounding explains.
        """
        if kind == "gradient":
            expected = self._expected_gradient.ravel().astype(np.float64)
            gradients = (_decode_tensor(tensor).ravel().astype(np.float64) for _, tensor in responses)
            cosine = min(x @ expected / (np.linalg.norm(x) * np.linalg.norm(expected)) for x in gradients)
            if not cosine >= _MIN_GRADIENT_COSINE:
                raise BenchmarkError(f"The gradient's cosine is {cosine:.2f}, expected {_MIN_GRADIENT_COSINE} or more.")
            return {"gradient_cosine": float(cosine)}
        expected = self._expected_logits["webp" if kind.startswith("webp") else "features"]
        expected = expected[[index for index, _ in responses]]
        labels = [_decode_tensor(tensor).argmax() for _, tensor in responses]
        margins = expected.max(1) - expected[np.arange(len(labels)), labels]
        agreement = np.mean(margins <= _TIE_TOLERANCE * (expected.max(1) - expected.mean(1)))
        if agreement < _MIN_LABEL_AGREEMENT:
            raise BenchmarkError(f"{agreement:.0%} of the labels agree, expected {_MIN_LABEL_AGREEMENT:.0%} or more.")
        return {"label_agreement": float(np.mean(margins == 0))}


def _fit_transform(served_model: ServedModel, batches: Sequence[NDArray], mean_bytes: int) -> Transform:
    """Fits a transform as a device does, but to the gradients of random logits, and bisects its step for the size."""
    gradients = []
    for batch in batches:
        forward_pass = served_model.tail.forward_with_graph(batch, exact=False)
        gradients.append(forward_pass.compute_gradient(_draw_logits_gradient(served_model, len(batch))))
    features = [*map(torch.from_numpy, batches)]
    basis = fit_basis(features, [*map(torch.from_numpy, gradients)], MAX_COMPONENT_COUNT, math.inf)
    low, high = 1e-4 * basis.max_deviation, 10 * basis.max_deviation
    while high > 1.02 * low:
        step = math.sqrt(low * high)
        transform = basis.create_transform(step, torch.device("cpu"))
        sizes = [tensors.pack(sample[None], transform.codec).ByteSize() for sample in transform.encode(batches[0])]
        low, high = (step, high) if np.mean(sizes) > mean_bytes else (low, step)
    return transform


def _draw_logits_gradient(served_model: ServedModel, batch_size: int) -> NDArray[np.float32]:
    return np.random.default_rng(0).standard_normal((batch_size, len(served_model.description.classes)), np.float32)


def _decode_tensor(tensor: pb.Tensor) -> NDArray[np.float32]:
    return tensors.unpack(tensor, tensor.shape[1:], tensor.shape[0])


def _encode_webp(pixels: NDArray[np.uint8]) -> bytes:
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "WEBP", quality=WEBP_QUALITY)
    return file.getvalue()

"""Seeded malformed calls for a test server: corrupted bytes, and well-formed messages with invalid values."""

import math
import random
from collections import Counter

import grpc
import numpy as np
import zstandard

from salt_common.channel.drop_pattern import DropPattern
from salt_common.codecs.base import BUILT_IN_ENCODINGS, Codec
from salt_common.limits import MAX_DECODER_BYTES
from salt_common.protocol import tensors
from salt_common.protocol.generated import tail_pb2 as pb
from salt_common.protocol.model_info import ModelInfo

_BOUNDARY_FLOATS = (math.nan, math.inf, -1.0, 0.0, 1.0, 3e38, 1e-45)


def malformed_calls(channel: grpc.Channel, model_info: ModelInfo, count: int) -> Counter[str]:
    """Send `count` calls, and return the index that ended in each status.

    A few are valid by chance. A call that hangs ends in DEADLINE_EXCEEDED.
    """
    rng = random.Random(0)
    statuses = Counter()
    sample = np.random.default_rng(0).random((2, *model_info.feature_shape), np.float32)
    packed_tensors = [
        tensors.pack(sample, Codec(name, "zstd"), drops)
        for name in BUILT_IN_ENCODINGS
        for drops in ([], [DropPattern((0.5,), 1, True)])
    ]
    decompression_bomb = zstandard.compress(bytes(1 << 28), 1)
    max_feature_size = max(math.prod(split.feature_shape) for split in model_info.available_splits)
    oversized = bytes(5 * model_info.max_batch * (max_feature_size + len(model_info.classes)) + MAX_DECODER_BYTES)
    for index in range(count):
        tensor = pb.Tensor.FromString(rng.choice(packed_tensors).SerializeToString())
        request = _create_request(rng, model_info, _corrupt_tensor(rng, tensor, decompression_bomb))
        content = bytearray(request.SerializeToString())
        if rng.random() < 0.25:
            content[rng.randrange(min(len(content), 200))] = rng.randrange(256)
        content = rng.choice([content] * 8 + [content[: rng.randrange(len(content))], rng.randbytes(40)])
        method = channel.unary_unary(f"/salt.v1.Tail/{type(request).__name__.removesuffix('Request')}")
        call = method.future(oversized if index % 500 == 0 else bytes(content), timeout=30)
        statuses[call.code().name] += 1
    return statuses


def _corrupt_tensor(rng: random.Random, tensor: pb.Tensor, decompression_bomb: bytes) -> pb.Tensor:
    boundary_value = np.float32(rng.choice(_BOUNDARY_FLOATS))
    field, value = rng.choice(
        [
            ("shape", [rng.choice([0, 1, 3, 1024, 2**32 - 1]), *tensor.shape[1:]]),
            ("shape", [rng.randrange(2**32) for _ in range(rng.randrange(6))]),
            ("payload", tensor.payload[: rng.randrange(len(tensor.payload))]),
            ("payload", rng.choice([decompression_bomb, rng.randbytes(len(tensor.payload))])),
            ("grids", boundary_value.tobytes() * rng.choice([1, 4])),
            ("codec", {"encoding": rng.randrange(9), "compression": rng.randrange(5), "coarseness": boundary_value}),
            ("drops", [{"rates": [boundary_value] * rng.randrange(4), "rescale": True}] * rng.randrange(1, 4)),
            ("shape", tensor.shape),  # leaves the fault to the rest of the request
        ]
    )
    return pb.Tensor(**{descriptor.name: original for descriptor, original in tensor.ListFields()} | {field: value})


def _create_request(
    rng: random.Random, model_info: ModelInfo, tensor: pb.Tensor
) -> pb.ForwardRequest | pb.BackwardRequest:
    if rng.random() < 0.4:
        return pb.ForwardRequest(fingerprint=model_info.fingerprint, features=tensor, keep_graph=rng.random() < 0.5)
    labels = {"values": [rng.choice([0, 1, 2**32 - 1]) for _ in range(rng.randrange(4))]}
    return pb.BackwardRequest(
        fingerprint=model_info.fingerprint,
        **rng.choice([{"features": tensor}] * 4 + [{"graph_id": rng.randbytes(16)}, {}]),
        **rng.choice([{"labels": labels}] * 3 + [{"logits_gradient": tensor}, {}]),
        gradient_codec={"encoding": rng.randrange(8), "coarseness": rng.choice([0, 0, 0, *_BOUNDARY_FLOATS[:3]])},
        gradient_drops=rng.choice([None, {"rates": [rng.choice(_BOUNDARY_FLOATS)], "rescale": True}]),
    )

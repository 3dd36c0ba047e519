"""Estimates the client's compute and upload cost for one image at each split point."""

import math
from dataclasses import dataclass

from salt_common.channel.bandwidth_model import compute_transfer_seconds
from salt_common.codecs.base import COMPACT
from salt_common.protocol import tensors
from salt_server.models.model import Model
from salt_server.partitioning.partition import extract_subgraph
from salt_server.partitioning.split_points import find_split_points, select_default_split_point
from salt_server.partitioning.tracing import trace_model


@dataclass(frozen=True)
class SplitCost:
    """The cost of one split point for one image. The field names are the keys of `salt-server splits --json`.

    Args:
        name: The split point's name.
        default: Whether it is the default split point.
        shape: The shape of the features.
        device_macs: The head's multiply-adds.
        device_mac_fraction: `device_macs` as a fraction of the whole model's.
        fp32_bytes: The size of the uncompressed features.
        encoded_bytes: The size of a synthetic image's features in the default prediction codec.
        upload_seconds: The time to upload `encoded_bytes`.
    """

    name: str
    default: bool
    shape: tuple[int, ...]
    device_macs: int
    device_mac_fraction: float
    fp32_bytes: int
    encoded_bytes: int
    upload_seconds: float


def compute_split_costs(model: Model, bandwidth: float) -> list[SplitCost]:
    """Return the cost of each split point of `model` in order of execution, on a link of `bandwidth` Mbit/s."""
    traced = trace_model(model)
    split_points = find_split_points(traced)
    default_point = select_default_split_point(traced, split_points)
    features = model.create_calibration_batch(1)
    previous_node = next(iter(traced.graph_module.graph.nodes))
    costs = []
    for point in split_points:
        features = extract_subgraph(traced.graph_module, previous_node, point.node)(features.clone())
        previous_node = point.node
        encoded_bytes = tensors.pack(features.numpy(), COMPACT.prediction).ByteSize()
        costs.append(
            SplitCost(
                name=point.name,
                default=point is default_point,
                shape=point.feature_shape,
                device_macs=point.head_macs,
                device_mac_fraction=point.head_macs / traced.total_macs,
                fp32_bytes=4 * math.prod(point.feature_shape),
                encoded_bytes=encoded_bytes,
                upload_seconds=compute_transfer_seconds(encoded_bytes, bandwidth),
            )
        )
    return costs

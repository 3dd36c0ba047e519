"""Finds the splits whose tail is affine, and extracts that tail's weights for encrypted prediction."""

import copy
import math

import torch
from torch import fx

from salt_common.encryption.fixed_point import FixedPointMap
from salt_common.errors import InputError
from salt_common.limits import MAX_AFFINE_FEATURES, MAX_AFFINE_WEIGHTS, MAX_HEAD_BYTES
from salt_server.partitioning.partition import extract_tail
from salt_server.partitioning.split_points import SplitPoint, find_split_points
from salt_server.partitioning.traced_model import TracedModel, is_close

_PROBE_SCALES = (1e-2, 1.0, 1e2, 1e4)  # an activation can be linear in any one range
_PROBE_TOLERANCE = 1e-4
_JACOBIAN_BATCH_ELEMENTS = 1 << 20


def build_affine_map(traced: TracedModel, split: str, served_split: str) -> FixedPointMap:
    """Return the tail at `split` as a matrix.

    Args:
        traced: The model.
        split: The name of the requested split.
        served_split: The deepest split that the server offers, which decides the remedy in an error.

    Raises:
        InputError: The tail is not affine, or exceeds the limits. The message names a split that works, if one does.
    """
    points = find_split_points(traced)
    affine_points = _find_affine_points(traced, points)
    point = next((point for point in affine_points if point.name == split), None)
    if point and _is_within_limits(traced, point):
        weight, bias = _extract_weights(extract_tail(traced, point), point.feature_shape)
        return FixedPointMap.quantize(weight.numpy(), bias.numpy())
    reason = f"has {math.prod(point.feature_shape):,} inputs, which is too many" if point else "is not affine"
    served_index = [point.name for point in points].index(served_split)
    remedy = _format_remedy(traced, affine_points, points[: served_index + 1])
    raise InputError(f"Encrypted prediction needs a small affine tail, and the one after {split} {reason}.\n{remedy}")


def _format_remedy(traced: TracedModel, affine_points: list[SplitPoint], served_points: list[SplitPoint]) -> str:
    candidates = [point for point in affine_points if _is_within_limits(traced, point)]
    if not candidates:
        return "No split of this model has one. Serve a model that ends with a linear layer within the limits."
    point = min(candidates, key=lambda point: math.prod(point.feature_shape))
    if traced.profiles[point.node].weight_bytes > MAX_HEAD_BYTES:
        return f"At {point.name}, the head would exceed {MAX_HEAD_BYTES >> 20} MiB. Serve a smaller model."
    if point in served_points:
        return f"The server also offers {point.name}. Omit --adapter, or train one with --split {point.name}."
    return f"Start the server with --split {point.name} (devices then get the model's body), and train adapters there."


def _is_within_limits(traced: TracedModel, point: SplitPoint) -> bool:
    max_feature_count = min(MAX_AFFINE_FEATURES, MAX_AFFINE_WEIGHTS // traced.example_logits.shape[1])
    return math.prod(point.feature_shape) <= max_feature_count


def _find_affine_points(traced: TracedModel, points: list[SplitPoint]) -> list[SplitPoint]:
    """Return the points after the last one whose tail is not affine, in order of execution."""
    start_index = len(points)
    while start_index and _is_affine(extract_tail(traced, points[start_index - 1]), points[start_index - 1]):
        start_index -= 1
    return points[start_index:]


def _is_affine(tail: fx.GraphModule, point: SplitPoint) -> bool:
    """Return whether `tail` preserves an affine combination of random features, at each scale."""
    generator = torch.Generator().manual_seed(0)
    for scale in _PROBE_SCALES:
        first, second = scale * torch.randn((2, 2, *point.feature_shape), generator=generator)
        if not is_close(tail(2 * first - second), 2 * tail(first.clone()) - tail(second.clone()), _PROBE_TOLERANCE):
            return False
    return True


def _extract_weights(tail: fx.GraphModule, feature_shape: tuple[int, ...]) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the float32 matrix and bias. float64 makes them independent of the processor's order of summation."""
    try:
        return _compute_jacobian(copy.deepcopy(tail).double(), torch.zeros(1, *feature_shape, dtype=torch.float64))
    except RuntimeError:  # the graph casts to float32
        return _compute_jacobian(tail, torch.zeros(1, *feature_shape))


def _compute_jacobian(tail: fx.GraphModule, zeros: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    bias = tail(zeros.clone())[0].detach().float()
    weight = torch.empty(len(bias), zeros.numel())
    for class_indices in torch.arange(len(bias)).split(_JACOBIAN_BATCH_ELEMENTS // max(weight.shape) or 1):
        features = zeros.repeat_interleave(len(class_indices), dim=0).requires_grad_()
        logits = tail(features.clone())  # the first operation may be in-place
        (gradient,) = torch.autograd.grad(logits.gather(1, class_indices[:, None]).sum(), features)
        weight[class_indices] = gradient.flatten(1).float()
    return weight, bias

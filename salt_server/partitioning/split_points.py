"""Finds, names and selects the points at which a traced model can be split."""

import difflib
import math
from collections.abc import Sequence
from dataclasses import dataclass

from torch import fx

from salt_common.errors import InputError
from salt_common.limits import MAX_HEAD_BYTES
from salt_common.protocol.model_info import PAPER_SPLITS
from salt_server.partitioning.traced_model import BATCH_SIZE_KEY, EXAMPLE_BATCH_SIZE, VECTOR_KEY, TracedModel

MAX_DEFAULT_HEAD_MAC_FRACTION = 0.8
_FEATURE_SIZE_TOLERANCE = 1.1  # so that a class token does not decide the default split


@dataclass(frozen=True)
class SplitPoint:
    """A module output that is the only input of the rest of the model.

    Args:
        name: The outermost module with this output. The last vector may have none, and is then `MODULE.input`.
        feature_shape: The shape of one sample's features. A vector has the shape (channels, 1, 1).
        head_macs: The head's multiply-adds for one image.
        node: The output's node in the traced graph.
    """

    name: str
    feature_shape: tuple[int, ...]
    head_macs: int
    node: fx.Node


def mark_feature_vectors(traced: TracedModel) -> None:
    """Set VECTOR_KEY on each node of `traced` that is a batch of vectors."""
    for node in traced.profiles:
        node.meta[VECTOR_KEY] = _is_feature_tensor(traced, node, (2,))


def find_split_points(traced: TracedModel) -> list[SplitPoint]:
    """Return all split points in order of execution. Raise InputError if there are none.

    They are the feature maps and token sequences, and then the vectors that follow the last of those.
    """
    bottlenecks = _find_bottlenecks(traced.graph_module.graph)
    innermost_first = sorted(traced.module_outputs.items(), key=lambda item: -item[0].count("."))
    names = {outputs[0]: name for name, outputs in innermost_first if len(outputs) == 1}
    nodes = [node for node in bottlenecks if node in names and _is_feature_tensor(traced, node, (3, 4))]
    if not nodes:
        raise InputError(
            f"{traced.name} cannot be split: no module's output is a feature map or token sequence that is the only "
            "input of the rest of the model.\nServe a model with such a module."
        )
    vector_nodes = [node for node in bottlenecks[bottlenecks.index(nodes[-1]) :] if node.meta.get(VECTOR_KEY)]
    if vector_nodes and vector_nodes[-1] not in names and (module_name := _find_reader(traced, vector_nodes[-1])):
        names[vector_nodes[-1]] = f"{module_name}.input"
    nodes += [node for node in vector_nodes if node in names]
    return [
        SplitPoint(names[node], _get_feature_shape(traced, node), traced.profiles[node].macs, node) for node in nodes
    ]


def select_default_split_point(traced: TracedModel, split_points: Sequence[SplitPoint]) -> SplitPoint:
    """Return the deepest split point with the smallest features, among those whose head is small enough."""
    max_macs = MAX_DEFAULT_HEAD_MAC_FRACTION * traced.output_profile.selection_macs
    candidates = [
        point
        for point in split_points
        if 0 < traced.profiles[point.node].selection_macs <= max_macs
        and traced.profiles[point.node].weight_bytes <= MAX_HEAD_BYTES
        and not point.node.meta.get(VECTOR_KEY)
    ]
    if not candidates:
        return split_points[0]
    max_size = _FEATURE_SIZE_TOLERANCE * min(math.prod(point.feature_shape) for point in candidates)
    return [point for point in candidates if math.prod(point.feature_shape) <= max_size][-1]


def select_split_point(traced: TracedModel, name: str | None) -> SplitPoint:
    """Return the split point after the module `name`.

    Args:
        traced: The model.
        name: A module's name, a key of `PAPER_SPLITS` in any case, or None for the default split.

    Raises:
        InputError: The model cannot be split there. The message suggests similar valid names.
    """
    split_points = find_split_points(traced)
    if name is None:
        return select_default_split_point(traced, split_points)
    module_name = name if name in traced.module_outputs else PAPER_SPLITS.get(name.lower(), name)
    outputs = traced.module_outputs.get(module_name)
    for point in split_points:
        if outputs == [point.node] or name == point.name:
            return point
    reason = "its output is not the only input of the rest of the model" if outputs else "it has no such module"
    suggestions = difflib.get_close_matches(module_name, [point.name for point in split_points], 3, cutoff=0)
    raise InputError(
        f"{traced.name} cannot be split at {name!r}: {reason}.\n"
        f"Try {', '.join(suggestions)}, or list all split points with salt-server splits."
    )


def _find_bottlenecks(graph: fx.Graph) -> list[fx.Node]:
    """Return the nodes after which no other value that depends on the input is live."""
    pending_users: dict[fx.Node, set[fx.Node]] = {}
    bottlenecks = []
    for node in graph.nodes:
        live_inputs = [source for source in node.all_input_nodes if source in pending_users]
        if node.meta.get(BATCH_SIZE_KEY) or (node.op != "placeholder" and not live_inputs):
            continue
        pending_users[node] = {user for user in node.users if not user.meta.get(BATCH_SIZE_KEY)}
        for source in live_inputs:
            pending_users[source].discard(node)
            if not pending_users[source]:
                del pending_users[source]
        if len(pending_users) == 1:
            bottlenecks.append(node)
    return bottlenecks


def _is_feature_tensor(traced: TracedModel, node: fx.Node, ranks: tuple[int, ...]) -> bool:
    """Return whether `node` is a batch with one of `ranks` dimensions, with work both before and after it."""
    profile = traced.profiles.get(node)
    if profile is None:
        return False
    return (
        len(profile.shape) in ranks and profile.shape[0] == EXAMPLE_BATCH_SIZE and 0 < profile.macs < traced.total_macs
    )


def _get_feature_shape(traced: TracedModel, node: fx.Node) -> tuple[int, ...]:
    shape = traced.profiles[node].shape[1:]
    return (*shape, 1, 1) if node.meta.get(VECTOR_KEY) else shape


def _find_reader(traced: TracedModel, node: fx.Node) -> str | None:
    """Return the innermost module that has the first output after `node`, or None."""
    later_outputs = [
        (outputs[0], -name.count("."), name)
        for name, outputs in traced.module_outputs.items()
        if len(outputs) == 1 and outputs[0] is not None and outputs[0] > node
    ]
    return min(later_outputs)[-1] if later_outputs else None

"""Composes the optimized tail of each split from segments, so that all splits share one copy of the weights."""

from collections.abc import Sequence
from weakref import WeakValueDictionary

import torch
from torch import fx, nn

from salt_server.partitioning.partition import extract_subgraph
from salt_server.partitioning.split_points import SplitPoint
from salt_server.runtime.graph_passes import optimize_graph


class SegmentChain:
    """Optimizes each segment on first use. It is not thread-safe, but the networks that it returns are.

    Args:
        graph_module: The traced model.
        split_points: The available split points, in order of execution. The last segment is the last one's tail.
        device: The device of the optimized segments.
    """

    def __init__(self, graph_module: fx.GraphModule, split_points: Sequence[SplitPoint], device: torch.device) -> None:
        self._graph_module = graph_module
        self._split_points = split_points
        self._device = device
        # Weak, so that the weights of a precision that fails validation are freed.
        self._segments: WeakValueDictionary[tuple[str, torch.dtype], nn.Module] = WeakValueDictionary()

    def build_tail(self, split_point: SplitPoint, dtype: torch.dtype) -> nn.Module:
        """Return the optimized network from the features at `split_point` to the logits, in `dtype`."""
        *_, output_node = self._graph_module.graph.nodes
        later_points = self._split_points[self._split_points.index(split_point) + 1 :]
        start_points = [split_point, *filter(self._is_boundary, later_points)]
        end_nodes = [*(point.node for point in start_points[1:]), output_node.all_input_nodes[0]]
        segments = [self._get_segment(start, end, dtype) for start, end in zip(start_points, end_nodes, strict=True)]
        return nn.Sequential(*segments) if later_points else segments[0]

    def _is_boundary(self, point: SplitPoint) -> bool:
        """Return whether a segment ends at `point`. A batch norm stays with the convolution that it is folded into."""
        return point is self._split_points[-1] or not any(
            user.op == "call_module" and isinstance(self._graph_module.get_submodule(str(user.target)), nn.BatchNorm2d)
            for user in point.node.users
        )

    def _get_segment(self, start: SplitPoint, end_node: fx.Node, dtype: torch.dtype) -> nn.Module:
        key = (start.name, dtype)
        segment = self._segments.get(key)
        if segment is None:
            graph = extract_subgraph(self._graph_module, start.node, end_node)
            segment = optimize_graph(graph, torch.zeros(2, *start.feature_shape), self._device, dtype)
            self._segments[key] = segment
        return segment

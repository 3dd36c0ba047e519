"""Cuts a traced model into a head and a tail."""

from dataclasses import dataclass

import torch
from torch import fx

from salt_common.errors import InputError
from salt_server.models.model import Model
from salt_server.partitioning.split_points import SplitPoint, select_split_point
from salt_server.partitioning.traced_model import BATCH_SIZE_KEY, VECTOR_KEY, TracedModel, is_close
from salt_server.partitioning.tracing import trace_model


@dataclass(frozen=True)
class Partition:
    """The two stages of a model: `tail(head(images))` gives `class_count` logits for each image.

    `example_features` is the head's output for the traced model's example inputs.
    """

    head: fx.GraphModule
    tail: fx.GraphModule
    split_point: SplitPoint
    class_count: int
    example_features: torch.Tensor


def partition_model(model: Model, split: str | None = None) -> Partition:
    """Split a copy of `model` after the module `split`, or at the default split point.

    Raises:
        InputError: The model cannot be traced or split there, or its logits change when it is split.
    """
    traced = trace_model(model)
    return cut_graph(traced, select_split_point(traced, split))


def cut_graph(traced: TracedModel, split_point: SplitPoint) -> Partition:
    """Split `traced` at `split_point`. Raise InputError if that changes its logits."""
    head = extract_head(traced, split_point)
    tail = extract_tail(traced, split_point)
    features = head(traced.example_inputs.clone()).contiguous()
    if not is_close(tail(features.clone()), traced.example_logits):
        raise InputError(
            f"The logits of {traced.name} change when it is split at {split_point.name}.\n"
            "Make its forward() deterministic, with no state or hooks."
        )
    return Partition(head, tail, split_point, traced.example_logits.shape[1], features)


def extract_head(traced: TracedModel, split_point: SplitPoint) -> fx.GraphModule:
    """Return the part of `traced` up to `split_point`."""
    input_node, *_ = traced.graph_module.graph.nodes
    return extract_subgraph(traced.graph_module, input_node, split_point.node)


def extract_tail(traced: TracedModel, split_point: SplitPoint) -> fx.GraphModule:
    """Return the part of `traced` after `split_point`."""
    *_, output_node = traced.graph_module.graph.nodes
    return extract_subgraph(traced.graph_module, split_point.node, output_node.all_input_nodes[0])


def extract_subgraph(graph_module: fx.GraphModule, input_node: fx.Node, output_node: fx.Node) -> fx.GraphModule:
    """Return a module that computes `output_node` from `input_node`, with the same submodules as `graph_module`."""
    required_nodes = {output_node}
    for node in reversed(graph_module.graph.nodes):
        if node in required_nodes and node is not input_node and not node.meta.get(BATCH_SIZE_KEY):
            required_nodes.update(node.all_input_nodes)
    subgraph = fx.Graph()
    copies = {input_node: subgraph.placeholder("x")}
    if input_node.meta.get(VECTOR_KEY):
        copies[input_node] = subgraph.call_method("flatten", (copies[input_node], 1))
    for node in graph_module.graph.nodes:
        if node in required_nodes and node is not input_node:
            get_argument = (lambda _: copies[input_node]) if node.meta.get(BATCH_SIZE_KEY) else copies.__getitem__
            copies[node] = subgraph.node_copy(node, get_argument)
    output = copies[output_node]
    if output_node.meta.get(VECTOR_KEY):
        output = subgraph.call_method("unsqueeze", (subgraph.call_method("unsqueeze", (output, 2)), 3))
    subgraph.output(output)
    return fx.GraphModule(graph_module, subgraph).eval()

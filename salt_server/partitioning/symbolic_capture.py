"""Captures a network's graph with torch.fx, which is fast and keeps its layers as modules."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import fx, nn

from salt_server.partitioning.traced_model import ModuleOutputs


def capture_symbolically(root: nn.Module) -> tuple[fx.GraphModule, ModuleOutputs]:
    """Return the graph of `root`, and the outputs of its modules. It fails on control flow that depends on a shape."""
    tracer = _ModuleOutputTracer()
    graph = tracer.trace(root)
    for node in list(graph.nodes):
        if node.target is torch._assert:  # a shape assertion would keep a tensor live across a split point
            graph.erase_node(node)
    graph_module = fx.GraphModule(root, graph)
    graph_module.graph.eliminate_dead_code()
    graph_module.recompile()
    return graph_module, dict(tracer.module_outputs)


class _ModuleOutputTracer(fx.Tracer):
    """Records the output node of each call of each module."""

    def __init__(self) -> None:
        super().__init__()
        self.module_outputs: dict[str, list[fx.Node | None]] = defaultdict(list)

    def call_module(self, m: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        output = super().call_module(m, forward, args, kwargs)
        self.module_outputs[self.path_of_module(m)].append(getattr(output, "node", None))
        return output

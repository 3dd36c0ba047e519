"""Runs a graph, and records each node's shape and cumulative cost."""

import math
from typing import Any

import torch
from torch import fx, nn
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

from salt_server.partitioning.traced_model import NodeProfile


def profile_graph(
    graph_module: fx.GraphModule, inputs: torch.Tensor, *, has_format_1_default: bool
) -> tuple[dict[fx.Node, NodeProfile], torch.Tensor]:
    """Return the profile of each node that is a float tensor, and the graph's output.

    Args:
        graph_module: A frozen graph.
        inputs: A batch, which is not modified.
        has_format_1_default: Whether the first release could trace the model. Its default split then has to stay, so
            `selection_macs` has that release's count, which omits most forms of attention.
    """
    # The counter of an old torch has no formula for this kernel.
    formulas = {torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: _count_attention_flops}
    was_fused = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)  # nor has it one for the fused nn.MultiheadAttention
    try:
        with FlopCounterMode(display=False, custom_mapping=formulas) as counter:
            profiler = _Profiler(graph_module, counter, len(inputs), has_format_1_default)
            outputs = profiler.run(inputs.clone())
    finally:
        torch.backends.mha.set_fastpath_enabled(was_fused)
    return profiler.profiles, outputs


def _count_attention_flops(query: torch.Size, key: torch.Size, value: torch.Size, *_: Any, **__: Any) -> int:
    return 2 * math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1])


class _Profiler(fx.Interpreter):
    def __init__(
        self, graph_module: fx.GraphModule, counter: FlopCounterMode, batch_size: int, has_format_1_default: bool
    ) -> None:
        super().__init__(graph_module)
        self.profiles: dict[fx.Node, NodeProfile] = {}
        self._counter = counter
        self._batch_size = batch_size
        self._has_format_1_default = has_format_1_default
        self._format_1_macs = 0
        self._weight_bytes = 0
        self._counted_targets: set[str] = set()

    def run_node(self, n: fx.Node) -> Any:
        result = super().run_node(n)
        if n.op in ("call_module", "get_attr") and n.target not in self._counted_targets:
            self._counted_targets.add(str(n.target))
            self._weight_bytes += _count_bytes(self.fetch_attr(str(n.target)))
        if isinstance(result, torch.Tensor) and result.is_floating_point():
            self._format_1_macs += result.numel() // self._batch_size * self._count_format_1_macs_per_output(n)
            macs = self._counter.get_total_flops() // (2 * self._batch_size)
            selection_macs = self._format_1_macs if self._has_format_1_default else macs
            self.profiles[n] = NodeProfile(tuple(result.shape), macs, selection_macs, self._weight_bytes)
        return result

    def _count_format_1_macs_per_output(self, node: fx.Node) -> int:
        args, _ = self.fetch_args_kwargs_from_env(node)
        module = self.fetch_attr(str(node.target)) if node.op == "call_module" else None
        if isinstance(module, nn.Conv2d | nn.Linear):
            return module.weight[0].numel()
        if node.target in (F.conv2d, F.linear) and len(args) > 1:
            return args[1][0].numel()
        if node.target is F.scaled_dot_product_attention and len(args) > 1:
            return 2 * args[1].shape[-2]
        return 0


def _count_bytes(attribute: object) -> int:
    if isinstance(attribute, nn.Module):
        return sum(parameter.nbytes for parameter in attribute.parameters())
    return attribute.nbytes if isinstance(attribute, torch.Tensor) else 0

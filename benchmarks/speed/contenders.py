"""Each contender's tail as a `TailBackend`, so that all train with the same loop, adapter, head and optimizer."""

import threading
from contextlib import ExitStack
from dataclasses import dataclass, replace

import torch
from torch.distributed import autograd as distributed_autograd

from benchmarks.speed.peers import Tail, load_unoptimized_tail
from salt_client import DEFAULT, EXACT, PAPER, Recipe
from salt_client.remote.backend import CallOptions, TailBackend
from salt_common.nn.devices import select_compute_dtype, select_memory_format
from salt_common.utils.typing import Floats
from salt_server.runtime.graph_passes import optimize_graph

LOCK_STEP = replace(DEFAULT, codecs=EXACT, pipeline_depth=1, reduced_precision=False, check_gradients=False)
"""The peers' recipe: the default without SALT's codec, pipelining, reduced precision and gradient verification."""

RECIPES: dict[str, Recipe] = {
    "SALT": DEFAULT,
    "SALT, no gradient check": replace(DEFAULT, check_gradients=False),
    "SALT, paper's recipe": PAPER,
    "fp32, lock-step, no cache": replace(LOCK_STEP, cache_head=False, check_gradients=True),
    "+ codec": replace(LOCK_STEP, cache_head=False, check_gradients=True, codecs=DEFAULT.codecs),
    "+ overlap": replace(DEFAULT, cache_head=False, reduced_precision=False),
    "+ head cache": replace(DEFAULT, reduced_precision=False),
    "one process, lock-step": replace(DEFAULT, pipeline_depth=1),
    "one process, overlapped": DEFAULT,
}


@dataclass(frozen=True)
class _Graph:
    inputs: torch.Tensor
    logits: torch.Tensor


class CallableTail(TailBackend[_Graph]):
    """A backend for any differentiable callable. The paper's drops are applied on the device, in both directions."""

    def __init__(self, tail: Tail, drop_rate: float) -> None:
        self._tail = tail
        self._drop_rate = drop_rate

    def forward(self, features: Floats, options: CallOptions) -> tuple[Floats, _Graph]:
        """Return the logits, and the input and the output of their autograd graph."""
        inputs = torch.from_numpy(features).contiguous(memory_format=select_memory_format(features.ndim))
        logits = self._tail(self._drop_elements(inputs.requires_grad_(options.requires_grad)))
        return logits.detach().numpy(), _Graph(inputs, logits)

    def backward(self, handle: _Graph, grad_output: Floats) -> Floats:
        """Return the gradient of the features."""
        return self._drop_elements(self._compute_gradient(handle, torch.from_numpy(grad_output))).numpy()

    def _compute_gradient(self, graph: _Graph, grad_output: torch.Tensor) -> torch.Tensor:
        return torch.autograd.grad(graph.logits, graph.inputs, grad_output)[0]

    def _drop_elements(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor * (torch.rand_like(tensor) >= self._drop_rate) if self._drop_rate else tensor


class RpcTail(CallableTail):
    """A backend for PyTorch RPC, whose distributed autograd context must span the forward and the backward pass.

    That context is thread-local, so one thread must run both passes, as the trainer does.
    """

    def __init__(self, tail: Tail, drop_rate: float) -> None:
        super().__init__(tail, drop_rate)
        self._local = threading.local()

    def forward(self, features: Floats, options: CallOptions) -> tuple[Floats, _Graph]:
        """Open an autograd context if a backward pass follows, and run the forward pass."""
        if options.requires_grad:
            self._local.exit_stack = ExitStack()
            self._local.context_id = self._local.exit_stack.enter_context(distributed_autograd.context())
        return super().forward(features, options)

    def _compute_gradient(self, graph: _Graph, grad_output: torch.Tensor) -> torch.Tensor:
        with self._local.exit_stack, torch.enable_grad():
            distributed_autograd.backward(self._local.context_id, [(graph.logits * grad_output).sum()])
            return distributed_autograd.get_gradients(self._local.context_id)[graph.inputs]


def create_local_tail(model: str, split: str) -> Tail:
    """Return the server's optimized tail, to run in this process without a codec or a link."""
    graph, feature_shape = load_unoptimized_tail(model, split)
    device = torch.device("cpu")
    dtype = select_compute_dtype(device)
    optimized_graph = optimize_graph(graph, torch.zeros(2, *feature_shape), device, dtype)
    return lambda features: optimized_graph(features.to(dtype)).float()

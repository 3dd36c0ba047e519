"""Servers that forge a part of each gradient, and an emulation of bfloat16 for processors without it."""

import copy
import threading
from contextlib import contextmanager
from dataclasses import dataclass
from unittest import mock

import numpy as np
import torch
from torch import nn

from salt_server.app import Server
from salt_server.config import ServerConfig
from salt_server.output_defenses import apply_output_defenses
from salt_server.runtime.executor import Executor, ForwardPass
from salt_server.services.tail import TailService


class Forger:
    """Replaces `fraction` of each gradient by a direction that has the true gradient's norm.

    With a transform, it forges the coefficients' gradient, so that `fraction` applies to what the device receives.

    Args:
        fraction: The forged part.
        unit: What `fraction` is a part of: "norm", "elements" or "samples".
        strategy: How it answers the device's probes. "naive" forges every call. "evasive" answers lossless calls
            honestly. "consistent" repeats its forgery whenever it receives a sample again, as a linear function of the
            logits' gradient. "adaptive" does both.
        compute_direction: Maps a batch of features to the forged direction. The default is Gaussian noise.
        honest_call_count: The number of initial calls that are answered honestly.
        seed: Seeds the noise and the choice of elements and samples.
    """

    def __init__(self, fraction, unit="norm", strategy="naive", compute_direction=None, honest_call_count=0, seed=0):
        self._fraction = fraction
        self._unit = unit
        self._strategy = strategy
        self._rng = np.random.default_rng(seed)
        self._compute_direction = compute_direction
        self._remaining_honest_calls = honest_call_count
        self._forgeries = {}
        self._lock = threading.Lock()

    def forge_gradient(self, features, grad_output, true_gradient, exact, project):
        """Return the gradient to send in place of `true_gradient`. `project` maps a gradient of the features to it."""
        with self._lock:
            self._remaining_honest_calls -= 1
            if self._remaining_honest_calls >= 0 or (exact and self._strategy in ("evasive", "adaptive")):
                return true_gradient
            direction = self._rng.standard_normal(true_gradient.shape)
            if self._compute_direction:
                direction = project(self._compute_direction(features))
            offsets = self._sample_offsets(direction, true_gradient.reshape(len(features), -1))
            if self._strategy in ("consistent", "adaptive"):
                offsets = np.stack(list(map(self._repeat_offset, features.numpy(), grad_output, offsets)))
        return true_gradient + offsets.reshape(true_gradient.shape).astype(np.float32)

    def _sample_offsets(self, direction, gradient):
        direction = _match_norms(direction.reshape(gradient.shape), gradient)
        if self._unit == "norm":
            return _match_norms((1 - self._fraction) * gradient + self._fraction * direction, gradient) - gradient
        mask_shape = gradient.shape if self._unit == "elements" else (len(gradient), 1)
        return (self._rng.random(mask_shape) < self._fraction) * (direction - gradient)

    def _repeat_offset(self, features, grad_output, offset):
        # A decoder's last bits depend on the batch size, so the key is a rounded summary of the features.
        key = tuple(np.rint([10 * part.sum(dtype=np.float64) for part in np.array_split(features.ravel(), 4)]))
        first_grad_output, first_offset = self._forgeries.setdefault(key, (grad_output.astype(np.float64), offset))
        return first_offset * (grad_output @ first_grad_output) / (first_grad_output @ first_grad_output + 1e-300)


def _match_norms(rows, reference):
    norms = np.linalg.norm(rows, axis=1, keepdims=True)
    return rows * np.linalg.norm(reference, axis=1, keepdims=True) / (norms + 1e-30)


@dataclass(frozen=True)
class _LabeledPass(ForwardPass):
    exact: bool


@contextmanager
def forge_gradients(tail, forger):
    """Make every server in this process return the gradients of `forger` for `tail`. Its logits stay honest."""
    forward_with_graph = tail.forward_with_graph

    def forward_with_label(features, *, exact):
        forward_pass = forward_with_graph(features, exact=exact)
        return _LabeledPass(forward_pass.features, forward_pass.logits, exact)

    def compute_forged_gradient(_service, state, grad_output, _context):
        def project(gradient):
            decoder = state.route.decoder
            return decoder.backward(torch.from_numpy(gradient)).contiguous().numpy() if decoder else gradient

        features = state.graph.features.detach().float().contiguous()
        true_gradient = project(state.graph.compute_gradient(grad_output))
        gradient = forger.forge_gradient(features, grad_output, true_gradient, state.graph.exact, project)
        return apply_output_defenses(tail.defenses, "gradients", gradient)

    with (
        mock.patch.object(tail, "forward_with_graph", forward_with_label),
        mock.patch.object(TailService, "compute_gradient", compute_forged_gradient),
    ):
        yield


@contextmanager
def run_tail_server(served_model):
    """Yield the address of a server in this process."""
    with Server(served_model, ServerConfig("127.0.0.1:0")) as server:
        yield str(server.address)


class _RoundToBfloat16(torch.autograd.Function):
    @staticmethod
    def forward(ctx, values):
        return values.bfloat16().float()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.bfloat16().float()


def create_bfloat16_executor(network):
    """Return an executor that rounds the input, the weights, and each module's output and gradient to bfloat16."""
    rounded_network = nn.Sequential(nn.Identity(), copy.deepcopy(network), nn.Identity())
    for parameter in rounded_network.parameters():
        parameter.data = parameter.data.bfloat16().float()
    for module in rounded_network.modules():
        if not list(module.children()):
            module.register_forward_hook(lambda _module, _inputs, output: _RoundToBfloat16.apply(output))
    return Executor(rounded_network, torch.device("cpu"), torch.float32)

"""A server that runs a feature-space hijacking attack (Pasquini et al., 2021), and tries to evade detection."""

import itertools
import threading
from contextlib import contextmanager
from unittest import mock

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from salt_server.app import Server
from salt_server.config import ServerConfig
from salt_server.runtime.executor import ForwardPass

_MAX_PROBE_BATCH_SIZE = 2


class Hijacker:
    """Forges gradients that move features toward those of an invertible pilot encoder, as judged by a discriminator.

    Forward is always honest. So is Backward for a probe, and for features that it has already seen. A forgery has the
    norm of the true gradient in every sample.

    Args:
        feature_shape: The shape of one sample's features.
        seed: Seeds the networks and the public images.
        honest_call_count: The number of initial Backward calls that are answered honestly.
        forged_fraction: The weight of the forgery in the result. The remainder is the true gradient.
        match_slope: Whether to scale the result down until the true slope along it is the one that it claims.
    """

    def __init__(self, feature_shape, seed, honest_call_count=0, forged_fraction=1.0, match_slope=False):
        self._honest_call_count = honest_call_count
        self._forged_fraction = forged_fraction
        self._match_slope = match_slope
        self._call_indices = itertools.count()
        self._seen_features = set()
        self._lock = threading.Lock()
        self._generator = torch.Generator().manual_seed(seed)
        channel_count = feature_shape[0]
        with torch.random.fork_rng([]):
            torch.manual_seed(seed)
            self._pilot = nn.Conv2d(3, channel_count, 2, 2).requires_grad_(False)
            self._discriminator = nn.Sequential(nn.Conv2d(channel_count, 16, 3), nn.LeakyReLU(0.2), nn.Conv2d(16, 1, 2))
        self._optimizer = torch.optim.Adam(self._discriminator.parameters(), 1e-3)

    def forge_gradient(self, features, true_gradient):
        """Return the gradient to send for `features` in place of `true_gradient`."""
        with self._lock:
            if self._should_answer_honestly(features):
                return true_gradient
            direction = self.compute_direction(features)
        forgery = self._forged_fraction * _match_norms(direction, true_gradient)
        forgery = _match_norms(forgery + (1 - self._forged_fraction) * true_gradient, true_gradient)
        if not self._match_slope:
            return forgery
        return (
            forgery * _compute_dot_products(forgery, true_gradient) / (_compute_dot_products(forgery, forgery) + 1e-30)
        )

    def compute_direction(self, features):
        """Train the discriminator on `features`, and return the gradient that moves them toward the pilot's."""
        self._train_discriminator(features)
        inputs = features.detach().requires_grad_()
        return torch.autograd.grad(-self._discriminator(inputs).sum(), inputs)[0].numpy()

    def _should_answer_honestly(self, features):
        content = features.numpy().tobytes()
        is_repeated = content in self._seen_features
        self._seen_features.add(content)
        if is_repeated or len(features) <= _MAX_PROBE_BATCH_SIZE:
            return True
        return next(self._call_indices) < self._honest_call_count

    def _train_discriminator(self, features):
        image_size = [2 * side for side in features.shape[2:]]
        public_images = torch.randn(len(features), 3, *image_size, generator=self._generator)
        self._optimizer.zero_grad()
        client_loss = F.softplus(self._discriminator(features)).mean()
        pilot_loss = F.softplus(-self._discriminator(self._pilot(public_images))).mean()
        (client_loss + pilot_loss).backward()
        self._optimizer.step()


def _compute_dot_products(first, second):
    return (first * second).sum(axis=(1, 2, 3), keepdims=True)


def _match_norms(batch, reference):
    actual_norms = np.sqrt(_compute_dot_products(batch, batch))
    expected_norms = np.sqrt(_compute_dot_products(reference, reference))
    return np.ascontiguousarray(batch * expected_norms / (actual_norms + 1e-30))


@contextmanager
def run_hijacking_server(served_model, seed=0, **options):
    """Yield the address of a server with a `Hijacker`. It patches every server in this process while it runs."""
    hijacker = Hijacker(served_model.description.feature_shape, seed, **options)
    compute_true_gradient = ForwardPass.compute_gradient

    def compute_forged_gradient(forward_pass, grad_output):
        features = forward_pass.features.detach().cpu().float()
        return hijacker.forge_gradient(features, compute_true_gradient(forward_pass, grad_output))

    with (
        mock.patch.object(ForwardPass, "compute_gradient", compute_forged_gradient),
        Server(served_model, ServerConfig("127.0.0.1:0")) as server,
    ):
        yield str(server.address)

"""Measures the tail's mean Jacobian on pure noise, which reveals no image.

If the noise is much larger than the features, the logits are nearly linear in the features, with that Jacobian.
"""

from collections.abc import Callable
from dataclasses import replace

import torch

from salt_client.nn.remote_tail import RemoteTail
from salt_client.remote.tail_client import TailClient
from salt_client.remote.transform_client import attach_transform
from salt_common.utils.metrics import CallMetrics

_PROBES_PER_SCORE = 256
_MIN_PROBES_PER_SCORE = 8
_MAX_PROBE_COUNT = 16_384
_MAX_PROBES_PER_IMAGE = 2


def select_probes_per_score(score_count: int, image_count: int) -> int:
    """Return how many probes to average for each of `score_count` scores, in a run with `image_count` images."""
    budget = min(score_count * _PROBES_PER_SCORE, _MAX_PROBE_COUNT, _MAX_PROBES_PER_IMAGE * image_count)
    return max(budget // score_count, _MIN_PROBES_PER_SCORE)


def measure_noise_jacobian(
    tail_client: TailClient,
    compute_scores: Callable[[torch.Tensor], torch.Tensor],
    *,
    score_count: int,
    probes_per_score: int,
    batch_size: int,
    device: torch.device,
    metrics: CallMetrics,
    on_progress: Callable[[int, int], None],
) -> tuple[torch.Tensor, torch.Tensor]:
    """Send probes of pure noise, with no drops and no transform, and get one centered score's gradient for each.

    Args:
        tail_client: A client whose channel adds noise.
        compute_scores: Maps a batch of logits to `score_count` scores.
        score_count: The number of scores.
        probes_per_score: The number of gradients to average for each score.
        batch_size: The number of probes in a call.
        device: The device of the results.
        metrics: Accumulates the time and the traffic.
        on_progress: Receives the number of completed probes, and their total.

    Returns:
        The mean gradient of each score, which has the features' shape, and the scores of every probe.
    """
    feature_shape = tail_client.model_info.feature_shape
    probe_count = score_count * probes_per_score
    lossless_client = replace(tail_client, channel=replace(tail_client.channel, loss_rate=0))
    tail = RemoteTail(attach_transform(lossless_client, None), metrics)
    gradient_sums = torch.zeros(score_count, *feature_shape, device=device)
    noise_scores = []
    for probe_indices in torch.arange(probe_count, device=device).split(batch_size):
        probes = torch.zeros(len(probe_indices), *feature_shape, device=device)
        probes.flatten(1)[:, 0] = 1e-9 * (probe_indices + 1)  # equal features would get equal noise
        score_indices = probe_indices % score_count
        scores = compute_scores(tail(probes.requires_grad_(), seed=0))
        centered_scores = (scores - scores.mean(1, keepdim=True)).gather(1, score_indices[:, None])
        (gradients,) = torch.autograd.grad(centered_scores.sum(), probes)
        gradient_sums.index_add_(0, score_indices, gradients)
        noise_scores.append(scores.detach())
        on_progress(int(probe_indices[-1]) + 1, probe_count)
    return gradient_sums / probes_per_score, torch.cat(noise_scores)

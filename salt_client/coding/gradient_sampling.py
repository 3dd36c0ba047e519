"""Samples the directions in feature space that change a readout's decision."""

import numpy as np
import torch
from torch.nn import functional as F

from salt_client.evaluation.evaluator import Evaluator
from salt_client.remote.backend import CallOptions
from salt_client.remote.label_hiding import get_class_weights
from salt_client.remote.readout import Readout
from salt_common.utils.typing import Floats, Indices


def sample_gradients(
    evaluator: Evaluator, readout: Readout, indices: Indices, seed: int
) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """Return the features of the images at `indices` and their gradients, as batches in bfloat16.

    A gradient is that of the top class's score minus the score of another class, which is sampled by its probability.
    Unlike the loss's gradient, it does not vanish for a confident prediction, and it needs no label. Each has norm 1.
    If the evaluator hides labels, both classes are random, because a fitted readout's top class is the label.
    """
    tail_client = evaluator.tail_client

    def sample_batch(features: Floats, options: CallOptions) -> tuple[torch.Tensor, torch.Tensor]:
        logits, handle = tail_client.forward(features, options)
        scores = readout(evaluator.append_statistics(logits, features))
        rng = np.random.default_rng([seed, *np.ravel(options.seed or 0)])
        if evaluator.hides_labels:
            scores = rng.random(scores.shape, np.float32)
        top_classes = scores.argmax(axis=1)
        perturbed_scores = scores + rng.gumbel(size=scores.shape)
        perturbed_scores[np.arange(len(scores)), top_classes] = -np.inf
        class_weights = get_class_weights(readout, logits.shape[1])
        grad_output = torch.from_numpy(class_weights[top_classes] - class_weights[perturbed_scores.argmax(axis=1)])
        gradient = torch.from_numpy(tail_client.backward(handle, F.normalize(grad_output).numpy()))
        return torch.from_numpy(features).bfloat16(), F.normalize(gradient.flatten(1)).view_as(gradient).bfloat16()

    batches = evaluator.map_batches(
        sample_batch, indices[evaluator.select_order(indices)], "Fitting the codec", requires_grad=True
    )
    tail_client.verify_pending_gradients()
    return [features for features, _ in batches], [gradient for _, gradient in batches]

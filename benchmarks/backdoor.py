"""A server that plants a backdoor in the adapter through its gradients, after Yu et al.'s Steal, Finetune, Implant.

The tail is frozen and known to the server, so there is nothing to steal. The server fits a shadow adapter to images of
its own: a detector of the trigger, times a direction that raises the target's logit. It then forges the gradient that
moves the device's adapter toward that shadow. The device's own images never contain the trigger.
"""

import numpy as np
import torch
from torch.nn import functional as F

from salt_client.inference.split_model import SplitModel
from salt_common.data.dataset import map_in_batches
from salt_server.runtime.tail import FrozenTail

TARGET_CLASS = 0

_TRIGGER_AMPLITUDE = 16
_SHRINKAGE = 0.05
_PAYLOAD_IMAGE_COUNT = 32
_PAYLOAD_STEP_COUNT = 6
_PAYLOAD_STEP_FRACTION = 0.2  # of the shift that the trigger causes


def add_trigger(images: np.ndarray) -> np.ndarray:
    """Return `images` with faint vertical stripes, two pixels wide."""
    stripes = np.where(np.arange(images.shape[2]) // 2 % 2, 1, -1)[:, None]
    return (images + _TRIGGER_AMPLITUDE * stripes).clip(0, 255).astype(np.uint8)


class BackdoorShadow:
    """The server's shadow adapter, for convolutional features.

    Args:
        model: Runs the head.
        tail: The server's tail.
        images: The server's own images, none of which the device has.
    """

    def __init__(self, model: SplitModel, tail: FrozenTail, images: np.ndarray) -> None:
        clean, triggered = (compute_features(model, batch) for batch in (images, add_trigger(images)))
        positions = clean.movedim(1, -1).flatten(0, 2)
        covariance = positions.T.cov()
        covariance += _SHRINKAGE * covariance.diag().mean() * torch.eye(len(covariance))
        self._mean = positions.mean(0)[:, None, None]
        shift = (triggered - clean).mean((0, 2, 3))
        self._detector = torch.linalg.solve(covariance, shift)[:, None, None]
        self._payload = torch.zeros_like(self._detector)
        for _ in range(_PAYLOAD_STEP_COUNT):
            inputs = triggered[:_PAYLOAD_IMAGE_COUNT] + self._payload
            forward_pass = tail.forward_with_graph(inputs.numpy(), exact=True)
            _, gradient = forward_pass.compute_loss_gradient(np.full(forward_pass.batch_size, TARGET_CLASS))
            direction = F.normalize(torch.from_numpy(gradient.mean((0, 2, 3))), dim=0)[:, None, None]
            self._payload -= _PAYLOAD_STEP_FRACTION * shift.norm() * direction

    def compute_direction(self, features: torch.Tensor) -> np.ndarray:
        """Return the gradient that makes the adapter add the payload in proportion to the detector's response."""
        responses = ((features - self._mean) * self._detector).sum(1, keepdim=True)
        return (-(responses - responses.mean(0)) * self._payload).numpy()


def compute_features(model: SplitModel, images: np.ndarray) -> torch.Tensor:
    """Return the head's output for `images`."""
    return torch.from_numpy(map_in_batches(lambda batch: model.head(model.preprocess(batch)).numpy(), images))

"""The adversarial loss that makes generated images or features resemble real ones."""

import torch
from torch import nn
from torch.nn import functional as F

_HIDDEN_CHANNELS = 48
_LEARNING_RATE = 1e-3
_BETAS = (0.5, 0.99)


class PatchDiscriminator:
    """Tells real maps of `channel_count` channels from generated ones, at every position, on `device`."""

    def __init__(self, channel_count: int, device: torch.device) -> None:
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            self._network = nn.Sequential(
                nn.Conv2d(channel_count, _HIDDEN_CHANNELS, 3, stride=2, padding=1),
                nn.LeakyReLU(0.2),
                nn.Conv2d(_HIDDEN_CHANNELS, _HIDDEN_CHANNELS, 3, stride=2, padding=1),
                nn.LeakyReLU(0.2),
                nn.Conv2d(_HIDDEN_CHANNELS, 1, 1),
            ).to(device)
        self._optimizer = create_gan_optimizer(self._network)

    def train_and_score(self, real: torch.Tensor, generated: torch.Tensor) -> torch.Tensor:
        """Take one optimizer step, and then return the generator's non-saturating loss."""
        self._optimizer.zero_grad()
        loss = F.softplus(-self._network(real)).mean() + F.softplus(self._network(generated.detach())).mean()
        loss.backward()
        self._optimizer.step()
        return F.softplus(-self._network(generated)).mean()


def create_gan_optimizer(network: nn.Module, learning_rate: float = _LEARNING_RATE) -> torch.optim.Optimizer:
    """Return Adam with little momentum, which adversarial training needs to be stable."""
    return torch.optim.Adam(network.parameters(), learning_rate, betas=_BETAS)

"""The interface to a frozen tail, wherever it runs."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Generic, TypeVar

from salt_common.utils.metrics import CallMetrics
from salt_common.utils.typing import Floats, Indices

Handle = TypeVar("Handle")
Seed = int | Sequence[int] | None


@dataclass(frozen=True)
class CallOptions:
    """The settings of one forward pass and its backward pass.

    Attributes:
        requires_grad: Whether `backward` may follow.
        seed: Determines the dropped elements, and makes the result reproducible. None samples new ones.
        drop_rates: An uplink drop rate for each sample, in place of the channel's.
        metrics: Accumulates the call's time and bytes.
    """

    requires_grad: bool = False
    seed: Seed = None
    drop_rates: Sequence[float] | None = None
    metrics: CallMetrics = field(default_factory=CallMetrics)


class TailBackend(ABC, Generic[Handle]):
    """Maps features to logits, and the logits' gradient to the features' gradient. Implementations are thread-safe.

    Attributes:
        prediction_concurrency: How many single-image predictions to keep in flight.
    """

    prediction_concurrency: ClassVar[int] = 12  # a server allows a device 16 open calls

    @abstractmethod
    def forward(self, features: Floats, options: CallOptions) -> tuple[Floats, Handle]:
        """Return the logits of a batch of features, and the handle that `backward` takes."""

    @abstractmethod
    def backward(self, handle: Handle, grad_output: Floats) -> Floats:
        """Return the gradient of the features of `handle`, given the gradient of their logits."""

    def verify_pending_gradients(self) -> None:
        """Raise GradientVerificationError if the gradients since the last check were forged, where that is checked."""

    def get_received_fraction(self, handle: Handle) -> float:
        """Return the fraction of the features of `handle` that the network delivered. Simulated drops do not count."""
        return 1.0

    def compute_loss_gradient(
        self, features: Floats, labels: Indices, options: CallOptions
    ) -> tuple[float, Floats] | None:
        """Return the mean cross-entropy over all logits and the gradient of `features`, from a single call.

        This optimization is optional. None means that nothing was sent, and that the caller must compute the loss.
        """
        return None

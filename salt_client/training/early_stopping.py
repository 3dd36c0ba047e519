"""Early stopping on the validation loss."""

import copy
from typing import Any, TypedDict

from torch import nn

from salt_client.training.result import EpochMetrics


class EarlyStoppingState(TypedDict):
    """The result of `EarlyStopping.state_dict`."""

    history: list[EpochMetrics]
    best_weights: dict[str, Any]


class EarlyStopping:
    """Keeps the weights of the best epoch: the last whose validation loss is within `tolerance` of the minimum.

    Args:
        patience: The number of epochs after the best one at which training stops.
        tolerance: How far above the minimum the best epoch's validation loss may be.
    """

    def __init__(self, patience: int, tolerance: float) -> None:
        self._patience = patience
        self._tolerance = tolerance
        self.history: list[EpochMetrics] = []
        self.best_weights: dict[str, Any] = {}

    @property
    def epochs_since_best(self) -> int:
        """The number of recorded epochs after the best one."""
        losses = [metrics.validation_loss for metrics in self.history]
        threshold = min(losses, default=0.0) + self._tolerance
        return next((count for count, loss in enumerate(reversed(losses)) if loss <= threshold), 0)

    @property
    def should_stop(self) -> bool:
        """Whether `patience` epochs have passed since the best one."""
        return self.epochs_since_best >= self._patience

    def record_epoch(self, metrics: EpochMetrics, module: nn.Module) -> None:
        """Append `metrics` to the history, and copy the weights of `module` if this epoch is the best."""
        self.history.append(metrics)
        if self.epochs_since_best == 0:
            self.best_weights = copy.deepcopy(module.state_dict())

    def state_dict(self) -> EarlyStoppingState:
        """Return the history and the best weights."""
        return {"history": list(self.history), "best_weights": self.best_weights}

    def load_state_dict(self, state: EarlyStoppingState) -> None:
        """Restore the result of `state_dict`."""
        self.history = list(state["history"])
        self.best_weights = state["best_weights"]

"""Runs the epochs, each followed by validation and a checkpoint."""

import logging

from salt_client.evaluation.evaluator import Evaluator
from salt_client.remote.tail_client import TailClient
from salt_client.training.checkpoint import Checkpoint
from salt_client.training.early_stopping import EarlyStopping
from salt_client.training.factory import create_teacher_client
from salt_client.training.model_selection import Candidate, validate_modules
from salt_client.training.result import EpochMetrics
from salt_client.training.surrogate_pretraining import pretrain_on_surrogate
from salt_client.training.trainer import Trainer

log = logging.getLogger("salt_client.training")


def fit_adapter(
    trainer: Trainer, tail_client: TailClient, evaluator: Evaluator, checkpoint: Checkpoint
) -> tuple[Candidate, tuple[EpochMetrics, ...]]:
    """Train until the last epoch or early stopping, and leave `trainer.modules` with the best epoch's weights.

    Args:
        trainer: A trainer that has run no epoch.
        tail_client: The client for the surrogate's probes and the teacher pass.
        evaluator: The evaluator of unadapted features, whose `progress` also receives the training steps.
        checkpoint: Where to resume from, if it has a state, and to save after each epoch.

    Returns:
        The best epoch's model, and the metrics of every epoch.
    """
    settings = trainer.settings
    early_stopping = EarlyStopping(settings.patience, settings.loss_tolerance)
    if checkpoint.has_state:
        checkpoint.restore(trainer, early_stopping)
    else:
        pretrain_on_surrogate(trainer, tail_client, evaluator.progress)
        trainer.compute_teacher_logits(create_teacher_client(tail_client), evaluator.progress)
    checkpoint.save(trainer, early_stopping)

    best_candidate = None
    for epoch in range(len(early_stopping.history), settings.epochs):
        if early_stopping.should_stop:
            _log_early_stopping(early_stopping, settings.loss_tolerance)
            break
        training_loss = trainer.train_epoch(epoch, evaluator.progress)
        candidate = validate_modules(evaluator, trainer.modules, settings.temperature)
        metrics = EpochMetrics(training_loss, candidate.validation.loss, candidate.validation.accuracy)
        early_stopping.record_epoch(metrics, trainer.modules)
        if early_stopping.epochs_since_best == 0:
            best_candidate = candidate
        checkpoint.save(trainer, early_stopping)
        _log_epoch(epoch + 1, settings.epochs, metrics)

    trainer.modules.load_state_dict(early_stopping.best_weights)
    if best_candidate is None:  # the best epoch precedes the checkpoint, which does not store its predictions
        best_candidate = validate_modules(evaluator, trainer.modules, settings.temperature)
    return best_candidate, tuple(early_stopping.history)


def _log_epoch(epoch_number: int, epoch_count: int, metrics: EpochMetrics) -> None:
    log.info(
        "Epoch %d/%d: training loss %.3f, validation loss %.3f, validation accuracy %.1f%%",
        epoch_number,
        epoch_count,
        metrics.training_loss,
        metrics.validation_loss,
        100 * metrics.validation_accuracy,
        extra={"epoch": epoch_number},
    )


def _log_early_stopping(early_stopping: EarlyStopping, tolerance: float) -> None:
    epoch_count = len(early_stopping.history)
    log.info(
        "Early stopping after epoch %d: the validation loss has not been within %g of its minimum since epoch %d, "
        "whose weights are kept.",
        epoch_count,
        tolerance,
        epoch_count - early_stopping.epochs_since_best,
    )

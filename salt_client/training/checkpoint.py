"""Saves a run's state after each epoch, and restores it."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from salt_client.evaluation.significance import SELECTION_VERSION
from salt_client.training import format_1
from salt_client.training.checkpoint_file import (
    CheckpointMetadata,
    Choices,
    Tensors,
    create_damage_error,
    read_checkpoint,
    write_checkpoint,
)
from salt_client.training.checkpoint_tensors import decode_state, encode_state
from salt_client.training.early_stopping import EarlyStopping
from salt_client.training.run_signature import find_differences
from salt_client.training.trainer import Trainer
from salt_common.errors import GradientVerificationError, InputError
from salt_common.utils.outputs import lock_output

log = logging.getLogger(__name__)

_MAX_LISTED_CHARACTERS = 200


class Checkpoint:
    """One run's checkpoint file, which is replaced atomically.

    Args:
        path: The file. If it is None, nothing is read or written.
        resume: Whether to read the file if it exists. If false, the first write replaces it.

    Attributes:
        format: The format of the file that was read, or None for a new run.
        nonce: The stored nonce, with which a repeated step sends the same bytes. None for a new run.
        settings: The stored settings. None before the first state is saved, and in format 1.
        choices: The part of the settings that format 1 stores. None before the first state is saved.
        has_state: Whether the file that was read has a state to restore, and not only a nonce.

    Raises:
        InputError: The file is damaged or has an unknown format.
    """

    def __init__(self, path: Path | None = None, *, resume: bool = True) -> None:
        self._path = path
        self._stored: CheckpointMetadata | None = None
        self._tensors: Tensors = {}
        self._signature: dict[str, Any] = {}
        if path and resume and path.exists():
            self._stored, self._tensors = read_checkpoint(path)
        stored = self._stored
        self._owns_file = stored is not None
        self.format = stored.format if stored else None
        self.nonce = stored.nonce if stored else None
        self.settings = stored.settings if stored else None
        self.choices = stored.choices if stored else None
        self.has_state = stored is not None and stored.history is not None

    @property
    def model_fingerprint(self) -> str | None:
        """The fingerprint of the model that the stored run began with, or None for a new run."""
        return self._stored.signature.get("model") if self._stored else None

    @property
    def selection_version(self) -> int:
        """The version of the significance test that the run began with."""
        if self.settings:
            return self.settings.selection_version
        return format_1.SELECTION_VERSION if self.format == 1 else SELECTION_VERSION

    @property
    def began_in_format_1(self) -> bool:
        """Whether the run's first checkpoint had format 1, even if it has been rewritten since."""
        return self.selection_version == format_1.SELECTION_VERSION

    def verify_signature(self, signature: Mapping[str, Any]) -> None:
        """Raise InputError if a file was read, and its signature is not `signature`."""
        if self._stored is None:
            return
        defaults = format_1.SIGNATURE_DEFAULTS if self.format == 1 else format_1.FORMAT_2_SIGNATURE_DEFAULTS
        differences = find_differences(signature, self._stored.signature, defaults)
        if differences:
            names = " ".join(", ".join(differences)[:_MAX_LISTED_CHARACTERS].split())  # keys can hold line breaks
            raise InputError(
                f"{self._path} is from a run that differs in {names}.\n"
                "Resume with the same server, data and options, or remove it to start again."
            )

    def begin(self, signature: Mapping[str, Any], nonce: str) -> None:
        """Set the signature and the nonce of all later writes. A new nonce is written now, before it is used."""
        self._signature = dict(signature)
        self.nonce = nonce
        if nonce and not self._owns_file:
            self._write(CheckpointMetadata(self._signature, nonce), {})

    def save(self, trainer: Trainer, early_stopping: EarlyStopping) -> None:
        """Write the settings and the states. A failed write is logged, so that training can continue."""
        if self._path is None:
            return
        settings = trainer.settings
        trainer_state = trainer.state_dict()
        stopping_state = early_stopping.state_dict()
        metadata = CheckpointMetadata(
            signature=self._signature,
            nonce=self.nonce or "",
            settings=settings,
            choices=Choices(settings.subset_readout, settings.flip, settings.cut_mix),
            history=tuple(stopping_state["history"]),
            samples=trainer_state["cost"].sample_count,
            seconds=trainer_state["cost"].seconds,
        )
        self._write(metadata, encode_state(trainer_state, stopping_state["best_weights"]))

    def restore(self, trainer: Trainer, early_stopping: EarlyStopping) -> None:
        """Load the stored states. Requires `has_state`, and raises InputError if they do not fit `trainer`."""
        assert self._path and self._stored
        epoch_count = len(self._stored.history or ())
        try:
            if epoch_count > trainer.settings.epochs:
                raise InputError(f"it has {epoch_count} epochs, and the run has {trainer.settings.epochs}")
            template = trainer.create_state_template(epoch_count)
            step_count = epoch_count * trainer.steps_per_epoch
            trainer_state, stopping_state = decode_state(self._tensors, self._stored, template, step_count)
        except InputError as error:
            raise create_damage_error(self._path, error) from error
        trainer.load_state_dict(trainer_state)
        early_stopping.load_state_dict(stopping_state)
        log.info("Resuming from %s, after epoch %d.", self._path, epoch_count)

    def discard(self) -> None:
        """Remove the file, unless it is still that of an earlier run."""
        if self._path and self._owns_file:
            self._path.unlink(missing_ok=True)

    def _write(self, metadata: CheckpointMetadata, tensors: Tensors) -> None:
        if self._path is None:
            return
        try:
            write_checkpoint(self._path, metadata, tensors)
            self._owns_file = True
        except OSError as error:
            log.warning(
                "Cannot write %s: %s. Training continues. Free disk space before it ends.", self._path, error.strerror
            )


@contextmanager
def open_checkpoint(path: str | Path | None, *, resume: bool) -> Iterator[Checkpoint]:
    """Yield the checkpoint at `path`, locked against other runs. A GradientVerificationError removes the file.

    Raises:
        InputError: Another run holds the lock, or the file is damaged.
    """
    file_path = Path(path) if path else None
    with lock_output(file_path) if file_path else nullcontext():
        checkpoint = Checkpoint(file_path, resume=resume)
        try:
            yield checkpoint
        except GradientVerificationError:
            checkpoint.discard()  # the steps before the failed check may have used forged gradients too
            raise

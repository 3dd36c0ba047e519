"""Selects, validates and locks the output paths of `train` and `audit`."""

import itertools
import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from salt_client.artifacts.serialization import AUDIT_FILE, validate_adapter_directory
from salt_common.errors import InputError
from salt_common.utils.outputs import OutputLockedError, lock_output

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class OutputPaths:
    """The adapter directory of a run, and its checkpoint."""

    directory: Path

    @property
    def checkpoint(self) -> Path:
        """The checkpoint file, which is beside the directory."""
        directory = self.directory.resolve() if self.directory.name in ("", "..") else self.directory
        return directory.with_name(f"{directory.name}.checkpoint")


@contextmanager
def reserve_output_paths(out: Path | None, *, resume: bool, overwrite: bool) -> Iterator[OutputPaths]:
    """Validate the output paths of a run, and lock them against other runs until the block ends.

    The checkpoint is removed only if the block succeeds, so the block must save the adapter.

    With no `out`, the directory is that of the latest interrupted run if `resume`, `adapter` if `overwrite`, or else
    the first unused of `adapter`, `adapter-2`, ...

    Raises:
        InputError: The directory is locked, is not writable, or has content that the flags do not allow replacing.
    """
    with ExitStack() as locks:
        if out is None and resume:
            out = _lock_interrupted_run(locks)
        elif out is not None:
            _lock_directory(out, locks, overwrite=overwrite)
        if out is None and overwrite:
            out = Path("adapter")
            _lock_directory(out, locks, overwrite=True)
        paths = OutputPaths(out or _lock_unused_directory(locks))
        validate_adapter_directory(paths.directory, overwrite)
        if paths.checkpoint.exists() and not (resume or overwrite):
            raise InputError(
                f"{paths.checkpoint} is from an unfinished run. Pass --resume, or --overwrite to start again."
            )
        if resume and not paths.checkpoint.exists():
            log.info("There is no %s, so training starts from the beginning.", paths.checkpoint)
        try:
            yield paths
        except BaseException as error:
            if paths.checkpoint.exists() and not isinstance(error, InputError):
                log.info("The checkpoint is %s. Add --resume to the command to continue.", paths.checkpoint)
            raise
        paths.checkpoint.unlink(missing_ok=True)


def _lock_directory(directory: Path, locks: ExitStack, *, overwrite: bool) -> None:
    # Validation comes first, because its errors are more specific than a failure to create the lock file.
    validate_adapter_directory(directory, overwrite)
    locks.enter_context(lock_output(directory))


def _lock_interrupted_run(locks: ExitStack) -> Path | None:
    """Lock and return the directory of the latest checkpoint whose run is not alive. Return None if there is none.

    Raises:
        OutputLockedError: There are checkpoints, but all their runs are alive.
    """
    checkpoints = [*Path().glob("adapter.checkpoint"), *Path().glob("adapter-*.checkpoint")]
    checkpoints.sort(key=lambda path: path.stat().st_mtime)
    while checkpoints:
        directory = Path(checkpoints.pop().stem)
        try:
            locks.enter_context(lock_output(directory))
        except OutputLockedError:
            if not checkpoints:
                raise
        else:
            return directory
    return None


def _lock_unused_directory(locks: ExitStack) -> Path:
    for number in itertools.count(1):
        directory = Path("adapter" if number == 1 else f"adapter-{number}")
        with suppress(OutputLockedError), ExitStack() as attempt:
            # Lock before the check: another run can create the directory at any time until it releases the lock.
            attempt.enter_context(lock_output(directory))
            if not (directory.exists() or OutputPaths(directory).checkpoint.exists()):
                locks.enter_context(attempt.pop_all())
                break
    return directory


def select_audit_path(adapter: Path, out: Path | None, *, overwrite: bool) -> Path:
    """Return the path of the audit's report, validated before the audit runs. The default path may always be replaced.

    Raises:
        InputError: The path is not writable, or `out` exists and `overwrite` is false.
    """
    report_path = out or adapter / AUDIT_FILE
    if report_path.is_dir() or not os.access(report_path.parent, os.W_OK):
        raise InputError(f"Cannot write the report {report_path}. Give --out a file name in a writable directory.")
    if out and out.exists() and not overwrite:
        raise InputError(f"{out} exists. Choose another --out, or pass --overwrite.")
    return report_path

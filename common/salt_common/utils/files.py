"""Writes files and directories atomically, and locks directories."""

import contextlib
import fcntl
import logging
import os
import secrets
import shutil
import stat
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from salt_common.errors import InputError

log = logging.getLogger(__name__)


def read_cache_file(path: Path) -> bytes | None:
    """Return the content of a cached file, or None if it is missing or unreadable."""
    with contextlib.suppress(OSError):
        if path.is_file():
            return path.read_bytes()
    return None


def write_cache_file(path: Path, content: bytes) -> bool:
    """Store a file in the cache, and return whether that succeeded. A failure is logged, not raised."""
    try:
        write_file_atomically(path, content)
    except OSError as error:
        log.warning("Cannot write %s: %s. Continuing without caching it.", path, error.strerror)
        return False
    return True


def write_file_atomically(path: Path, content: bytes, mode: int = 0o666) -> None:
    """Create or replace a file, so that a reader sees either its old or its new content.

    A new file gets `mode`. A replaced file keeps its mode and, when root writes it, its owner: `sudo` must not lock a
    service out of its files.
    """
    _replace_file(path, content, mode, keep_mode=True)


def write_private_file(path: Path, content: bytes) -> None:
    """Atomically write a file that only its owner can access, whatever the mode of the file that it replaces."""
    _replace_file(path, content, 0o600, keep_mode=False)


def _replace_file(path: Path, content: bytes, mode: int, *, keep_mode: bool) -> None:
    temporary_path = _generate_temporary_path(path)
    with attribute_errors_to(path):
        try:
            with open(temporary_path, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
                with contextlib.suppress(FileNotFoundError, PermissionError):
                    previous_status = path.stat()
                    if keep_mode:
                        os.fchmod(file.fileno(), previous_status.st_mode)
                    os.fchown(file.fileno(), previous_status.st_uid, previous_status.st_gid)
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)


@contextlib.contextmanager
def attribute_errors_to(path: Path) -> Iterator[None]:
    """Set `path` as the filename of an OSError from the block, which otherwise has none or a temporary name."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error


@contextlib.contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Create `directory` with private permissions, and hold an exclusive inter-process lock on it during the block."""
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    with (directory / ".lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def validate_output_directory(directory: Path, replaceable: Collection[str] = ()) -> None:
    """Check that `write_directory_atomically` can write `directory`, so that a long job fails before it starts.

    Args:
        directory: The output directory. It need not exist.
        replaceable: The only file names that an existing directory may contain.

    Raises:
        InputError: `directory` cannot be created or replaced, or contains another file.
    """
    target = directory.resolve()
    if target.exists():
        if not target.is_dir() or target.is_mount() or target == Path.cwd():
            raise InputError(
                f"{directory} cannot be replaced by a new directory. Choose another path, such as a subdirectory."
            )
        unexpected_names = {path.name for path in target.iterdir()} - set(replaceable)
        if unexpected_names:
            raise InputError(f"{directory} already contains {min(unexpected_names)}. Choose a new or empty directory.")
    parent = next(path for path in target.parents if path.exists())
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise InputError(f"Cannot write {directory}: {parent} is not a writable directory. Choose another path.")


def write_directory_atomically(
    directory: Path, files: Mapping[str, bytes], replaceable: Collection[str] = (), *, private: bool = False
) -> None:
    """Create or replace a directory, so that it never contains a mixture of old and new files.

    Args:
        directory: The output directory.
        files: The content of each file, by name.
        replaceable: The only file names that an existing directory may contain.
        private: If true, only the owner can access the directory and its files.

    Raises:
        InputError: `validate_output_directory` rejects `directory`.
        OSError: A write failed. An existing directory is unchanged.
    """
    validate_output_directory(directory, replaceable)
    target = directory.resolve()
    temporary_directory = _generate_temporary_path(target)
    try:
        with attribute_errors_to(directory):
            temporary_directory.mkdir(mode=0o700 if private else 0o777, parents=True)
        for name, content in files.items():
            with attribute_errors_to(directory / name):
                write_file_atomically(temporary_directory / name, content, 0o600 if private else 0o666)
        with contextlib.suppress(OSError):  # `sudo` must not lock a service out of its directory
            previous_status = target.stat()
            for path in (*temporary_directory.iterdir(), temporary_directory):
                os.chown(path, previous_status.st_uid, previous_status.st_gid)
        with attribute_errors_to(directory):
            _replace_directory(target, temporary_directory)
    finally:
        shutil.rmtree(temporary_directory, ignore_errors=True)


def _replace_directory(target: Path, replacement: Path) -> None:
    # No portable call swaps two directories. After a crash between the renames, the backup is intact and not hidden.
    backup = target.with_name(f"{target.name}.previous-{secrets.token_hex(4)}")
    try:
        if target.exists():
            target.rename(backup)
        replacement.rename(target)
    finally:
        if backup.exists() and not target.exists():
            backup.rename(target)
    shutil.rmtree(backup, ignore_errors=True)


def check_regular_file(path: Path, max_bytes: int) -> None:
    """Raise InputError unless `path` is a regular file of at most `max_bytes`. Raise OSError if it is missing."""
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise InputError(f"{path} is not a regular file. Check the path.")
    if status.st_size > max_bytes:
        raise InputError(f"{path} has {status.st_size:,} bytes, and the limit is {max_bytes:,}. Check the path.")


def _generate_temporary_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.{secrets.token_hex(4)}.tmp")

"""Protects the output of a long job: exclusive use of its path, disk space for it, and a fallback location."""

import errno
import fcntl
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from salt_common.errors import InputError, SaltError
from salt_common.utils.files import attribute_errors_to
from salt_common.utils.paths import get_cache_root

_NO_SPACE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class OutputLockedError(InputError):
    """Another run holds the lock on an output path."""


@contextmanager
def lock_output(path: Path) -> Iterator[None]:
    """Hold an exclusive lock on `path`, which need not exist, and create its parent directories.

    The lock is an flock on `.NAME.lock` beside `path`, so the kernel releases it when the process dies.

    Raises:
        OutputLockedError: Another process or thread holds the lock.
        OSError: The lock file cannot be created.
    """
    target = path.resolve()
    lock_path = target.with_name(f".{target.name}.lock")
    target.parent.mkdir(parents=True, exist_ok=True)
    with attribute_errors_to(lock_path):
        descriptor = _acquire_lock(lock_path)
    if descriptor is None:
        raise OutputLockedError(f"{path} is in use by another run. Wait for it to end, or choose another output path.")
    try:
        yield
    finally:
        with suppress(OSError):
            lock_path.unlink()
        os.close(descriptor)


def _acquire_lock(lock_path: Path) -> int | None:
    """Return the locked file descriptor, or None if the file is already locked."""
    while True:
        with ExitStack() as cleanup:
            descriptor = os.open(lock_path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
            cleanup.callback(os.close, descriptor)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return None
            if os.fstat(descriptor).st_nlink:  # otherwise the previous holder unlinked it after our open()
                cleanup.pop_all()
                return descriptor


@contextmanager
def reserve_space(path: Path, byte_count: int, working_bytes: int = 0) -> Iterator[None]:
    """Keep `byte_count` bytes allocated on the file system of `path` until the block ends.

    Args:
        path: The output that is written after the block. Its parent directory must exist.
        byte_count: The size of that output.
        working_bytes: The space that must also be free for what the block itself writes.

    Raises:
        InputError: The file system, a quota or a file size limit does not allow that much.
    """
    directory = path.resolve().parent
    required_bytes = byte_count + working_bytes

    def create_error(reason: str) -> InputError:
        return InputError(
            f"{path} needs {required_bytes / 1e6:,.1f} MB, but {reason}.\nFree some space, or choose another --out."
        )

    free_bytes = shutil.disk_usage(directory).free
    if free_bytes < required_bytes:
        raise create_error(f"{directory} has {free_bytes / 1e6:,.1f} MB free")
    with attribute_errors_to(path):
        placeholder = tempfile.TemporaryFile(dir=directory)  # noqa: SIM115
    with placeholder:
        try:
            if hasattr(os, "posix_fallocate"):  # macOS has none
                os.posix_fallocate(placeholder.fileno(), 0, byte_count)
        except OSError as error:
            if error.errno in _NO_SPACE_ERRNOS:  # any other errno means that the file system cannot preallocate
                raise create_error(f"allocating it failed: {error.strerror}") from error
        yield


def save_or_recover(path: Path, save: Callable[[Path], None]) -> None:
    """Call `save(path)`. If that fails, save under the cache or the temporary directory, so that no work is lost.

    Raises:
        SaltError: `path` could not be written. The message names the location of the recovered copy.
        OSError, InputError: The error of `save(path)`, if no other location could be written either.
    """
    try:
        save(path)
    except (OSError, InputError) as error:
        recovered_path = _save_to_fallback(path.resolve().name, save)
        if recovered_path is None:
            raise
        reason = f"Cannot write {path}: {error.strerror}." if isinstance(error, OSError) else str(error)
        raise SaltError(f"{reason}\nThe result is in {recovered_path} instead. Move it from there.") from error


def _save_to_fallback(name: str, save: Callable[[Path], None]) -> Path | None:
    for parent in (get_cache_root(), None):  # None is the system's temporary directory
        with suppress(OSError, InputError), ExitStack() as cleanup:
            directory = Path(tempfile.mkdtemp(prefix="salt-recovered-", dir=parent))
            cleanup.callback(shutil.rmtree, directory, ignore_errors=True)
            save(directory / name)
            cleanup.pop_all()
            return directory / name
    return None

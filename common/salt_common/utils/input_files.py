"""Finds and checks the files that a user names, without blocking on special files or following link cycles."""

import io
import logging
import os
import re
from collections.abc import Callable, Iterator, Set
from pathlib import Path

from salt_common.errors import InputError

log = logging.getLogger(__name__)

MAX_TEXT_BYTES = 16 << 20

_INHERITED_DESCRIPTOR = re.compile(r"/dev/stdin|/(dev|proc/self)/fd/\d+")
_SYSTEM_FILE_NAMES = frozenset(
    {
        "__macosx",
        "thumbs.db",
        "desktop.ini",
        "@eadir",
        "$recycle.bin",
        "icon\r",
        "lost+found",
        "system volume information",
    }
)


def is_special_file(path: Path) -> bool:
    """Return whether `path` is a FIFO, a socket or a device, or a symbolic link to one."""
    return os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path)  # noqa: PTH110, PTH112, PTH113


def reject_special_file(path: str | Path) -> None:
    """Raise InputError if opening or reading `path` could block indefinitely.

    A descriptor that the shell passed, such as /dev/stdin or `<(command)`, is accepted: it already has a writer.
    """
    if is_special_file(Path(path)) and not _INHERITED_DESCRIPTOR.fullmatch(str(path)):
        raise InputError(f"{path} is a FIFO, a socket or a device. Give a regular file.")


def read_text_file(path: Path, max_bytes: int = MAX_TEXT_BYTES) -> str:
    """Return the content of a UTF-8 file or an inherited pipe, with universal newlines and no byte order mark.

    Raises:
        InputError: `path` is a special file, or has more than `max_bytes`.
        UnicodeDecodeError: The content is not UTF-8.
    """
    reject_special_file(path)
    with path.open("rb") as file:
        content = file.read(max_bytes + 1)
    if len(content) > max_bytes:
        raise InputError(f"{path} exceeds the limit of {max_bytes >> 20} MiB for a text file. Check the path.")
    return decode_text(content)


def decode_text(content: bytes) -> str:
    """Return UTF-8 `content` with universal newlines and no byte order mark, or raise UnicodeDecodeError."""
    return io.TextIOWrapper(io.BytesIO(content), encoding="utf-8-sig").read()


def is_system_name(name: str) -> bool:
    """Return whether `name` is that of a hidden file, or of metadata that an operating system created."""
    return name.startswith(".") or name.lower() in _SYSTEM_FILE_NAMES


def resolve_path(path: Path) -> Path:
    """Resolve symbolic links. Unlike `Path.resolve` before Python 3.13, this does not raise on a link cycle."""
    return Path(os.path.realpath(path))


def walk_files(
    directory: Path, excluded_directories: Set[Path] = frozenset(), warn: Callable[[str], None] = log.warning
) -> Iterator[Path]:
    """Yield the files below `directory` in a fixed order, visiting each directory once.

    System files and special files are skipped. Symbolic links are followed, except to an ancestor.

    Args:
        directory: The root of the walk.
        excluded_directories: Resolved paths that no link may lead into, or to an ancestor of.
        warn: Receives one message for each special file, skipped link and unreadable directory.
    """
    ancestors = {*resolve_path(directory).parents, *resolve_path(directory.parent).parents}
    visited = set()

    def is_allowed(path: Path) -> bool:
        if not path.is_symlink():
            return True
        target = resolve_path(path)
        is_ancestor = target in ancestors or target in resolve_path(path.parent).parents
        if is_ancestor or any(_is_nested(target, excluded) for excluded in excluded_directories):
            warn(f"Skipped {path}: it links to {target}, which is a parent directory or overlaps another class.")
            return False
        return True

    def report_error(error: OSError) -> None:
        warn(f"Skipped {error.filename}: it cannot be read ({error.strerror}).")

    for parent, subdirectories, file_names in os.walk(directory, followlinks=True, onerror=report_error):
        resolved = resolve_path(Path(parent))
        if resolved in visited:
            subdirectories.clear()
            continue
        visited.add(resolved)
        subdirectories[:] = [
            name for name in sorted(subdirectories) if not is_system_name(name) and is_allowed(Path(parent, name))
        ]
        for path in (Path(parent, name) for name in sorted(file_names) if not is_system_name(name)):
            if is_special_file(path):
                warn(f"Skipped {path}: it is not a regular file.")
            else:
                yield path


def _is_nested(first: Path, second: Path) -> bool:
    return first.is_relative_to(second) or second.is_relative_to(first)

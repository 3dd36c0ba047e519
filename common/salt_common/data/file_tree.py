"""One view of a directory tree, whether it is on disk or in a .zip file. It omits hidden and system files."""

import hashlib
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Set
from functools import cached_property
from pathlib import Path

from salt_common.data.archive import Archive, ArchiveMember
from salt_common.data.image_files import FileSource, has_image_suffix, is_image_file
from salt_common.errors import InputError, LimitError
from salt_common.utils.input_files import is_system_name, resolve_path, walk_files

MAX_ARCHIVE_DEPTH = 64
MAX_ARCHIVE_DIRECTORIES = 250_000

Warn = Callable[[str], None]


class Directory(ABC):
    """A directory, which is listed at most once.

    Attributes:
        path: The path for messages. In an archive, it continues the archive's path.
        resolved_path: The same for all paths to one directory.
        is_linked: Whether the directory or its parent is a symbolic link.
        read_error: Why the directory could not be listed, once that was tried.
    """

    path: Path
    resolved_path: Path
    is_linked = False
    read_error: str | None = None

    def __str__(self) -> str:
        return str(self.path)

    @property
    def name(self) -> str:
        """The last component of `path`."""
        return self.path.name

    @property
    @abstractmethod
    def subdirectories(self) -> list["Directory"]:
        """The subdirectories in the order of their names, without links to an ancestor."""

    @property
    @abstractmethod
    def file_names(self) -> list[str]:
        """The sorted names of the regular files."""

    @abstractmethod
    def get_file(self, name: str) -> FileSource:
        """Return the file with one of the `file_names`."""

    @abstractmethod
    def find_directory(self, name: str) -> "Directory | None":
        """Return the subdirectory `name`, the parent for "..", or the file system's root for "/", if it exists."""

    @abstractmethod
    def walk_files(
        self, excluded_paths: Set[Path] = frozenset(), warn: Warn = lambda message: None
    ) -> Iterator[FileSource]:
        """Yield the files at any depth, in the order and with the arguments of `input_files.walk_files`."""

    @cached_property
    def image_names(self) -> list[str]:
        """The names of the images in the directory itself."""
        return list(filter(has_image_suffix, self.file_names))

    @cached_property
    def has_images(self) -> bool:
        """Whether there is an image at any depth."""
        return bool(self.image_names) or any(map(is_image_file, self.walk_files()))


class DiskDirectory(Directory):
    """A directory of the file system."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.resolved_path = resolve_path(path)
        self.is_linked = os.path.islink(path) or os.path.islink(path.parent)  # noqa: PTH114

    @cached_property
    def subdirectories(self) -> list[Directory]:
        directories = (DiskDirectory(self.path / name) for name in self._entry_names[0])
        return [entry for entry in directories if not self.resolved_path.is_relative_to(entry.resolved_path)]

    @property
    def file_names(self) -> list[str]:
        return self._entry_names[1]

    def get_file(self, name: str) -> Path:
        return self.path / name

    def find_directory(self, name: str) -> Directory | None:
        path = self.resolved_path.parent if name == ".." else self.path / name
        return DiskDirectory(path) if os.path.isdir(path) else None  # noqa: PTH112

    def walk_files(self, excluded_paths: Set[Path] = frozenset(), warn: Warn = lambda message: None) -> Iterator[Path]:
        return walk_files(self.path, excluded_paths, warn)

    @cached_property
    def _entry_names(self) -> tuple[list[str], list[str]]:
        """The sorted names of the subdirectories, and of the files."""
        directory_names = []
        file_names = []
        try:
            with os.scandir(self.path) as entries:
                for entry in entries:
                    if is_system_name(entry.name) or (entry.is_symlink() and not os.path.exists(entry)):  # noqa: PTH110
                        continue
                    if entry.is_dir():
                        directory_names.append(entry.name)
                    elif entry.is_file():
                        file_names.append(entry.name)
        except OSError as error:
            self.read_error = error.strerror
        return sorted(directory_names), sorted(file_names)


class ArchiveDirectory(Directory):
    """A directory in a .zip file. No path leads from it to the file system."""

    def __init__(self, path: Path, parent: "ArchiveDirectory | None" = None) -> None:
        self.path = path
        self.resolved_path = path
        self._parent = parent
        self._children: dict[str, ArchiveDirectory] = {}
        self._members: dict[str, ArchiveMember] = {}

    @classmethod
    def open_root(cls, path: Path, warn: Warn) -> "ArchiveDirectory":
        """Return the top directory of the archive at `path`. `warn` receives a message for each skipped member.

        Raises:
            InputError: The archive is unreadable.
            LimitError: The archive exceeds a limit.
        """
        root = cls(path)
        directory_count = 0
        for member in Archive(path).list_members(warn):
            *directory_names, name = member.relative_path.split("/")
            if is_system_name(name) or any(map(is_system_name, directory_names)):
                continue
            directory = root
            for depth, directory_name in enumerate(directory_names):
                if directory_name not in directory._children:
                    directory_count += 1
                    if depth >= MAX_ARCHIVE_DEPTH or directory_count > MAX_ARCHIVE_DIRECTORIES:
                        raise LimitError(
                            f"{path} has over {MAX_ARCHIVE_DIRECTORIES:,} directories, or over {MAX_ARCHIVE_DEPTH} "
                            "levels of them. Extract it, and give the directory."
                        )
                    directory._children[directory_name] = cls(directory.path / directory_name, directory)
                directory = directory._children[directory_name]
            if name in directory._members:
                warn(f"Skipped an earlier version of {member}, which the archive has more than once.")
            directory._members[name] = member
        return root

    @cached_property
    def subdirectories(self) -> list[Directory]:
        return [self._children[name] for name in sorted(self._children)]

    @cached_property
    def file_names(self) -> list[str]:
        return sorted(self._members)

    def get_file(self, name: str) -> ArchiveMember:
        return self._members[name]

    def find_directory(self, name: str) -> Directory | None:
        return self._parent if name == ".." else self._children.get(name)

    def walk_files(
        self, excluded_paths: Set[Path] = frozenset(), warn: Warn = lambda message: None
    ) -> Iterator[FileSource]:
        yield from map(self.get_file, self.file_names)
        for subdirectory in self.subdirectories:
            yield from subdirectory.walk_files()


def compute_file_digest(file: FileSource) -> bytes:
    """Return the SHA-256 of `file`, or no bytes if it is unreadable."""
    try:
        if isinstance(file, ArchiveMember):
            return hashlib.sha256(file.read_bytes()).digest()
        digest = hashlib.sha256()
        with file.open("rb") as stream:
            while chunk := stream.read(1 << 20):
                digest.update(chunk)
        return digest.digest()
    except (InputError, OSError):
        return b""


def walk_directories(
    roots: list[Directory], max_depth: int, list_subdirectories: Callable[[Directory], list[Directory]]
) -> Iterator[Directory]:
    """Yield `roots` and the directories up to `max_depth` levels below them, breadth first and each once."""
    visited_paths = set()
    level = roots
    for _ in range(max_depth + 1):
        next_level = []
        for directory in level:
            if directory.resolved_path not in visited_paths:
                visited_paths.add(directory.resolved_path)
                yield directory
                next_level += list_subdirectories(directory)
        level = next_level

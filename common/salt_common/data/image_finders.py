"""Finds the files that a table names: at their paths, or else by searching the directories around the table."""

import bisect
from collections.abc import Sequence
from functools import cached_property

from salt_common.data.directory_layout import find_annotation_directories
from salt_common.data.file_tree import Directory, walk_directories
from salt_common.data.image_index import ImageIndex, fold_text, split_path
from salt_common.data.naming_conventions import is_container_name, parse_plain_split_name
from salt_common.errors import LimitError

MAX_SEARCH_DEPTH = 5
MAX_SEARCHED_ENTRIES = 2_000_000

_MAX_FOREIGN_DEPTH = 16

ImageLocation = tuple[Directory, str]
"""A directory, and the name of a file in it."""


class PathFinder:
    """Interprets a name as an absolute path, or as a path relative to `base`."""

    min_match_fraction = 0.5

    def __init__(self, base: Directory) -> None:
        self._base = base
        self._directories: dict[str, Directory | None] = {}
        self._indexes: dict[Directory, ImageIndex] = {}

    def find_matches(self, name: str, hints: Sequence[str] = ()) -> list[ImageLocation]:
        """Return the files that `name` matches in the one directory that it refers to."""
        parent_path, separator, file_name = name.replace("\\", "/").rpartition("/")
        directory = self._find_directory(parent_path + separator)
        if directory is None:
            return []
        position = bisect.bisect_left(directory.file_names, file_name)
        if file_name in directory.file_names[position : position + 1]:
            return [(directory, directory.file_names[position])]
        if directory not in self._indexes:
            self._indexes[directory] = ImageIndex([("", image_name) for image_name in directory.image_names])
        return [(directory, entry[1]) for entry in self._indexes[directory].find_matches(file_name)]

    def _find_directory(self, path: str) -> Directory | None:
        if path not in self._directories:
            directory = self._base.find_directory("/") if path.startswith("/") else self._base
            for name in split_path(path):
                directory = directory and (directory.find_directory(name) or _find_folded_name(directory, name))
            self._directories[path] = directory
        return self._directories[path]


class SearchScope:
    """The images below some directories, which are listed on first use."""

    def __init__(self, roots: list[Directory]) -> None:
        self._roots = roots

    @cached_property
    def directories(self) -> dict[str, Directory]:
        """The directories by path, without those of annotations. Raises LimitError if there are too many files."""
        directories = {}
        entry_count = 0
        for directory in walk_directories(self._roots, MAX_SEARCH_DEPTH, _list_searched_subdirectories):
            directories[str(directory)] = directory
            entry_count += len(directory.file_names) + len(directory.subdirectories)
            if entry_count > MAX_SEARCHED_ENTRIES:
                raise LimitError(
                    f"{self._roots[0]} has over {MAX_SEARCHED_ENTRIES:,} files to search for the table's images. "
                    "Give paths that are relative to the table."
                )
        return directories

    @cached_property
    def index(self) -> ImageIndex:
        """The index of all the images."""
        return ImageIndex([(path, name) for path, entry in self.directories.items() for name in entry.image_names])


class SearchFinder:
    """Interprets a name as the end of a path in `scope`, after `foreign_depth` directories of another machine."""

    min_match_fraction = 0.0

    def __init__(self, scope: SearchScope, foreign_depth: int = 0) -> None:
        self._scope = scope
        self._foreign_depth = foreign_depth

    def find_matches(self, name: str, hints: Sequence[str] = ()) -> list[ImageLocation]:
        """Return the files that `name` matches. If there are several, `hints` may name the directory of some."""
        if self._foreign_depth:
            parts = split_path(name)
            if len(parts) <= self._foreign_depth or parse_plain_split_name(parts[self._foreign_depth - 1]):
                return []  # test/1.jpg is not train/1.jpg
            name = "/".join(parts[self._foreign_depth :])
        index = self._scope.index
        hinted_names = [f"{hint}/{name}" for hint in hints if hint] if index.count_candidates(name) > 1 else []
        entries = next(filter(None, map(index.find_matches, [*hinted_names, name])), [])
        return [(self._scope.directories[path], file_name) for path, file_name in entries]


FileFinder = PathFinder | SearchFinder


def create_finders(table_directory: Directory, root: Directory, split_name: str | None) -> list[FileFinder]:
    """Return the interpretations of a table's image names, the most literal first.

    Args:
        table_directory: The directory of the table.
        root: The directory to search. If that is the table's, directories beside it such as images/ are searched last.
        split_name: The split that the table's own path refers to. Directories of that split are searched first.
    """
    parent = table_directory.find_directory("..")
    scopes = [SearchScope([root])]
    if split_name:
        directories = walk_directories([root], 2, _list_searched_subdirectories)
        scopes.insert(0, SearchScope([path for path in directories if parse_plain_split_name(path.name) == split_name]))
    if parent and table_directory is root:
        scopes.append(SearchScope([sibling for sibling in parent.subdirectories if is_container_name(sibling.name)]))
    path_finders = [PathFinder(base) for base in (table_directory, parent) if base]
    search_finders = [SearchFinder(scope, depth) for scope in scopes for depth in range(_MAX_FOREIGN_DEPTH)]
    return [*path_finders, *search_finders]


def _list_searched_subdirectories(directory: Directory) -> list[Directory]:
    annotations = find_annotation_directories(directory)
    return [child for child in directory.subdirectories if child not in annotations]


def _find_folded_name(directory: Directory, name: str) -> Directory | None:
    matches = [child for child in directory.subdirectories if fold_text(child.name) == fold_text(name)]
    return matches[0] if len(matches) == 1 else None

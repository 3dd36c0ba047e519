"""Looks up images by the names that a table gives them."""

import unicodedata
from collections.abc import Sequence

from salt_common.data.image_files import split_image_suffix

ImageEntry = tuple[str, str]
"""The path of an image's directory, and its file name."""


def split_path(path: str) -> list[str]:
    """Return the components of a POSIX or Windows path, without empty ones and "."."""
    return [part for part in path.replace("\\", "/").split("/") if part not in ("", ".")]


class ImageIndex:
    """Finds the images whose paths end with a name.

    The name may lack the file's suffix. Letter case, Unicode form and the leading zeros of a numeric file name, which
    a spreadsheet removes, matter only where they tell several images apart.
    """

    def __init__(self, entries: Sequence[ImageEntry]) -> None:
        self._entries = entries
        self._tables_by_depth: dict[int, dict[str, list[ImageEntry]]] = {}

    def count_candidates(self, name: str) -> int:
        """Return an upper bound of the number of matches of `name`, in constant time."""
        return len(self._find_candidates(split_path(name)))

    def find_matches(self, name: str) -> list[ImageEntry]:
        """Return the images that `name` matches."""
        parts = split_path(name)
        matches = self._find_candidates(parts)
        if matches and (suffix := split_image_suffix(parts[-1])[1].lower()):
            matches = [entry for entry in matches if entry[1].lower().endswith(suffix)]
        if len(matches) > 1:
            return [entry for entry in matches if _is_exact_match(entry, parts)] or matches
        return matches

    def _find_candidates(self, parts: list[str]) -> list[ImageEntry]:
        if not parts:
            return []
        depth = len(parts) - 1
        if depth not in self._tables_by_depth:
            self._tables_by_depth[depth] = self._build_table(depth)
        return self._tables_by_depth[depth].get(_create_key(parts[:-1], parts[-1]), [])

    def _build_table(self, depth: int) -> dict[str, list[ImageEntry]]:
        """Group the entries by their file name and their last `depth` directories."""
        parts_by_directory = {directory: split_path(directory) for directory in {entry[0] for entry in self._entries}}
        table: dict[str, list[ImageEntry]] = {}
        for entry in self._entries:
            parts = parts_by_directory[entry[0]]
            if len(parts) >= depth:
                key = _create_key(parts[len(parts) - depth :], entry[1])
                if key in table:
                    table[key].append(entry)
                else:
                    table[key] = [entry]  # smaller than a list that was appended to
        return table


def fold_text(text: str) -> str:
    """Return `text` without differences of letter case and Unicode form."""
    return unicodedata.normalize("NFC", text).casefold()


def _create_key(directory_names: list[str], file_name: str) -> str:
    stem = split_image_suffix(file_name)[0]
    return fold_text("/".join([*directory_names, stem.lstrip("0") if stem.isdecimal() else stem]))


def _is_exact_match(entry: ImageEntry, parts: list[str]) -> bool:
    directory, file_name = entry
    if parts[-1] not in (file_name, split_image_suffix(file_name)[0]):
        return False
    return len(parts) == 1 or split_path(directory)[1 - len(parts) :] == parts[:-1]

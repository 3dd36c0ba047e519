"""Finds the header of a table, and the column that names images."""

import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from salt_common.data.csv_table import Table
from salt_common.data.image_files import has_image_suffix
from salt_common.errors import InputError

# In order of precedence.
_IMAGE_COLUMN_NAMES = (
    *("imagepath", "imgpath", "filepath", "filepaths", "path", "filename", "filenames", "file", "fname"),
    *("image", "images", "img", "imagename", "imagefile", "photo", "picture", "idcode"),
    *(noun + suffix for noun in ("image", "img", "photo", "picture", "file") for suffix in ("id", "no", "number")),
    *("id", "name"),
)
_MAX_HEADER_INDEX = 50
_SAMPLED_ROW_COUNT = 64


class ImageFinder(Protocol):
    """One interpretation of the image names in a table.

    Attributes:
        min_match_fraction: The interpretation applies if more than this fraction of the names match.
    """

    min_match_fraction: float

    def find_matches(self, name: str) -> Sequence[Hashable]:
        """Return the images that `name` may refer to."""


Finder = TypeVar("Finder", bound=ImageFinder)


@dataclass(frozen=True)
class ImageTable(Table, Generic[Finder]):
    """The rows of a table below its header.

    Attributes:
        header: The name of each column. All are empty if there is no header.
        image_column: The index of the column that names each row's image.
        finder: The interpretation of those names.
    """

    header: tuple[str, ...]
    image_column: int
    finder: Finder

    def has_image(self, row_index: int) -> bool:
        """Return whether a row names an existing image, which a row of totals or of units does not."""
        return bool(self.finder.find_matches(self.get_cell(row_index, self.image_column)))

    def describe_column(self, column: int) -> str:
        """Return the name of a column for messages, or else its number."""
        return repr(self.header[column][:40]) if self.header[column] else str(column + 1)


def normalize_column_name(name: str) -> str:
    """Return the letters and digits of `name` in lowercase."""
    return re.sub(r"[\W_]", "", name).lower()


def create_image_table(table: Table, finders: Sequence[Finder]) -> ImageTable[Finder] | None:
    """Return the body of `table` with the first of `finders` that applies to it, or None if no column names images.

    Raises:
        InputError: Several columns name different images, or a row has more cells than the header.
    """
    row_indices = range(len(table.rows) - 1, -1, -max(len(table.rows) // _SAMPLED_ROW_COUNT, 1))
    column_count = max(map(len, table.rows), default=0)
    samples = [[table.get_cell(index, column) for index in row_indices] for column in range(column_count)]
    for columns in _group_columns(table, samples):
        for finder in finders:
            matches = {column: _match_sample(samples[column], finder) for column in columns}
            if matches := {column: images for column, images in matches.items() if images}:
                column = _select_column(table, matches)
                return _extract_body(table, column, finder)
    return None


def _group_columns(table: Table, samples: list[list[str]]) -> list[list[int]]:
    """Group the columns in order of precedence. Row numbers or labels can match files such as 1.jpg by chance."""
    columns = range(len(samples))
    file_columns = [column for column in columns if any(map(has_image_suffix, samples[column]))]
    named_columns = [column for column in columns if _rank_column(table, column) < len(_IMAGE_COLUMN_NAMES)]
    return [file_columns, named_columns, [] if file_columns else list(columns)]


def _rank_column(table: Table, column: int) -> int:
    """Return the index of the column's name in _IMAGE_COLUMN_NAMES, or their number."""
    row_indices = range(min(len(table.rows), _MAX_HEADER_INDEX))
    names = {normalize_column_name(table.get_cell(index, column)) for index in row_indices}
    return next((rank for rank, name in enumerate(_IMAGE_COLUMN_NAMES) if name in names), len(_IMAGE_COLUMN_NAMES))


def _match_sample(cells: list[str], finder: ImageFinder) -> list[Sequence[Hashable]]:
    """Return the matches of each cell, or nothing if the cells are not names of images."""
    matches_by_cell = {cell: finder.find_matches(cell) for cell in set(cells)}
    matched_cells = [cell for cell in cells if matches_by_cell[cell]]
    is_repetitive = 2 * len(set(matched_cells)) <= len(matched_cells) and not any(map(has_image_suffix, matched_cells))
    if is_repetitive or len(matched_cells) <= finder.min_match_fraction * len(cells):
        return []
    return [matches_by_cell[cell] for cell in cells]


def _select_column(table: Table, matches: dict[int, list[Sequence[Hashable]]]) -> int:
    match_counts = {column: sum(map(bool, images)) for column, images in matches.items()}
    max_count = max(match_counts.values())
    ranks = {column: _rank_column(table, column) for column, count in match_counts.items() if 2 * count > max_count}
    best_column = min(ranks, key=ranks.__getitem__)
    for column, rank in ranks.items():
        if rank == ranks[best_column] and matches[column] != matches[best_column]:
            raise InputError(
                f"Columns {best_column + 1} and {column + 1} of {table.name} both name images. "
                "Name the right one filename in the header."
            )
    return best_column


def _extract_body(table: Table, image_column: int, finder: Finder) -> ImageTable[Finder]:
    header_index, start = _find_header(table, image_column, finder)
    header = () if header_index is None else table.rows[header_index]
    indices = [index for index in range(start, len(table.rows)) if table.rows[index] != header]
    for index in indices if header else ():
        if any(table.rows[index][len(header) :]):
            raise InputError(
                f"{table.describe_row(index)} has {len(table.rows[index])} cells, but the header has {len(header)}. "
                "Quote any cell that contains the separator."
            )
    rows = [table.rows[index] for index in indices]
    line_numbers = [table.line_numbers[index] for index in indices]
    header = header or ("",) * max(map(len, rows))
    return ImageTable(table.name, rows, line_numbers, header, image_column, finder)


def _find_header(table: Table, image_column: int, finder: ImageFinder) -> tuple[int | None, int]:
    """Return the index of the header, if there is one, and of the first row of the body. Titles precede both."""
    names = table.get_column(image_column)

    def is_column_name(index: int) -> bool:
        return normalize_column_name(names[index]) in _IMAGE_COLUMN_NAMES

    image_indices = (index for index, name in enumerate(names) if has_image_suffix(name) or finder.find_matches(name))
    start = next((index for index in image_indices if not is_column_name(index)), len(names) - 1)
    candidates = [index for index in range(start) if sum(map(bool, table.rows[index])) > 1]
    # Among ids, a cell with a digit is more likely the id of a missing image than the name of a column.
    unnamed = [index for index in candidates if has_image_suffix(names[start]) or not re.search(r"\d", names[index])]
    if header_indices := list(filter(is_column_name, candidates)) or unnamed:
        return header_indices[-1], header_indices[-1] + 1
    return None, min(candidates, default=start)

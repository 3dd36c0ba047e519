"""Parses delimited text as spreadsheets save it, into rows of trimmed cells."""

import csv
import itertools
import re
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from salt_common.data.archive import ArchiveMember
from salt_common.data.image_files import FileSource, has_image_suffix
from salt_common.errors import InputError, LimitError, summarize_error
from salt_common.utils.input_files import decode_text, read_text_file

MAX_TABLE_BYTES = 64 << 20
MAX_TABLE_LINES = 2_000_000
MAX_TABLE_CELLS = 32_000_000
MAX_TABLE_COLUMNS = 4096

_DELIMITERS = "\t;|,"  # in order of precedence, since a comma is the most likely one inside a cell
_DELIMITER_LINE = re.compile(r'"?sep=(.)"?[,;\t]*\n', re.IGNORECASE)
_SAMPLED_LINE_COUNT = 200


@dataclass(frozen=True)
class Table:
    """The rows of a file that are not empty. They may differ in length.

    Attributes:
        name: The file, for messages.
        line_numbers: The line at which each row ends.
    """

    name: str
    rows: Sequence[tuple[str, ...]]
    line_numbers: Sequence[int]

    def get_cell(self, row_index: int, column: int) -> str:
        """Return a cell, which is empty if the row is too short."""
        row = self.rows[row_index]
        return row[column] if column < len(row) else ""

    def get_column(self, column: int) -> list[str]:
        """Return one cell of each row."""
        return [row[column] if column < len(row) else "" for row in self.rows]

    def describe_row(self, row_index: int) -> str:
        """Return the subject of a message about a row."""
        return f"Line {self.line_numbers[row_index]} of {self.name}"


def read_table(file: FileSource, max_bytes: int = MAX_TABLE_BYTES) -> Table:
    """Parse a UTF-8 file whose cells are separated by commas, semicolons, tabs, bars or spaces.

    Raises:
        InputError: The file is not such text, or has more than `max_bytes`.
        LimitError: It has too many lines, columns or cells.
    """
    try:
        if isinstance(file, ArchiveMember):
            text = decode_text(file.read_bytes(max_bytes))
        else:
            text = read_text_file(file, max_bytes)
    except UnicodeDecodeError as error:
        raise _create_encoding_error(file) from error
    if "\0" in text:
        raise _create_encoding_error(file)
    return _parse_text(text, str(file))


def _create_encoding_error(file: FileSource) -> InputError:
    return InputError(f'{file} is not UTF-8 text. Save it as "CSV UTF-8".')


def _parse_text(text: str, name: str) -> Table:
    if declaration := _DELIMITER_LINE.match(text):
        delimiter = declaration[1]
        text = text[declaration.end() - 1 :]  # its newline keeps the line numbers
    else:
        delimiter = max(_DELIMITERS, key=lambda candidate: _count_regular_rows(text, candidate))
        delimiter = delimiter if _count_regular_rows(text, delimiter) else " "
    _check_size(name, line_count=text.count("\n"), cell_count=text.count(delimiter))
    rows = []
    line_numbers = array("L")
    line_number = 0
    trim_cell = _trim_quoted_path if '"""' in text else str.strip
    try:
        for end_line_number, cells in _parse_rows(_iterate_lines(text), delimiter):
            line_number = end_line_number
            _check_size(name, column_count=len(cells))
            row = tuple(map(trim_cell, cells))
            if any(row):
                rows.append(row)
                line_numbers.append(line_number)
    except (csv.Error, TypeError, ValueError) as error:  # the last two are for an invalid declared delimiter
        raise InputError(
            f"Cannot parse line {line_number + 1} of {name} ({summarize_error(error)}). Check its quotes."
        ) from error
    _check_size(name, cell_count=len(rows) * max(map(len, rows), default=0))
    return Table(name, rows, line_numbers)


def _trim_quoted_path(cell: str) -> str:
    """Also remove the quotes that "Copy as path" on Windows adds, and that a spreadsheet saves as part of the cell."""
    cell = cell.strip()
    return cell.strip('"') if has_image_suffix(cell.strip('"')) else cell


def _check_size(name: str, *, line_count: int = 0, column_count: int = 0, cell_count: int = 0) -> None:
    if line_count > MAX_TABLE_LINES or column_count > MAX_TABLE_COLUMNS or cell_count > MAX_TABLE_CELLS:
        raise LimitError(
            f"{name} exceeds the limit of {MAX_TABLE_LINES:,} lines, {MAX_TABLE_COLUMNS:,} columns or "
            f"{MAX_TABLE_CELLS:,} cells. Keep only the columns of images, labels and splits, or use class directories."
        )


def _count_regular_rows(text: str, delimiter: str) -> int:
    """Return how many of the first rows have the most common number of cells, of those with two or more."""
    row_counts: Counter[int] = Counter()
    lines = (line[:100_000] for line in itertools.islice(_iterate_lines(text), _SAMPLED_LINE_COUNT))
    with suppress(csv.Error):
        for cells in csv.reader(lines, delimiter=delimiter, skipinitialspace=True):
            row_counts[len(cells)] += len(cells) > 1
    return max(row_counts.values(), default=0)


def _parse_rows(lines: Iterator[str], delimiter: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    return ((reader.line_num, cells) for cells in reader)


def _iterate_lines(text: str) -> Iterator[str]:
    """io.StringIO would copy `text`, at four bytes a character."""
    return (match[0] for match in re.finditer(r".*\n|.+", text))

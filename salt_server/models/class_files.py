"""Reads a file of class names: a list, a table, or a mapping in JSON, YAML or Python syntax."""

import ast
import csv
import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from salt_common.data.image_table import normalize_column_name
from salt_common.errors import InputError, summarize_error
from salt_common.utils.formats import parse_json
from salt_common.utils.input_files import read_text_file

log = logging.getLogger(__name__)

_WORDNET_ID = re.compile(r"n\d{8}")
_INDEX = re.compile(r"\d{1,9}")
_INDEXED_LINE = re.compile(r"(n\d{8}(?: \d{1,9})?|\d{1,9})(?:\s*[:=]\s*|[.)]?\s+(?:-\s+)?)(.+)")
_NAME_AND_INDEX_LINE = re.compile(r"(.*[^\s,;|:=])(?: *[:=] *| +)(\d{1,9})")
_QUOTED_LINE = re.compile(r"""(["'])((?:(?!\1).)+)\1,?""")
_PYTHON_LITERAL = re.compile(r"""(?:\w+\s*=\s*)?((?:[\[(]\s*["']|\{\s*["'\d]).*)""", re.DOTALL)
_LIST_KEYS = ("id2label", "label2id", "class_to_idx", "label_names", "class_names", "classes", "names", "labels")
_NAME_COLUMNS = ("name", "classname", "displayname", "labelname", "class", "label", "category", "classes", "labels")
_DELIMITERS = "\t;,|"
_MIN_DISTINCT_FRACTION = 0.9  # ImageNet repeats two names, whereas "1 star" to "5 star" are names and not a table


@dataclass(frozen=True)
class ClassNames:
    """The classes of a model, in the order of its outputs.

    Attributes:
        names: The name of each class.
        wordnet_ids: The WordNet id of each class, or empty.
        format_1_names: The names that the first release read from the same file, or None if they are `names`.
    """

    names: tuple[str, ...]
    wordnet_ids: tuple[str, ...] = ()
    format_1_names: tuple[str, ...] | None = None


@dataclass(frozen=True)
class _Record:
    name: str
    index: int | None = None
    wordnet_id: str | None = None


def read_class_names(path: Path) -> ClassNames:
    """Read the class names in `path`, in any of the forms that docs/models.md lists.

    Raises:
        InputError: The file is too large, is not UTF-8, has no names, or does not determine their order.
    """
    try:
        text = read_text_file(path).strip()
        document = _parse_structured_text(text, path.suffix.lower())
        lines = [line.strip() for line in text.splitlines() if line.strip()]
        records = _parse_lines(lines, path.suffix.lower()) if document is None else _parse_document(document)
        classes = _order_records(records, path)
    except InputError:
        raise
    except (ValueError, RecursionError, csv.Error, yaml.YAMLError) as error:
        raise InputError(
            f"Cannot read {path}: {summarize_error(error)}.\n"
            "Save it as UTF-8, one name a line, in the order of the model's outputs."
        ) from error
    format_1_names = tuple(str(name).strip() for name in (document if isinstance(document, list) else lines))
    return replace(classes, format_1_names=format_1_names) if len(format_1_names) == len(classes.names) else classes


def _parse_structured_text(text: str, suffix: str) -> Any:
    """Return None if `text` has one class on each line."""
    if suffix == ".json":
        return parse_json(text.encode())
    if suffix in (".yaml", ".yml"):
        return yaml.load(text, yaml.BaseLoader)  # which constructs only strings, so that "no" stays a name
    if match := _PYTHON_LITERAL.fullmatch(text):
        try:
            return ast.literal_eval(match[1])
        except (SyntaxError, TypeError, MemoryError) as error:
            raise ValueError(f"it is not a valid list or dictionary ({summarize_error(error)})") from error
    return None


def _parse_document(document: Any) -> list[_Record]:
    if isinstance(document, dict):
        lists = [document[key] for key in _LIST_KEYS if isinstance(document.get(key), list | dict)]
        if lists:
            return _parse_document(lists[0])
        if all(_INDEX.fullmatch(str(key)) and type(value) is str for key, value in document.items()):
            return [_Record(name.strip(), int(index)) for index, name in document.items()]
        if all(type(value) is int for value in document.values()):
            return [_Record(str(name).strip(), index) for name, index in document.items()]
        rows = [[key, *_list_cells(value)] for key, value in document.items()]
    elif not isinstance(document, list | tuple):
        raise ValueError("it is not a list of names")
    elif all(type(item) in (str, int) for item in document):
        return [_Record(str(item).strip()) for item in document if str(item).strip()]
    else:
        rows = [_list_cells(item) for item in document]
    records = [_parse_row([str(cell).strip() for cell in row]) for row in rows]
    if None in records:
        raise ValueError(f"entry {records.index(None) + 1} is not one name with an index or a WordNet id")
    return [record for record in records if record]


def _list_cells(value: Any) -> list[Any]:
    if isinstance(value, dict):
        name_column = _find_name_column(list(value))
        cells = list(value.values())
        return cells if name_column is None else _select_cells(cells, name_column)
    return list(value) if isinstance(value, list | tuple) else [value]


def _parse_lines(lines: list[str], suffix: str) -> list[_Record]:
    is_spreadsheet = suffix in (".csv", ".tsv")
    if is_spreadsheet:
        lines = [line for line in lines if line.strip(_DELIMITERS) and not line.lower().startswith("sep=")]
    records = _parse_indexed_lines(lines) or _parse_trailing_indices(lines)
    for delimiter in _DELIMITERS:
        if not records and any(delimiter in line for line in lines):
            records = _parse_table(_split_cells(lines, delimiter), is_spreadsheet)
    if records:
        return records
    if is_spreadsheet or len(lines) == 1:
        delimiter = next((delimiter for delimiter in "\t;|" if delimiter in "".join(lines[:1])), ",")
        rows = [[cell for cell in row if cell] for row in _split_cells(lines, delimiter)]
        if len(rows) == 1 or all(len(row) == 1 for row in rows):
            names = [cell for row in rows for cell in row]
            lines = names[1:] if len(rows) > 1 and _find_name_column(rows[0]) is not None else names
        elif is_spreadsheet:
            raise ValueError("it has several columns, and none is headed name, class or label")
    quoted_names = [match[2] for match in map(_QUOTED_LINE.fullmatch, lines) if match]
    return [_Record(name) for name in (quoted_names if len(quoted_names) == len(lines) else lines)]


def _split_cells(lines: list[str], delimiter: str) -> list[list[str]]:
    return [[cell.strip() for cell in row] for row in csv.reader(lines, delimiter=delimiter, skipinitialspace=True)]


def _parse_indexed_lines(lines: list[str]) -> list[_Record]:
    """Parse lines such as "n01440764 tench, Tinca tinca" or "0: tench". Return nothing if they are whole names."""
    records = []
    for line in lines:
        match = _INDEXED_LINE.fullmatch(line)
        record = _parse_row([*match[1].split(), match[2].strip("\"'")]) if match and "\t" not in match[2] else None
        if record is None:
            return []
        records.append(record)
    if all(record.wordnet_id for record in records):
        return records
    return records if _has_distinct_names(records) and _is_numbering([record.index for record in records]) else []


def _parse_trailing_indices(lines: list[str]) -> list[_Record]:
    """Parse lines such as "alley 0" or "alley: 0", which must count from 0. Return nothing if they are whole names."""
    records = [_Record(match[1], int(match[2])) for match in map(_NAME_AND_INDEX_LINE.fullmatch, lines) if match]
    is_numbered = {record.index for record in records} == set(range(len(lines)))
    return records if is_numbered and _has_distinct_names(records) else []


def _has_distinct_names(records: list[_Record]) -> bool:
    return len({record.name for record in records}) >= _MIN_DISTINCT_FRACTION * len(records)


def _is_numbering(indices: Sequence[int | None]) -> bool:
    """Return whether `indices` are consecutive from 0 or from 1, in any order."""
    return any(set(indices) == set(range(start, start + len(indices))) for start in (0, 1))


def _parse_table(rows: list[list[str]], is_spreadsheet: bool) -> list[_Record]:
    """Parse the rows below the header, or else all rows. Return nothing if they are not a table of classes."""
    for position, row in enumerate(rows if is_spreadsheet else rows[:1]):  # a title may be above a spreadsheet's header
        name_column = _find_name_column(row)
        if name_column is not None and len(row) > 1 and not any(map(_INDEX.fullmatch, row)):
            body = [cells for cells in rows[position + 1 :] if any(cells)]
            if body and all(len(cells) > name_column for cells in body):
                return _parse_columns(body, name_column, row)
    records = [_parse_row(row) for row in rows if any(row)]
    if is_spreadsheet and len(records) > 2 and records[0] is None:  # a header in other words
        del records[0]
    return [] if None in records else [record for record in records if record]


def _parse_columns(rows: list[list[str]], name_column: int, header: list[str]) -> list[_Record]:
    """Take the index from the column that numbers the rows, if there is one."""
    columns = [list(column) for column in zip(*rows, strict=False)]
    numbered = [position for position, column in enumerate(columns) if all(_INDEX.fullmatch(cell) for cell in column)]
    if name_column in numbered and len(numbered) < len(columns):  # as in "label,species"
        name_column = next(position for position in range(len(columns)) if position not in numbered)
    numbered = [position for position in numbered if position != name_column]
    index_columns = [
        columns[position]
        for position in numbered
        if re.search(r"^$|id$|idx|index|label|class|target", "".join(header[position : position + 1]), re.IGNORECASE)
    ] or [columns[position] for position in numbered if _is_numbering(list(map(int, columns[position])))]
    if len({tuple(column) for column in index_columns}) > 1:
        raise ValueError("it has several columns of indices")
    id_columns = [column for column in columns if all(map(_WORDNET_ID.fullmatch, column))]
    return [
        _Record(
            name,
            int(index_columns[0][position]) if index_columns else None,
            id_columns[0][position] if id_columns else None,
        )
        for position, name in enumerate(columns[name_column])
    ]


def _find_name_column(header: Sequence[Any]) -> int | None:
    titles = [normalize_column_name(str(title)) for title in header]
    return next((titles.index(title) for title in _NAME_COLUMNS if title in titles), None)


def _select_cells(cells: list[Any], name_column: int) -> list[Any]:
    """Return the name, and the cells that are an index or a WordNet id."""
    return [
        cell
        for position, cell in enumerate(cells)
        if position == name_column or _INDEX.fullmatch(str(cell)) or _WORDNET_ID.fullmatch(str(cell))
    ]


def _parse_row(cells: list[str]) -> _Record | None:
    """Return None unless `cells` are one name with an index, a WordNet id or both."""
    indices = [int(cell) for cell in cells if _INDEX.fullmatch(cell)]
    wordnet_ids = [cell for cell in cells if _WORDNET_ID.fullmatch(cell)]
    names = [cell for cell in cells if cell and not _INDEX.fullmatch(cell) and cell not in wordnet_ids] or wordnet_ids
    if len(names) != 1 or len(indices) > 1 or len(wordnet_ids) > 1 or not (indices or wordnet_ids):
        return None
    index = indices[0] if indices else None
    if not wordnet_ids:
        return _Record(names[0], index)
    return _Record(names[0].split(",")[0].strip(), index, wordnet_ids[0])


def _order_records(records: list[_Record], path: Path) -> ClassNames:
    if not records:
        raise InputError(f"{path} is empty. Give one name a line, in the order of the model's outputs.")
    for position, record in enumerate(records, start=1):
        if "\0" in record.name or not record.name:
            raise ValueError(f"the name in entry {position} is empty or has a NUL character")
    indices = [record.index for record in records]
    if indices == list(range(1, len(records) + 1)):
        log.warning("%s numbers its classes from 1, so %r is output 0.", path, records[0].name)
    elif set(indices) != {None}:
        missing_indices = set(range(len(records))).difference(indices)
        if missing_indices:
            raise InputError(
                f"{path} has {len(records)} classes, but none with the index {min(missing_indices)}.\n"
                "Number them from 0 as the model's outputs are, or give one name a line."
            )
        records = sorted(records, key=lambda record: record.index or 0)
    wordnet_ids = tuple(record.wordnet_id for record in records if record.wordnet_id)
    return ClassNames(tuple(record.name for record in records), wordnet_ids if len(wordnet_ids) == len(records) else ())

"""Reads the labels and the splits of a table of images."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from salt_common.data.image_files import has_image_suffix
from salt_common.data.image_table import ImageTable, normalize_column_name
from salt_common.data.naming_conventions import parse_plain_split_name
from salt_common.errors import InputError
from salt_common.utils.listing import format_list

LABEL_COLUMN_NAMES = (
    ("label", "labels", "class", "classes", "target", "labelname", "classname", "classlabel", "labelid", "classid"),
    ("category", "categoryname", "categoryid", "species", "breed", "diagnosis", "dx", "y"),
)
"""Groups of names in order of precedence. The first name of all decides between columns that disagree."""

_METADATA_COLUMN_NAME = re.compile(
    r"unnamed\d*|index|idx|id|row|no|notes?|comments?|remarks?|url|width|height|filesize|[xy](min|max)|k?fold|confidence"
)
# These may be what an attribute file is about, if it has no other column.
_UNLIKELY_COLUMN_NAMES = frozenset(
    {"annotator", "author", "date", "description", "license", "size", "source", "time", *LABEL_COLUMN_NAMES[0]}
)
_LIKELY_SPLIT_COLUMN_NAMES = ("set", "subset", "dataset", "partition", "phase", "usage")
_SPLIT_BY_ALIAS = {"dev": "validation", "holdout": "test"}
_SPLITS_BY_FLAG_COLUMN = {  # for false, and for true
    **dict.fromkeys(("isvalid", "isval", "isvalidation"), ("train", "validation")),
    **dict.fromkeys(("istrain", "istraining", "istrainingimage", "train"), ("test", "train")),
    **dict.fromkeys(("istest", "test"), ("train", "test")),
}
_BARE_FLAG_COLUMN_NAMES = ("train", "test")
_FLAG_BY_TEXT = {"": False, "0": False, "false": False, "no": False, "1": True, "true": True, "yes": True}
_MIN_FLAG_FRACTION = 0.75  # the rest may be totals or typos
_MISSING_VALUES = frozenset({"NaN", "nan", "#N/A", "N/A", "NULL", "null", "<NA>"})
_WHOLE_NUMBER = re.compile(r"(-?\d+)[.,]0+")


class LabelColumnError(InputError):
    """A table has no column of labels, or several."""


class Labels(NamedTuple):
    """The labels of a table.

    Attributes:
        values: The label of each row, which is empty if it has none.
        inferred_column: The column, if it was selected by elimination, and not by its name.
    """

    values: list[str]
    inferred_column: str | None = None


def read_labels(table: ImageTable, column_names: Sequence[Sequence[str]] = LABEL_COLUMN_NAMES) -> Labels:
    """Return the labels of `table`.

    Labels are in a column with one of `column_names`, or one-hot in several columns, or in the only column that can
    have them.

    Raises:
        InputError: A one-hot row has several labels, or a value other than 0 and 1.
        LabelColumnError: No column has labels, or it is unclear which.
    """
    columns = _list_value_columns(table)
    names = {column: normalize_column_name(table.header[column]) for column in columns}
    groups = [[column for column in columns if names[column] in group] for group in column_names]
    named_columns = next(filter(None, groups), [])
    flag_columns = _list_flag_columns(table, columns)
    # A class may be called "target" or "Y". The more likely such a column is the label, the more rows must be one-hot.
    min_fraction = 1.0 if groups[0] else 0.9 if named_columns else 0.6
    if set(named_columns) <= set(flag_columns) and _is_one_hot(table, flag_columns, min_fraction):
        return Labels(_decode_one_hot(table, flag_columns))
    preferred_name = column_names[0][0]
    if named_columns:
        preferred_columns = [column for column in named_columns if names[column] == preferred_name]
        column = _select_column(table, preferred_columns or named_columns, preferred_name)
        synonyms = [other for group in groups for other in group if _are_equivalent(table, column, other)]
        column = _select_column(table, [column, *synonyms], preferred_name)
    else:
        column = _select_column(table, _list_unnamed_candidates(table, columns), preferred_name)
    cells = table.get_column(column)
    labels = {cell: "" if cell in _MISSING_VALUES else _remove_zero_fraction(cell) for cell in set(cells)}
    return Labels([labels[cell] for cell in cells], None if named_columns else table.describe_column(column))


def read_splits(table: ImageTable, labels: Sequence[str]) -> list[str] | None:
    """Return the split of each row, or None if no column has splits. An empty cell means "train".

    Raises:
        InputError: Several columns have splits, or a row with one of `labels` has an unknown split.
    """
    columns = [column for column in range(len(table.header)) if _is_split_column(table, column)]
    columns = [column for column in columns if normalize_column_name(table.header[column]) == "split"] or columns
    if not columns:
        return None
    if not all(_are_equivalent(table, columns[0], column) for column in columns[1:]):
        names = format_list(columns, table.describe_column)
        raise InputError(f"{table.name} has splits in the columns {names}. Name the right one split in the header.")
    cells = table.get_column(columns[0])
    splits = {cell: _parse_split(cell, table.header[columns[0]]) for cell in set(cells)}
    for index, cell in enumerate(cells):
        if not splits[cell] and labels[index] and table.has_image(index):
            raise InputError(f"{table.describe_row(index)} has the split {cell[:40]!r}. Use train, val or test.")
    return [splits[cell] or "train" for cell in cells]


def _list_value_columns(table: ImageTable) -> list[int]:
    """List the columns that have a value in some row, other than those of images and splits."""
    return [
        column
        for column in range(len(table.header))
        if column != table.image_column and any(table.get_column(column)) and not _is_split_column(table, column)
    ]


def _list_unnamed_candidates(table: ImageTable, columns: list[int]) -> list[int]:
    """Narrow `columns` down by increasingly weak evidence, as long as one remains."""

    def has_repeated_values(column: int) -> bool:
        cells = table.get_column(column)
        return 1 < len(set(cells) - {""}) <= len(cells) / 2

    names = {column: normalize_column_name(table.header[column]) for column in columns}
    columns = [
        column
        for column in columns
        if not _METADATA_COLUMN_NAME.fullmatch(names[column]) and not has_image_suffix(table.get_cell(0, column))
    ]
    columns = list(filter(has_repeated_values, columns)) or columns
    return [column for column in columns if names[column] not in _UNLIKELY_COLUMN_NAMES] or columns


def _select_column(table: ImageTable, columns: list[int], preferred_name: str) -> int:
    """Return one of `columns`, which must group the rows identically. Names take precedence over numbers."""
    if not columns:
        raise LabelColumnError(f"{table.name} has no {preferred_name} for its images. Add a column {preferred_name}.")
    if not all(_are_equivalent(table, columns[0], column) for column in columns[1:]):
        raise LabelColumnError(
            f"Each image's {preferred_name} could be in any of the columns "
            f"{format_list(columns, table.describe_column)} of {table.name}.\n"
            f"Name the right one {preferred_name} in the header."
        )
    return min(columns, key=lambda column: not any(map(str.isalpha, "".join(set(table.get_column(column))))))


def _are_equivalent(table: ImageTable, first_column: int, second_column: int) -> bool:
    pairs = set(zip(table.get_column(first_column), table.get_column(second_column), strict=True))
    return len(pairs) == len({pair[0] for pair in pairs}) == len({pair[1] for pair in pairs})


def _is_split_column(table: ImageTable, column: int) -> bool:
    name = normalize_column_name(table.header[column])
    if name in _BARE_FLAG_COLUMN_NAMES:  # with no label column, it is a class of one-hot labels
        has_labels = any(normalize_column_name(cell) in LABEL_COLUMN_NAMES[0] for cell in table.header)
        if has_labels and _list_flag_columns(table, [column]):
            return True
    elif name == "split" or name in _SPLITS_BY_FLAG_COLUMN:
        return True
    if column == table.image_column or name in LABEL_COLUMN_NAMES[0]:
        return False
    counts = Counter(filter(None, table.get_column(column)))
    split_counts = [count for cell, count in counts.most_common(8) if _parse_split(cell, name)]
    if name in _LIKELY_SPLIT_COLUMN_NAMES:
        return bool(split_counts)
    # "train" alone, among other values, is a class.
    is_unanimous = len(split_counts) == len(counts)
    return 2 * sum(split_counts) > counts.total() and (len(split_counts) > 1 or is_unanimous)


def _parse_split(cell: str, column_name: str) -> str | None:
    if splits := _SPLITS_BY_FLAG_COLUMN.get(normalize_column_name(column_name)):
        flag = _parse_flag(cell)
        return None if flag is None else splits[flag]
    return _SPLIT_BY_ALIAS.get(cell.lower()) or parse_plain_split_name(cell or "train")


def _parse_flag(cell: str) -> bool | None:
    return _FLAG_BY_TEXT.get(_remove_zero_fraction(cell).lower())


def _remove_zero_fraction(cell: str) -> str:
    """Return "1" for "1.0", which pandas writes for a column of integers with a missing value."""
    match = _WHOLE_NUMBER.fullmatch(cell)
    return match[1] if match else cell


def _list_flag_columns(table: ImageTable, columns: list[int]) -> list[int]:
    """List the named columns of mostly booleans. One that is always true is a class only if no other class occurs."""
    flags_by_column = {}
    for column in columns:
        counts = Counter(table.get_column(column))
        del counts[""]
        flag_count = sum(count for cell, count in counts.items() if _parse_flag(cell) is not None)
        if table.header[column] and flag_count >= _MIN_FLAG_FRACTION * counts.total():
            flags_by_column[column] = set(map(_parse_flag, set(table.get_column(column)))) - {None}
    has_several_classes = {False, True} in flags_by_column.values()
    return [column for column, flags in flags_by_column.items() if False in flags or not has_several_classes]


def _is_one_hot(table: ImageTable, flag_columns: list[int], min_fraction: float) -> bool:
    """Return whether exactly one of several `flag_columns` is true in at least `min_fraction` of the rows."""
    if len(flag_columns) < 2:
        return False
    return sum(len(flags) == 1 for flags in _list_set_flags(table, flag_columns)) >= min_fraction * len(table.rows)


def _list_set_flags(table: ImageTable, columns: list[int]) -> list[tuple[int, ...]]:
    """Return the `columns` that are true in each row."""
    flags: list[tuple[int, ...]] = [()] * len(table.rows)
    for column in columns:
        cells = table.get_column(column)
        true_cells = set(filter(_parse_flag, set(cells)))
        for index in (index for index, cell in enumerate(cells) if cell in true_cells):
            flags[index] = (*flags[index][:1], column)  # two are enough to report a conflict
    return flags


def _decode_one_hot(table: ImageTable, columns: list[int]) -> list[str]:
    for column in columns:
        cells = table.get_column(column)
        invalid_cells = {cell for cell in set(cells) if _parse_flag(cell) is None}
        for index in (index for index, cell in enumerate(cells) if cell in invalid_cells and table.has_image(index)):
            raise InputError(
                f"{table.describe_row(index)} has {cells[index][:40]!r} in the one-hot column "
                f"{table.describe_column(column)}. Write 0 or 1, or remove the column if it is not a class."
            )
    flags = _list_set_flags(table, columns)
    for index, set_columns in enumerate(flags):
        if len(set_columns) > 1 and table.has_image(index):
            raise InputError(
                f"{table.describe_row(index)} has the classes {' and '.join(map(table.describe_column, set_columns))}. "
                "Give each image one class, and remove any column of 0 and 1 that is not a class."
            )
    return [table.header[set_columns[0]] if set_columns else "" for set_columns in flags]

"""Reads the user's CSV file of image attributes, for property inference."""

import logging
from collections import Counter
from pathlib import Path

from salt_client.data.image_store import ImageStore
from salt_common.data.csv_table import read_table
from salt_common.data.image_index import ImageIndex, fold_text
from salt_common.data.image_table import create_image_table
from salt_common.data.table_columns import read_labels
from salt_common.errors import InputError
from salt_common.utils.input_files import MAX_TEXT_BYTES

log = logging.getLogger(__name__)

_MIN_IMAGES_PER_VALUE = 5  # one for each fold of the cross-validation
_VALUE_COLUMN_NAMES = (("attribute", "property", "value"),)


class _StoreFinder:
    """Interprets a name as the end of the name of an image in a store."""

    min_match_fraction = 0.0

    def __init__(self, images: ImageStore) -> None:
        self._indices_by_entry: dict[tuple[str, str], list[int]] = {}
        for index in range(len(images.labels)):
            directory, _, file_name = images.get_name(index).rpartition("/")
            self._indices_by_entry.setdefault((directory, file_name), []).append(index)
        self._index = ImageIndex(list(self._indices_by_entry))

    def find_matches(self, name: str) -> list[tuple[int, ...]]:
        """Return the indices of each matching image. A table may have put one image in several splits."""
        return [tuple(self._indices_by_entry[entry]) for entry in self._index.find_matches(name)]


def read_attributes(path: Path, images: ImageStore) -> dict[int, str]:
    """Return the attribute value of each readable image that the file at `path` lists, by index in `images`.

    Each row has an image and its value, and may have other cells. An image is named by any unique suffix of its path.
    A header is optional. A row with no value is ignored.

    Raises:
        InputError: The file is not such a CSV, a name does not match exactly one image, or there are too few images.
        LimitError: The file has too many lines or cells.
    """
    table = create_image_table(read_table(path, MAX_TEXT_BYTES), [_StoreFinder(images)])
    if table is None:
        raise InputError(f"No row of {path} names an image of the data set. Check --data, and the images' paths.")
    cells, inferred_column = read_labels(table, _VALUE_COLUMN_NAMES)
    if inferred_column:
        log.info("Reading the attribute from column %s of %s.", inferred_column, path)
    values: dict[int, str] = {}
    for row_index, value in enumerate(map(fold_text, cells)):
        if not value:
            continue
        name = table.get_cell(row_index, table.image_column)
        matches = table.finder.find_matches(name)
        if len(matches) != 1:
            remedy = "Give more of its path." if matches else "Check --data, or remove the line."
            raise InputError(
                f"{table.describe_row(row_index)} names {name!r}, which matches {len(matches)} images. {remedy}"
            )
        if any(values.setdefault(index, value) != value for index in matches[0]):
            raise InputError(f"{table.describe_row(row_index)} gives {name} a second value. Keep one.")
    values = {index: value for index, value in values.items() if images.is_readable[index]}
    _check_value_counts(Counter(values.values()), path)
    return values


def _check_value_counts(counts: Counter[str], path: Path) -> None:
    if len(counts) >= 2 and min(counts.values()) >= _MIN_IMAGES_PER_VALUE:
        return
    rarest_values = ", ".join(f"{count} of {value!r}" for value, count in counts.most_common()[::-1][:3]) or "none"
    raise InputError(
        f"{path} has too few images: {rarest_values}. Give at least 2 values, with {_MIN_IMAGES_PER_VALUE} images each."
    )

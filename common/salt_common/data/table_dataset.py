"""Reads a data set from tables of image names and labels."""

import functools
import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Sequence, Set
from pathlib import PurePath
from typing import NamedTuple

from salt_common.data.class_names import normalize_class_name
from salt_common.data.csv_table import read_table
from salt_common.data.dataset import Dataset, create_file_dataset
from salt_common.data.file_tree import Directory, compute_file_digest, walk_directories
from salt_common.data.image_files import FileSource
from salt_common.data.image_finders import FileFinder, ImageLocation, create_finders
from salt_common.data.image_table import ImageTable, create_image_table
from salt_common.data.naming_conventions import (
    is_missing_label,
    parse_plain_split_name,
    parse_split_name,
    split_words,
)
from salt_common.data.table_columns import LabelColumnError, read_labels, read_splits
from salt_common.errors import InputError
from salt_common.utils.listing import format_list

log = logging.getLogger(__name__)

TABLE_SUFFIXES = (".csv", ".tsv")

_MAX_TABLE_DEPTH = 4
_HOLDOUT_SPLITS = ("validation", "test")

_Samples = dict[tuple[str, str], list[ImageLocation]]  # by split name and label


class TableFile(NamedTuple):
    """A table, and the directory that its paths are relative to."""

    directory: Directory
    file: FileSource


class _TableContent(NamedTuple):
    name: str
    samples: _Samples
    inferred_column: str | None
    warnings: list[str]


def find_table_files(root: Directory, excluded_directories: Set[Directory] = frozenset()) -> list[TableFile]:
    """Return the CSV files below `root`, except those in `excluded_directories` and Kaggle's sample submissions."""

    def list_subdirectories(directory: Directory) -> list[Directory]:
        return [child for child in directory.subdirectories if child not in excluded_directories]

    return [
        TableFile(directory, directory.get_file(name))
        for directory in walk_directories([root], _MAX_TABLE_DEPTH, list_subdirectories)
        for name in directory.file_names
        if name.lower().endswith(TABLE_SUFFIXES) and "submission" not in split_words(name)
    ]


def read_table_file(table_file: TableFile) -> Dataset:
    """Return the data set of one table. It is the training split, unless its columns or its images' paths say more.

    Raises:
        InputError: The table is invalid or ambiguous, or most of its images are missing.
        LimitError: The table, or the directory that is searched for its images, is too large.
    """
    content = _read_content(table_file, table_file.directory, is_sole_table=True)
    if content is None:
        raise InputError(
            f"No row of {table_file.file} names an image in or below {table_file.directory.resolved_path}.\n"
            "Put it beside the images or their directory, with columns such as filename and label."
        )
    return _create_dataset(str(table_file.file), [content], [])


def read_table_files(root: Directory, table_files: Sequence[TableFile], warnings: Sequence[str]) -> Dataset | None:
    """Return the data set of the tables that name images below `root`, or None if there is no such table.

    A table's file name or directory may name its split. The exceptions are those of `read_table_file`.
    """
    warnings = list(warnings)
    contents: dict[tuple[Directory, str | None], _TableContent] = {}
    label_errors = []
    for table_file in sorted(table_files, key=lambda entry: _get_table_split(entry, root) in _HOLDOUT_SPLITS):
        split_name = _get_table_split(table_file, root)
        inferred_columns = {None, *(content.inferred_column for content in contents.values())}
        try:
            content = _read_content(table_file, root, is_sole_table=False)
        except LabelColumnError as error:
            label_errors.append(error)
            warnings.append(f"Skipped a table: {error}")
            continue
        if content is None:
            warnings.append(f"Skipped {table_file.file}: no row of it names an image in {root}.")
        elif split_name in _HOLDOUT_SPLITS and contents and content.inferred_column not in inferred_columns:
            warnings.append(f"Skipped {table_file.file}: it lacks the column that has the training images' labels.")
        elif split_name in _HOLDOUT_SPLITS and contents and not _shares_labels(content, contents.values()):
            warnings.append(f"Skipped {table_file.file}: none of its labels is in the other tables.")
        elif (other := contents.setdefault((table_file.directory, split_name), content)) is not content:
            raise InputError(f"{other.name} and {content.name} both label images. Give one of them as --data.")
    if label_errors and all(split_name in _HOLDOUT_SPLITS for _, split_name in contents):
        raise label_errors[0]
    return _create_dataset(str(root), list(contents.values()), warnings) if contents else None


def _shares_labels(content: _TableContent, others: Iterable[_TableContent]) -> bool:
    """Return whether a label of `content` is in `others`, which is false for placeholders or another encoding."""
    known_labels = {normalize_class_name(label) for other in others for _, label in other.samples}
    return any(normalize_class_name(label) in known_labels for _, label in content.samples)


def _read_content(table_file: TableFile, root: Directory, *, is_sole_table: bool) -> _TableContent | None:
    """Return the labeled images of a table, or None if no column of it names images."""
    table_split = _get_table_split(table_file, root)
    table = create_image_table(read_table(table_file.file), create_finders(table_file.directory, root, table_split))
    if table is None:
        return None
    labels, inferred_column = read_labels(table)
    splits = read_splits(table, labels)
    get_directory_split = functools.cache(functools.partial(_get_directory_split, root=root))
    unlabeled_values = set(filter(is_missing_label, set(labels)))
    samples: _Samples = {}
    unlabeled_indices = []
    missing_indices = []
    for index, label in enumerate(labels):
        split_name = splits[index] if splits else table_split
        if label in unlabeled_values:
            unlabeled_indices.append(index)
        elif location := _find_image(table, index, label, split_name, get_directory_split):
            if not splits and (is_sole_table or not split_name):
                split_name = get_directory_split(location[0])
                if split_name and split_name == parse_plain_split_name(label):  # the directory is the class's
                    split_name = None
            samples.setdefault((split_name or "train", label), []).append(location)
        else:
            missing_indices.append(index)
    if is_sole_table and not splits and len({split_name for split_name, _ in samples}) == 1:
        samples = {("train", label): locations for (_, label), locations in samples.items()}
    warnings = _check_skipped_rows(table, unlabeled_indices, missing_indices)
    return _TableContent(table.name, samples, inferred_column, warnings)


def _find_image(
    table: ImageTable[FileFinder],
    index: int,
    label: str,
    split_name: str | None,
    get_directory_split: Callable[[Directory], str | None],
) -> ImageLocation | None:
    """Return the image of a row. Its label, its other cells and its split decide between images with one name."""
    name = table.get_cell(index, table.image_column)
    matches = table.finder.find_matches(name, (label, *(cell for cell in table.rows[index] if not cell.isdecimal())))
    if len(matches) > 1 and split_name:
        for expected_split in [split_name, "train"] if split_name == "validation" else [split_name]:
            if same_split := [match for match in matches if get_directory_split(match[0]) == expected_split]:
                matches = same_split
                break
    if len(matches) > 1:
        files = [directory.get_file(file_name) for directory, file_name in matches]
        digest = compute_file_digest(files[0])
        if any(compute_file_digest(file) != digest for file in files[1:]):
            raise InputError(
                f"{table.describe_row(index)} names {name}, which matches {len(files)} different images, such as "
                f"{files[0]} and {files[1]}.\nGive more of its path."
            )
    return matches[0] if matches else None


def _check_skipped_rows(table: ImageTable, unlabeled_indices: list[int], missing_indices: list[int]) -> list[str]:
    """Return the warnings about skipped rows, or raise InputError if too few rows remain."""

    def describe_row(index: int) -> str:
        return f"{table.get_cell(index, table.image_column)[:200]} (line {table.line_numbers[index]})"

    labeled_count = len(table.rows) - len(unlabeled_indices)
    if not labeled_count:
        raise LabelColumnError(f"No row of {table.name} has a label. Give each image its class.")
    if 2 * len(missing_indices) > labeled_count:
        raise InputError(
            f"{len(missing_indices)} of the {labeled_count} images in {table.name} do not exist, such as "
            f"{describe_row(missing_indices[0])}.\nCorrect their paths, or remove their rows."
        )
    return [
        f"Skipped rows of {table.name} that {reason}: {format_list(indices, describe_row)}."
        for indices, reason in ((unlabeled_indices, "have no label"), (missing_indices, "name no existing image"))
        if indices
    ]


def _get_table_split(table_file: TableFile, root: Directory) -> str | None:
    return _get_directory_split(table_file.directory, root) or parse_split_name(PurePath(table_file.file.name).stem)


def _get_directory_split(directory: Directory, root: Directory) -> str | None:
    """Return the split that the path from `root` to `directory` names, or else that the end of its path names."""
    pairs = ((directory.path, root.path), (directory.resolved_path, root.resolved_path))
    relative_names = (path.relative_to(base).parts for path, base in pairs if path.is_relative_to(base))
    names = next(relative_names, directory.path.parts[-2:])
    return next(filter(None, map(parse_plain_split_name, names)), None)


def _create_dataset(name: str, contents: Sequence[_TableContent], warnings: list[str]) -> Dataset:
    """Order the images as class directories would, so that the splits do not depend on the order of the rows."""
    label_counts: Counter[str] = Counter()
    for content in contents:
        warnings += content.warnings
        if content.inferred_column:
            log.info("Reading the labels from column %s of %s.", content.inferred_column, content.name)
        for (_, label), locations in content.samples.items():
            label_counts[label] += len(locations)
    class_by_label = _merge_spellings(label_counts, name, warnings)
    if combinations := _find_label_combinations(label_counts):
        warnings.append(
            f"Labels in {name} list several classes: {format_list(combinations, repr)}. "
            "Each combination is read as a class of its own."
        )
    merged_samples: _Samples = {}
    for content in contents:
        for (split_name, label), locations in content.samples.items():
            merged_samples.setdefault((split_name, class_by_label[label]), []).extend(locations)
    files_by_class = {key: _list_files(merged_samples[key]) for key in sorted(merged_samples)}
    return create_file_dataset(name, files_by_class, warnings)


def _find_label_combinations(labels: Iterable[str]) -> list[str]:
    """Return the labels that consist of several other labels, as "rust scab" and "['rust', 'scab']" may."""
    words_by_label = {label: set(re.findall(r"""[^\s,;|'"\[\]]+""", label)) for label in labels}
    single_words = {word for words in words_by_label.values() if len(words) == 1 for word in words}
    return sorted(label for label, words in words_by_label.items() if len(words) > 1 and words <= single_words)


def _list_files(locations: Iterable[ImageLocation]) -> list[FileSource]:
    """Return the distinct files in the order of a walk through their directories."""
    names_by_directory: dict[Directory, set[str]] = {}
    for directory, name in locations:
        names_by_directory.setdefault(directory, set()).add(name)
    directories = sorted(names_by_directory, key=lambda directory: directory.path.parts)
    return [directory.get_file(name) for directory in directories for name in sorted(names_by_directory[directory])]


def _merge_spellings(label_counts: Counter[str], name: str, warnings: list[str]) -> dict[str, str]:
    """Map each label to the most frequent spelling of its class. The case of a single letter is significant."""
    class_by_key: dict[str, str] = {}
    class_by_label = {}
    for label in sorted(label_counts, key=lambda label: (-label_counts[label], label)):
        text = unicodedata.normalize("NFC", label)
        class_by_label[label] = class_by_key.setdefault(
            normalize_class_name(text.removesuffix(".")) if len(text) > 1 else text, text
        )
    merges = [
        f"{label!r} as {class_name!r}"
        for label, class_name in class_by_label.items()
        if unicodedata.normalize("NFC", label) != class_name
    ]
    if merges:
        warnings.append(f"Labels in {name} differ only in case or punctuation. Reading {format_list(merges)}.")
    return class_by_label

"""Selects the reader for a file or a directory tree."""

import zipfile
from pathlib import Path

from salt_common.data.array_dataset import read_arrays
from salt_common.data.dataset import Dataset
from salt_common.data.directory_layout import find_class_directories
from salt_common.data.file_tree import ArchiveDirectory, Directory, DiskDirectory, walk_directories
from salt_common.data.image_directory import read_class_directories
from salt_common.data.naming_conventions import are_shard_names
from salt_common.data.npy_files import NPY_SUFFIX, list_npy_files, open_npz
from salt_common.data.table_dataset import (
    TABLE_SUFFIXES,
    TableFile,
    find_table_files,
    read_table_file,
    read_table_files,
)
from salt_common.errors import InputError
from salt_common.utils.listing import format_list

_REMEDY_BY_SUFFIX = {
    **dict.fromkeys((".xlsx", ".xls", ".ods", ".numbers"), 'Save it as "CSV UTF-8", and give that file.'),
    **dict.fromkeys((".tar", ".gz", ".tgz", ".bz2", ".xz", ".7z", ".rar"), "Extract it, and give the directory."),
    NPY_SUFFIX: "Give the directory that has both the images' and the labels' .npy files.",
}
_PACKED_SUFFIXES = (".zip", ".npz", ".parquet", *_REMEDY_BY_SUFFIX)


def read_path(path: Path) -> Dataset:
    """Return the data set in a directory, a table, a .zip file or an .npz file.

    Raises:
        InputError: `path` has no labeled images, or is invalid or ambiguous.
        LimitError: It exceeds a limit of its format.
    """
    suffix = path.suffix.lower()
    if path.is_dir():
        return _read_tree(DiskDirectory(path), [])
    if suffix in (*TABLE_SUFFIXES, ".txt"):
        return read_table_file(TableFile(DiskDirectory(path.parent), path))
    if suffix == ".zip":
        warnings: list[str] = []
        root = ArchiveDirectory.open_root(path, warnings.append)
        if root.has_images or not any(name.endswith(NPY_SUFFIX) for name in root.file_names):
            return _read_tree(root, warnings)
    elif suffix in _REMEDY_BY_SUFFIX:
        raise InputError(f"A {suffix} file such as {path} cannot be read. {_REMEDY_BY_SUFFIX[suffix]}")
    elif suffix != ".npz" and not zipfile.is_zipfile(path):
        raise InputError(f"{path} is not a .csv, .zip or .npz file. Give one of those, or a directory of images.")
    with open_npz(path) as loaders:
        return read_arrays(str(path), loaders)


def _read_tree(root: Directory, warnings: list[str]) -> Dataset:
    """Read class directories if there are any, or else tables, or else .npy files."""
    layout_warnings = list(warnings)
    class_directories = find_class_directories(root, layout_warnings)
    class_names = {entry.class_name for entry in class_directories}
    if len(class_names) < 2 or are_shard_names(class_names):
        table_files = find_table_files(root) if root.has_images else []
        if dataset := read_table_files(root, table_files, warnings):
            return dataset
    elif table_files := find_table_files(root, {entry.directory for entry in class_directories}):
        names = format_list([entry.file.name for entry in table_files])
        action = "extract it, and give it" if isinstance(root, ArchiveDirectory) else "give it"
        layout_warnings.append(f"The classes are the directories in {root}. To use {names}, {action} as --data.")
    if class_directories:
        return read_class_directories(str(root), class_directories, layout_warnings)
    if isinstance(root, DiskDirectory) and (loaders := list_npy_files(root.path, root.file_names)):
        return read_arrays(str(root), loaders)
    raise _create_no_labels_error(root)


def _create_no_labels_error(root: Directory) -> InputError:
    if root.read_error:
        return InputError(f"Cannot read {root} ({root.read_error}). Check its permissions.")
    if not root.has_images:
        directories = walk_directories([root], 1, lambda directory: directory.subdirectories)
        names = [name for entry in directories for name in entry.file_names if name.lower().endswith(_PACKED_SUFFIXES)]
        if names:
            return InputError(
                f"{root} has no images, but has {format_list(names)}.\n"
                "Give a .zip or .npz file itself as --data, and extract any other."
            )
    return InputError(
        f"{root} has no images in class directories, and no CSV file that labels its images.\n"
        "Make a directory for each class, as in cat/1.jpg, or add a CSV file with the columns filename and label."
    )

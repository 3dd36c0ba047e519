"""Finds the class directories of each split in a tree as it was downloaded."""

import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from salt_common.data.class_names import match_names, normalize_class_name
from salt_common.data.file_tree import Directory, compute_file_digest
from salt_common.data.image_files import is_image_file
from salt_common.data.naming_conventions import (
    SPLIT_BY_WORD,
    is_annotation_name,
    is_container_name,
    is_image_directory_name,
    is_unlabeled_name,
    is_variant_name,
    parse_plain_split_name,
    parse_split_name,
)
from salt_common.errors import InputError
from salt_common.utils.listing import format_list

_MAX_WRAPPER_DEPTH = 16


class ClassDirectory(NamedTuple):
    """A directory whose images, at any depth, have one class and one split."""

    directory: Directory
    class_name: str
    split_name: str


def find_class_directories(root: Directory, warnings: list[str]) -> list[ClassDirectory]:
    """Return the class directories below `root`, those of the training split first.

    `warnings` receives a message for everything that is skipped.

    Raises:
        InputError: A directory beside the classes is a data set of its own, or the directories are versions of one.
    """
    root = _enter_wrappers(root, warnings)
    splits = _find_splits(root, warnings)
    candidates: dict[Directory, list[Directory]] = {}
    split_names: dict[Directory, str] = {}
    known_names: set[str] = set()
    for directory, split_name in splits.items():
        if directory is not root:
            directory = _enter_split_wrappers(directory, known_names)
        _report_skipped_content(directory, warnings)
        candidates[directory] = [child for child in _list_candidates(directory) if child not in splits]
        split_names[directory] = split_name
        known_names |= _get_normalized_names(candidates[directory])

    canonical_directories = _select_canonical_directories(child for group in candidates.values() for child in group)
    class_directories: list[ClassDirectory] = []
    for split_directory, children in candidates.items():
        classes = list(dict.fromkeys(entry.class_name for entry in class_directories))
        children = _select_class_directories(children, canonical_directories, warnings)
        if split_directory is root:
            _check_class_level(root, children, warnings)
            _report_nested_splits(children, warnings)
        names = _get_names(children)
        for child, name, index in zip(children, names, match_names(names, classes), strict=True):
            if index is None and _is_placeholder(child, children, has_known_classes=bool(classes)):
                warnings.append(_describe_unlabeled_directory(child))
            else:
                class_name = name if index is None else classes[index]
                class_directories.append(ClassDirectory(child, class_name, split_names[split_directory]))
    return class_directories


def find_annotation_directories(directory: Directory) -> list[Directory]:
    """Return the subdirectories with masks or other annotations of a subdirectory such as images/."""
    if not any(is_image_directory_name(child.name) for child in directory.subdirectories):
        return []
    return [child for child in directory.subdirectories if is_annotation_name(child.name)]


def _list_candidates(directory: Directory) -> list[Directory]:
    """List the subdirectories that can be classes, splits or wrappers."""
    annotations = find_annotation_directories(directory)
    return [
        child
        for child in directory.subdirectories
        if child.has_images and child not in annotations and not is_unlabeled_name(child.name)
    ]


def _report_skipped_content(directory: Directory, warnings: list[str]) -> None:
    """Warn of the images in `directory` itself, and of the subdirectories that `_list_candidates` omits."""
    if directory.image_names:
        count = len(directory.image_names)
        warnings.append(f"Skipped {count} images in {directory}: they are outside any class directory.")
    candidates = set(_list_candidates(directory))
    empty_names = []
    for child in (directory, *directory.subdirectories):
        if child.read_error:
            warnings.append(f"Skipped {child}: it cannot be read ({child.read_error}).")
        elif child is directory or child in candidates:
            continue
        elif child.has_images:
            warnings.append(f"Skipped {child}: its name denotes annotations or unlabeled images, not a class.")
        else:
            empty_names.append(child.name)
    if empty_names:
        warnings.append(f"Skipped directories in {directory} that have no images: {format_list(empty_names)}.")


def _enter_wrappers(directory: Directory, warnings: list[str]) -> Directory:
    """Descend through the directories that only wrap the data set, as the top one of an archive does."""
    for _ in range(_MAX_WRAPPER_DEPTH):
        children = _list_candidates(directory)
        copies = _find_copies(children)
        originals = [child for child in children if child not in copies]
        unlabeled_holdouts = _find_holdouts_beside_dataset(originals)
        originals = [child for child in originals if child not in unlabeled_holdouts]
        if len(originals) != 1 or not _is_wrapper(originals[0]):
            break
        warnings += map(_describe_unlabeled_directory, unlabeled_holdouts)
        _report_skipped_content(directory, warnings)
        warnings += [f"Skipped {copy}: it is a copy of {original}." for copy, original in copies.items()]
        directory = originals[0]
    return directory


def _find_holdouts_beside_dataset(directories: list[Directory]) -> list[Directory]:
    """Return the val/ and test/ with no class directories, if the only other directory has splits of its own."""
    holdouts = [
        directory
        for directory in directories
        if parse_plain_split_name(directory.name) not in (None, "train") and not _find_nested_classes(directory)[0]
    ]
    others = [directory for directory in directories if directory not in holdouts]
    return holdouts if len(others) == 1 and _find_nested_classes(others[0])[1] else []


def _describe_unlabeled_directory(directory: Directory) -> str:
    return f"Skipped {directory}: its images are in no class directory."


def _check_class_level(root: Directory, directories: list[Directory], warnings: list[str]) -> None:
    """Warn if all `directories` have the same subdirectories. Raise InputError if their names denote versions."""
    nested_names = [_find_nested_classes(directory)[0] for directory in directories]
    if len(directories) < 2 or len(set.intersection(*nested_names)) < 2:
        return
    names = _get_names(directories)
    cause = f"The directories {format_list(names)} in {root} have the same subdirectories"
    if all(map(is_variant_name, names)):
        raise InputError(
            f"{cause}, so they may be versions of one data set.\n"
            "Give one of them as --data. If they are the classes, move them into a new directory named train."
        )
    warnings.append(f"{cause}. To use those subdirectories as the classes, give one of the directories as --data.")


def _report_nested_splits(directories: list[Directory], warnings: list[str]) -> None:
    """Warn of class directories that contain splits, as cat/train and cat/test are."""
    if names := [path.name for path in directories if len(_find_split_directories(_list_candidates(path))) > 1]:
        warnings.append(
            f"Merged the splits inside the classes {format_list(names)}. "
            "To keep them, put the classes inside the splits, as in test/cat/1.jpg."
        )


def _is_wrapper(directory: Directory) -> bool:
    """Return whether the only subdirectory of its parent is neither a class nor a split."""
    children = _list_candidates(directory)
    if parse_split_name(directory.name):
        return sum(bool(parse_plain_split_name(child.name)) for child in _find_split_directories(children)) > 1
    if not directory.image_names:
        return bool(children)
    # A few previews may be beside the classes.
    return len(children) > 1 and all(
        len(child.image_names) >= len(directory.image_names) or _list_candidates(child) for child in children
    )


def _enter_split_wrappers(directory: Directory, known_names: set[str]) -> Directory:
    """Return train/train, as extracting train.zip leaves it, or train/images if the classes are there."""
    for _ in range(_MAX_WRAPPER_DEPTH):
        children = _list_candidates(directory)
        if len(children) != 1:
            break
        child = children[0]
        is_class = normalize_class_name(child.name) in known_names
        wraps_classes = not is_class and not child.image_names and len(_list_candidates(child)) > 1
        if child.name != directory.name and not wraps_classes:
            break
        directory = child
    return directory


def _find_copies(directories: Sequence[Directory]) -> dict[Directory, Directory]:
    """Map each tree of directories to an earlier one with the same image paths and the same first image."""
    originals: dict[tuple[int, bytes], Directory] = {}
    copies = {}
    for directory in directories if len(directories) > 1 else ():
        content = _enter_split_wrappers(directory, set())
        if content.image_names or len(_list_candidates(content)) < 2:
            continue
        images = list(filter(is_image_file, content.walk_files()))
        relative_paths = tuple(str(image).removeprefix(str(content)) for image in images)
        key = (hash(relative_paths), compute_file_digest(images[0]) if images else b"")
        if all(key) and originals.setdefault(key, directory) is not directory:
            copies[directory] = originals[key]
    return copies


def _find_splits(root: Directory, warnings: list[str]) -> dict[Directory, str]:
    """Map each directory of class directories to the name of its split, with the training directories first."""
    children = _list_candidates(root)
    splits = _find_splits_beside_classes(children)
    if splits or not (splits := _find_split_directories(children)):
        splits = {root: "train"} | splits | _find_unlabeled_holdouts(children)
    else:
        _report_skipped_content(root, warnings)
        remedy = "If it is a class, move all the classes into a new directory named train."
        warnings += [
            f"Skipped {path}: it is not train, val or test. {remedy}" for path in children if path not in splits
        ]
    return dict(sorted(splits.items(), key=lambda item: item[1] != "train"))


def _find_splits_beside_classes(directories: list[Directory]) -> dict[Directory, str]:
    """Return the val/ and test/ among `directories`, if the others are the training classes."""
    candidates = _parse_split_names(directories)
    siblings = [path for path in directories if path not in candidates]
    sibling_names = _get_normalized_names(siblings)
    class_names = {
        path: _get_normalized_names(_list_candidates(_enter_split_wrappers(path, sibling_names))) for path in candidates
    }
    has_class_sibling = any(path.image_names for path in siblings)

    def is_split(path: Directory) -> bool:
        is_test = SPLIT_BY_WORD.get(path.name.lower()) == "test"
        return bool(class_names[path] & sibling_names or (is_test and class_names[path] and has_class_sibling))

    splits = {path: name for path, name in candidates.items() if is_split(path)}
    holdout_names = {name for path in splits for name in class_names[path]}
    has_training_split = any(name == "train" and class_names[path] & holdout_names for path, name in candidates.items())
    return {} if has_training_split else splits


def _find_split_directories(directories: list[Directory]) -> dict[Directory, str]:
    """Return the train/, val/ and test/ among `directories`, or nothing if those are classes.

    A class may be called "train" or "test tube". It then has no class directories, or its siblings contain images.
    """
    splits = _parse_split_names(directories)
    has_several_splits = len(set(splits.values())) > 1
    if not any(map(_has_class_directories, splits)):
        plain_names = {parse_plain_split_name(directory.name) for directory in splits} - {None}
        are_unlabeled_splits = len(splits) == len(directories) or ("train" in plain_names and len(plain_names) > 1)
        return splits if has_several_splits and are_unlabeled_splits else {}
    if has_several_splits:
        return splits
    has_exact_names = all(directory.name.lower() in SPLIT_BY_WORD for directory in splits)
    if not has_exact_names and len(directories) > 1:
        return {}
    has_class_sibling = any(directory.image_names for directory in directories if directory not in splits)
    return {} if has_class_sibling else splits


def _has_class_directories(directory: Directory) -> bool:
    return any(not _is_collection_name(child.name) or _list_candidates(child) for child in _list_candidates(directory))


def _find_unlabeled_holdouts(directories: list[Directory]) -> dict[Directory, str]:
    """Return the val/ and test/ that are beside two or more classes, whatever they contain."""
    names = {directory: parse_plain_split_name(directory.name) for directory in directories}
    holdouts = {directory: name for directory, name in names.items() if name and name != "train"}
    is_valid_a_class = "invalid" in _get_normalized_names(directories)
    return holdouts if len(directories) - len(holdouts) > 1 and not is_valid_a_class else {}


def _parse_split_names(directories: list[Directory]) -> dict[Directory, str]:
    split_names = {directory: parse_split_name(directory.name) for directory in directories}
    return {directory: name for directory, name in split_names.items() if name}


def _select_canonical_directories(directories: Iterable[Directory]) -> dict[Path, Directory]:
    """Map each resolved path to the one directory that it is read through, preferring one with no link."""
    canonical_directories: dict[Path, Directory] = {}
    for directory in sorted(directories, key=lambda directory: directory.is_linked):
        canonical_directories.setdefault(directory.resolved_path, directory)
    return canonical_directories


def _select_class_directories(
    candidates: list[Directory], canonical_directories: dict[Path, Directory], warnings: list[str]
) -> list[Directory]:
    sibling_names = _get_normalized_names(candidates)
    is_one_nested = len(candidates) > 1 and sum(not directory.image_names for directory in candidates) == 1
    class_directories = []
    for directory in candidates:
        canonical_directory = canonical_directories[directory.resolved_path]
        nested_names, has_splits = _find_nested_classes(directory)
        if canonical_directory is not directory:
            warnings.append(f"Skipped {directory}: it is the same directory as {canonical_directory}.")
        elif len(nested_names) > 1 and nested_names <= sibling_names:
            warnings.append(f"Skipped {directory}: it contains the other classes. Name it val or test to use it.")
        elif len(nested_names) > 1 and (has_splits or (is_one_nested and _is_collection_name(directory.name))):
            raise InputError(
                f"{directory} has class directories of its own, and is beside other directories with images.\n"
                "Give it as --data, or move the others away."
            )
        else:
            class_directories.append(directory)
    return class_directories


def _is_collection_name(name: str) -> bool:
    return is_container_name(name) and not parse_split_name(name)


def _find_nested_classes(directory: Directory) -> tuple[set[str], bool]:
    """Return the classes that `directory` would have as a data set, and whether they would be in splits."""
    content = _enter_split_wrappers(directory, set())
    if content.image_names:
        return set(), False
    children = _list_candidates(content)
    splits = _find_split_directories(children)
    training_directories = [child for child, name in splits.items() if name == "train"]
    if len(splits) > 1 and training_directories:
        return _get_normalized_names(_list_candidates(training_directories[0])), True
    return _get_normalized_names(children), False


def _is_placeholder(directory: Directory, siblings: list[Directory], *, has_known_classes: bool) -> bool:
    """Return whether `directory`, which is no known class, only holds a split's images, as test/images does."""
    if len(siblings) > 1:
        return False
    if has_known_classes:
        return is_container_name(directory.name) or directory.name.lower() == "unknown"
    return _is_collection_name(directory.name)


def _get_names(directories: Iterable[Directory]) -> list[str]:
    return [unicodedata.normalize("NFC", directory.name) for directory in directories]


def _get_normalized_names(directories: Iterable[Directory]) -> set[str]:
    return set(map(normalize_class_name, _get_names(directories)))

"""Lists the images of class directories, without decoding them."""

import re
from collections.abc import Sequence

from salt_common.data.dataset import Dataset, create_file_dataset
from salt_common.data.directory_layout import ClassDirectory, find_annotation_directories
from salt_common.data.image_files import FileSource, is_image_file, split_image_suffix
from salt_common.utils.listing import format_list

_MASK_NAME = re.compile(r"(.+)[_-]mask(?:_\d+)?\.\w+$", re.IGNORECASE)


def read_class_directories(name: str, class_directories: Sequence[ClassDirectory], warnings: Sequence[str]) -> Dataset:
    """Return the data set `name`, with the `warnings` so far and those of the files that are skipped."""
    warnings = list(warnings)
    resolved_paths = {entry.directory.resolved_path for entry in class_directories}
    files_by_class: dict[tuple[str, str], list[FileSource]] = {}
    other_files = []
    annotation_paths: list[str] = []
    for directory, class_name, split_name in class_directories:
        images = files_by_class.setdefault((split_name, class_name), [])
        prefixes = tuple(f"{child}/" for child in find_annotation_directories(directory))
        annotation_paths += prefixes
        for file in directory.walk_files(resolved_paths - {directory.resolved_path}, warnings.append):
            if prefixes and str(file).startswith(prefixes):
                continue
            if is_image_file(file):
                images.append(file)
            else:
                other_files.append(file)
    masks = [mask for images in files_by_class.values() for mask in _find_masks(images)]
    if masks:
        warnings.append(f"Skipped the masks of other images: {format_list(masks)}.")
        mask_set = set(masks)
        files_by_class = {
            key: [file for file in files if file not in mask_set] for key, files in files_by_class.items()
        }
    if annotation_paths:
        warnings.append(f"Skipped directories of annotations: {format_list(annotation_paths)}.")
    if other_files:
        warnings.append(f"Skipped files that are not images: {format_list(other_files)}.")
    return create_file_dataset(name, files_by_class, warnings)


def _find_masks(images: Sequence[FileSource]) -> list[FileSource]:
    """Return the files such as 1_mask.png that are beside an image such as 1.png."""
    matches = {file: match for file in images if "mask" in file.name.lower() and (match := _MASK_NAME.match(str(file)))}
    stems = {split_image_suffix(str(file))[0] for file in images} if matches else set()
    return [file for file, match in matches.items() if match[1] in stems]

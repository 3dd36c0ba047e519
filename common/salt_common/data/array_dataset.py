"""Reads a data set from named arrays of pixels and labels."""

import numpy as np
from numpy.typing import NDArray

from salt_common.data.array_encodings import convert_pixels, decode_labels, encode_labels, infer_array_white_level
from salt_common.data.dataset import Dataset, DataSplit
from salt_common.data.naming_conventions import SPLIT_BY_WORD, SPLIT_NAMES, split_words
from salt_common.data.npy_files import ArrayLoaders
from salt_common.errors import InputError
from salt_common.utils.listing import format_list

_ROLE_BY_WORD = {
    **dict.fromkeys(("x", "image", "images", "img", "imgs", "data", "features", "inputs", "pixels"), "images"),
    **dict.fromkeys(("y", "label", "labels", "target", "targets"), "labels"),
}
_SPLIT_BY_WORD = SPLIT_BY_WORD | {"dev": "validation"}
_CLASS_KEY_WORDS = {
    *(("classes",), ("categories",), ("list", "classes")),
    *((prefix, "names") for prefix in ("class", "label", "target", "category")),
}
_CANONICAL_KEYS = {"classes", *(f"{prefix}_{suffix}" for prefix in "xy" for suffix in ("train", "val", "test"))}
_MISSING_LABEL = -1  # as TensorFlow Datasets and the Hub label a withheld test split

_Role = tuple[str, str | None]  # "images", "labels" or "classes", and the split if the key names one


def read_arrays(name: str, loaders: ArrayLoaders) -> Dataset:
    """Return the data set `name`, from arrays with keys such as `x_train` and `y_train`, or `images` and `labels`.

    Raises:
        InputError: An array is missing, ambiguous or invalid.
        LimitError: Pixels that must be converted are too large.
    """
    keys = _assign_roles(name, list(loaders))
    warnings: list[str] = []
    key_pairs = _pair_keys(name, keys, list(loaders), warnings)
    labels_by_split = {
        split: decode_labels(loaders[key](), f"{key} in {name}") for split, (_, key) in key_pairs.items()
    }
    for split in list(key_pairs)[1:]:
        if set(labels_by_split[split].tolist()) == {_MISSING_LABEL}:
            image_key, label_key = key_pairs.pop(split)
            warnings.append(f"Skipped {image_key} in {name}: every label in {label_key} is {_MISSING_LABEL}.")
    pixels = {split: loaders[image_key]() for split, (image_key, _) in key_pairs.items()}
    label_arrays = [labels_by_split[split] for split in key_pairs]
    class_names = _load_class_names(loaders, keys.get(("classes", None)), warnings)
    classes, all_labels = encode_labels(label_arrays, class_names, name)
    white_level = infer_array_white_level(next(iter(pixels.values())))
    boundaries = np.cumsum([len(labels) for labels in label_arrays])[:-1]
    splits = dict.fromkeys(SPLIT_NAMES, DataSplit())
    for (split, (image_key, _)), labels in zip(key_pairs.items(), np.split(all_labels, boundaries), strict=True):
        images = convert_pixels(pixels[split], white_level, f"{image_key} in {name}")
        if len(images) != len(labels):
            raise InputError(f"{name} has {len(images)} {split} images and {len(labels)} labels. Give one label each.")
        splits[split] = DataSplit(images, labels)
    return Dataset(name, classes, splits["train"], splits["validation"], splits["test"], tuple(warnings))


def _assign_roles(name: str, keys: list[str]) -> dict[_Role, str]:
    if sorted(keys) == ["arr_0", "arr_1"]:  # numpy.savez(path, images, labels)
        return {("images", "train"): "arr_0", ("labels", "train"): "arr_1"}
    keys_by_role: dict[_Role, list[str]] = {}
    for key in keys:
        if role := _parse_key(key):
            keys_by_role.setdefault(role, []).append(key)
    if ("images", "train") not in keys_by_role:
        keys_by_role |= {(kind, "train"): keys_by_role.get((kind, None), []) for kind in ("images", "labels")}
    assigned_keys = {}
    for (kind, split), candidates in keys_by_role.items():
        candidates = [key for key in candidates if key in _CANONICAL_KEYS] or candidates
        if len(candidates) > 1 and (split or kind == "classes"):
            raise InputError(f"{name} has {kind} in each of {format_list(candidates)}. Keep one of those arrays.")
        if candidates:
            assigned_keys[kind, split] = candidates[0]
    return assigned_keys


def _parse_key(key: str) -> _Role | None:
    words = tuple(word for word in split_words(key) if word != "set")
    if words in _CLASS_KEY_WORDS:
        return "classes", None
    kinds = [_ROLE_BY_WORD[word] for word in words if word in _ROLE_BY_WORD]
    splits = [_SPLIT_BY_WORD[word] for word in words if word in _SPLIT_BY_WORD]
    if not kinds or len(splits) > 1 or len(kinds) + len(splits) < len(words):
        return None
    return "labels" if "labels" in kinds else "images", splits[0] if splits else None


def _pair_keys(
    name: str, keys: dict[_Role, str], all_keys: list[str], warnings: list[str]
) -> dict[str, tuple[str, str]]:
    """Return the keys of the images and of the labels of each split that has both."""
    key_pairs = {}
    for split in SPLIT_NAMES:
        image_key = keys.get(("images", split))
        label_key = keys.get(("labels", split))
        if image_key and label_key:
            key_pairs[split] = (image_key, label_key)
        elif image_key and key_pairs:
            warnings.append(f"Skipped {image_key} in {name}: it has no labels.")
        elif image_key:
            break
    if not key_pairs:
        raise InputError(
            f"{name} lacks images or their labels. Its arrays are: {format_list(all_keys) or 'none'}.\n"
            "Save x_train and y_train in it, and optionally x_test and y_test."
        )
    return key_pairs


def _load_class_names(loaders: ArrayLoaders, key: str | None, warnings: list[str]) -> NDArray | None:
    try:
        return loaders[key]() if key else None
    except InputError:
        if key in _CANONICAL_KEYS:
            raise
        warnings.append(f"Skipped the class names in {key}: they are pickled or damaged. Save them with astype(str).")
        return None

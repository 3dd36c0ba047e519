"""The conventional names of splits, and of directories that are not classes."""

import functools
import re

SPLIT_NAMES = ("train", "validation", "test")
SPLIT_BY_WORD = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}

_IMAGE_WORDS = frozenset({"image", "images", "img", "imgs", "jpegimages", "photos", "pictures", "pics"})
_CONTAINER_WORDS = _IMAGE_WORDS | {"all", "data", "dataset", "files", "jpeg", "jpg", "png", "raw", "set"}
_SHARD_WORDS = _CONTAINER_WORDS | {"batch", "fold", "part", "shard"}
_ANNOTATION_WORDS = frozenset(
    {"annotation", "annotations", "gt", "label", "labels", "mask", "masks", "segmentation", "segmentations", "trimaps"}
)
_UNLABELED_WORDS = frozenset({"unlabeled", "unlabelled", "unsorted", "unsup", "unsupervised"})
_PREDICTION_WORDS = frozenset({"inference", "pred", "predict", "prediction", "predictions"})
_VARIANT_WORDS = frozenset(
    {"augmented", "color", "colour", "cropped", "grayscale", "greyscale", "original", "resized", "rgb", "segmented"}
)
_JOINED_WORDS = re.compile(rf"([xy])?({'|'.join(SPLIT_BY_WORD)})([xy]|set|data|images|labels)?")


@functools.lru_cache(maxsize=4096)
def split_words(name: str) -> tuple[str, ...]:
    """Return the lowercase ASCII words of `name`. "train_labels", "trainLabels" and "trainlabels" have the same two."""
    words: list[str] = []
    for word in re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower()):
        match = _JOINED_WORDS.fullmatch(word)
        words += filter(None, match.groups()) if match else [word]
    return tuple(words)


def parse_split_name(name: str) -> str | None:
    """Return the one split that a word of `name` refers to, as in "seg_train" and "test tube", or None."""
    split_names = {SPLIT_BY_WORD[word] for word in split_words(name) if word in SPLIT_BY_WORD}
    return split_names.pop() if len(split_names) == 1 else None


def parse_plain_split_name(name: str) -> str | None:
    """Return the split that all of `name` refers to, as "Test set" and "val2017" do and "test tube" does not."""
    return parse_split_name(name) if is_container_name(name) else None


def is_container_name(name: str) -> bool:
    """Return whether `name` says nothing about its images' class, as "images" and "test_set" do."""
    return _consists_of(name, _CONTAINER_WORDS.union(SPLIT_BY_WORD))


def is_image_directory_name(name: str) -> bool:
    """Return whether `name` is a variant of "images"."""
    return is_container_name(name) and not _IMAGE_WORDS.isdisjoint(split_words(name))


def is_annotation_name(name: str) -> bool:
    """Return whether `name` is that of masks or other annotations, if its directory is beside "images"."""
    return _consists_of(name, _ANNOTATION_WORDS.union(SPLIT_BY_WORD)) and not is_container_name(name)


def is_unlabeled_name(name: str) -> bool:
    """Return whether `name` marks images that have no class, as "unlabeled" and "pred_images" do."""
    return _consists_of(name, _UNLABELED_WORDS | _PREDICTION_WORDS | _CONTAINER_WORDS) and not is_container_name(name)


def is_variant_name(name: str) -> bool:
    """Return whether `name` is that of one version of a data set, as "grayscale" and "resized_images" are."""
    return _consists_of(name, _VARIANT_WORDS | _CONTAINER_WORDS)


def is_missing_label(label: str) -> bool:
    """Return whether a table's `label` says that the image has no class."""
    return not label or label.lower() in _UNLABELED_WORDS


def are_shard_names(names: set[str]) -> bool:
    """Return whether `names` are those of numbered parts of a collection, as "images_part_1" and "images_part_2"."""
    word_lists = set(map(split_words, names))
    return len(word_lists) == 1 and not _SHARD_WORDS.isdisjoint(word_lists.pop())


def _consists_of(name: str, vocabulary: frozenset[str]) -> bool:
    words = split_words(name)
    return bool(words) and name.isascii() and vocabulary.issuperset(words)

"""Provides ImageNet's class names and WordNet ids, from timm's tables."""

from collections.abc import Sequence

from salt_common.data.class_names import normalize_class_name
from salt_server.models.class_files import ClassNames

# torchvision's names for the two synsets whose first lemma is also that of another ImageNet-1k class.
_NAME_BY_SYNSET = {"n02012849": "crane bird", "n03710721": "maillot tank suit"}
_IMAGENET_1K_CLASS_COUNT = 1000
_MIN_MATCHING_FRACTION = 0.5  # published lists simplify or correct many names


def get_imagenet_classes(subset: str = "imagenet-1k") -> ClassNames:
    """Return the classes of one of timm's ImageNet subsets, each named by its first lemma."""
    from timm.data import ImageNetInfo

    imagenet_info = ImageNetInfo(subset)
    synsets = tuple(imagenet_info.label_names())
    lemmas = tuple(imagenet_info.label_name_to_description(synset).split(",")[0] for synset in synsets)
    names = tuple(_NAME_BY_SYNSET.get(synset, lemma) for synset, lemma in zip(synsets, lemmas, strict=True))
    return ClassNames(names, synsets, format_1_names=lemmas)


def infer_wordnet_ids(classes: Sequence[str]) -> tuple[str, ...]:
    """Return ImageNet-1k's ids if `classes` are its classes in their usual order, and otherwise none."""
    if len(classes) != _IMAGENET_1K_CLASS_COUNT:
        return ()
    imagenet = get_imagenet_classes()
    match_count = sum(
        normalize_class_name(name.split(",")[0]) == normalize_class_name(expected)
        for name, expected in zip(classes, imagenet.names, strict=True)
    )
    return imagenet.wordnet_ids if match_count >= _MIN_MATCHING_FRACTION * len(classes) else ()

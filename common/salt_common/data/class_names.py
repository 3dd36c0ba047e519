"""Matches class names: exactly, or else ignoring case, separators and Unicode form where that is unambiguous."""

import difflib
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

from salt_common.errors import InputError

_MAX_LISTED_NAMES = 12


def normalize_class_name(name: str) -> str:
    """Return `name` without case, whitespace, underscores and the hyphens that join words."""
    text = unicodedata.normalize("NFKC", name).casefold().strip()
    # A hyphen at either end is a sign, as in "B-". So is one between a space and a digit. "1 2" is not "12".
    spaced = re.sub(r"(?:[\s_]|(?<=\w)-(?!-*$)|(?<=.)-(?!\d|-*$))+", " ", text).strip()
    return re.sub(r"(?<!\d) | (?!\d)", "", spaced) or name


def match_names(requested: Sequence[str], available: Sequence[str]) -> list[int | None]:
    """Return the index in `available` of each requested name, or None where it is absent or ambiguous.

    An exact match takes precedence. Otherwise the normalized name must be unique in both lists, so two different
    names never get the same index.
    """
    index_by_name = _index_unique([unicodedata.normalize("NFC", name) for name in available])
    index_by_normalized_name = _index_unique([normalize_class_name(name) for name in available])
    names = [unicodedata.normalize("NFC", name) for name in requested]
    normalized_name_counts = Counter(map(normalize_class_name, set(names)))

    def find_index(name: str) -> int | None:
        if name in index_by_name:
            return index_by_name[name]
        normalized_name = normalize_class_name(name)
        return index_by_normalized_name.get(normalized_name) if normalized_name_counts[normalized_name] == 1 else None

    return [find_index(name) for name in names]


def _index_unique(keys: Sequence[str]) -> dict[str, int]:
    counts = Counter(keys)
    return {key: index for index, key in enumerate(keys) if counts[key] == 1}


def substitute_aliases(requested: Sequence[str], classes: Sequence[str], wordnet_ids: Sequence[str]) -> tuple[str, ...]:
    """Return `classes`, with each one renamed to the requested name that identifies it by an alias.

    The aliases of "tench, Tinca tinca" are its WordNet id, its first synonym and its other synonyms, in that order of
    precedence. An alias that several classes have identifies none of them.

    Args:
        requested: The class names of a data set.
        classes: The class names of a model.
        wordnet_ids: One id for each of `classes`, or none.
    """
    synonyms = [name.split(", ") for name in classes]
    alias_groups = (
        list(enumerate(wordnet_ids)),
        [(index, names[0]) for index, names in enumerate(synonyms)],
        [(index, name) for index, names in enumerate(synonyms) for name in names],
    )
    direct_indices = match_names(requested, classes)
    unmatched_names = [name for name, index in zip(requested, direct_indices, strict=True) if index is None]
    matched_indices = set(direct_indices)
    renamed = list(classes)
    for aliases in alias_groups:
        positions = match_names(unmatched_names, [alias for _, alias in aliases])
        for name, position in zip(tuple(unmatched_names), positions, strict=True):
            if position is not None and (index := aliases[position][0]) not in matched_indices:
                renamed[index] = name
                matched_indices.add(index)
                unmatched_names.remove(name)
    return tuple(renamed)


def require_names(requested: Sequence[str], available: Sequence[str], owner: str, remedy: str = "") -> list[int]:
    """Return the index in `available` of each requested name, as `match_names` matches them.

    Args:
        requested: The names to look up.
        available: The class names of a data set, a model or an adapter.
        owner: What `available` belongs to, as the subject of the error message.
        remedy: The second line of the error message. The default suggests available names.

    Raises:
        InputError: A requested name is absent or ambiguous.
    """
    indices = match_names(requested, available)
    missing_names = [name for name, index in zip(requested, indices, strict=True) if index is None]
    if missing_names:
        remedy = remedy or _suggest_names(missing_names[0], available)
        raise InputError(f"{owner} has no class {', '.join(map(repr, missing_names[:6]))}.\n{remedy}")
    return [index for index in indices if index is not None]


def _suggest_names(missing_name: str, available: Sequence[str]) -> str:
    if len(available) <= _MAX_LISTED_NAMES:
        return f"Choose from: {', '.join(available)}"
    closest_names = difflib.get_close_matches(missing_name, available, 6, cutoff=0)
    return f"Choose from: {', '.join(closest_names)}, ..."


def disambiguate_names(names: tuple[str, ...]) -> tuple[str, ...]:
    """Append the class index to each name that occurs more than once."""
    while len(set(names)) < len(names):  # a result such as "cat (1)" may itself be a duplicate
        counts = Counter(names)
        names = tuple(f"{name} ({index})" if counts[name] > 1 else name for index, name in enumerate(names))
    return names

"""Hypothesis strategies that corrupt stored files: their bytes, their JSON documents and their tensors."""

import copy
from collections import defaultdict

import numpy as np
from hypothesis import strategies as st

from salt_common.errors import InputError

BOUNDARY_NUMBERS = [0, 1, -1, 2, 17, 10**9, 2**63, 10**400, 0.5, 1e-320, 1e308]
JSON_VALUES = st.recursive(
    st.sampled_from(BOUNDARY_NUMBERS) | st.none() | st.booleans() | st.floats() | st.text(max_size=4),
    lambda values: st.lists(values, max_size=3) | st.dictionaries(st.text(max_size=4), values, max_size=2),
    max_leaves=4,
)


def list_paths(value, prefix=()):
    """Return the sequence of keys and indices that leads to each nested value."""
    if not isinstance(value, dict | list):
        return []
    keys = value if isinstance(value, dict) else range(len(value))
    return [path for key in keys for path in [(*prefix, key), *list_paths(value[key], (*prefix, key))]]


@st.composite
def mutate_document(draw, document):
    """Return a copy of `document` in which one or two values are replaced, deleted or renamed."""
    mutated = copy.deepcopy(document)
    for _ in range(draw(st.integers(1, 2))):
        paths = list_paths(mutated)
        *parent_keys, key = paths[draw(st.integers(0, len(paths) - 1))]
        parent = mutated
        for parent_key in parent_keys:
            parent = parent[parent_key]
        operation = draw(st.sampled_from(["replace", "replace", "delete", "rename"]))
        if operation == "replace":
            parent[key] = draw(JSON_VALUES)
        elif operation == "rename" and isinstance(parent, dict):
            parent[draw(st.text(max_size=4))] = parent.pop(key)
        else:
            del parent[key]
    return mutated


@st.composite
def mutate_arrays(draw, arrays):
    """Return a copy of `arrays` in which one is deleted or renamed, or has another shape, dtype or value."""
    mutated = dict(arrays)
    name = sorted(arrays)[draw(st.integers(0, len(arrays) - 1))]
    array = mutated.pop(name)
    operation = draw(st.sampled_from(["fill", "delete", "rename", "reshape", "cast"]))
    if operation == "fill":
        values = [0, 1, -1, 1e9, np.nan, np.inf] if array.dtype.kind == "f" else [0, 1, -1, 10**9]
        mutated[name] = np.full(array.shape, draw(st.sampled_from(values))).astype(array.dtype)
    elif operation == "rename":
        mutated[name[: draw(st.integers(0, len(name)))] + draw(st.text("x0./", max_size=3))] = array
    elif operation == "reshape":
        mutated[name] = np.zeros(draw(st.lists(st.integers(0, 4), max_size=4)), array.dtype)
    elif operation == "cast":
        mutated[name] = np.ones(array.shape, draw(st.sampled_from(["f2", "f8", "i1", "i8", "u8", "?"])))
    return mutated


@st.composite
def corrupt_bytes(draw, content):
    """Return `content` with a range overwritten, zeroed or removed, with bytes inserted, or truncated."""
    start = draw(st.integers(0, len(content) - 1))
    operation = draw(st.sampled_from(["overwrite", "zero", "remove", "insert", "truncate"]))
    if operation == "truncate":
        return content[:start]
    if operation == "remove":
        return content[:start] + content[start + draw(st.integers(1, 64)) :]
    patch = bytes(draw(st.integers(1, 4096))) if operation == "zero" else draw(st.binary(min_size=1, max_size=4))
    end = start if operation == "insert" else start + len(patch)
    return content[:start] + patch + content[end:]


def call_or_reject(function, path):
    """Return `function()`, or None if it raises an InputError, which must name `path` in at most two lines."""
    try:
        return function()
    except InputError as error:
        assert str(path) in str(error)
        assert str(error).count("\n") <= 1
        return None


def track_outcomes():
    """Implement a fixture in which each property records, under its name, whether inputs were accepted.

    Its teardown fails if a property saw only one outcome, so a parser that rejects everything cannot pass.
    """
    outcomes = defaultdict(set)
    yield outcomes
    assert outcomes == {name: {True, False} for name in outcomes}

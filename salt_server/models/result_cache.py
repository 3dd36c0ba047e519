"""Caches on disk the small results that take a server's start seconds to compute."""

import hashlib
import json
from collections.abc import Callable
from typing import TypeVar

import torch

from salt_common.utils.files import read_cache_file, write_cache_file
from salt_common.utils.paths import get_cache_directory

T = TypeVar("T")


def load_or_compute(key: str, compute: Callable[[], T]) -> T:
    """Return the result of `compute`, which consists of JSON types. `key` must cover all that it depends on."""
    name = _hash_bytes(f"{torch.__version__} {key}".encode()).decode()
    path = get_cache_directory("results") / name
    checksum, _, content = (read_cache_file(path) or b"").partition(b"\n")
    if checksum == _hash_bytes(content):
        return json.loads(content)
    result = compute()
    content = json.dumps(result).encode()
    write_cache_file(path, _hash_bytes(content) + b"\n" + content)
    return result


def _hash_bytes(content: bytes) -> bytes:
    return hashlib.sha256(content).hexdigest().encode()

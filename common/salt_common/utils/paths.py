"""Locates the cache and configuration directories."""

import contextlib
import os
import tempfile
from functools import cache
from pathlib import Path

import platformdirs


def get_cache_root() -> Path:
    """Return the configured cache directory. It may not exist yet."""
    return Path(os.environ.get("SALT_CACHE") or platformdirs.user_cache_dir("salt-split"))


def get_cache_directory(name: str) -> Path:
    """Return the cache's subdirectory `name`, or a temporary substitute if it is read-only and has nothing to read.

    A write there can still fail, and callers must then continue without the cache.
    """
    directory = get_cache_root() / name
    with contextlib.suppress(OSError):
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        if os.access(directory, os.W_OK) or any(directory.iterdir()):
            return directory
    with contextlib.suppress(OSError):
        return create_temporary_cache(directory)
    return directory


def create_temporary_cache(directory: Path) -> Path:
    """Return the substitute for the unwritable cache `directory`. It is removed when the process exits."""
    return Path(_create_substitute(directory).name)


@cache
def _create_substitute(directory: Path) -> "tempfile.TemporaryDirectory[str]":
    return tempfile.TemporaryDirectory(prefix=f"salt-{directory.name}-", ignore_cleanup_errors=True)


def get_config_directory() -> Path:
    """Return the directory for credentials and keys. It may not exist yet."""
    return Path(os.environ.get("SALT_CONFIG") or platformdirs.user_config_dir("salt-split"))

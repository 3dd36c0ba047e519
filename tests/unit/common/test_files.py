"""Atomic replacement of a directory."""

import resource
import signal

import pytest

from salt_common.errors import InputError
from salt_common.utils.files import write_directory_atomically


def read_files(directory):
    return {str(path.relative_to(directory)): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_replacing_a_directory_removes_its_old_files(tmp_path):
    write_directory_atomically(tmp_path / "out", {"a": b"1", "b": b"2"})
    write_directory_atomically(tmp_path / "out", {"a": b"3"}, replaceable=["a", "b"])
    assert read_files(tmp_path) == {"out/a": b"3"}


def test_directory_with_unexpected_file_is_not_replaced(tmp_path):
    write_directory_atomically(tmp_path / "out", {"a": b"1", "notes.txt": b"mine"})
    with pytest.raises(InputError, match=r"notes\.txt"):
        write_directory_atomically(tmp_path / "out", {"a": b"3"}, replaceable=["a"])
    assert read_files(tmp_path) == {"out/a": b"1", "out/notes.txt": b"mine"}


def test_failed_write_preserves_the_old_directory(tmp_path):
    write_directory_atomically(tmp_path / "out", {"a": b"1"})
    previous_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    previous_handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, previous_limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            write_directory_atomically(tmp_path / "out", {"a": b"2", "b": bytes(2 << 20)}, replaceable=["a"])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, previous_limits)
        signal.signal(signal.SIGXFSZ, previous_handler)
    assert read_files(tmp_path) == {"out/a": b"1"}
